"""The input's gradient comes from the packed weight."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nmgen
from nmgen._linear.compute import aligned_gradient
from support import K, assert_near, layer_pair, tiny_model


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("dtype", "prune", "quant"),
    [(torch.bfloat16, "2:4", "none"), (torch.float16, "dense", "w4a16"), (torch.float32, "3:8", "none")],
)
def test_each_layer_of_a_fusion_has_its_own_gradient_and_no_dense_copy(device, dtype, prune, quant):
    model = tiny_model("llama", num_hidden_layers=1, intermediate_size=101, head_dim=10).to(device, dtype)
    names = nmgen.sparsify_(model, prune=prune, quant=quant).converted
    layers = [model.get_submodule(name) for name in names]
    assert {layer._rows.step for layer in layers} == {None, 1, 2}
    for layer in layers:
        x = torch.randn(2, 5, layer.in_features, device=device, dtype=dtype, requires_grad=True)
        y = layer(x)
        dy = torch.randn_like(y)
        with Operators() as seen:
            (dx,) = torch.autograd.grad(y, x, dy)
        assert_near(dx, dy.double() @ layer.weight.double())
        assert [name for name in seen.names if name.startswith("nmgen")] == ["nmgen::input_gradient"]


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize(("prune", "quant"), [("4:32/32x1", "none"), ("3:8", "w8a16-int8")])
def test_layouts_whose_weights_are_scattered_have_gradients_at_any_batch(device, prune, quant, rows):
    model = tiny_model("llama", num_hidden_layers=1).to(device, torch.bfloat16)
    names = nmgen.sparsify_(model, prune=prune, quant=quant).converted
    assert len(names) == 7
    for name in names:
        layer = model.get_submodule(name)
        x = torch.randn(rows, layer.in_features, device=device, dtype=torch.bfloat16, requires_grad=True)
        y = layer(x)
        dy = torch.randn_like(y)
        with torch.autocast(x.device.type, torch.float16):
            (dx,) = torch.autograd.grad(y, x, dy)
        assert_near(dx, dy.double() @ layer.weight.double())


def test_the_gradient_has_a_gradient(device):
    x = torch.randn(3, K, device=device, requires_grad=True)

    def curvature(layer):
        (dx,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    dense, sparse = layer_pair(device)
    assert_near(curvature(sparse), curvature(dense))


@pytest.mark.parametrize(("first_row", "step"), [(0, 1), (32, 1), (21, 1), (1, 2), (7, 2)])
@pytest.mark.parametrize("columns", [8, 13])
def test_any_gradient_is_brought_to_the_form_that_the_kernels_take(first_row, step, columns):
    weight = torch.randn(64, 3).double()
    whole = torch.randn(24, 24).half()
    for dy in (whole[:, :columns], whole[:, 1 : columns + 1], whole[:columns].t(), whole[0, :columns].expand(4, -1)):
        rows, first = aligned_gradient(dy, first_row, step)
        m, count = rows.shape
        assert first % 16 < step
        assert (rows.data_ptr() % 16, rows.stride(0) % 8, rows.stride(1)) == (0, 0, 1)
        assert rows.stride(0) >= count
        assert not rows.as_strided((m, count + -count % 8), rows.stride())[:, count:].any()
        assert_near(rows.double() @ weight[first::step][:count], dy.double() @ weight[first_row::step][:columns], 1e-12)
