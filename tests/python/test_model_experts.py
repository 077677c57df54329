"""Mixtures of experts in checkpoints and in transformers, which is the judge."""

import copy
import json
import pickle
import warnings
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import foreign_checkpoints as foreign
import nmgen
from nmgen._models.experts import model_experts
from nmgen._models.tuning import kinds_by_device, planned_kinds, tune_arguments
from support import assert_near, logits, messages, model_pair, run_command

HIDDEN, WIDTH, EXPERTS = 64, 96, 4
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
MIXTURES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS},
    "deepseek_v3": LATENT | {"n_routed_experts": EXPERTS, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 32},
    "llama4_text": {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 1,
        "head_dim": 32,
        "intermediate_size_mlp": 32,
    },
    "nemotron_h": {"n_routed_experts": EXPERTS, "layers_block_type": ["attention", "moe"], "n_group": 1},
    "granitemoe": {"num_local_experts": EXPERTS},
}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
each_mixture = pytest.mark.parametrize("name", MIXTURES)
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def mixture(name, hidden=HIDDEN, width=WIDTH, **changes):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "moe_intermediate_size": width, "vocab_size": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= {"moe_shared_expert_intermediate_size": 32} if name == "nemotron_h" else {"num_hidden_layers": 1}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(name, **sizes | tokens | MIXTURES.get(name, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, parameter in model.named_parameters():
        if ".experts." in key:  # They outweigh the rest, and reach gpt-oss's limit.
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def experts_of(model):
    (layer,) = model_experts(model)
    return layer


def packed(model, folder, *options, **saving):
    model.save_pretrained(folder / "dense", **saving)
    run_command("pack", folder / "dense", "-o", folder / "packed", *options)
    return folder / "packed"


def unpacked(folder):
    run_command("unpack", folder, "-o", plain := folder.with_name("plain"))
    return plain


@each_mixture
def test_sparsify_converts_experts_and_leaves_the_router(name, device):
    dense, sparse = model_pair(mixture(name).to(device))
    assert experts_of(sparse).down.info.pattern == "2:4"
    assert not any(parameter.dim() == 3 for key, parameter in sparse.named_parameters() if "experts" in key)
    assert_near(logits(sparse), logits(dense))
    assert torch.equal(logits(pickle.loads(pickle.dumps(sparse))), logits(sparse))


@each_mixture
def test_a_state_dict_whose_experts_are_dense_loads_whole(name):
    stored, model = mixture(name), mixture(name)
    nmgen.sparsify_(stored, prune="2:4", skip="*.experts.*")
    nmgen.sparsify_(model, prune="2:4")
    model.load_state_dict(state := stored.state_dict())
    assert state.keys() == stored.state_dict().keys()
    assert experts_of(model).down.info.pattern == "dense"
    assert_near(logits(model), logits(stored))


def test_a_state_dict_and_gradients_pass_through_experts():
    dense, sparse = model_pair(mixture("gpt_oss"))
    _, other = model_pair(mixture("gpt_oss"))
    other.load_state_dict(sparse.state_dict())
    tokens = torch.arange(3, 11)[None]
    for model in (dense, other):
        model(tokens, labels=tokens, output_router_logits=True).loss.backward()  # With the auxiliary loss.
    for key in ("embed_tokens.weight", "layers.0.mlp.router.weight", "layers.0.mlp.experts.gate_up_proj_bias"):
        assert_near(*(model.model.get_parameter(key).grad for model in (other, dense)), 1e-4)


def test_nmgen_is_the_experts_implementation_once_no_expert_is_dense(tmp_path):
    model = mixture("mixtral", num_hidden_layers=2)
    folder = packed(model, tmp_path, "--prune=2:4")
    model.set_experts_implementation("eager")
    nmgen.sparsify_(model, prune="2:4", skip="*.1.mlp.experts.*")
    assert model.get_experts_implementation() == {"": "eager"}
    expected = logits(model)
    model.set_experts_implementation("nmgen")
    with pytest.warns(UserWarning, match="MixtralExperts is dense"):
        assert_near(logits(model), expected)

    for options in ({}, {"experts_implementation": "nmgen"}):
        loaded = from_pretrained(folder, **options)
        assert loaded.get_experts_implementation() == {"": "nmgen"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = logits(loaded)
    loaded.set_experts_implementation("batched_mm")
    with pytest.warns(UserWarning, match="'batched_mm' needs dense weights"):
        assert torch.equal(logits(loaded), expected)


def test_an_adapter_trains_beside_experts_and_one_for_experts_is_refused(tmp_path):
    dense, sparse = model_pair(mixture("mixtral"))
    lora = partial(peft.LoraConfig, r=2, target_modules=["q_proj"], init_lora_weights=False)
    own = lora(target_parameters=["experts.down_proj"])
    peft.get_peft_model(copy.deepcopy(dense), own).save_pretrained(tmp_path)
    for load in (peft.PeftModel.from_pretrained, type(sparse).load_adapter):
        with pytest.raises(nmgen.Error, match=r"experts.lora_A.*converted experts take none"):
            load(copy.deepcopy(sparse), str(tmp_path))
    with pytest.raises(nmgen.Error, match="cannot train converted experts"):
        peft.get_peft_model(copy.deepcopy(sparse), lora(modules_to_save=["mlp"]))

    gradients, tokens = [], torch.arange(3, 11)[None]
    for model in (sparse, dense):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable()
        peft.get_peft_model(model, lora()).train()(tokens, labels=tokens).loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.lora_A["default"].weight.grad)
    assert_near(*gradients, 1e-4)


def test_the_report_has_each_projection_with_its_losses():
    model = mixture("mixtral").bfloat16()
    before = model.model.layers[0].mlp.experts.down_proj.detach().float()
    report = nmgen.sparsify_(model, quant="w4a16,group=32")
    gate_up, down = (report.converted[f"model.layers.0.mlp.experts.{key}"] for key in ("gate_up_proj", "down_proj"))
    assert (gate_up.experts, gate_up.n, gate_up.k) == (EXPERTS, 2 * WIDTH, HIDDEN)
    assert down.dense_bytes == 2 * before.numel() > 2 * down.packed_bytes
    change = experts_of(model).down.dense().float() - before
    assert down.loss == pytest.approx((change.norm() / before.norm()).item(), rel=0.01)
    assert report.skipped["model.layers.0.mlp.gate"] == "a router"
    assert f"{EXPERTS} experts of {HIDDEN}x{WIDTH} dense" in str(report)


def test_experts_that_are_not_understood_stay_dense_with_a_reason():
    def reason(change, **options):
        change((model := mixture("mixtral")).model.layers[0].mlp.experts)
        skipped = nmgen.sparsify_(model, prune="2:4", **options).skipped
        assert not model_experts(model)
        return skipped["model.layers.0.mlp.experts.gate_up_proj"]

    swapped = lambda z: z[:, :WIDTH] * torch.nn.functional.silu(z[:, WIDTH:])  # noqa: E731
    assert "activation" in reason(lambda experts: setattr(experts, "_apply_gate", swapped))
    assert "activation" in reason(lambda experts: setattr(experts, "act_fn", torch.nn.Tanh()))
    assert "more than" in reason(lambda experts: experts.register_buffer("scale", torch.ones(1)))
    assert "hooks" in reason(lambda experts: experts.register_forward_hook(print))
    own_class = lambda experts: type("Own", (type(experts),), {"forward": lambda *_: None})  # noqa: E731
    assert "interface" in reason(lambda experts: setattr(experts, "__class__", own_class(experts)))
    assert "another projection" in reason(lambda _: None, skip="*.down_proj")


@each_mixture
def test_every_way_to_convert_save_and_load_gives_one_model(name, device, tmp_path):
    model = mixture(name)
    options = {"prune": "2:4", "quant": "w8a16-int8,tensor" if name == "mixtral" else "w8a16-int8"}
    folder = packed(model, tmp_path, "--prune=2:4", f"--quant={options['quant']}")
    nmgen.sparsify_(model.to(device), **options)
    nmgen.warm_up(model, 1)
    nmgen.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "shards", max_shard_size="40kB")
    model.save_pretrained(tmp_path / "checkpoint-1")  # As Trainer names it.
    others = [
        from_pretrained(tmp_path / own, device_map=device) for own in ("packed", "saved", "shards", "checkpoint-1")
    ]
    others.append(
        from_pretrained(tmp_path / "dense", device_map=device, quantization_config=nmgen.NmgenConfig(**options))
    )
    others.append(nmgen.load(folder, device))
    for other in others:
        assert experts_of(other)._key == experts_of(model)._key
        assert_near(logits(other), logits(model))
    assert_near(logits(from_pretrained(unpacked(tmp_path / "shards"))), logits(model))


@pytest.mark.parametrize(
    ("name", "is_original"), [("gpt_oss", True), ("granitemoe", True), ("qwen3_moe", False), ("nemotron_h", False)]
)
def test_a_stack_is_detected_packed_and_unpacked_exactly(name, is_original, tmp_path):
    dense, _ = model_pair(mixture(name).bfloat16())
    (down,) = (own for key, own in dense.named_parameters() if key.endswith("experts.down_proj"))
    down.data[1] = 0  # Alone, it would have a sparser pattern.
    folder = packed(dense, tmp_path, "--only=*.experts.*", save_original_format=is_original)
    layers = json.loads(run_command("inspect", folder, "--json"))["layers"]
    stacks = [(own["count"], own["pattern"]) for own in layers if ".experts." in own["name"]]
    assert stacks == [(EXPERTS, "2:4")] * (2 if name == "nemotron_h" else 3)
    found, expected = (load_file(own / "model.safetensors") for own in (unpacked(folder), tmp_path / "dense"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert experts_of(nmgen.load(tmp_path / "dense")).down.info.pattern == "2:4"
    nmgen.sparsify_(dense)
    assert experts_of(dense).down.info.pattern == "2:4"


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_experts_keep_their_codes(transposed, tmp_path):
    model = mixture("llama4_text" if transposed else "qwen3_moe", hidden=256, width=128).bfloat16()
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors, expected = load_file(tmp_path / "model.safetensors"), []
    for key in sorted((key for key in tensors if ".experts." in key), reverse=True):
        count, rows, columns = tensors[key].shape
        scales = 2.0 ** -torch.randint(1, 9, (count, rows // 128, columns // 128))
        tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        expected.append(tensors[key].float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2))
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    foreign.save(model, tensors, tmp_path / "fp8", settings)
    layer = experts_of(nmgen.load(tmp_path / "fp8"))
    plain = load_file(unpacked(tmp_path / "fp8") / "model.safetensors")
    for key, stack, values in zip(layer.form.keys, (layer.gate_up, layer.down), expected, strict=True):
        assert stack.info.quant == "w8a8-fp8,block"
        assert torch.equal(stack.dense().float(), values.mT if transposed else values)
        assert torch.equal(next(own for name, own in plain.items() if name.endswith(f"experts.{key}")).float(), values)


def gptq_with_one_plain_expert(model, folder):
    """Calibration leaves an expert that it never reaches with its columns in order."""
    plain = foreign.gptq(model, folder / "plain", symmetric=True)
    with mock.patch("torch.randperm", lambda k: torch.arange(k).roll(5)):  # A gate and its up have one order.
        decoded = foreign.gptq(model, folder, desc_act=True)

    def of_expert(tensors):
        return {name: tensor for name, tensor in tensors.items() if ".experts.1." in name}

    file = folder / "model.safetensors"
    save_file(load_file(file) | of_expert(load_file(folder / "plain" / file.name)), file)
    return decoded | of_expert(plain)


@pytest.mark.parametrize(
    ("write", "quant"),
    [
        (foreign.gptq, "w4a16"),
        (gptq_with_one_plain_expert, "w4a16,zero-points,group-ids"),
        (foreign.awq, "w4a16"),
        (foreign.block_fp8, "w8a8-fp8,block"),
        (partial(foreign.compressed_tensors, quant_format="pack-quantized", weights=INT4), "w4a16"),
        (partial(foreign.compressed_tensors, quant_format="float-quantized", weights=FP8, inputs=FP8), "w8a8-fp8"),
    ],
)
def test_experts_that_are_quantised_one_by_one_keep_their_codes(write, quant, tmp_path):
    model = mixture("qwen3_moe", hidden=256, width=128)
    mlp = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP  # Those libraries quantise linear layers.
    model.model.layers[0].mlp.experts = torch.nn.ModuleList(mlp(model.config) for _ in range(EXPERTS))
    decoded = write(model.half(), tmp_path)
    layer = experts_of(nmgen.load(tmp_path))
    assert layer.gate_up.info.quant.startswith(quant)
    for expert, found in enumerate(layer.gate_up.dense()):
        halves = [decoded[f"model.layers.0.mlp.experts.{expert}.{half}_proj.weight"] for half in ("gate", "up")]
        assert torch.equal(found, torch.cat(halves).half())
        assert torch.equal(layer.down.dense()[expert], decoded[f"model.layers.0.mlp.experts.{expert}.down_proj.weight"])


def test_an_expert_that_gains_nothing_by_permuting_stays_in_its_mixture(tmp_path):
    model = mixture("qwen3_moe")
    model.model.layers[0].mlp.experts.gate_up_proj.data[1] = 0
    folder = packed(model, tmp_path, "--prune=2:4", "--permute")
    assert experts_of(nmgen.load(folder)).gate_up.info.permuted
    assert_near(logits(nmgen.load(folder)), logits(from_pretrained(unpacked(folder))))


def test_rules_that_split_a_mixture_are_warned_of(tmp_path):
    mixture("qwen3_moe").save_pretrained(tmp_path / "dense")
    rules = "--prune=2:4", "--prune=*.up_proj=4:8"
    assert "no one kernel runs their mixture" in messages("pack", tmp_path / "dense", "-o", tmp_path / "packed", *rules)


def test_stacks_that_are_not_understood_are_reported(tmp_path):
    stacks = {f"layers.0.experts.{role}_proj": torch.ones(2, 8, 8) for role in ("gate", "up", "down")}
    save_file(stacks | {"layers.0.o_proj.weight": torch.ones(8, 8)}, file := tmp_path / "model.safetensors")
    assert run_command("inspect", file, "--json").count("stacked in an unknown way") == 3


def test_a_glob_never_selects_the_biases_of_a_stack(tmp_path):
    folder = packed(mixture("gpt_oss"), tmp_path, "--prune=2:4", "--only=*.experts.*")
    assert "model.layers.0.mlp.experts.down_proj_bias" in load_file(folder / "nmgen-model.safetensors")


def test_a_mixture_shrinks_as_much_as_a_llama():
    def share(name):
        model = mixture(name, hidden=256, width=512).bfloat16()
        before = sum(tensor.nbytes for tensor in model.parameters())
        nmgen.sparsify_(model, prune="2:4", quant="w4a16")
        return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / before

    assert share("mixtral") <= share("llama") < 0.25


def test_experts_that_differ_load_dense_with_the_reason(tmp_path):
    folder = packed(mixture("mixtral"), tmp_path, "--prune=2:4", "--prune=*.experts.1.*=1:4")
    with pytest.warns(UserWarning, match=r"(?s)stay dense.*differ in pattern"):
        loaded = nmgen.load(folder)
    assert_near(logits(loaded), logits(from_pretrained(unpacked(folder))))


def test_a_gate_with_another_input_scale_than_its_up_projection_loads_dense(tmp_path):
    folder = packed(
        mixture("mixtral").half(), tmp_path, "--quant=w8a8-int8,static", "--input-scale=1", "--only=*.experts.*"
    )
    with transformers.modeling_utils.safe_open(file := folder / "nmgen-model.safetensors", "pt") as opened:
        metadata = {key: text for key, text in opened.metadata().items() if key != "nmgen.checksums"}
    tensors = {key: own.clone() for key, own in load_file(file).items()}
    tensors["model.layers.0.block_sparse_moe.experts.2.w1.weight.input_scale"] *= 2
    save_file(tensors, file, metadata)
    with pytest.warns(UserWarning, match=r"(?s)stay dense.*experts.2.w1.weight cannot run as one kernel"):
        loaded = nmgen.load(folder)
    assert_near(logits(loaded), logits(from_pretrained(unpacked(folder))))


def test_a_stack_that_lacks_an_expert_is_refused(tmp_path):
    file = packed(mixture("gpt_oss"), tmp_path, "--prune=2:4") / "nmgen-model.safetensors"
    with transformers.modeling_utils.safe_open(file, "pt") as opened:
        metadata = {key: text for key, text in opened.metadata().items() if key != "nmgen.checksums"}
    layers = json.loads(metadata["nmgen.layers"])
    del layers["model.layers.0.mlp.experts.2.up_proj.weight"]
    save_file(
        {key: own.clone() for key, own in load_file(file).items()},
        file,
        metadata | {"nmgen.layers": json.dumps(layers)},
    )
    with pytest.raises(nmgen.Error, match=r"lacks .*experts.2.up_proj"):
        nmgen.load(file.parent)


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_calibration_and_permutation_lose_less(name):
    model, tokens = mixture(name), torch.randint(32, (4, 32))
    model.model.embed_tokens.weight.data[:, ::2] *= 20

    def error(**options):
        nmgen.sparsify_(sparse := copy.deepcopy(model), prune={"*.gate_up_proj": "2:4"}, only="*.experts.*", **options)
        return (sparse(tokens).logits - model(tokens).logits).norm()

    assert error(calibration=[tokens], permute=True) < 0.7 * error()
    nmgen.sparsify_(sparse := copy.deepcopy(model).half(), quant="w8a8-int8,static", calibration=[tokens])
    assert_near(logits(sparse), logits(model), 0.1)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"])
def test_generating_with_a_static_cache_has_no_graph_break(name, device):
    # transformers has no static cache for Llama 4's chunked attention.
    changes = {"layer_types": ["full_attention"]} if name == "llama4_text" else {}
    dense, sparse = model_pair(mixture(name, **changes).to(device))
    settings = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    prompt = torch.arange(3, 7, device=device)[None]
    torch._dynamo.reset()
    sparse.forward = torch.compile(sparse.forward, fullgraph=True, backend="eager")
    assert torch.equal(sparse.generate(prompt, **settings), dense.generate(prompt, **settings))


@pytest.mark.parametrize("name", ["gpt_oss", "nemotron_h"])
def test_a_config_and_a_meta_model_are_tuned_as_the_model_runs(name, tmp_path):
    options = {"prune": "2:4", "only": "*.experts.*"}
    (model := mixture(name).bfloat16()).save_pretrained(tmp_path)
    planned = planned_kinds(copy.deepcopy(model).to("meta"), **options)
    nmgen.sparsify_(model, **options)
    assert planned == kinds_by_device(model)[torch.device("cpu")] == [experts_of(model).routed]

    common = ["--batch=1", "--gpu=H100", "--json", "--db", tmp_path / "ahead.db"]
    ((_, *arguments),) = tune_arguments(planned, None, None)
    run_command("compile", tmp_path / "config.json", "--only=*.experts.*", *common)
    # The arguments name no limit or square, which change the first product's cubin but not its winner.
    assert json.loads(run_command("compile", *arguments, *common))["compiled"] == 1


@pytest.mark.gpu
def test_the_command_verifies_a_mixture_with_its_own_weights(tmp_path):
    folder = packed(mixture("gpt_oss").bfloat16(), tmp_path, "--prune=2:4")
    report = json.loads(run_command("bench", folder, "--verify", "--batch=1,16", "--json"))
    assert report["verified_experts"]["layers"] == 1


@pytest.mark.gpu
def test_warming_up_covers_the_backward_pass(monkeypatch):
    model, tokens = mixture("mixtral", width=160).bfloat16().cuda(), torch.arange(3, 11, device="cuda")[None]
    nmgen.sparsify_(model, prune="2:4", only="*.experts.*")
    nmgen.warm_up(model, 8, backward=True)
    monkeypatch.setenv("NMGEN_NO_COMPILE", "1")
    model(tokens, labels=tokens).loss.backward()
    assert model.get_input_embeddings().weight.grad.any()
