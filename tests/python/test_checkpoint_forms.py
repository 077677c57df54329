"""Masked, compressed and quantised checkpoints, with the libraries that write them as the judges."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file

import foreign_checkpoints as foreign
import nmgen
from foreign_checkpoints import Tensors
from support import assert_near, logits, model_pair, prune_, run_command, sparse_names, tiny_model

Writer = Callable[[Any, Path], Tensors]


def compressed(quant_format: str, inputs: Any = None, sparse_format: str | None = None, **weights: Any) -> Writer:
    return partial(
        foreign.compressed_tensors,
        quant_format=quant_format,
        weights=weights,
        inputs=inputs,
        sparse_format=sparse_format,
    )


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
INT8_TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
FP8_STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor"}
HALF, BRAIN = torch.float16, torch.bfloat16

# The writer, the model's dtype, and the quant that its layers must have.
FORMS: dict[str, tuple[Writer, torch.dtype, str]] = {
    "torch masks": (foreign.torch_masks, torch.float32, "none"),
    "apex masks": (foreign.apex_masks, HALF, "none"),
    "sparse-bitmask of 0.8": (foreign.old_bitmask, BRAIN, "none"),
    "sparse-bitmask": (partial(foreign.compressed_tensors, sparse_format="sparse-bitmask"), HALF, "none"),
    "sparse-24-bitmask": (partial(foreign.compressed_tensors, sparse_format="sparse-24-bitmask"), BRAIN, "none"),
    "int8 channel": (compressed("int-quantized", INT8_TOKENS, strategy="channel"), BRAIN, "w8a8-int8"),
    "int8 tensor": (compressed("int-quantized", strategy="tensor"), HALF, "w8a16-int8,tensor"),
    "int8 group with zero points": (
        compressed("int-quantized", strategy="group", group_size=64, symmetric=False),
        HALF,
        "w8a16-int8,group=64,zero-points",
    ),
    "int8 in sparse-24-bitmask": (
        compressed("int-quantized", INT8_TOKENS, "sparse-24-bitmask", strategy="channel"),
        BRAIN,
        "w8a8-int8",
    ),
    "int4 in bytes": (compressed("naive-quantized", **INT4), HALF, "w4a16"),
    "fp8 static": (compressed("float-quantized", FP8_STATIC, **FP8_STATIC), BRAIN, "w8a8-fp8,tensor,static"),
    "fp8 block": (
        compressed("float-quantized", type="float", strategy="block", block_structure=[128, 128]),
        BRAIN,
        "w8a16-fp8,block",
    ),
    "fp8 in sparse-24-bitmask": (
        compressed("float-quantized", None, "sparse-24-bitmask", type="float", strategy="channel"),
        BRAIN,
        "w8a16-fp8",
    ),
    "pack-quantized": (compressed("pack-quantized", **INT4), BRAIN, "w4a16"),
    "pack-quantized int8": (compressed("pack-quantized", strategy="channel"), HALF, "w8a16-int8"),
    "pack-quantized with zero points and g_idx": (
        compressed("pack-quantized", **INT4, symmetric=False, actorder="group"),
        HALF,
        "w4a16,zero-points,group-ids",
    ),
    "marlin-24": (compressed("marlin-24", **INT4), HALF, "w4a16"),
    "marlin-24 channel": (compressed("marlin-24", num_bits=4, strategy="channel"), HALF, "w4a16,channel"),
    "marlin-24 int8": (compressed("marlin-24", **INT4 | {"num_bits": 8}), HALF, "w8a16-int8,group=128"),
    "GPTQ": (foreign.gptq, HALF, "w4a16,zero-points"),
    "GPTQ symmetric, in AutoGPTQ's files": (partial(foreign.gptq, symmetric=True, own_files=True), HALF, "w4a16"),
    "GPTQ with g_idx": (partial(foreign.gptq, group=32, desc_act=True), HALF, "w4a16,group=32,zero-points,group-ids"),
    "GPTQ version 2": (partial(foreign.gptq, version=2), HALF, "w4a16,zero-points"),
    "GPTQ int8 channel": (partial(foreign.gptq, bits=8, group=-1), HALF, "w8a16-int8,zero-points"),
    "AutoRound": (partial(foreign.auto_round, packing="auto_round"), HALF, "w4a16,zero-points"),
    "AutoRound as GPTQ": (partial(foreign.auto_round, packing="auto_round:auto_gptq"), HALF, "w4a16,zero-points"),
    "AWQ": (partial(foreign.awq, group=64), HALF, "w4a16,group=64,zero-points"),
    "block fp8": (foreign.block_fp8, BRAIN, "w8a8-fp8,block"),
}


def small_model(dtype: torch.dtype, pruned: bool = True) -> Any:
    """marlin-24 orders its scales one way for rows of two groups, and another for rows of three."""
    model = tiny_model("llama", hidden_size=256, intermediate_size=384, num_hidden_layers=1).to(dtype)
    for layer in foreign.block_layers(model).values() if pruned else ():
        prune_(layer.weight)
    return model


def shard(folder: Path) -> None:
    """Deals the tensors out in turn, so that the parts of one weight lie in different shards."""
    (file,) = folder.glob("*.safetensors")
    tensors = load_file(file)
    shard_of = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(sorted(tensors))}
    for own in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == own}, folder / own)
    (folder / f"{file.name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    file.unlink()


def kinds(path: Path, *options: str) -> set[tuple[str, str]]:
    layers = json.loads(run_command("inspect", "--json", path, *options))["layers"]
    assert sum(layer["count"] for layer in layers) == 7
    return {(layer["pattern"], layer["quant"]) for layer in layers}


def assert_holds(folder: Path, expected: Tensors) -> Any:
    """Returns the model that transformers makes of the folder."""
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    for name, tensor in expected.items():
        assert model.get_parameter(name).dtype == tensor.dtype
        assert torch.equal(model.get_parameter(name), tensor), name
    return model


@pytest.mark.filterwarnings("ignore:The marlin24 format is deprecated")
@pytest.mark.parametrize("form", FORMS)
def test_a_form_unpacks_to_what_its_library_decodes(form: str, tmp_path: Path) -> None:
    write, dtype, quant = FORMS[form]
    source, packed = tmp_path / "source", tmp_path / "packed"
    expected = write(small_model(dtype), source)
    assert kinds(source) == {("2:4", quant)}
    run_command("unpack", source, "-o", tmp_path / "decoded")
    assert_holds(tmp_path / "decoded", expected)

    shard(source)
    assert "loss" not in run_command("pack", source, "-o", packed)
    assert kinds(packed) == {("2:4", quant)}
    one_problem = ["--only=*.down_proj", "--batch=1", "--gpu=H100"]  # Found as tune and bench find theirs.
    assert run_command("emit", source, *one_problem) == run_command("emit", packed, *one_problem)
    run_command("unpack", packed, "-o", tmp_path / "unpacked")
    dense = assert_holds(tmp_path / "unpacked", expected)

    model = nmgen.load(source)
    assert sparse_names(model) == set(foreign.block_layers(dense))
    assert all(
        torch.equal(model.get_submodule(name).weight, expected[f"{name}.weight"]) for name in sparse_names(model)
    )
    assert torch.equal(logits(model), logits(nmgen.load(packed)))
    assert_near(logits(model), logits(dense), 0.2 if "a8" in quant else 0.02)


@pytest.mark.parametrize("form", ["GPTQ with g_idx", "AWQ", "pack-quantized", "int8 channel", "block fp8"])
def test_a_quantised_model_that_is_dense_keeps_its_codes_when_it_is_pruned(form: str, tmp_path: Path) -> None:
    write, dtype, quant = FORMS[form]
    expected = write(small_model(dtype, pruned=False), tmp_path / "source")
    assert kinds(tmp_path / "source") == {("dense", quant)}
    run_command("pack", tmp_path / "source", "-o", tmp_path / "dense")
    run_command("unpack", tmp_path / "dense", "-o", tmp_path / "whole")
    assert_holds(tmp_path / "whole", expected)

    run_command("pack", tmp_path / "source", "-o", tmp_path / "pruned", "--prune", "2:4")
    assert kinds(tmp_path / "pruned") == {("2:4", quant)}
    model = nmgen.load(tmp_path / "pruned")
    for name in sparse_names(model):
        found, whole = model.get_submodule(name).weight.clone(), expected[f"{name}.weight"].detach()
        assert torch.equal(found, whole * (found != 0))
        largest = [weight.abs().unflatten(1, (-1, 4)).topk(2).values for weight in (found, whole)]
        assert torch.equal(*largest)


def test_a_skipped_layer_is_decoded_and_another_dtype_keeps_the_scales(tmp_path: Path) -> None:
    expected = foreign.gptq(small_model(HALF), tmp_path / "source")
    assert "decoded from GPTQ" in run_command("pack", tmp_path / "source", "-o", tmp_path / "some", "--skip", "*.mlp.*")
    run_command("unpack", tmp_path / "some", "-o", tmp_path / "unpacked")
    assert_holds(tmp_path / "unpacked", expected)

    assert kinds(tmp_path / "source", "--dtype", "fp32") == {("2:4", "w4a16,zero-points,scales=fp16")}
    model = nmgen.load(tmp_path / "source", dtype=torch.float32)
    assert all(torch.equal(model.get_submodule(name[:-7]).weight.half(), expected[name]) for name in expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_load_takes_a_folder_that_was_pruned_in_place(device: str, name: str, tmp_path: Path) -> None:
    dense, sparse = model_pair(tiny_model(name))
    dense.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = nmgen.load(tmp_path, device=device)
    assert sparse_names(loaded) == sparse_names(sparse)
    assert_near(logits(loaded), logits(dense))


def test_a_gpt2_inside_another_model_keeps_its_orientation(tmp_path: Path) -> None:
    import transformers

    decoder = tiny_model("gpt2", add_cross_attention=True, initializer_range=0.2)
    model = transformers.VisionEncoderDecoderModel(encoder=tiny_model("vit"), decoder=decoder)
    dense, _ = model_pair(model.eval())
    dense.save_pretrained(tmp_path)
    loaded = nmgen.load(tmp_path)
    assert "decoder.transformer.h.0.attn.c_proj" in sparse_names(loaded)
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8), "decoder_input_ids": torch.arange(8)[None]}
    assert_near(loaded(**inputs).logits, dense(**inputs).logits)


def test_the_settings_that_transformers_writes_are_all_known(tmp_path: Path) -> None:
    import transformers

    quantisations = {
        "w4a16": transformers.GPTQConfig(4, dataset="c4", backend="marlin", model_seqlen=8, pad_token_id=0),
        "w4a16,zero-points": transformers.AwqConfig(modules_to_not_convert=["gate"]),
        "w8a8-fp8,block": transformers.FineGrainedFP8Config(modules_to_convert=["x"], scale_fmt="ue8m0"),
    }
    for quant, settings in quantisations.items():
        transformers.LlamaConfig(num_hidden_layers=1, dtype=HALF, quantization_config=settings).save_pretrained(
            tmp_path
        )
        assert kinds(tmp_path / "config.json") == {("2:4", quant)}


def test_no_router_in_transformers_is_selected(tmp_path: Path) -> None:
    """By the names that the source gives to the modules that choose experts, and to the layers inside them."""
    import transformers

    names = set()
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        source = file.read_text()
        names |= set(re.findall(r"self\.(\w+) = nn\.Linear\([^,\n]+, [\w.]*(?:num|n)_\w*experts\b[^*\n]*\)", source))
        names |= {
            f"{name}.inner" for name in re.findall(r"self\.(\w+) = \w+(?:Router|TopKGating|MoE\w*Gate)\(", source)
        }
    names -= {"classifier", "layer", "proj", "wg", "out_proj"}  # These are inside the others.
    assert {"gate.inner", "router"} <= names
    save_file({f"layers.0.mlp.{name}.weight": torch.ones(4, 8) for name in names}, tmp_path / "model.safetensors")
    assert json.loads(run_command("inspect", "--json", tmp_path))["layers"] == []


def test_load_reads_pickles_that_hold_only_tensors(tmp_path: Path) -> None:
    model = small_model(torch.float32)
    foreign.torch_masks(model, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = nmgen.load(tmp_path)
    assert len(sparse_names(loaded)) == 7
    assert_near(logits(loaded), logits(model))

    torch.save(torch.nn.Linear(2, 2), tmp_path / "pytorch_model.bin")
    with pytest.raises(nmgen.Error, match="holds more than tensors"):
        nmgen.load(tmp_path)
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "pytorch_model-00001-of-00002.bin")
    with pytest.raises(nmgen.Error, match="1 of its 2 shards"):
        nmgen.load(tmp_path)


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_the_layer_after_awqs_scaled_activation_takes_the_scales_in(tmp_path: Path, scale: float) -> None:
    import transformers

    config = transformers.GPTNeoXConfig(
        hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2, vocab_size=100
    )
    model = transformers.GPTNeoXForCausalLM(config).half().eval()
    mlp = model.gpt_neox.layers[0].mlp
    with foreign.library("autoawq", "awq.modules.act", alone=True) as module:
        mlp.act = module.ScaledActivation(mlp.act, scale ** torch.randn(256).half())
    model.load_state_dict(foreign.awq(model, tmp_path / "awq"), strict=False)
    loaded = nmgen.load(tmp_path / "awq", dtype=torch.float32)
    assert len(sparse_names(loaded)) == (4 if scale == 1 else 3)
    assert_near(logits(loaded), logits(model.float()), 1e-3)
