"""Reads the ordinary layers that a SparseLinear can replace: nn.Linear and GPT-2's Conv1D, masked or not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.sparse import SparseSemiStructuredTensor

from .._calls import hook_tables
from .._core import Error
from .._library import DTYPES
from .read_only import WeightView


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is transformers' linear layer whose weight is [k, n]. Its name spares us importing transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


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


def obstacle(layer: nn.Module) -> str:
    """Why a SparseLinear cannot take the layer's place, or nothing."""
    if not is_conv1d(layer) and type(layer).forward is not nn.Linear.forward:
        return f"{type(layer).__name__} has a forward of its own"
    hooks = [hook for table in hook_tables(layer) for hook in table.values()]
    if "forward" in vars(layer) or not all(isinstance(hook, BasePruningMethod) for hook in hooks):
        return "it has hooks, which would be lost"
    weight, bias = _masked(layer, "weight"), _masked(layer, "bias")
    if unreadable := _why_unreadable(weight):
        return f"its weight {unreadable}"
    if bias is not None and not (_is_ordinary(bias) and bias.layout is torch.strided):
        return f"its bias is a {type(bias).__name__} with the layout {bias.layout}, which a kernel cannot read"
    if weight.dtype not in DTYPES.values():
        return f"its type is {weight.dtype}"
    if weight.is_meta:
        return "on the meta device, so it has no values"
    return "empty" if weight.numel() == 0 else ""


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
