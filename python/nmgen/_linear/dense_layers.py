"""Reads the ordinary layers that a SparseLinear can replace, masked or not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod
from torch.sparse import SparseSemiStructuredTensor

from .._calls import hook_tables, is_only_dispatched
from .._core import Error
from .._library import DTYPES
from .plain_forward import has_plain_forward
from .read_only import WeightView


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is transformers' linear layer whose weight is [k, n]. Its name spares us importing transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module) or _is_geometric(module)


def copy_sizes(dense: nn.Module, sparse: nn.Module) -> None:
    """PyTorch Geometric reads its layers' sizes under names of its own."""
    if _is_geometric(dense):
        vars(sparse).update(in_channels=sparse.in_features, out_channels=sparse.out_features)


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """(n, k), which a layer on the meta device has too."""
    rows, columns = _masked(layer, "weight").shape
    return (columns, rows) if is_conv1d(layer) else (rows, columns)


def matrix_of(layer: nn.Module) -> Tensor:
    """[n, k]"""
    weight = values_of(_masked(layer, "weight"))
    return weight.t() if is_conv1d(layer) else weight


def values_of(weight: Tensor) -> Tensor:
    """An ordinary tensor, whose memory holds its values."""
    if unreadable := _why_unreadable(weight):
        raise Error(f"the weight {unreadable}")
    weight = weight.detach()
    if isinstance(weight, WeightView):
        return weight.clone()
    if isinstance(weight, SparseSemiStructuredTensor):
        with torch.autocast(weight.device.type, enabled=False):  # cuSPARSELt's is read by a product with the identity.
            return weight.to_dense()  # type: ignore[no-any-return]
    return weight.to_dense().as_subclass(Tensor)


def bias_of(layer: nn.Module) -> nn.Parameter | None:
    """The layer's own parameter where it has one, so that an optimiser that holds it goes on working."""
    bias = _masked(layer, "bias")
    if bias is None or isinstance(bias, nn.Parameter):
        return bias
    return nn.Parameter(bias.detach(), getattr(layer, "bias_orig", bias).requires_grad)


def obstacle(layer: nn.Module, needs_values: bool = True) -> str:
    """Why a SparseLinear cannot take the layer's place, or nothing."""
    if not is_conv1d(layer) and not has_plain_forward(layer):
        return f"{type(layer).__name__} has a forward of its own"
    if any(map(is_lazy, layer.parameters())):
        return "it is lazy, and has no weight until its first call"
    if getattr(getattr(layer, "_hf_hook", None), "offload", False):
        return "accelerate has offloaded it"
    hooks = [hook for table in hook_tables(layer) for hook in table.values()]
    is_wrapped = "forward" in vars(layer) and not is_only_dispatched(layer)
    if is_wrapped or not all(isinstance(hook, BasePruningMethod) for hook in hooks):
        return "it has hooks, which would be lost"
    weight, bias = _masked(layer, "weight"), _masked(layer, "bias")
    if reason := weight_obstacle(weight, needs_values):
        return reason
    if bias is not None and not (_is_ordinary(bias) and bias.layout is torch.strided):
        return f"its bias is a {type(bias).__name__} with the layout {bias.layout}, which a kernel cannot read"
    return ""


def weight_obstacle(weight: Tensor, needs_values: bool) -> str:
    if unreadable := _why_unreadable(weight):
        return f"its weight {unreadable}"
    if weight.dtype not in DTYPES.values():
        return f"its type is {weight.dtype}"
    if weight.is_meta and needs_values:
        return "on the meta device, so it has no values"
    return "empty" if weight.numel() == 0 else ""


def _is_geometric(module: nn.Module) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("torch_geometric.nn.dense.linear", "Linear")
        for kind in type(module).__mro__
    )


def _why_unreadable(weight: Tensor) -> str:
    """Another subclass may hold codes or one rank's share, or change what a product with it means."""
    if not (_is_ordinary(weight) or isinstance(weight, WeightView | SparseSemiStructuredTensor)):
        return f"is a {type(weight).__name__}, which must first be made an ordinary tensor"
    if weight.is_nested or weight.is_quantized:
        return f"is {'nested' if weight.is_nested else weight.dtype}, and must first be made an ordinary tensor"
    return ""


def _is_ordinary(tensor: Tensor) -> bool:
    """A subclass is, if it leaves every operation to PyTorch."""
    own = [vars(kind) for kind in type(tensor).__mro__ if kind not in nn.Parameter.__mro__]
    return not any("__torch_function__" in names or "__torch_dispatch__" in names for names in own)


def _masked(layer: nn.Module, name: str) -> Any:
    """torch.nn.utils.prune refreshes `layer.weight` only at a forward pass, so that may be out of date."""
    if hasattr(layer, f"{name}_orig") and hasattr(layer, f"{name}_mask"):
        return getattr(layer, f"{name}_orig") * getattr(layer, f"{name}_mask")
    return getattr(layer, name)
