"""A layer's product, by the route that autocast, autograd and tracing each need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._calls import autocast_dtype, is_forward_mode, is_traced
from .._core import Error
from . import compute
from .kind import Kind, kind_named

# Each is called as a product is traced, and so by the thread that will compile it. Inductor's settings are a thread's.
BEFORE_COMPILING: set[Callable[[], None]] = set()


def product(input: Tensor, scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind) -> Tensor:
    """`packed` is the weight in the kernels' layout, and `biases` are the consecutive parts of the bias."""
    if scales is not None:
        input, scales = input.detach(), scales.detach()
    if is_forward_mode():
        return _multiply_dual(input, scales, packed, biases, kind)
    if (dtype := autocast_dtype(input)) is not None:
        return _autocast(input, scales, packed, biases, kind, dtype)
    return _multiply(input, scales, packed, biases, kind)


def columns_of(y: Tensor, rows: slice, x: Tensor, packed: Tensor, bias: Tensor | None, kind: Kind) -> Tensor:
    """A copy of what some rows of the weight gave to a product that recorded no gradient, with gradients of its own."""
    arguments = (y, x, packed, bias, kind.bare.key, rows.start, rows.stop, rows.step)
    return columns_operator(*arguments) if is_traced(x) else EagerColumns.apply(*arguments)  # type: ignore[no-any-return]


def _autocast(
    x: Tensor, x_scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind, dtype: torch.dtype
) -> Tensor:
    is_plain = x_scales is None and x.is_floating_point()
    if kind.dtype not in (dtype, torch.float32):
        return _multiply_dense(x.to(dtype) if is_plain else x, x_scales, packed, biases, kind, dtype)
    if is_plain and dtype is torch.float16 and kind.dtype is not dtype:
        x = x.to(dtype)  # It overflows where nn.Linear's does. bfloat16 has the range of float32.
    if is_plain and x.dtype is not kind.dtype:
        x = x.to(kind.dtype)
    biases = [bias if bias.dtype is kind.dtype else bias.to(kind.dtype) for bias in biases]
    return _multiply(x, x_scales, packed, biases, kind).to(dtype)


def _multiply(x: Tensor, x_scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind) -> Tensor:
    bias = biases[0] if biases else None
    if torch.is_grad_enabled() and (x.requires_grad or any(part.requires_grad for part in biases)):
        # The activation's gradient needs its input, which a fused kernel never stores.
        bias = compute.in_layout_order(torch.cat(list(biases)), kind) if len(biases) > 1 else bias
        return compute.epilogue(linear_operator(x, packed, bias, kind.bare.key, x_scales), kind)
    if is_traced(x):
        if len(biases) > 1:
            return fused_operator(x, packed, biases, kind.key, x_scales)  # type: ignore[no-any-return]
        return linear_operator(x, packed, bias, kind.key, x_scales)  # type: ignore[no-any-return]
    return compute.linear(x, packed, compute.joined(biases) if len(biases) > 1 else bias, kind, x_scales)


def _multiply_dense(
    x: Tensor, x_scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind, dtype: torch.dtype
) -> Tensor:
    """float16 lacks bfloat16's range, and bfloat16 lacks float16's digits, so neither's kernel can serve the other.

    As nn.Linear does under autocast, it multiplies by a temporary weight in `dtype`. That is not kept for the gradient.
    """
    compute.check_input(x, packed, kind, x_scales, dtype)
    if x_scales is not None:
        x = compute.dequantised(x, x_scales).to(dtype)
    bias = compute.in_layout_order(torch.cat([part.to(dtype) for part in biases]), kind) if biases else None
    weight = expand_operator(packed, kind.bare.key).to(dtype)
    y = torch.nn.functional.linear(x.detach(), weight, None if bias is None else bias.detach())
    if torch.is_grad_enabled():
        y = columns_of(y, slice(0, kind.n, 1), x, packed, bias, kind)
    return compute.epilogue(y, kind)


def _multiply_dual(x: Tensor, x_scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind) -> Tensor:
    """A kernel would drop the tangents, and they would be taken for zero. So a dense product supplies them."""
    if x_scales is not None:
        x = compute.dequantised(x, x_scales).to(kind.dtype)
    bias = compute.in_layout_order(torch.cat(list(biases)), kind) if biases else None
    y = torch.nn.functional.linear(x, expand_operator(packed, kind.bare.key), bias)
    if kind.code_dtype is not None and x_scales is None:  # Derivatives pass straight through the rounding of x.
        own_bias = None if bias is None else bias.detach().to(kind.dtype)
        rounded = linear_operator(x.detach().to(kind.dtype), packed, own_bias, kind.bare.key)
        y = rounded.to(y.dtype) + (y - y.detach())
    return compute.epilogue(y, kind)


# The operators, for autograd and traced calls. `kind` is the key of a Kind.


@torch.library.custom_op("nmgen::linear", mutates_args=())
def linear_operator(
    x: Tensor, packed: Tensor, bias: Tensor | None, kind: str, x_scales: Tensor | None = None
) -> Tensor:
    return compute.linear(x, packed, bias, kind_named(kind), x_scales)


@torch.library.custom_op("nmgen::fused_linear", mutates_args=())
def fused_operator(x: Tensor, packed: Tensor, biases: Sequence[Tensor], kind: str, x_scales: Tensor | None) -> Tensor:
    """The bias is in parts, which the compiler would join with a kernel even if they are adjacent. No gradient."""
    return compute.linear(x, packed, compute.joined(biases), kind_named(kind), x_scales)


@torch.library.custom_op("nmgen::linear_codes", mutates_args=())
def codes_operator(
    x: Tensor, packed: Tensor, biases: Sequence[Tensor], kind: str, x_scales: Tensor | None, y_scale: Tensor
) -> Tensor:
    """It gives fp8 codes in place of y. No gradient."""
    return compute.linear(x, packed, compute.joined(biases) if biases else None, kind_named(kind), x_scales, y_scale)


@torch.library.custom_op("nmgen::expand", mutates_args=())
def expand_operator(packed: Tensor, kind: str) -> Tensor:
    return compute.expand(packed, kind_named(kind))


@torch.library.custom_op("nmgen::input_gradient", mutates_args=())
def gradient_operator(y_gradient: Tensor, packed: Tensor, kind: str, first_row: int, row_step: int) -> Tensor:
    return compute.input_gradient(y_gradient, packed, kind_named(kind), first_row, row_step)


@linear_operator.register_fake
def _linear_shape(x: Tensor, packed: Tensor, bias: Tensor | None, kind: str, x_scales: Tensor | None = None) -> Tensor:
    named = kind_named(kind)
    compute.check_operands(x, packed, bias, named, x_scales)
    for prepare in BEFORE_COMPILING:
        prepare()
    return x.new_empty((*x.shape[:-1], named.outputs), dtype=named.dtype)


@fused_operator.register_fake
def _fused_shape(x: Tensor, packed: Tensor, biases: Sequence[Tensor], kind: str, x_scales: Tensor | None) -> Tensor:
    return linear_operator(x, packed, torch.cat(list(biases)), kind, x_scales)  # type: ignore[no-any-return]


@codes_operator.register_fake
def _codes_shape(
    x: Tensor, packed: Tensor, biases: Sequence[Tensor], kind: str, x_scales: Tensor | None, y_scale: Tensor
) -> Tensor:
    return x.new_empty((*x.shape[:-1], kind_named(kind).outputs), dtype=compute.FP8)


@expand_operator.register_fake
def _expand_shape(packed: Tensor, kind: str) -> Tensor:
    named = kind_named(kind)
    return packed.new_empty((named.n, named.k), dtype=named.dtype)


@gradient_operator.register_fake
def _gradient_shape(y_gradient: Tensor, packed: Tensor, kind: str, first_row: int, row_step: int) -> Tensor:
    named = kind_named(kind)
    compute.check_gradient(y_gradient, packed, named)
    return y_gradient.new_empty((*y_gradient.shape[:-1], named.k))


def _input_gradient(y_gradient: Tensor, packed: Tensor, kind: Kind, rows: slice) -> Tensor:
    """A dense product serves where this gradient is itself differentiated, and where one served the forward pass."""
    is_differentiated = (torch.is_grad_enabled() and y_gradient.requires_grad) or is_forward_mode()
    if is_differentiated or kind.dtype not in (y_gradient.dtype, torch.float32):
        return y_gradient @ expand_operator(packed, kind.key)[rows].to(y_gradient.dtype)  # type: ignore[no-any-return]
    return gradient_operator(y_gradient.to(kind.dtype), packed, kind.key, rows.start, rows.step)  # type: ignore[no-any-return]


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
    x_gradient = _input_gradient(y_gradient, packed, kind, slice(0, kind.n, 1)) if x_needs_it else None
    bias_gradient = y_gradient.reshape(-1, kind.n).sum(0) if bias_needs_it else None
    return x_gradient, None, bias_gradient, None, None


linear_operator.register_autograd(_backward, setup_context=_save_for_backward)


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
    """The gradient has autocast's dtype."""
    (packed,) = ctx.saved_tensors
    _, x_needs_it, _, bias_needs_it, *_ = ctx.needs_input_grad
    x_gradient = _input_gradient(gradient, packed, kind_named(ctx.kind), ctx.rows) if x_needs_it else None
    bias_gradient = gradient.reshape(-1, gradient.shape[-1]).sum(0) if bias_needs_it else None
    return None, x_gradient, None, bias_gradient, None, None, None, None


columns_operator = torch.library.custom_op("nmgen::columns", _columns, mutates_args=())
columns_operator.register_fake(_columns)
columns_operator.register_autograd(_columns_backward, setup_context=_save_rows)


class EagerColumns(torch.autograd.Function):
    """`columns_operator`, in a fraction of an operator's host time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_rows(ctx, inputs, None)
        return _columns(*inputs)

    backward = staticmethod(_columns_backward)
