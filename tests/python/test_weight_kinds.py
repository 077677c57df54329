"""Weights that are no ordinary tensors are read rightly, or refused by name."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.sparse import SparseSemiStructuredTensor, SparseSemiStructuredTensorCUTLASS, to_sparse_semi_structured
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

import nmgen
from support import pruned_linear

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state|deprecated)")


class Tagged(torch.Tensor):
    pass


class Scaled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is nn.functional.linear else result


def semi_structured(weight):
    """As to_sparse_semi_structured makes it for CUTLASS, which it does only on a GPU."""
    return SparseSemiStructuredTensorCUTLASS(
        weight.shape, *sparse_semi_structured_from_dense_cutlass(weight), None, None, None
    )


def layer_with(convert, device="cpu", dtype=torch.float16, name="weight"):
    linear = pruned_linear(device, dtype, n=128, k=128)
    values = getattr(linear, name).detach()
    setattr(linear, name, nn.Parameter(convert(values), requires_grad=False))
    return linear, values


def assert_converts(linear, weight):
    assert torch.equal(nmgen.SparseLinear.from_linear(linear).weight, weight)
    assert torch.equal(nmgen.mask(linear.weight, "1:4"), nmgen.mask(weight, "1:4"))
    model = nn.Sequential(linear)
    assert nmgen.sparsify_(model).converted["0"].pattern == "2:4"
    assert torch.equal(model[0].weight, weight)
    layer = nmgen.SparseLinear(128, 128, device=weight.device, dtype=weight.dtype)
    layer.load_state_dict(linear.state_dict())
    assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize(
    "convert",
    [
        semi_structured,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda weight: weight.to_sparse_bsc((4, 4)),
        lambda weight: weight.as_subclass(Tagged),
    ],
)
def test_a_weight_in_another_form_converts(convert):
    assert_converts(*layer_with(convert))


@pytest.mark.gpu
@pytest.mark.parametrize("cutlass", [False, True])
def test_a_semi_structured_weight_converts(monkeypatch, cutlass):
    monkeypatch.setattr(SparseSemiStructuredTensor, "_FORCE_CUTLASS", cutlass)
    assert_converts(*layer_with(to_sparse_semi_structured, "cuda"))


def assert_refused(linear, cause):
    with pytest.raises(nmgen.Error, match=cause):
        nmgen.SparseLinear.from_linear(linear)
    assert cause in nmgen.sparsify_(nn.Sequential(linear, pruned_linear())).skipped["0"]


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda weight: weight.as_subclass(Scaled), "Scaled"),
        (lambda weight: torch.quantize_per_tensor(weight, 0.01, 0, torch.qint8), "qint8"),
    ],
)
def test_a_weight_that_means_something_else_is_refused(convert, cause):
    linear, _ = layer_with(convert, dtype=torch.float32)
    assert_refused(linear, cause)
    with pytest.raises(nmgen.Error, match=cause):
        nmgen.mask(linear.weight, "2:4")
    with pytest.raises(nmgen.Error, match=cause):
        nmgen.SparseLinear(128, 128).load_state_dict(linear.state_dict())


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_distributed_tensor_is_refused(name):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        assert_refused(
            layer_with(lambda whole: DTensor.from_local(whole[:64], mesh, [Shard(0)]), name=name)[0], "DTensor"
        )
    finally:
        dist.destroy_process_group()
