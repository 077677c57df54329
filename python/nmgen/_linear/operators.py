"""The computations as PyTorch operators, for autograd and torch.compile. `kind` is the key of a Kind."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import Error
from . import compute as _compute
from .kind import kind_named


@torch.library.custom_op("nmgen::linear", mutates_args=())
def linear(x: Tensor, packed: Tensor, bias: Tensor | None, kind: str, x_scales: Tensor | None = None) -> Tensor:
    return _compute.linear(x, packed, bias, kind_named(kind), x_scales)


@torch.library.custom_op("nmgen::fused_linear", mutates_args=())
def fused_linear(x: Tensor, packed: Tensor, biases: Sequence[Tensor], kind: str, x_scales: Tensor | None) -> Tensor:
    """The bias is in parts, which the compiler would join with a kernel even if they are adjacent. No gradient."""
    return _compute.linear(x, packed, _compute.joined(biases), kind_named(kind), x_scales)


@torch.library.custom_op("nmgen::expand", mutates_args=())
def expand(packed: Tensor, kind: str) -> Tensor:
    return _compute.expand(packed, kind_named(kind))


@linear.register_fake
def _linear_shape(x: Tensor, packed: Tensor, bias: Tensor | None, kind: str, x_scales: Tensor | None = None) -> Tensor:
    named = kind_named(kind)
    _compute.check_operands(x, packed, bias, named, x_scales)
    return x.new_empty((*x.shape[:-1], named.outputs), dtype=named.dtype)


@fused_linear.register_fake
def _fused_shape(x: Tensor, packed: Tensor, biases: Sequence[Tensor], kind: str, x_scales: Tensor | None) -> Tensor:
    return linear(x, packed, torch.cat(list(biases)), kind, x_scales)  # type: ignore[no-any-return]


@expand.register_fake
def _expand_shape(packed: Tensor, kind: str) -> Tensor:
    named = kind_named(kind)
    return packed.new_empty((named.n, named.k), dtype=named.dtype)


def _save_for_backward(
    ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None, str, Tensor | None], output: Tensor
) -> None:
    _, packed, _, ctx.kind, _ = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None, None, None]:
    """The input's gradient passes straight through any rounding of the input."""
    kind = kind_named(ctx.kind)
    if kind.activation != "none":
        raise Error(f"nmgen::linear has no gradient through a fused {kind.activation}; call the SparseLinear instead")
    (packed,) = ctx.saved_tensors
    x_needs_it, _, bias_needs_it, *_ = ctx.needs_input_grad
    x_gradient = y_gradient @ expand(packed, ctx.kind) if x_needs_it else None
    bias_gradient = y_gradient.reshape(-1, kind.n).sum(0) if bias_needs_it else None
    return x_gradient, None, bias_gradient, None, None


linear.register_autograd(_backward, setup_context=_save_for_backward)


def _columns(
    y: Tensor, x: Tensor, packed: Tensor, bias: Tensor | None, kind: str, start: int, stop: int, step: int
) -> Tensor:
    """Copies some columns of y = x Wᵀ + bias, which has no gradient. `bias` is that of those columns alone."""
    return torch.slice_copy(y, -1, start, stop, step)


def _save_rows(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    _, _, packed, _, ctx.kind, *rows = inputs
    ctx.rows = slice(*rows)
    ctx.save_for_backward(packed)


def _columns_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """In the dtype of the gradient, which is autocast's."""
    (packed,) = ctx.saved_tensors
    _, x_needs_it, _, bias_needs_it, *_ = ctx.needs_input_grad
    x_gradient = gradient @ expand(packed, ctx.kind)[ctx.rows].to(gradient.dtype) if x_needs_it else None
    bias_gradient = gradient.reshape(-1, gradient.shape[-1]).sum(0) if bias_needs_it else None
    return None, x_gradient, None, bias_gradient, None, None, None, None


columns = torch.library.custom_op("nmgen::columns", _columns, mutates_args=())
columns.register_fake(_columns)
columns.register_autograd(_columns_backward, setup_context=_save_rows)


class EagerColumns(torch.autograd.Function):
    """`columns`, in a fraction of an operator's host time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_rows(ctx, inputs, None)
        return _columns(*inputs)

    backward = staticmethod(_columns_backward)
