"""PEFT, before and after converting."""

import copy

import peft
import pytest
import torch

import nmgen
from support import assert_near, model_pair, sparse_names, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fan_in_fan_out", "ignore:Unsupported layer type")

SOME = ["q_proj", "v_proj", "up_proj"]
CASES = {
    "lora": ("llama", peft.LoraConfig(target_modules=SOME)),
    "dora": ("llama", peft.LoraConfig(target_modules="all-linear", use_dora=True)),
    "dora on Conv1D": ("gpt2", peft.LoraConfig(target_modules=["c_attn", "c_proj"], use_dora=True)),
    "adalora": ("gpt2", peft.AdaLoraConfig(target_modules=["c_attn"], total_step=1)),
    "ia3": ("llama", peft.IA3Config(target_modules=[*SOME, "down_proj"], feedforward_modules=["up_proj", "down_proj"])),
    "loha": ("llama", peft.LoHaConfig(target_modules=SOME)),
    "modules_to_save": ("llama", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["k_proj", "mlp"])),
    "modules_to_save on Conv1D": ("gpt2", peft.LoraConfig(target_modules=["c_attn"], modules_to_save=["c_fc"])),
    "LN tuning": ("llama", peft.LNTuningConfig(target_modules=["input_layernorm", "k_proj", "mlp"])),
    "LN tuning on Conv1D": ("gpt2", peft.LNTuningConfig(target_modules=["c_fc"])),
    "p-tuning": ("llama", peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)),
}
each_case = pytest.mark.parametrize(("name", "config"), CASES.values(), ids=CASES)


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def adapted(model, config):
    """Its adapters have an effect, as trained ones do."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    for _, parameter in sorted(trainable(model).items()):
        parameter.add_(0.05 * torch.randn(parameter.shape).to(parameter))
    return model


def assert_same_training(dense, sparse, device):
    tokens = torch.arange(3, 11, device=device)[None]
    outcomes = []
    for model in (dense, sparse):
        logits = model(input_ids=tokens).logits
        logits.square().sum().backward()
        gradients = [parameter.grad.flatten() for _, parameter in sorted(trainable(model).items())]
        outcomes.append((logits, torch.cat(gradients)))
    for expected, found in zip(*outcomes, strict=True):
        assert_near(found, expected, 1e-4)


@each_case
def test_converting_leaves_the_adapters_as_they_were(device, name, config):
    dense, sparse = model_pair(adapted(tiny_model(name).to(device), config))
    torch.testing.assert_close(trainable(sparse), trainable(dense), rtol=0, atol=0)
    plain = {layer.removeprefix("base_model.").removeprefix("model.") for layer in sparse_names(sparse)}
    expected = nmgen.sparsify_(tiny_model(name), prune="2:4").converted
    copied = getattr(config, "target_modules" if config.peft_type == "LN_TUNING" else "modules_to_save", None) or []
    assert len(plain) == sum(not set(layer.split(".")) & set(copied) for layer in expected)
    assert_same_training(dense, sparse, device)


@each_case
def test_adapters_on_a_converted_model_train_as_on_a_dense_one(device, name, config):
    dense, sparse = (adapted(model, config) for model in model_pair(tiny_model(name).to(device)))
    assert_same_training(dense, sparse, device)


@pytest.mark.parametrize("case", ["lora", "dora"])
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_members_with_lora_still_share_their_product(kinds, case, compiled):
    dense, sparse = (adapted(model, CASES[case][1]) for model in model_pair(tiny_model("llama", num_hidden_layers=1)))
    if compiled:
        sparse.compile(fullgraph=True, backend="aot_eager")
    tokens = torch.arange(3, 11)[None]
    assert_near(sparse(input_ids=tokens).logits, dense(input_ids=tokens).logits)
    assert len(kinds) == 4


def test_rules_and_globs_know_a_wrapped_layer_by_its_own_name_too():
    model = adapted(tiny_model("bert"), peft.LoraConfig(target_modules=["query", "value", "transform.dense"]))
    block = "base_model.model.bert.encoder.layer.0.attention.self"
    only = ["bert.*.0.*.query", "*.0.*.key", "*.value.base_layer", "*.lora_A.*"]
    report = nmgen.sparsify_(model, prune={"*": "2:4", "*.query": "1:4"}, only=only, skip="*.1.*.value")
    assert {name: layer.pattern for name, layer in report.converted.items()} == {
        f"{block}.query.base_layer": "1:4",
        f"{block}.key": "2:4",
        f"{block}.value.base_layer": "2:4",
    }
    assert report.skipped[f"{block}.query.lora_A.default"] == "part of a PEFT adapter"
    assert report.skipped["base_model.model.cls.predictions.transform.dense.base_layer"] == "an output head"


def test_a_layer_whose_weight_an_adapter_replaces_stays_dense():
    config = peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"])
    dense, sparse = model_pair(adapted(tiny_model("llama"), config))
    assert not any("q_proj" in name for name in sparse_names(sparse))
    assert_same_training(dense, sparse, "cpu")
