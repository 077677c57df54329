"""Training a layer's kept values."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call

import nmgen
from support import K, N, assert_near, logits, model_pair, sparse_names, tiny_model


def unfrozen_layer(device, dtype=torch.float32, prune="2:4", n=N, k=K, **options):
    linear = nn.Linear(k, n, device=device)  # Drawn in 16 bits, some weights would be zero.
    layer = nmgen.SparseLinear.from_linear(linear.to(dtype), prune=prune, **options)
    nmgen.unfreeze_(layer)
    return layer


def loss_of(model):
    tokens = torch.arange(3, 19, device=model.device).view(2, 8)
    return model(tokens, labels=tokens).loss


def trained_llama(device, dtype=torch.bfloat16, **options):
    model = tiny_model("llama", num_hidden_layers=1).to(device, dtype)
    nmgen.sparsify_(model, **{"prune": "2:4"} | options)
    before = logits(model)
    optimiser = torch.optim.Adam(nmgen.unfreeze_(model), 1e-2, fused=True)
    loss_of(model).backward()
    optimiser.step()
    assert not torch.allclose(logits(model), before, atol=1e-2)
    return model


@pytest.mark.parametrize(
    ("dtype", "prune", "n", "k", "options"),
    [
        (torch.bfloat16, "2:4", 300, 256, {}),  # More values than one digit counts.
        (torch.float16, "2:4", 37, 67, {"activation": "gelu"}),
        (torch.bfloat16, "2:4", N, K, {"permute": True}),
        (torch.float32, "3:8", 37, 67, {}),
        (torch.bfloat16, "4:32/32x1", N, K, {}),
        (torch.bfloat16, "2:4/1x2", N, K, {}),
        (torch.float16, "4:8", N, K, {}),
        (torch.bfloat16, "20:64", N, 200, {}),
        (torch.bfloat16, "60%", 37, 200, {}),
        (torch.float32, "60%", N, K, {}),
        (torch.bfloat16, "dense", N, K, {}),
    ],
)
def test_every_layout_follows_the_values_and_gives_their_gradient(device, dtype, prune, n, k, options):
    layer = unfrozen_layer(device, dtype, prune, n, k, **options)
    mask = layer.weight != 0
    assert torch.equal(layer.kept_values, layer.weight[mask].float())
    layer.kept_values.data.normal_(std=0.1)[::7] = 0  # It leaves no trace, and a kept zero must not lose its place.
    weight = torch.zeros(n, k, dtype=torch.float64, device=device)
    weight[mask] = layer.kept_values.detach().to(dtype).double()
    x = torch.randn(2, 5, k, device=device, dtype=dtype, requires_grad=True)
    exact = [own.detach().double().requires_grad_() for own in (x, weight, layer.bias)]

    y, expected = layer(x), nn.functional.linear(*exact)
    expected = nn.functional.gelu(expected) if "activation" in options else expected
    dy = torch.randn_like(y)
    y.backward(dy)
    expected.backward(dy.double())
    assert_near(y, expected)
    assert_near(x.grad, exact[0].grad)
    assert_near(layer.kept_values.grad, exact[1].grad[mask], 2e-3 if "activation" in options else 1e-5)
    assert_near(layer.bias.grad, exact[2].grad)

    pattern = layer.pattern
    nmgen.freeze_(layer)
    assert (list(layer.parameters()), layer.pattern) == ([layer.bias], pattern)
    assert torch.equal(layer.weight, weight.to(dtype))


@pytest.mark.parametrize("name", ["llama", "bert", "gpt2"])
def test_a_fused_model_trains_as_a_masked_dense_one_does(device, name):
    biases = {"mlp_bias": True, "attention_bias": True} if name == "llama" else {}
    dense, sparse = model_pair(tiny_model(name, **biases).to(device))
    values = nmgen.unfreeze_(sparse)
    layers = {path: own for path, own in sparse.named_modules() if isinstance(own, nmgen.SparseLinear)}
    assert sum(map(torch.numel, values)) == sum(own.weight.numel() for own in layers.values()) // 2
    for path in layers:
        weight = dense.get_submodule(path).weight
        weight.register_hook((weight != 0).mul)
    for model in (dense, sparse):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimiser.zero_grad()
            loss_of(model).backward()
            optimiser.step()
    assert_near(logits(sparse), logits(dense), 1e-4)
    for path, layer in layers.items():
        assert_near(layer.weight.t() if name == "gpt2" else layer.weight, dense.get_submodule(path).weight, 1e-4)


@pytest.mark.parametrize("prune", ["4:32/32x1", "60%"])
def test_freezing_and_saving_keep_the_answers(device, prune, tmp_path):
    model = trained_llama(device, prune=prune)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert not any("kept_values" in key for key in model.state_dict())
    nmgen.freeze_(model)
    assert_near(logits(model), expected, 2e-2)
    loaded = nmgen.load(tmp_path, device=device)
    assert len(sparse_names(loaded)) == 7
    for name in sparse_names(loaded):
        assert torch.equal(loaded.get_submodule(name).weight, model.get_submodule(name).weight)


def test_copies_and_loaded_states_go_on_training(device):
    model = trained_llama(device)
    state, expected = model.state_dict(), logits(model)
    values = [own for name, own in model.named_parameters() if "kept_values" in name]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        own_values = nmgen.unfreeze_(twin)
        assert all(map(torch.equal, own_values, values))
        for own in own_values:
            own.data.zero_()
        assert not torch.equal(logits(twin), expected)
        assert torch.equal(logits(model), expected)
        twin.load_state_dict(state)
        assert torch.equal(logits(twin), expected)
        assert all(torch.equal(own, other.bfloat16().float()) for own, other in zip(own_values, values, strict=True))
    assert_near(logits(model.float()), expected, 2e-2)
    model.zero_grad()
    loss_of(model).backward()
    assert all(own.grad.any() for own in values)


def test_a_weight_that_the_kept_values_cannot_hold_is_refused(device):
    layer = unfrozen_layer(device)
    before = layer.weight.clone()
    with pytest.raises(nmgen.Error, match="keeps no value"):
        layer.load_state_dict(unfrozen_layer(device).state_dict())
    with pytest.raises(nmgen.Error, match="cannot take a weight in w8a16-int8"):
        layer.load_state_dict(nmgen.SparseLinear.from_linear(layer, quant="w8a16-int8").state_dict())
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_gives_gradients_in_the_values_dtype(device, dtype):
    layer = unfrozen_layer(device, dtype)
    x = torch.randn(5, K, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    dy = torch.randn_like(y)
    y.backward(dy)
    assert (y.dtype, layer.kept_values.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_near(layer.kept_values.grad, (dy.double().t() @ x.double())[layer.weight != 0], 1e-2)
    assert_near(x.grad, dy.double() @ layer.weight.double(), 1e-2)


def test_each_call_has_the_gradient_of_its_own_values(device):
    layer = unfrozen_layer(device)
    x = torch.randn(5, K, device=device, requires_grad=True)
    y = layer(x)
    functional_call(layer, {"kept_values": torch.zeros_like(layer.kept_values)}, x)
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert_near(dx, layer.weight.sum(0).expand(5, K))
    layer(x[:0]).sum().backward()
    assert not layer.kept_values.grad.any()


@pytest.mark.parametrize("count", [N * K // 4, N * K // 2 + 1, N * K])
def test_values_of_another_length_are_refused(device, count):
    layer = unfrozen_layer(device)
    x = torch.randn(5, K, device=device)
    y = layer(x)
    with pytest.raises(nmgen.Error, match=rf"kept_values is \[{count}\], but the layer keeps \[{N * K // 2}\]"):
        functional_call(layer, {"kept_values": torch.ones(count, device=device)}, x)
    assert torch.equal(layer(x), y)


@pytest.mark.gpu
def test_a_layer_that_accelerate_moved_can_be_read_and_frozen():
    from accelerate.utils import set_module_tensor_to_device

    layer = unfrozen_layer("cpu")
    weight = layer.weight.clone()
    for name, _ in [*layer.named_parameters(), *layer.named_buffers()]:
        set_module_tensor_to_device(layer, name, "cuda")
    assert torch.equal(layer.weight.clone().cpu(), weight)
    nmgen.freeze_(layer)
    assert torch.equal(layer.weight.clone().cpu(), weight)


def test_tangents_and_second_derivatives_are_a_dense_layers(device):
    layer = unfrozen_layer(device)
    x, mask = torch.randn(5, K, device=device, requires_grad=True), layer.weight != 0

    def derivatives(call):
        values = layer.kept_values
        first = torch.autograd.grad(call(x, values).square().sum(), (x, values), create_graph=True)
        second = torch.autograd.grad(sum(own.square().sum() for own in first), (x, values))
        return *second, torch.func.jvp(call, (x, values), (x.cos(), values.cos()))[1]

    found = derivatives(lambda x, values: functional_call(layer, {"kept_values": values}, x))
    expected = derivatives(lambda x, values: x @ x.new_zeros(N, K).masked_scatter(mask, values).t() + layer.bias)
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)


def test_compiling_and_checkpointing_give_the_same_gradients(device):
    model = trained_llama(device, torch.float32).train()
    model.config.use_cache = False
    values = nmgen.unfreeze_(model)
    expected = torch.autograd.grad(loss_of(model), values)
    torch.compiler.reset()
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    for checkpoints in (False, True):
        if checkpoints:
            model.gradient_checkpointing_enable()
        for pair in zip(torch.autograd.grad(loss_of(model), values), expected, strict=True):
            assert_near(*pair)


def test_what_cannot_be_trained_is_named_and_can_be_skipped():
    model = tiny_model("llama", num_hidden_layers=1).bfloat16()
    with pytest.raises(nmgen.Error, match="no sparse layer to train"):
        nmgen.unfreeze_(model)
    nmgen.sparsify_(model, prune="2:4", head="w4a16")
    before = dict(model.named_parameters())
    for options, message in [
        ({}, "cannot train lm_head: its values are codes of w4a16"),
        ({"skip": "head"}, "matches no converted layer"),
        ({"skip": "lm_head", "dtype": torch.float16}, "the layer's own torch.bfloat16"),
    ]:
        with pytest.raises(nmgen.Error, match=message):
            nmgen.unfreeze_(model, **options)
    assert dict(model.named_parameters()).keys() == before.keys()
    values = nmgen.unfreeze_(model, skip=["lm_head", "*.k_proj"], dtype=torch.bfloat16)
    loss_of(model).backward()
    assert [own.grad.dtype for own in values] == [torch.bfloat16] * 6
    assert model.model.layers[0].self_attn.k_proj.kept_values.grad is None

    mixture = tiny_model("mixtral", num_hidden_layers=1)
    nmgen.sparsify_(mixture, prune="2:4")
    with pytest.raises(nmgen.Error, match="experts are fixed"):
        nmgen.unfreeze_(mixture)
    assert len(nmgen.unfreeze_(mixture, skip="*.experts")) == 4
    with pytest.raises(nmgen.Error, match="meta device"):
        nmgen.unfreeze_(nmgen.SparseLinear(K, N, device="meta"))
