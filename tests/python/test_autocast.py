"""Under autocast a sparse layer gives what nn.Linear gives, in range and in digits."""

import itertools

import pytest
import torch
from torch import nn

import nmgen
from support import K, N, assert_near, layer_pair, model_pair, tiny_model

HALVES = [torch.float16, torch.bfloat16]
LIMITS = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.mark.parametrize(("own", "cast"), list(itertools.product([*HALVES, torch.float32], HALVES)))
@pytest.mark.parametrize("size", [1e-9, 1, 1e6])
def test_results_and_gradients_are_those_of_nn_linear(device, own, cast, size):
    x, y_gradient = size * torch.randn(2, 4, K, device=device), (size * torch.randn(2, 4, N, device=device)).to(cast)
    outcomes = []
    for layer in layer_pair(device, own, bias=size == 1):
        leaf = x.clone().requires_grad_()
        with torch.autocast(device, cast):
            y = layer(leaf)
            with torch.no_grad():
                torch.testing.assert_close(layer(x), y, equal_nan=True)
        y.backward(y_gradient)
        outcomes.append([y, leaf.grad, *([layer.bias.grad] if size == 1 else [])])
    for expected, found in zip(*outcomes, strict=True):
        assert found.dtype == expected.dtype
        if expected.isfinite().all():
            assert_near(found, expected, 8e-3 if found.dtype is torch.bfloat16 else LIMITS[cast])
        else:
            assert not found.isfinite().all()


@pytest.mark.parametrize("own", HALVES)
def test_a_float32_bias_is_cast(device, own):
    dense, sparse = layer_pair(device, own)
    dense.bias, sparse.bias = (nn.Parameter(layer.bias.float()) for layer in (dense, sparse))
    x = torch.randn(4, K, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_near(sparse(x), dense(x))


def test_no_dense_weight_is_kept_for_the_gradient(device):
    _, sparse = layer_pair(device, torch.float16)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype), lambda _: None)
    with hooks, torch.autocast(device, torch.bfloat16):
        sparse(torch.randn(4, K, device=device, requires_grad=True))
    assert saved == [torch.uint8]


@torch.no_grad()
def test_quantised_input_may_exceed_the_layers_range(device):
    dense, _ = layer_pair(device, torch.float16)
    sparse = nmgen.SparseLinear.from_linear(dense, quant="w8a8-int8", activation="relu")
    codes, scales = torch.randint(-127, 128, (4, K), device=device).char(), torch.full((4, 1), 1e5, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = sparse(codes, scales)
    assert found.dtype == torch.bfloat16
    assert_near(found, (codes * scales @ sparse.weight.float().t() + sparse.bias).relu())


@pytest.mark.parametrize("compiled", [False, True])
def test_fused_float16_layers_have_the_range_of_bfloat16(device, compiled):
    model = tiny_model("llama", mlp_bias=True, attention_bias=True).to(device, torch.float16)
    nn.init.normal_(model.model.layers[0].mlp.up_proj.bias, std=1e4)

    def run(block, x):
        attention = block.self_attn
        return [block.mlp(x), *nmgen.call_together([attention.q_proj, attention.k_proj], x)]

    x = 1e6 * torch.randn(4, K, device=device)
    outcomes = []
    torch.compiler.reset()
    for own in model_pair(model):
        leaf = x.clone().requires_grad_()
        call = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled and outcomes else run
        with torch.autocast(device, torch.bfloat16):
            parts = call(own.model.layers[0], leaf)
        gradients = [torch.autograd.grad(part, leaf, part, retain_graph=True)[0] for part in parts]
        outcomes.append(parts + gradients)
    for expected, found in zip(*outcomes, strict=True):
        assert_near(found, expected, 2e-2)
