"""Checkpoints in FP4, NF4 and integers of other widths than 4 and 8, and ModelOpt's, judged by their own libraries."""

import gc
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import foreign_checkpoints as foreign
import nmgen
from support import assert_near, logits, messages, run_command, run_in_new_process, sparse_names, tiny_model
from test_checkpoint_forms import BRAIN, HALF, INT4, compressed, small_model


def llama(dtype=BRAIN, pruned=False):
    """Its projections differ in size, so that their tensor scales do."""
    model = small_model(dtype, pruned)
    for index, layer in enumerate(foreign.block_layers(model).values()):
        layer.weight.data *= 1 + index / 3
    return model


def mixture(model_type):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 64}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=128, num_hidden_layers=1, **sizes, **counts)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=BRAIN).eval()


def square():
    """AutoRound decodes a g_idx only in such layers."""
    return tiny_model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1).half()


def gpt2():
    return tiny_model("gpt2", n_layer=1, n_inner=128)


def preset(name, **changes):
    return partial(foreign.compressed_preset, preset=name, **changes)


def modelopt(recipe, mlp_recipe=None):
    return partial(foreign.modelopt, recipe=recipe, mlp_recipe=mlp_recipe)


def auto_round(bits, version, **options):
    packing = "auto_round:auto_gptq" if version == 1 else "auto_round"
    return partial(foreign.auto_round, packing=packing, bits=bits, **options)


pruned, half = partial(llama, pruned=True), partial(llama, HALF)
gpt_oss, qwen3_moe = partial(mixture, "gpt_oss"), partial(mixture, "qwen3_moe")
nested_nf4 = partial(foreign.bitsandbytes, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage="bfloat16")

# The model, its writer, and the quants that its layers must have.
FORMS = {
    "NVFP4": (pruned, preset("NVFP4"), "w4a16-nvfp4"),
    "NVFP4A16": (llama, preset("NVFP4A16"), "w4a16-nvfp4"),
    "MXFP4": (llama, preset("MXFP4"), "w4a16-mxfp4"),
    "MXFP4A16": (pruned, preset("MXFP4A16"), "w4a16-mxfp4"),
    "MXFP4 with fp8": (pruned, preset("MXFP4xFP8"), "w4a8-mxfp4"),
    "3 bits across words": (llama, preset("W3A16", symmetric=False), "w3a16,zero-points"),
    "6 bits across words": (pruned, preset("W6A16"), "w6a16"),
    "3 bits within words": (
        llama,
        compressed("pack-quantized", **INT4 | {"num_bits": 3}, symmetric=False),
        "w3a16,zero-points",
    ),
    "7 bits within words": (llama, compressed("pack-quantized", **INT4 | {"num_bits": 7}), "w7a16"),
    "5 bits in bytes": (llama, compressed("naive-quantized", **INT4 | {"num_bits": 5}), "w5a16"),
    "AutoGPTQ 2 bits": (half, partial(foreign.gptq, bits=2, group=64), "w2a16,group=64,zero-points"),
    "AutoGPTQ 3 bits": (half, partial(foreign.gptq, bits=3, desc_act=True), "w3a16,zero-points,group-ids"),
    "GPTQ 2 bits": (square, auto_round(2, 1, desc_act=True), "w2a16,zero-points,group-ids"),
    "GPTQ 3 bits": (half, auto_round(3, 1), "w3a16,zero-points"),
    "GPTQ 3 bits, symmetric": (partial(pruned, HALF), auto_round(3, 1, symmetric=True), "w3a16"),
    "GPTQ 2 bits, version 2": (half, auto_round(2, 2), "w2a16,zero-points"),
    "GPTQ 3 bits, version 2": (square, auto_round(3, 2, desc_act=True), "w3a16,zero-points,group-ids"),
    "GPTQ 5 bits": (half, auto_round(5, 1), "w5a16,zero-points"),
    "gpt-oss": (gpt_oss, foreign.gpt_oss_mxfp4, "w4a16-mxfp4"),
    "bitsandbytes NF4": (pruned, foreign.bitsandbytes, "w4a16-nf4"),
    "bitsandbytes nested": (llama, nested_nf4, "w4a16-nf4"),
    "bitsandbytes GPT-2": (gpt2, nested_nf4, "w4a16-nf4"),
    "modelopt NVFP4": (pruned, modelopt("NVFP4_DEFAULT"), "w4a16-nvfp4"),
    "modelopt NVFP4 in groups of 32": (llama, modelopt("W4A8_NVFP4_FP8"), "w4a16-nvfp4"),
    "modelopt MXFP4 with fp8": (llama, modelopt("W4A8_MXFP4_FP8"), "w4a8-mxfp4,static"),
    "modelopt mixed": (llama, modelopt("FP8_PER_CHANNEL_PER_TOKEN", "NVFP4_DEFAULT"), "w8a8-fp8 w4a16-nvfp4"),
    "modelopt fp8 blocks": (llama, modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY"), "w8a16-fp8,block"),
    "modelopt int8": (llama, modelopt("INT8_WEIGHT_ONLY"), "w8a16-int8"),
    "modelopt NVFP4 experts": (qwen3_moe, modelopt("NVFP4_DEFAULT"), "w4a16-nvfp4"),
    "modelopt NVFP4 stacks": (gpt_oss, modelopt("NVFP4_DEFAULT"), "w4a16-nvfp4"),
    "modelopt fp8 stacks": (gpt_oss, modelopt("FP8_DEFAULT"), "w8a8-fp8,tensor,static"),
}


def write(forms, folder):
    """Each goes to a folder of its name, beside what its library decodes."""
    for form in forms:
        make, writer, _ = FORMS[form]
        torch.manual_seed(0)
        gc.freeze()  # ModelOpt asks for a collection at every layer.
        expected = writer(make(), folder / form)
        save_file({name: own.detach().contiguous() for name, own in expected.items()}, folder / f"{form}.expected")


def write_apart(forms, folder):
    run_in_new_process("import test_narrow_forms; test_narrow_forms.write(forms, folder)", forms=forms, folder=folder)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, tried = tmp_path_factory.mktemp("forms"), set()

    def of(form):
        if (library := form.split()[0]) in ("bitsandbytes", "modelopt"):
            foreign.require(library)
            if library not in tried:
                tried.add(library)
                write_apart([other for other in FORMS if other.startswith(library)], folder)
        elif not (folder / form).exists():
            write([form], folder)
        return folder / form, load_file(folder / f"{form}.expected")

    return of


def kinds(path, *options):
    layers = json.loads(run_command("inspect", "--json", path, *options))["layers"]
    return {(layer["pattern"], layer["quant"]) for layer in layers if layer["quant"] != "none"}


def assert_decodes(source: Path, decoded: Path, expected, quant):
    run_command("unpack", source, "-o", decoded)
    found = load_file(decoded / "model.safetensors")
    assert expected
    for name, tensor in expected.items():
        if "nvfp4" in quant:  # The libraries round the product of the two scales, which may tip a weight's last bit.
            torch.testing.assert_close(found[name], tensor, rtol=2**-7, atol=0)
            assert (found[name] != tensor).float().mean() < 0.02
        else:
            torch.testing.assert_close(found[name], tensor, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_holds_what_its_library_decodes(form, written, tmp_path):
    (source, expected), (make, _, quants) = written(form), FORMS[form]
    pattern = "2:4" if getattr(make, "keywords", {}).get("pruned") else "dense"
    wanted = {(pattern, quant) for quant in quants.split()}
    assert kinds(source) == wanted
    assert kinds(source / "config.json", "--pattern", pattern) == wanted
    assert_decodes(source, tmp_path / "decoded", expected, quants)
    run_command("pack", source, "-o", tmp_path / "packed")
    assert_decodes(tmp_path / "packed", tmp_path / "unpacked", expected, quants)

    load = transformers.AutoModelForCausalLM.from_pretrained
    dense, report = load(tmp_path / "decoded", output_loading_info=True)
    assert not any(report.values())
    model = nmgen.load(source)
    assert sparse_names(model) or "gpt-oss" in form
    assert not any("experts" in name and own.dim() == 3 for name, own in model.named_parameters())
    assert torch.equal(logits(model), logits(load(tmp_path / "packed")))
    assert_near(logits(model), logits(dense), 0.2 if "a8" in quants else 0.02)


@pytest.mark.parametrize("form", ["NVFP4", "NVFP4A16", "MXFP4", "modelopt NVFP4", "modelopt MXFP4 with fp8"])
def test_fp4_activations_are_widened_with_a_warning(form, written):
    assert ("so x stays in their dtype" in messages("inspect", written(form)[0])) == form.endswith("FP4")


@pytest.mark.parametrize("form", ["NVFP4A16", "gpt-oss", "bitsandbytes nested", "GPTQ 3 bits"])
def test_pruning_keeps_the_other_codes(form, written, tmp_path):
    source, _ = written(form)
    run_command("pack", source, "-o", tmp_path / "packed", "--prune=2:4", "--only=*_proj")
    assert kinds(tmp_path / "packed") == {("2:4", FORMS[form][2])}
    run_command("unpack", source, "-o", tmp_path / "whole")
    run_command("unpack", tmp_path / "packed", "-o", tmp_path / "pruned")
    whole, kept = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "pruned"))
    for name in (name for name in whole if name.endswith(("_proj", "_proj.weight"))):
        assert torch.equal(kept[name], whole[name] * (kept[name] != 0))
        assert whole[name].float().norm() > kept[name].float().norm() > 0.8 * whole[name].float().norm()


def test_mxfp4_takes_fp8_activations_but_no_other_scales(written, tmp_path):
    source, expected = written("gpt-oss")
    run_command("pack", source, "-o", tmp_path / "packed", "--quant=w4a8-mxfp4", "--only=*.experts.*")
    assert kinds(tmp_path / "packed") == {("dense", "w4a8-mxfp4")}
    assert_decodes(tmp_path / "packed", tmp_path / "unpacked", expected, "w4a8-mxfp4")
    assert "would round it again" in messages("inspect", source, "--quant=w4a16-nvfp4")
    assert "would round it again" in messages("inspect", written("NVFP4")[0], "--quant=w4a16-mxfp4")


def test_from_pretrained_never_takes_codes_for_weights(written):
    config = nmgen.NmgenConfig(prune="2:4")
    with pytest.raises(nmgen.Error, match=r"is quantised already.*nmgen\.load"):
        transformers.AutoModelForCausalLM.from_pretrained(written("modelopt int8")[0], quantization_config=config)
