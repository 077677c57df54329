"""nmgen.load and nmgen.save, with the command and transformers as the judges of the files."""

import copy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import nmgen
from support import assert_near, logits, model_pair, run_command, sparse_names, tiny_model


def packed_by_command(model, folder, *options, **saving):
    model.save_pretrained(folder / "source", **saving)
    run_command("pack", folder / "source", "-o", folder / "packed", "--prune", "2:4", *options)
    return folder / "packed"


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_load_gives_the_pruned_model(device, name, tmp_path):
    model = tiny_model(name)
    loaded = nmgen.load(packed_by_command(model, tmp_path, max_shard_size="100KB"), device=device)
    dense, sparse = model_pair(model)
    assert type(loaded) is type(dense)
    assert sparse_names(loaded) == sparse_names(sparse)
    assert loaded.device.type == device
    assert not any(module.training for module in loaded.modules())
    assert_near(logits(loaded), logits(dense))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_what_save_writes_loads_and_unpacks(name, tmp_path):
    dense, sparse = model_pair(tiny_model(name))
    nmgen.save(sparse, tmp_path / "packed")
    assert torch.equal(logits(nmgen.load(tmp_path / "packed")), logits(sparse))
    run_command("unpack", tmp_path / "packed", "-o", tmp_path / "plain")
    assert_near(logits(type(dense).from_pretrained(tmp_path / "plain")), logits(dense))
    with pytest.raises(OSError, match="no file named"):
        type(dense).from_pretrained(tmp_path / "packed")


@pytest.mark.parametrize("name", ["vit", "mixtral"])
def test_save_uses_a_checkpoints_names_where_the_modules_have_others(name, tmp_path):
    model = tiny_model(name)
    nmgen.sparsify_(sparse := copy.deepcopy(model), prune="2:4")
    nmgen.save(sparse, tmp_path / "saved")
    packed = packed_by_command(model, tmp_path, "--skip=*.experts.*")
    saved, expected = (load_file(folder / "nmgen-model.safetensors") for folder in (tmp_path / "saved", packed))
    assert set(saved) != set(sparse.state_dict()) - {f"{name}.weight.pattern" for name in sparse_names(sparse)}
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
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


def test_a_class_may_leave_a_packed_head_out_but_not_fill_its_blocks_at_random(tmp_path, recwarn):
    import transformers

    packed = packed_by_command(tiny_model("llama"), tmp_path, "--only=*_proj", "--only=lm_head")
    assert len(sparse_names(nmgen.load(packed, model_class=transformers.LlamaForSequenceClassification))) == 14
    assert not [warning for warning in recwarn if "stay dense" in str(warning.message)]
    tiny_model("bert").config.save_pretrained(packed)
    with pytest.raises(nmgen.Error, match=r"BertModel has no place for .* at random"):
        nmgen.load(packed)


def test_the_folder_of_save_pretrained_is_refused_with_the_way_back(tmp_path):
    dense, sparse = model_pair(tiny_model("llama"))
    sparse.save_pretrained(tmp_path)
    with pytest.raises(nmgen.Error, match=r"save_pretrained.*load_state_dict"):
        nmgen.load(tmp_path)
    _, other = model_pair(tiny_model("llama"))
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_near(logits(other), logits(dense))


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


def test_weights_that_transformers_merges_load_dense_with_a_warning(tmp_path):
    model = tiny_model("mixtral")
    packed = packed_by_command(model, tmp_path)
    run_command("unpack", packed, "-o", tmp_path / "plain")
    with pytest.warns(UserWarning, match=r"(?s)stay dense.*experts"):
        loaded = nmgen.load(packed)
    assert len(sparse_names(loaded)) == 8
    assert_near(logits(loaded), logits(type(model).from_pretrained(tmp_path / "plain")))


MEASURE_PEAK = """
import re, sys, nmgen
def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
nmgen.load(sys.argv[1])  # Everything is imported after this.
before = kilobytes("VmRSS")
model = nmgen.load(sys.argv[2])
print(1024 * (kilobytes("VmHWM") - before))
"""


def test_peak_memory_stays_near_the_packed_size(tmp_path):
    small = packed_by_command(tiny_model("llama"), tmp_path / "small")
    model = tiny_model("llama", hidden_size=768, intermediate_size=768, num_hidden_layers=12)
    large = packed_by_command(model, tmp_path / "large")
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, small, large]))
    assert peak < 1.3 * (large / "nmgen-model.safetensors").stat().st_size


def test_bad_folders_are_refused(tmp_path):
    dense, sparse = model_pair(tiny_model("llama"))
    tiny_model("llama").save_pretrained(tmp_path / "plain")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(nmgen.Error, match="no sparse or quantised layer"):
        nmgen.load(tmp_path / "plain")
    with pytest.raises(nmgen.Error, match=r"torch\.bfloat16, and cannot be 'bfloat16'"):
        nmgen.load(tmp_path / "plain", dtype="bfloat16")
    with pytest.raises(nmgen.Error, match="absent"):
        nmgen.load(tmp_path / "absent")
    with pytest.raises(nmgen.Error, match="plain"):
        nmgen.save(sparse, tmp_path / "plain")
    with pytest.raises(nmgen.Error, match="no SparseLinear"):
        nmgen.save(dense, tmp_path / "new")
    assert sorted(tmp_path.rglob("*")) == before
