import pytest
import torch

import nmgen
from support import NORM_LIMITS, K, assert_near, pruned_linear


def exact_norm(x, weight, bias, kind, eps):
    x = x.double() - (x.double().mean(-1, keepdim=True) if kind == "layer" else 0)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double() + bias.double()


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize(("dtype", "features"), [(torch.bfloat16, K), (torch.float32, K), (torch.float16, 20)])
def test_it_normalises_the_sum(device, kind, dtype, features):
    x, residual = torch.randn(2, 3, 5, features + 1, device=device, dtype=dtype)[..., 1:] + 2
    weight, bias = torch.randn(2, features + 1, device=device, dtype=dtype)[:, 1:]  # Neither is aligned.
    y, scales, total = nmgen.norm(
        x.transpose(0, 1), weight, bias, kind=kind, eps=0.1, residual=residual.transpose(0, 1)
    )
    assert scales is None
    assert torch.equal(total, (x + residual).transpose(0, 1))
    assert_near(y, exact_norm(total, weight, bias, kind, 0.1), NORM_LIMITS[dtype])


@pytest.mark.parametrize("codes", ["int8", "fp8"])
def test_its_codes_are_those_that_the_layer_would_make(device, codes):
    layer = nmgen.SparseLinear.from_linear(pruned_linear(device, torch.bfloat16), quant=f"w8a8-{codes}")
    x = torch.randn(5, K, device=device, dtype=torch.bfloat16)
    x[1], x[2, 3] = 0, torch.inf
    with torch.no_grad():
        y, scales, total = nmgen.norm(x, codes=codes)
        found, wanted = layer(y, scales), layer(nmgen.norm(x).y)
    assert total is x
    assert found[2].isnan().all()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_gradients_reach_every_operand(device):
    operands = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, K), (3, K), (K,), (K,))]
    x, residual, weight, bias = operands
    found = torch.autograd.grad(nmgen.norm(x, weight, bias, kind="layer", residual=residual).y.sin().sum(), operands)
    wanted = torch.autograd.grad(exact_norm(x + residual, weight, bias, "layer", 1e-5).sin().sum(), operands)
    for own, other in zip(found, wanted, strict=True):
        assert_near(own, other, 1e-5)


def test_it_is_one_operator_when_compiled(device):
    x = torch.randn(3, K, device=device)
    torch.library.opcheck(torch.ops.nmgen.norm, (x, x + 1, x[0], None, 1e-5, False, "int8", False))
    compiled = torch.compile(lambda x: nmgen.norm(x, residual=x).y, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), nmgen.norm(x, residual=x).y)
    assert nmgen.norm(x[:0]).y.shape == (0, K)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "batch"}, "not 'batch'"),
        ({"codes": "int4"}, "not 'int4'"),
        ({"weight": torch.ones(K + 1)}, r"the weight is \[65\]"),
        ({"residual": torch.ones(3, K, dtype=torch.float16)}, "the residual is .* torch.float16"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(nmgen.Error, match=message):
        nmgen.norm(torch.ones(3, K), **options)


def test_float64_is_refused_as_a_norm():
    with pytest.raises(nmgen.Error, match="a norm takes float32"):
        nmgen.norm(torch.ones(3, K, dtype=torch.float64))
