"""An output head that is quantised on request, from Python and by the command."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import nmgen
from nmgen._models.tuning import kinds_by_device, tune_arguments
from support import assert_near, logits, run_command, sparse_names, tiny_model

HEAD = "w8a16-int8"
MODELS = [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("t5", {})]


def rounded(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scales).nan_to_num().round() * scales


@pytest.mark.parametrize(("name", "changes"), [*MODELS, ("bert", {})])
def test_it_is_quantised_but_not_pruned_and_the_embedding_stays(device, name, changes, tmp_path):
    model = tiny_model(name, **changes).to(device)
    embedding, reference = model.get_input_embeddings().weight.clone(), copy.deepcopy(model)
    nmgen.sparsify_(reference, prune="2:4")
    own = reference.get_output_embeddings()
    own.weight = torch.nn.Parameter(rounded(own.weight.detach()))

    report = nmgen.sparsify_(model, prune="2:4", head=HEAD)
    (head,) = (layer for layer in report.converted.values() if layer.quant != "none")
    assert (head.n, head.pattern, head.quant, head.pruning) == (100, "dense", HEAD, None)
    assert 0 < head.loss < 0.01
    assert not report.converted.keys() & report.skipped.keys()
    assert torch.equal(model.get_input_embeddings().weight, embedding)
    assert_near(logits(model), logits(reference), 1e-3)

    model.save_pretrained(tmp_path)
    for loaded in (nmgen.load(tmp_path, device), type(model).from_pretrained(tmp_path, device_map=device)):
        assert sparse_names(loaded) == sparse_names(model)
        assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(("name", "changes"), MODELS)
def test_packing_it_and_loading_with_it_give_the_same_model(name, changes, tmp_path):
    (model := tiny_model(name, **changes)).save_pretrained(dense := tmp_path / "dense", max_shard_size="100KB")
    run_command("pack", dense, "-o", tmp_path / "without", "--prune=2:4")
    assert "lm_head" in run_command("pack", dense, "-o", tmp_path / "with", "--prune=2:4", f"--head={HEAD}")
    nmgen.sparsify_(model, prune="2:4", head=HEAD)
    for loaded in (
        type(model).from_pretrained(tmp_path / "with"),
        nmgen.load(tmp_path / "with"),
        nmgen.load(tmp_path / "without", head=HEAD),
    ):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert sparse_names(loaded) == sparse_names(model)

    def heads_of(*arguments):
        survey = json.loads(run_command("inspect", "--json", *arguments))
        assert "lm_head" not in [matrix["name"] for matrix in survey["skipped"]]
        return [(own["n"], own["pattern"], own["quant"]) for own in survey["layers"] if own["name"] == "lm_head"]

    assert heads_of(tmp_path / "with") == [(100, "dense", HEAD)]
    for source in (dense, dense / "config.json", tmp_path / "without"):
        assert heads_of(source, f"--head={HEAD}", "--pattern=1:4", "--skip=lm_*") == [(100, "dense", HEAD)]


def test_a_head_that_is_packed_from_the_embedding_finds_a_layer_of_another_name(tmp_path):
    model = transformers.BertLMHeadModel(tiny_model("bert", is_decoder=True).config).eval()
    model.save_pretrained(tmp_path)
    run_command("pack", tmp_path, "-o", packed := tmp_path / "packed", f"--head={HEAD}")
    nmgen.sparsify_(model, head=HEAD)
    for loaded in (nmgen.load(packed), type(model).from_pretrained(packed)):
        assert sparse_names(loaded) == sparse_names(model)
        assert torch.equal(logits(loaded), logits(model))


def test_an_adapter_on_it_loads_and_may_come_first(tmp_path):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))

    first = adapted(copy.deepcopy(model := tiny_model("llama")))
    assert list(nmgen.sparsify_(first, head=HEAD).converted) == ["base_model.model.lm_head.base_layer"]
    nmgen.sparsify_(model, head=HEAD)
    model.save_pretrained(tmp_path / "base")
    (later := adapted(nmgen.load(tmp_path / "base"))).save_pretrained(tmp_path / "adapter")
    later.save_pretrained(tmp_path / "whole", save_embedding_layers=True)
    for loaded in (type(model).from_pretrained(tmp_path / "adapter"), nmgen.load(tmp_path / "whole")):
        assert torch.equal(logits(loaded), logits(first))

    trained = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.raises(nmgen.Error, match="adapter trains its weight"):
        nmgen.sparsify_(peft.get_peft_model(tiny_model("llama"), trained), head=HEAD)


def test_tying_it_again_is_refused_with_advice():
    nmgen.sparsify_(model := tiny_model("llama", tie_word_embeddings=True), head=HEAD)
    with pytest.raises(nmgen.Error, match="resize or tie a model before"):
        model.resize_token_embeddings(model.config.vocab_size)


def test_the_command_compiles_its_kernels(tmp_path):
    (model := tiny_model("llama").half()).save_pretrained(tmp_path)
    nmgen.sparsify_(model, head=HEAD)
    common = ["--batch=1", "--gpu=H100", "--json", "--db", tmp_path / "ahead.db"]
    assert json.loads(run_command("compile", tmp_path, f"--head={HEAD}", *common))["compiled"] > 0
    ((_, *arguments),) = tune_arguments(kinds_by_device(model)[torch.device("cpu")], None, None)
    assert json.loads(run_command("compile", *arguments, *common))["compiled"] == 0


def test_what_cannot_be_done_is_named_and_changes_nothing(tmp_path):
    model = tiny_model("llama")
    for given, head, message in (
        (model, "w8a8-int8,static", "not static"),
        (model, "none", "not 'none'"),
        (model, "w3", "w3"),
        (model.model, HEAD, "LlamaModel has no"),
    ):
        with pytest.raises(nmgen.Error, match=message):
            nmgen.sparsify_(given, prune="2:4", head=head)
    assert not sparse_names(model)
    nmgen.sparsify_(model, head=HEAD)
    with pytest.raises(nmgen.Error, match="cannot quantise lm_head: sparse already"):
        nmgen.sparsify_(model, head="w4a16")
    with pytest.raises(nmgen.Error, match="not static"):
        nmgen.NmgenConfig(head="w8a8-fp8,static")

    transformers.LlamaModel(tiny_model("llama", tie_word_embeddings=True).config).save_pretrained(tmp_path / "base")
    with pytest.raises(AssertionError, match="has no output head"):
        run_command("pack", tmp_path / "base", "-o", tmp_path / "packed", f"--head={HEAD}")


def test_a_head_that_is_the_only_copy_of_the_embedding_is_refused(tmp_path):
    (model := tiny_model("llama", tie_word_embeddings=True)).save_pretrained(tmp_path / "dense")
    tensors = {name: tensor for name, tensor in model.state_dict().items() if "embed_tokens" not in name}
    save_file(tensors, tmp_path / "dense/model.safetensors")
    with pytest.raises(AssertionError, match="may also be the model's embedding"):
        run_command("pack", tmp_path / "dense", "-o", tmp_path / "packed", f"--head={HEAD}")


def test_deepseek_v4s_is_found_in_its_config(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "q_lora_rank": 128, "num_attention_heads": 4, "vocab_size": 1024}
    sizes |= {"o_groups": 2, "o_lora_rank": 64, "compress_ratios": [0], "num_hidden_layers": 1}
    sizes |= {"n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"} | sizes))
    lines = run_command("inspect", tmp_path / "config.json", "--head=w4a16").splitlines()
    assert any(line.startswith("head ") and "w4a16" in line for line in lines)
