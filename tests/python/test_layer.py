"""SparseLinear gives nn.Linear's results."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import nmgen
from nmgen import SparseLinear
from support import K, N, assert_near, exact, layer_pair, model_pair, pruned_linear, tiny_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("leading", [(), (2, 2, 2), (0,), (3, 0), (300,)])
@torch.no_grad()
def test_any_leading_dimensions(device, dtype, leading):
    dense, sparse = layer_pair(device, dtype)
    x = torch.randn(*leading, K, device=device, dtype=dtype)
    y = sparse(x)
    assert (y.dtype, y.device) == (dtype, x.device)
    assert_near(y, exact(dense, x))


@pytest.mark.parametrize(("keep", "group", "k"), [(2, 4, 203), (3, 32, 256), (4, 8, 203), (1, 1, 50)])
@torch.no_grad()
def test_the_pattern_is_read_from_the_values_at_awkward_sizes(device, keep, group, k):
    dense, sparse = layer_pair(device, torch.float16, n=37, k=k, bias=False, keep=keep, group=group)
    assert sparse.pattern == ("dense" if keep == group else f"{keep}:{group}")
    x = torch.randn(7, k, device=device, dtype=torch.float16)
    assert_near(sparse(x), exact(dense, x))
    assert torch.equal(sparse.weight, dense.weight)


@pytest.mark.parametrize(
    ("dtype", "pattern", "is_rearranged"),
    [
        (torch.float32, "8:32", True),
        (torch.bfloat16, "3:7", True),
        (torch.bfloat16, "8:32/64x1", True),
        (torch.bfloat16, "2:4", False),
    ],
)
@torch.no_grad()
def test_a_layer_that_rearranges_aligned_input_gets_its_workspace(device, dtype, pattern, is_rearranged):
    sparse = SparseLinear.from_linear(nn.Linear(K, N, device=device, dtype=dtype), prune=pattern)
    assert (sparse._kind.most_unstaged_rows == 0) == is_rearranged
    x = torch.randn(300, K, device=device, dtype=dtype)
    assert_near(sparse(x), exact(sparse, x))


@torch.no_grad()
def test_transposed_sliced_broadcast_and_misaligned_input(device):
    dense, sparse = layer_pair(device, torch.bfloat16)
    values = torch.randn(K, 2 * K, device=device, dtype=torch.bfloat16)
    misaligned = values.flatten()[1 : 8 * K + 1].view(8, K)
    for x in (values[:, :8].t(), values[:8, ::2], values[:8, 3 : K + 3], values[0, :K].expand(8, K), misaligned):
        assert_near(sparse(x), exact(dense, x))


@pytest.mark.parametrize(
    ("name", "module"),
    [("relu", nn.ReLU()), ("gelu", nn.GELU()), ("gelu_tanh", nn.GELU("tanh")), ("silu", nn.SiLU())],
)
def test_an_activation_applies_with_and_without_gradients(device, name, module):
    dense = pruned_linear(device)
    sparse = SparseLinear.from_linear(dense, activation=name)
    x = torch.randn(8, K, device=device, requires_grad=True)
    with torch.no_grad():
        assert_near(sparse(x), module(exact(dense, x)))
    assert_near(torch.autograd.grad(sparse(x).sum(), x)[0], torch.autograd.grad(module(dense(x)).sum(), x)[0])


def test_gradients_reach_the_input_and_the_bias(device):
    dense, sparse = layer_pair(device)
    x = torch.randn(2, 4, K, device=device, requires_grad=True)
    y_gradient = torch.randn(2, 4, N, device=device)
    found = torch.autograd.grad(sparse(x), (x, sparse.bias), y_gradient)
    expected = torch.autograd.grad(dense(x), (x, dense.bias), y_gradient)
    assert_near(found[0], expected[0])
    assert_near(found[1], expected[1])
    assert [name for name, _ in sparse.named_parameters()] == ["bias"]


@pytest.mark.parametrize("quant", ["none", "w8a8-int8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_forward_mode_gives_the_tangent(device, quant, mode):
    sparse = SparseLinear.from_linear(pruned_linear(device, torch.float16), quant=quant)
    x, tangent = torch.randn(2, 8, K, device=device, dtype=torch.float16)
    with mode():
        y, found = torch.func.jvp(sparse, (x,), (tangent,))
    assert_near(y, sparse(x))
    assert_near(found, tangent.double() @ sparse.weight.double().t())


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_forward_mode_passes_through_fused_layers(device, name):
    models = model_pair(tiny_model(name, attn_implementation="eager").to(device))
    x, tangent = torch.randn(2, 1, 8, K, device=device)
    expected, found = (torch.func.jvp(lambda x, m=m: m(inputs_embeds=x).logits, (x,), (tangent,))[1] for m in models)
    assert_near(found, expected)


@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_its_dtype_and_gradients(device, layer_dtype, x_dtype):
    dense, sparse = layer_pair(device, layer_dtype)
    x = torch.randn(8, K, device=device, dtype=x_dtype, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        found, expected = sparse(x), dense(x)
    assert found.dtype == expected.dtype
    assert_near(found, expected)
    assert_near(torch.autograd.grad(found.sum(), x)[0], torch.autograd.grad(expected.sum(), x)[0], 1e-2)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_wrong_operand_is_named(device, gradients):
    _, sparse = layer_pair(device)
    x = torch.randn(8, K, device=device)
    with torch.set_grad_enabled(gradients):
        for wrong in (x[:, 1:], x.half(), x[0, 0], x.to("meta" if device == "cpu" else "cpu")):
            with pytest.raises(nmgen.Error, match=rf"the input is .* takes \[\.\.\., {K}\] torch.float32 on {device}"):
                sparse(wrong)
        for wrong in (torch.zeros(N - 1, device=device), torch.zeros(N, device=device).half()):
            sparse.bias = nn.Parameter(wrong)
            with pytest.raises(nmgen.Error, match="the bias is"):
                sparse(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "2:4"}, "row 0"),
        ({"prune": "5:4"}, "5:4"),
        ({"quant": "w9a16"}, "w9a16"),
        ({"activation": "soft max"}, "soft max"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(nmgen.Error, match=message):
        SparseLinear.from_linear(nn.Linear(K, N), **options)


def test_a_layer_that_cannot_convert_is_refused():
    for layer, message in [
        (nn.Linear(K, N).double(), "float64"),
        (nn.Linear(K, N, device="meta"), "meta"),
        (nn.Conv1d(K, N, 1), "Conv1d"),
    ]:
        with pytest.raises(nmgen.Error, match=message):
            SparseLinear.from_linear(layer)


def test_a_pruned_weight_can_be_stored_under_a_wider_pattern():
    layer = SparseLinear.from_linear(nn.Linear(K, N), pattern="2:4", prune="1:4")
    assert layer.pattern == "2:4"
    assert layer.weight.count_nonzero() == N * K // 4


def test_a_sparse_layer_keeps_its_activation_and_exactness_when_it_is_quantised():
    layer = SparseLinear.from_linear(pruned_linear(), activation="relu", exact_fp32=True)
    quantised = SparseLinear.from_linear(layer, quant="w8a16-int8")
    x = torch.randn(8, K)
    assert_near(quantised(x), layer(x), 0.02)
    assert quantised.exact_fp32


def test_a_mask_applies_to_the_current_values():
    linear = nn.Linear(K, N)
    prune.custom_from_mask(linear, "weight", pruned_linear().weight != 0)
    linear.weight_orig.data *= 2
    assert torch.equal(SparseLinear.from_linear(linear).weight, linear.weight_orig * linear.weight_mask)


@pytest.mark.parametrize("pattern", ["2:4", "3:8", "2:4/4x2"])
@torch.no_grad()
def test_slices_join_or_sum_to_the_whole(pattern):
    whole = SparseLinear.from_linear(nn.Linear(2003, 1037), prune=pattern)
    x = torch.randn(8, 2003)
    rows = [whole.slice_outputs(*span) for span in [(0, 36), (36, 1037)]]
    assert_near(torch.cat([part(x) for part in rows], -1), whole(x))
    columns = [whole.slice_inputs(start, stop)(x[:, start:stop]) for start, stop in [(0, 8), (8, 1000), (1000, 2003)]]
    assert_near(sum(columns), whole(x))
    assert {part.pattern for part in rows} == {pattern}


@torch.no_grad()
def test_a_slice_stays_on_its_device(device):
    dense, sparse = layer_pair(device, n=2 * N)
    x = torch.randn(8, K, device=device)
    assert_near(sparse.slice_outputs(N, 2 * N)(x), exact(dense, x)[:, N:])


def test_a_slice_that_cannot_work_is_refused():
    layer = SparseLinear(K, N, pattern="2:4/4x2")
    with pytest.raises(nmgen.Error, match="multiple of 4"):
        layer.slice_outputs(2, 8)
    with pytest.raises(nmgen.Error, match="multiple of 8"):
        layer.slice_inputs(4, 16)
    with pytest.raises(nmgen.Error, match=f"weight's {N}"):
        layer.slice_outputs(0, N + 1)
    with pytest.raises(nmgen.Error, match="relu"):
        SparseLinear(K, N, activation="relu").slice_inputs(0, 8)
