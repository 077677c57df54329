"""nmgen.load and nmgen.save, with the command and transformers as the judges of the files."""

import copy
import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import nmgen
from support import assert_near, logits, model_pair, run_command, run_in_new_process, sparse_names, tiny_model


def packed_by_command(model, folder, *options, **saving):
    model.save_pretrained(folder / "source", **saving)
    run_command("pack", folder / "source", "-o", folder / "packed", "--prune", "2:4", *options)
    return folder / "packed"


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_load_and_from_pretrained_give_the_pruned_model(device, name, tmp_path):
    model = tiny_model(name)
    packed = packed_by_command(model, tmp_path, max_shard_size="100KB")
    dense, sparse = model_pair(model)
    for loaded in (nmgen.load(packed, device=device), type(model).from_pretrained(packed, device_map=device)):
        assert type(loaded) is type(dense)
        assert sparse_names(loaded) == sparse_names(sparse)
        assert {tensor.device.type for tensor in (*loaded.parameters(), *loaded.buffers())} == {device}
        assert not any(module.training for module in loaded.modules())
        assert_near(logits(loaded), logits(dense))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_what_save_writes_loads_and_unpacks(name, tmp_path):
    dense, sparse = model_pair(tiny_model(name))
    nmgen.save(sparse, tmp_path / "packed")
    assert torch.equal(logits(nmgen.load(tmp_path / "packed")), logits(sparse))
    run_command("unpack", tmp_path / "packed", "-o", tmp_path / "plain")
    assert_near(logits(type(dense).from_pretrained(tmp_path / "plain")), logits(dense))
    assert torch.equal(logits(type(dense).from_pretrained(tmp_path / "packed")), logits(sparse))


@pytest.mark.parametrize("name", ["vit", "mixtral"])
def test_save_uses_a_checkpoints_names_where_the_modules_have_others(name, tmp_path):
    model = tiny_model(name)
    nmgen.sparsify_(sparse := copy.deepcopy(model), prune="2:4")
    nmgen.save(sparse, tmp_path / "saved")
    packed = packed_by_command(model, tmp_path)
    saved, expected = (load_file(folder / "nmgen-model.safetensors") for folder in (tmp_path / "saved", packed))
    assert set(saved) != set(sparse.state_dict())
    assert len(saved) == len(expected) + 2 * len(sparse_names(sparse))  # Each has two labels.
    torch.testing.assert_close({key: saved[key] for key in expected}, expected, rtol=0, atol=0)
    assert sparse_names(nmgen.load(tmp_path / "saved")) == sparse_names(sparse)


@pytest.mark.parametrize("skip", [(), "*.k_proj"])
def test_save_keeps_apart_the_sparse_layers_that_a_checkpoint_would_join(skip, tmp_path):
    _, sparse = model_pair(tiny_model("nomic_bert"), skip=skip)
    nmgen.save(sparse, tmp_path / "saved")
    loaded = nmgen.load(tmp_path / "saved")
    assert sparse_names(loaded) == sparse_names(sparse)
    assert torch.equal(logits(loaded), logits(sparse))


def test_a_compiled_model_saves_as_the_plain_one_for_anyone_to_read(tmp_path):
    dense, sparse = model_pair(tiny_model("llama"))
    sparse.model.layers[0] = torch.compile(sparse.model.layers[0])
    nmgen.save(torch.compile(sparse), tmp_path / "saved")
    assert_near(logits(nmgen.load(tmp_path / "saved")), logits(dense))
    assert len({file.stat().st_mode for file in (tmp_path / "saved").iterdir()}) == 1


def test_a_model_with_adapters_is_not_saved(tmp_path):
    import peft

    _, sparse = model_pair(tiny_model("llama"))
    adapted = peft.get_peft_model(sparse, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(nmgen.Error, match="for a PeftModel"):
        nmgen.save(adapted, tmp_path / "saved")
    with pytest.raises(nmgen.Error, match=r"has no model\.layers\.0\.self_attn\.q_proj\.base_layer\.weight"):
        nmgen.save(sparse, tmp_path / "saved")
    assert not any(tmp_path.iterdir())
    nmgen.save(adapted.unload(), tmp_path / "saved")
    assert_near(logits(nmgen.load(tmp_path / "saved")), logits(sparse))


def test_a_class_may_leave_a_packed_head_out_but_fills_at_random_only_what_is_named(tmp_path, recwarn):
    import transformers

    packed = packed_by_command(tiny_model("llama"), tmp_path, "--only=*_proj", "--only=lm_head")
    classifier = transformers.LlamaForSequenceClassification
    with pytest.raises(nmgen.Error, match=r"lacks score\.weight, .* `untrained`"):
        nmgen.load(packed, model_class=classifier)
    assert len(sparse_names(nmgen.load(packed, model_class=classifier, untrained="score"))) == 14
    assert not [warning for warning in recwarn if "stay dense" in str(warning.message)]
    tiny_model("bert").config.save_pretrained(packed)
    with pytest.raises(nmgen.Error, match="BertModel would fill at random"):
        nmgen.load(packed)


def test_a_body_whose_checkpoint_has_no_pooler_loads_without_one(tmp_path):
    import transformers

    body = nmgen.load(packed_by_command(tiny_model("bert"), tmp_path), model_class=transformers.AutoModel)
    nmgen.save(body, tmp_path / "saved")
    assert body.pooler is None
    assert nmgen.load(tmp_path / "saved").pooler is None


def pruned_source(model, folder):
    model_pair(model)[0].save_pretrained(folder)
    return folder


def change_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("llama", "model.norm.weight"),
        ("llama", "lm_head.weight"),
        ("gpt2", "transformer.h.0.attn.c_attn.bias"),
        ("gpt2", "transformer.wte.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w3.weight"),
    ],
)
def test_a_missing_tensor_is_named(name, key, tmp_path):
    file = pruned_source(tiny_model(name), tmp_path) / "model.safetensors"
    save_file({other: tensor.clone() for other, tensor in load_file(file).items() if other != key}, file)
    with pytest.raises(nmgen.Error, match=f"lacks .*{key}"):
        nmgen.load(tmp_path)


def test_a_missing_tensor_is_named_even_if_its_class_excuses_it(tmp_path):
    import transformers

    class Lenient(transformers.LlamaForCausalLM):
        _keys_to_ignore_on_load_missing = ("lm_head.weight",)

    with pytest.raises(nmgen.Error, match=r"lacks lm_head\.weight"):
        nmgen.load(pruned_source(tiny_model("llama").model, tmp_path), model_class=Lenient)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"intermediate_size": 32}, r"down_proj\.weight of \[64, 96\], but its config\.json makes that \[64, 32\]"),
        ({"architectures": None, "model_type": "novel"}, r"config\.json.*novel"),
        ({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, r"auto_map.*own\.Own.*model_class"),
    ],
)
def test_a_config_that_does_not_describe_the_model_is_refused(settings, message, tmp_path):
    change_config(pruned_source(tiny_model("llama"), tmp_path), **settings)
    with pytest.raises(nmgen.Error, match=message):
        nmgen.load(tmp_path)


def test_load_says_when_it_builds_transformers_class_and_not_the_folders(tmp_path):
    model = tiny_model("llama")
    change_config(pruned_source(model, tmp_path), auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    with pytest.warns(UserWarning, match="auto_map"):
        assert_near(logits(nmgen.load(tmp_path)), logits(model))


def test_a_conversion_that_keeps_a_weights_name_is_applied_once(tmp_path):
    import transformers
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    class Transposing(transformers.LlamaForCausalLM):
        pass

    converter = WeightConverter("q_proj.weight", "q_proj.weight", operations=[Transpose(0, 1)])
    register_checkpoint_conversion_mapping("Transposing", [converter], overwrite=True)
    source = pruned_source(tiny_model("llama"), tmp_path / "source")
    with pytest.warns(UserWarning, match=r"(?s)stay dense.*q_proj"):
        model = nmgen.load(source, model_class=Transposing)
    assert_near(logits(model), logits(Transposing.from_pretrained(source)))

    nmgen.sparsify_(model, prune="2:4")
    with pytest.raises(nmgen.Error, match=r"would reorder .*q_proj"):
        nmgen.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "saved")
    assert_near(logits(nmgen.load(tmp_path / "saved", model_class=Transposing)), logits(model))
    assert_near(logits(Transposing.from_pretrained(tmp_path / "saved")), logits(model))


def test_a_layer_that_its_class_keeps_in_fp32_is_sparse_and_not_rounded(tmp_path):
    model = tiny_model("t5")
    loaded = nmgen.load(pruned_source(model, tmp_path), dtype=torch.float16)
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    assert name in sparse_names(loaded)
    assert torch.equal(loaded.get_submodule(name).weight, model.get_submodule(name).weight)
    assert loaded.dtype == torch.float16


def test_a_packed_embedding_and_head_are_tied_only_if_equal(tmp_path):
    model = tiny_model("llama")
    model.config.tie_word_embeddings = True
    packed = packed_by_command(model, tmp_path, "--only=*embed_tokens", "--only=lm_head")
    run_command("unpack", packed, "-o", tmp_path / "plain")
    with pytest.warns(UserWarning, match=r"(?s)stay dense.*embed_tokens"), torch.inference_mode():
        assert_near(logits(nmgen.load(packed)), logits(type(model).from_pretrained(tmp_path / "plain")))


def test_a_layer_that_its_parent_also_keeps_in_a_list_stays_dense(tmp_path):
    import transformers

    class Listing(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.projections = [self.model.layers[0].mlp.down_proj]

    with pytest.warns(UserWarning, match=r"(?s)stay dense.*0\.mlp\.down_proj"):
        model = nmgen.load(pruned_source(tiny_model("llama"), tmp_path), model_class=Listing)
    assert model.projections == [model.model.layers[0].mlp.down_proj]


def test_a_model_knows_its_folder_and_an_old_configs_generation_settings(tmp_path):
    change_config(pruned_source(tiny_model("llama"), tmp_path), num_beams=3)
    (tmp_path / "generation_config.json").unlink()
    model = nmgen.load(tmp_path)
    assert model.generation_config.num_beams == 3
    assert {model.name_or_path, model.model.name_or_path, model.config.name_or_path} == {str(tmp_path)}


@pytest.mark.parametrize("model_type", ["vision-encoder-decoder", "qwen3_vl_moe", "nomic_bert", "mamba"])
def test_an_architecture_comes_back_the_same_from_every_trip(model_type):
    script = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_architectures.py"))
    expected = dict.fromkeys(script["TRIPS"], (script["SAME"], "")) | {"fp16": (script["SAME_PARAMETERS"], "")}
    assert script["check"](model_type) == expected


def test_save_from_a_device_keeps_the_generation_config(device, tmp_path):
    dense, sparse = model_pair(tiny_model("llama").to(device))
    sparse.generation_config.max_new_tokens = 7
    nmgen.save(sparse, tmp_path / "packed")
    loaded = nmgen.load(tmp_path / "packed")
    assert loaded.generation_config.max_new_tokens == 7
    assert_near(logits(loaded), logits(dense))


def test_load_takes_a_device_map(device, tmp_path):
    model = tiny_model("llama")
    packed = packed_by_command(model, tmp_path)
    expected = logits(model_pair(model)[0])
    place = 0 if device == "cuda" else "cpu"
    for device_map in ("auto", device, {"model": place, "lm_head": place}):
        assert_near(logits(nmgen.load(packed, device_map=device_map)), expected)
    with pytest.raises(nmgen.Error, match="cannot be offloaded"):
        nmgen.load(packed, device_map={"model": "disk", "lm_head": place})


def test_load_takes_a_dtype_and_a_class(tmp_path):
    import transformers

    packed = packed_by_command(tiny_model("llama"), tmp_path, "--dtype", "bf16")
    assert logits(nmgen.load(packed)).dtype == torch.bfloat16
    body = nmgen.load(packed, dtype=torch.float16, model_class=transformers.AutoModel)
    assert type(body) is transformers.LlamaModel
    assert body.layers[0].mlp.up_proj.weight.dtype == torch.float16
    assert len(sparse_names(body)) == 14


MEASURE_PEAK = """
import re, nmgen
def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
nmgen.load(small)  # Everything is imported after this.
before = kilobytes("VmRSS")
model = nmgen.load(large)
peak = 1024 * (kilobytes("VmHWM") - before)
assert peak < limit, (peak, limit)
"""


def test_peak_memory_stays_near_the_packed_size(tmp_path):
    small = packed_by_command(tiny_model("llama"), tmp_path / "small")
    model = tiny_model("llama", hidden_size=768, intermediate_size=768, num_hidden_layers=12)
    large = packed_by_command(model, tmp_path / "large")
    limit = 1.3 * (large / "nmgen-model.safetensors").stat().st_size
    run_in_new_process(MEASURE_PEAK, small=small, large=large, limit=limit)


def test_bad_folders_are_refused(tmp_path):
    dense, sparse = model_pair(tiny_model("llama"))
    tiny_model("llama").save_pretrained(tmp_path / "plain")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(nmgen.Error, match="no sparse or quantised layer"):
        nmgen.load(tmp_path / "plain")
    with pytest.raises(nmgen.Error, match=r"torch\.bfloat16, and cannot be 'bf16'"):
        nmgen.load(tmp_path / "plain", dtype="bf16")
    with pytest.raises(nmgen.Error, match="absent"):
        nmgen.load(tmp_path / "absent")
    with pytest.raises(nmgen.Error, match="plain"):
        nmgen.save(sparse, tmp_path / "plain")
    with pytest.raises(nmgen.Error, match="no SparseLinear"):
        nmgen.save(dense, tmp_path / "new")
    assert sorted(tmp_path.rglob("*")) == before
