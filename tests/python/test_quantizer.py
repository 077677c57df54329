"""nmgen as transformers' quantizer: `from_pretrained`, its arguments, and the libraries that call it."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import nmgen
from nmgen.integrations.transformers import weights
from support import K, assert_near, logits, model_pair, run_command, sparse_names, tiny_model
from test_whole_models import MINILM

PRUNE = nmgen.NmgenConfig(prune="2:4")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A tiny Llama with its tokenizer: dense, and packed in shards."""
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    tiny_model("llama").save_pretrained(folder / "dense", max_shard_size="100KB")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(95))]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder / "dense")
    run_command("pack", folder / "dense", "-o", folder / "packed", "--prune=2:4")
    run_command("unpack", folder / "packed", "-o", folder / "pruned")
    return folder


@pytest.fixture(scope="module")
def pruned(folders):
    return AutoModelForCausalLM.from_pretrained(folders / "pruned")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"prune": "2:4", "quant": "w4a16,group=32"}),
        ("llama", {"prune": {"*": "2:4", "*.mlp.*": "1:4"}, "skip": "*.0.*", "fuse": False}),
        ("llama", {"head": "w4a16,group=32", "only": "lm_head"}),
        ("gpt2", {"prune": "2:4"}),
        ("gpt2", {"prune": "2:4", "head": "w8a8-int8"}),  # It is tied.
        ("bert", {"quant": "w8a8-int8,static", "input_scale": 0.05, "only": "*.dense"}),
        ("t5", {"prune": "2:4", "pattern": "4:8"}),
        ("t5", {"quant": "w8a8-int8"}),  # It keeps `wo` in float32.
        ("nomic_bert", {"prune": "2:4"}),
        ("mixtral", {"prune": "2:4"}),
    ],
)
def test_a_config_gives_the_model_and_the_report_that_sparsify_does(device, name, options, tmp_path):
    (model := tiny_model(name)).save_pretrained(tmp_path)
    where = {"dtype": torch.float16, "device_map": device}
    loaded = type(model).from_pretrained(tmp_path, quantization_config=nmgen.NmgenConfig(**options), **where)
    expected = type(model).from_pretrained(tmp_path, **where)
    assert loaded.hf_quantizer.report == nmgen.sparsify_(expected, **options)
    assert str(loaded) == str(expected)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(loaded), logits(expected))


def test_an_empty_config_finds_the_patterns(folders, pruned):
    model = AutoModelForCausalLM.from_pretrained(folders / "pruned", quantization_config=nmgen.NmgenConfig())
    assert len(sparse_names(model)) == 14
    assert_near(logits(model), logits(pruned))


def test_no_two_layers_are_dense_at_once(folders, monkeypatch):
    seen, compress = [], weights.compress_on_device

    def watched(matrix, *arguments, **options):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(matrix))
        return compress(matrix, *arguments, **options)

    monkeypatch.setattr(weights, "compress_on_device", watched)
    AutoModelForCausalLM.from_pretrained(folders / "dense", quantization_config=PRUNE, dtype=torch.bfloat16)
    assert len(seen) == 14


@pytest.mark.parametrize("source", ["dense", "packed"])
def test_a_device_map_is_made_for_the_packed_size(folders, pruned, source):
    options = {"quantization_config": PRUNE} if source == "dense" else {}
    room = 0.9 * pruned.get_memory_footprint()
    model = AutoModelForCausalLM.from_pretrained(
        folders / source, device_map="auto", max_memory={"cpu": room}, **options
    )
    assert_near(logits(model), logits(pruned))
    with pytest.raises(nmgen.Error, match="cannot be offloaded"):
        AutoModelForCausalLM.from_pretrained(
            folders / source, device_map="auto", max_memory={"cpu": room / 2}, **options
        )


def test_a_model_on_several_devices_is_dispatched_and_fused(folders, pruned, kinds):
    places = {"model": torch.device("cpu"), "lm_head": "cpu"}  # They count as two.
    model = AutoModelForCausalLM.from_pretrained(folders / "packed", device_map=places)
    assert model.hf_device_map == places
    assert_near(logits(model), logits(pruned))
    assert len(kinds) == 8


def test_the_arguments_of_from_pretrained_apply(folders, pruned):
    options = {"attn_implementation": "eager", "dtype": torch.bfloat16, "subfolder": "packed"}
    model, outcome = AutoModelForCausalLM.from_pretrained(folders, output_loading_info=True, **options)
    assert not any(outcome.values())
    for loaded in (model, nmgen.load(folders, **options)):
        assert loaded.config._attn_implementation == "eager"
        assert_near(logits(loaded), logits(pruned), 0.02)
        assert logits(loaded).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [{"dtype": "float16"}, {"torch_dtype": torch.float16}, {"dtype": "auto"}])
def test_load_takes_a_dtype_and_settings_as_from_pretrained_does(folders, dtype):
    model = nmgen.load(folders / "packed", rms_norm_eps=0.5, **dtype)
    assert model.dtype == (torch.float32 if "auto" in dtype.values() else torch.float16)
    expected = AutoModelForCausalLM.from_pretrained(folders / "packed", rms_norm_eps=0.5, **dtype)
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("option", [{"variant": "other"}, {"quantization_config": PRUNE}], ids=min)
def test_load_refuses_an_argument_that_it_would_ignore(folders, option):
    with pytest.raises(nmgen.Error, match=f"takes no {min(option)}"):
        nmgen.load(folders / "packed", **option)


def test_a_head_of_another_size_starts_at_random_only_if_that_is_asked_for(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    classifier.from_config(tiny_model("bert").config).save_pretrained(dense := tmp_path / "dense")
    (first := classifier.from_pretrained(dense, quantization_config=PRUNE)).save_pretrained(packed := tmp_path / "p")
    for load, permission in (
        (partial(classifier.from_pretrained, dense, quantization_config=PRUNE), {"ignore_mismatched_sizes": True}),
        (partial(classifier.from_pretrained, packed), {"ignore_mismatched_sizes": True}),
        (partial(nmgen.load, packed), {"untrained": "classifier"}),
    ):
        model = load(num_labels=5, **permission)
        torch.testing.assert_close(model.bert.state_dict(), first.bert.state_dict(), rtol=0, atol=0)
        assert logits(model).shape == (1, 5)
        assert model.classifier.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.3)
        with pytest.raises(RuntimeError, match=r"mismatched|classifier\.bias of \[2\]"):
            load(num_labels=5)
        with pytest.raises(nmgen.Error, match=r"intermediate\.dense\.weight of"):
            load(intermediate_size=32, **permission)


def test_saving_into_the_models_own_folder_leaves_only_the_new_weights(folders, pruned, tmp_path):
    shutil.copytree(folders / "dense", tmp_path, dirs_exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=PRUNE)
    for size, stale in (("1GB", "model.safetensors.index.json"), ("60KB", "model.safetensors")):
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert not (tmp_path / stale).exists()
        assert_near(logits(model := AutoModelForCausalLM.from_pretrained(tmp_path)), logits(pruned))


def test_a_hub_id_and_a_revision_choose_the_files(folders, pruned, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    for branch, commit, source in (("main", "a" * 40, "dense"), ("sparse", "b" * 40, "packed")):
        (repository / "refs" / branch).write_text(commit)
        (repository / "snapshots" / commit).symlink_to(folders / source)
    hub = {"cache_dir": tmp_path, "local_files_only": True}
    assert not sparse_names(AutoModelForCausalLM.from_pretrained("someone/tiny", **hub))
    for load in (AutoModelForCausalLM.from_pretrained, nmgen.load):
        model = load("someone/tiny", revision="sparse", **hub)
        assert (len(sparse_names(model)), model.name_or_path) == (14, "someone/tiny")
        assert_near(logits(model), logits(pruned))
    with pytest.raises(nmgen.Error, match="someone/other is no folder"):
        nmgen.load("someone/other", **hub)


def test_a_model_from_the_hub_converts_as_it_loads():
    model = transformers.AutoModel.from_pretrained(MINILM, quantization_config=nmgen.NmgenConfig(quant="w8a16-int8"))
    tokens = torch.arange(1000, 1008)[None]
    assert len(sparse_names(model)) == 36
    assert_near(model(tokens).last_hidden_state, transformers.AutoModel.from_pretrained(MINILM)(tokens)[0], 0.05)


OWN_CODE = """
import transformers
class Reversed(transformers.LlamaForCausalLM):
    def forward(self, input_ids):
        return super().forward(input_ids.flip(1))
"""


def test_a_folders_own_code_runs_if_it_is_trusted_and_is_saved_again(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    dense, _ = model_pair(tiny_model("llama"))
    dense.save_pretrained(source := tmp_path / "source")
    (source / "own.py").write_text(OWN_CODE)
    own = {"architectures": ["Reversed"], "auto_map": {"AutoModelForCausalLM": "own.Reversed"}}
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | own))
    expected = dense(torch.arange(3, 11).flip(0)[None]).logits

    nmgen.load(source, trust_remote_code=True).save_pretrained(tmp_path / "saved")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert len(sparse_names(model)) == 14
    assert_near(logits(model), expected)
    with pytest.raises(nmgen.Error, match="auto_map"):
        nmgen.load(source)


def test_a_loaded_model_casts_copies_and_pickles(folders, pruned):
    model = AutoModelForCausalLM.from_pretrained(folders / "packed")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(logits(other.half()), logits(pruned), 0.01)


def test_the_state_dict_of_a_model_that_was_saved_with_other_names_is_not_left_random(tmp_path):
    """transformers would rename its tensors away from the modules, and take them back only by their own keys."""
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    class Renaming(transformers.LlamaForCausalLM):
        pass

    register_checkpoint_conversion_mapping("Renaming", [WeightRenaming("o_proj", "nowhere")], overwrite=True)
    (model := model_pair(tiny_model("llama"))[0]).save_pretrained(tmp_path / "source")
    run_command("pack", tmp_path / "source", "-o", tmp_path / "packed")
    with pytest.raises(nmgen.Error, match=r"no place for .*o_proj.*nmgen\.load"):
        Renaming.from_pretrained(tmp_path / "packed")
    assert_near(logits(nmgen.load(tmp_path / "packed", model_class=Renaming)), logits(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune": "5:4"}, "5:4"),
        ({"prune": 2}, "prune is 2"),
        ({"quant": "w3"}, "w3"),
        ({"quant": "w8a8-int8,static"}, "input_scale"),
    ],
)
def test_a_bad_config_is_refused_at_once(options, message):
    with pytest.raises(nmgen.Error, match=message):
        nmgen.NmgenConfig(**options)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("dense", {"quantization_config": nmgen.NmgenConfig()}, "nothing to convert"),
        ("dense", {"quantization_config": nmgen.NmgenConfig(pattern="2:4")}, r"layers\.0\.mlp\.down_proj.*2:4"),
        ("dense", {"quantization_config": PRUNE, "intermediate_size": 32}, r"down_proj\.weight of \[64, 96\]"),
        ("packed", {"intermediate_size": 32}, r"down_proj\.weight of \[64, 96\]"),
        ("packed", {"vocab_size": 32}, r"lm_head\.weight of \[100, 64\]|mismatched"),
    ],
)
def test_what_cannot_convert_is_an_error_that_names_it(folders, source, options, message):
    with pytest.raises(RuntimeError, match=message):
        AutoModelForCausalLM.from_pretrained(folders / source, **options)


def test_a_packed_file_that_lost_its_metadata_is_not_taken_for_dense(folders, tmp_path):
    nmgen.save(nmgen.load(folders / "packed"), tmp_path)
    tensors = load_file(file := tmp_path / "nmgen-model.safetensors")
    save_file({key: tensors[key].clone() for key in tensors if not key.endswith(("proj.weight", ".pattern"))}, file)
    with pytest.raises(nmgen.Error, match="no packed layer"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_pipeline_opens_a_packed_folder_or_converts_a_dense_one(folders):
    def continuation(source, **options):
        generator = transformers.pipeline("text-generation", str(folders / source), device="cpu", **options)
        assert bool(sparse_names(generator.model)) == (source != "pruned")
        return generator("w1 w2 w3", max_new_tokens=6, do_sample=False)

    expected = continuation("pruned")
    assert continuation("packed") == expected
    assert continuation("dense", model_kwargs={"quantization_config": PRUNE}) == expected


def test_trainer_trains_an_adapter_that_comes_back_on_its_packed_base(device, folders, tmp_path):
    import peft

    tokens = torch.arange(3, 11)

    def trained(source):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folders / source)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        options = {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "use_cpu": device == "cpu", "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path / source, gradient_checkpointing=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8)
        trainer.train()
        trainer.save_model()
        return logits(model.eval())

    expected = trained("pruned")
    assert not torch.allclose(expected.cpu(), logits(nmgen.load(folders / "packed")), atol=1e-3)
    assert_near(trained("packed"), expected, 1e-4)
    for load in (AutoModelForCausalLM.from_pretrained, peft.AutoPeftModelForCausalLM.from_pretrained, nmgen.load):
        model = load(str(tmp_path / "packed"))
        assert len(sparse_names(model)) == 14
        assert_near(logits(model), expected, 1e-4)


def test_trainer_trains_a_new_head_on_a_packed_body(folders, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(folders / "packed", num_labels=3, pad_token_id=0)
    before = model.score.weight.clone()
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": torch.arange(1, 9), "labels": 2}] * 8).train()
    loaded = classifier.from_pretrained(tmp_path / "checkpoint-1")
    assert (len(sparse_names(loaded)), loaded.score.weight.shape) == (14, (3, K))
    assert torch.equal(loaded.score.weight, model.score.weight)
    assert not torch.equal(before, model.score.weight)


def test_an_adapter_does_not_name_a_base_that_was_pruned_as_it_loaded(folders, tmp_path):
    import peft

    model = AutoModelForCausalLM.from_pretrained(folders / "dense", quantization_config=PRUNE)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path, save_embedding_layers=False)
    assert "dense after nmgen" in peft.PeftConfig.from_pretrained(tmp_path).base_model_name_or_path


IMPORTED_FIRST = """
import sys, nmgen
assert "transformers" not in sys.modules
from transformers import AutoModelForCausalLM
assert isinstance(AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.up_proj, nmgen.SparseLinear)
"""


def test_importing_nmgen_registers_it_without_importing_transformers(folders):
    subprocess.run([sys.executable, "-c", IMPORTED_FIRST, folders / "packed"], check=True)
