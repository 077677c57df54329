"""Reads the ordinary layers that a SparseLinear can replace: nn.Linear and GPT-2's Conv1D, masked or not."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from ._hooks import hook_tables
from ._packing import DTYPES


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is transformers' linear layer whose weight is [k, n]. Its name spares us importing transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def matrix_of(layer: nn.Module) -> Tensor:
    """[n, k]"""
    weight: Tensor = _masked(layer, "weight").detach()
    return weight.t() if is_conv1d(layer) else weight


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
    matrix = matrix_of(layer)
    if matrix.dtype not in DTYPES.values():
        return f"its type is {matrix.dtype}"
    if matrix.is_meta:
        return "on the meta device, so it has no values"
    return "empty" if matrix.numel() == 0 else ""


def _masked(layer: nn.Module, name: str) -> Any:
    """torch.nn.utils.prune refreshes `layer.weight` only at a forward pass, so that may be out of date."""
    if hasattr(layer, f"{name}_orig") and hasattr(layer, f"{name}_mask"):
        return getattr(layer, f"{name}_orig") * getattr(layer, f"{name}_mask")
    return getattr(layer, name)
