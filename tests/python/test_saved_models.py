"""However other libraries save a converted model, it comes back the same, or nothing is written."""

import copy
import io
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import nmgen
from support import K, assert_near, logits, model_pair, run_command, run_in_new_process, sparse_names, tiny_model


def converted(name="llama", dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    model = tiny_model(name).to(dtype)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    nmgen.sparsify_(model, **{"prune": "2:4"} | options)
    return model


def assert_comes_back(folder, model, **options):
    for loaded in (nmgen.load(folder), type(model).from_pretrained(folder, **options)):
        assert sparse_names(loaded) == sparse_names(model)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def assert_tensors_refuse_a_dense_model(folder, model):
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(folder, config=model.config)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"permute": True}),
        ("gpt2", {"quant": "w4a16,group=32"}),
        ("bert", {"quant": "w8a8-fp8", "prune": None}),
        ("t5", {}),
        ("mixtral", {}),
        ("nomic_bert", {"skip": "*.k_proj"}),
    ],
)
def test_save_pretrained_writes_a_packed_model(device, name, options, tmp_path):
    model = converted(name, torch.bfloat16, **options).to(device)
    model.save_pretrained(packed := tmp_path / "packed", max_shard_size="5KB")
    assert_comes_back(packed, model.cpu())
    run_command("unpack", packed, "-o", tmp_path / "plain")
    plain, report = type(model).from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert not any(report.values())
    for name in sparse_names(model):
        weight = plain.get_submodule(name).weight
        assert torch.equal(
            weight.t() if model.config.model_type == "gpt2" else weight, model.get_submodule(name).weight
        )
    assert_tensors_refuse_a_dense_model(packed, model)


WITHOUT_NMGEN = """
import sys, pytest, transformers
for folder in folders:
    with pytest.raises((OSError, ValueError), match="no file named|import nmgen"):
        transformers.LlamaForCausalLM.from_pretrained(folder, ignore_mismatched_sizes=True)
assert "nmgen" not in sys.modules
import nmgen
for folder in folders:
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    assert isinstance(model.model.layers[0].mlp.up_proj, nmgen.SparseLinear)
"""


def test_from_pretrained_fails_until_nmgen_is_imported(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "dense")
    folders = [tmp_path / name for name in ("command", "save", "save_pretrained")]
    run_command("pack", tmp_path / "dense", "-o", folders[0], "--prune=2:4")
    nmgen.save(converted(), folders[1])
    converted().save_pretrained(folders[2])
    run_in_new_process(WITHOUT_NMGEN, folders=folders)


def test_a_model_that_was_put_together_by_hand_comes_back(tmp_path):
    model = tiny_model("gpt2")
    model.transformer.h[0].attn.c_proj = nmgen.SparseLinear.from_linear(nn.Linear(K, K), prune="2:4")
    torch.save(model, file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()), weights_only=False).save_pretrained(tmp_path / "pretrained")
    nmgen.save(model, tmp_path / "saved")
    for folder in tmp_path.iterdir():
        assert torch.equal(logits(nmgen.load(folder)), logits(model))


def test_compiled_blocks_come_back_as_plain_ones(tmp_path):
    expected = logits(model := converted())
    model.model.layers = nn.ModuleList(map(torch.compile, model.model.layers))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(nmgen.load(tmp_path)), expected)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), expected)
    assert_tensors_refuse_a_dense_model(tmp_path, model)


def test_shards_take_the_place_of_an_earlier_models_file_and_a_variant_loads(tmp_path):
    converted(seed=1).save_pretrained(tmp_path / "shards")
    (model := converted()).save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    model.save_pretrained(tmp_path / "variant", variant="sparse")
    assert_comes_back(tmp_path / "shards", model)
    assert_comes_back(tmp_path / "variant", model, variant="sparse")


def test_a_variant_leaves_the_folders_dense_model_as_it_is(tmp_path):
    (dense := tiny_model("llama")).save_pretrained(tmp_path)
    (model := converted(seed=1)).save_pretrained(tmp_path, variant="sparse")
    assert torch.equal(logits(type(dense).from_pretrained(tmp_path)), logits(dense))
    loaded = type(dense).from_pretrained(tmp_path, variant="sparse", quantization_config=nmgen.NmgenConfig())
    assert torch.equal(logits(loaded), logits(model))


def test_save_pretrained_writes_the_state_dict_that_it_is_given(tmp_path):
    other = converted(seed=1)
    converted().save_pretrained(tmp_path / "first")
    type(other).from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second", state_dict=other.state_dict())
    assert_comes_back(tmp_path / "second", other)


def test_save_pretrained_pushes_the_whole_folder(tmp_path, monkeypatch):
    def upload(self, folder, repo_id, *_, **options):
        shutil.copytree(folder, tmp_path / repo_id)

    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda _, name, **options: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(transformers.utils.hub, "create_and_tag_model_card", lambda *_, **options: Mock())
    monkeypatch.setattr(transformers.PreTrainedModel, "_upload_modified_files", upload)
    (model := converted()).save_pretrained(tmp_path / "local", push_to_hub=True, repo_id="pushed")
    assert_comes_back(tmp_path / "pushed", model)
    assert (tmp_path / "pushed/config.json").read_text() == (tmp_path / "local/config.json").read_text()


each_writer = pytest.mark.parametrize(
    "write", [nmgen.save, lambda model, path: model.save_pretrained(path)], ids=["save", "save_pretrained"]
)


@each_writer
def test_what_is_tied_or_untied_by_hand_comes_back(write, tmp_path):
    tied, untied = converted("llama"), converted("gpt2")
    tied.lm_head.weight = tied.model.embed_tokens.weight
    tied.model.norm.weight = tied.model.layers[0].input_layernorm.weight
    untied.lm_head.weight = nn.Parameter(untied.lm_head.weight * 2)
    sparse_head = converted("gpt2", only="lm_head")
    for index, model in enumerate((tied, untied, sparse_head)):
        write(model, tmp_path / str(index))
        assert_comes_back(tmp_path / str(index), model)


def fused_gelu():
    return nmgen.SparseLinear(K, 100, bias=False, activation="gelu")


@each_writer
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.add_module("value_head", nn.Linear(K, 1)), r"has no value_head\.weight"),
        (lambda model: model.add_module("lm_head", nn.Linear(K, 5, bias=False)), r"lm_head\.weight is \[5, 64\]"),
        (lambda model: model.add_module("lm_head", fused_gelu()), "lm_head applies gelu"),
        (lambda model: model.model.layers.pop(1), r"lacks model\.layers\.1\."),
    ],
)
def test_a_model_that_its_config_does_not_describe_is_not_written(write, change, message, tmp_path):
    change(model := converted())
    with pytest.raises(nmgen.Error, match=message):
        write(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_saving_into_a_packed_folder_leaves_a_packed_folder_of_the_new_model(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "dense", max_shard_size="100KB")
    run_command("pack", tmp_path / "dense", "-o", packed := tmp_path / "packed", "--prune=2:4")
    model = nmgen.load(packed)
    nn.init.normal_(model.model.norm.weight)
    model.save_pretrained(packed)
    assert {file.name for file in packed.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    assert_comes_back(packed, model)
    run_command("unpack", packed, "-o", tmp_path / "plain")
    assert_near(logits(type(model).from_pretrained(tmp_path / "plain")), logits(model))


def test_a_saved_state_dict_that_is_damaged_is_refused(tmp_path):
    converted().save_pretrained(tmp_path)
    state = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.0.mlp.up_proj.weight"
    for entry in ("", ".pattern", ".positions", ".values"):
        save_file({key: state[key] for key in state if key != name + entry}, tmp_path / "model.safetensors")
        with pytest.raises(nmgen.Error, match=name):
            nmgen.load(tmp_path)


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_trainer_resumes_from_its_checkpoint_and_saves_the_model(name, tmp_path):
    sample = {"input_ids": torch.arange(8), "labels": torch.arange(8)}
    if name == "vit":  # Its modules' names are not its checkpoints'.
        sample = {"pixel_values": torch.randn(3, 8, 8), "labels": 1}

    def trained(seed, resume=None):
        torch.manual_seed(seed)
        model = tiny_model(name)
        model = transformers.ViTForImageClassification(model.config) if name == "vit" else model
        nmgen.sparsify_(model, prune="2:4")
        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path / str(seed), **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=[sample] * 16)
        trainer.train(resume)
        trainer.save_model()
        return model

    whole = trained(seed=0)
    trained(seed=1, resume=str(tmp_path / "0/checkpoint-1"))
    for folder in ("0", "0/checkpoint-2", "1"):
        assert_comes_back(tmp_path / folder, whole)


@pytest.mark.parametrize("options", [{}, {"quant": "w8a16-int8", "prune": None}])
def test_accelerate_saves_every_fused_bias_and_loads_it(options, tmp_path):
    import accelerate

    model, accelerator = converted("bert", torch.bfloat16, **options), accelerate.Accelerator(cpu=True)
    accelerator.save_model(model, tmp_path / "model", max_shard_size="20KB")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "model")
    assert_comes_back(tmp_path / "model", model, quantization_config=nmgen.NmgenConfig())

    other = converted("bert", torch.bfloat16, seed=1, **options)
    accelerate.load_checkpoint_in_model(other, tmp_path / "model")
    assert torch.equal(logits(other), logits(model))

    accelerator.prepare(model)
    accelerator.save_state(tmp_path / "state")
    model.load_state_dict(converted("bert", torch.bfloat16, seed=2, **options).state_dict())
    accelerator.load_state(tmp_path / "state")
    assert torch.equal(logits(model), logits(other))


def test_sentence_transformers_converts_saves_and_loads(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    transformers.BertModel(tiny_model("bert").config).save_pretrained(source := tmp_path / "source")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "sparse"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(source)
    encoder = SentenceTransformer(str(source), device="cpu")
    encoder.append(Dense(K, 32))
    nmgen.sparsify_(encoder, prune="2:4")
    encoder.save(str(tmp_path / "out"), create_model_card=False)
    other = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert sparse_names(other) == sparse_names(encoder)
    assert torch.equal(*(model.encode("sparse", convert_to_tensor=True) for model in (other, encoder)))

    options = {"quantization_config": nmgen.NmgenConfig(prune="2:4")}
    direct = SentenceTransformer(str(source), device="cpu", model_kwargs=options)
    direct.append(encoder[2])
    assert torch.equal(*(model.encode("sparse", convert_to_tensor=True) for model in (direct, encoder)))


@pytest.mark.parametrize(
    ("name", "place", "options"),
    [
        ("llama", "adapter", {}),
        ("gpt2", "packed", {"use_dora": True}),
        ("llama", "packed", {"modules_to_save": ["lm_head"]}),
        ("gpt2", "adapter", {"trainable_token_indices": [3, 4]}),
    ],
)
def test_an_adapter_comes_back_on_its_base_from_beside_it_or_apart(name, place, options, tmp_path):
    import peft

    nmgen.save(converted(name), tmp_path / "packed")
    lora = peft.LoraConfig(target_modules=["v_proj", "up_proj", "c_proj"], **options)
    adapted = peft.get_peft_model(nmgen.load(tmp_path / "packed"), lora)
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(tmp_path / place)
    assert_near(logits(nmgen.load(tmp_path / place)), logits(adapted))

    file = tmp_path / place / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if "lora_A" not in key}, file)
    with pytest.raises(nmgen.Error, match=r"adapter_model.* lacks .*lora_A"):
        nmgen.load(tmp_path / place)


@pytest.mark.parametrize("options", [{"prune": "2:4"}, {"quant": "w4a16,group=32"}])
@pytest.mark.parametrize("way", ["converted first", "wrapped first", "add_adapter"])
def test_an_adapter_does_not_load_on_what_its_base_was_before_converting(way, options, tmp_path):
    import peft

    tiny_model("llama").save_pretrained(tmp_path / "dense")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    base, lora = copy.deepcopy(model), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    nmgen.sparsify_(base, **options)
    if way == "wrapped first":
        nmgen.sparsify_(model := peft.get_peft_model(model, lora), **options)
    elif way == "converted first":
        model = peft.get_peft_model(copy.deepcopy(base), lora)
    else:
        (model := copy.deepcopy(base)).add_adapter(lora)
    model.save_pretrained(adapter := tmp_path / "adapter")
    for load in (nmgen.load, peft.AutoPeftModelForCausalLM.from_pretrained, transformers.AutoModel.from_pretrained):
        with pytest.raises((nmgen.Error, OSError, ValueError), match=r"dense after nmgen\.sparsify_"):
            load(str(adapter))
    assert_near(logits(peft.PeftModel.from_pretrained(base, adapter)), logits(model))


def test_an_adapter_keeps_the_name_of_a_base_that_converting_left_the_same(tmp_path):
    import peft

    model_pair(tiny_model("llama"))[0].save_pretrained(tmp_path / "pruned")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pruned")
    nmgen.sparsify_(model, prune="2:4")
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert_near(logits(nmgen.load(tmp_path / "adapter")), logits(model))


def test_an_adapter_brings_its_head_and_is_refused_by_a_class_with_no_place_for_it(tmp_path):
    import peft

    nmgen.save(converted(), tmp_path / "packed")
    classifier = transformers.AutoModelForSequenceClassification
    base = nmgen.load(tmp_path / "packed", model_class=classifier, untrained="score")
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    assert_near(logits(nmgen.load(tmp_path / "adapter", model_class=classifier)), logits(adapted))
    with pytest.raises(nmgen.Error, match=r"has score\.weight, which LlamaForCausalLM lacks"):
        nmgen.load(tmp_path / "adapter")
