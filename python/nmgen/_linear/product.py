"""A layer's product, by the route that autocast, autograd and tracing each need."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import compute as _compute
from . import operators as _operators
from .kind import Kind


def product(input: Tensor, scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind) -> Tensor:
    """`packed` is the weight in the kernels' layout, and `biases` are the consecutive parts of the bias."""
    if scales is not None:
        input, scales = input.detach(), scales.detach()
    if is_forward_mode():
        return _multiply_dual(input, scales, packed, biases, kind)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := input.device.type):
        return _autocast(input, scales, packed, biases, kind, torch.get_autocast_dtype(device))
    return _multiply(input, scales, packed, biases, kind)


def is_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def columns_of(y: Tensor, rows: slice, x: Tensor, packed: Tensor, bias: Tensor | None, kind: Kind) -> Tensor:
    """A copy of what some rows of the weight gave to a product that recorded no gradient, with gradients of its own."""
    arguments = (y, x, packed, bias, kind.bare.key, rows.start, rows.stop, rows.step)
    return _operators.columns(*arguments) if _is_traced(x) else _operators.EagerColumns.apply(*arguments)  # type: ignore[no-any-return]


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
        bias = _compute.in_layout_order(torch.cat(list(biases)), kind) if len(biases) > 1 else bias
        return _compute.epilogue(_operators.linear(x, packed, bias, kind.bare.key, x_scales), kind)
    if _is_traced(x):
        if len(biases) > 1:
            return _operators.fused_linear(x, packed, biases, kind.key, x_scales)  # type: ignore[no-any-return]
        return _operators.linear(x, packed, bias, kind.key, x_scales)  # type: ignore[no-any-return]
    return _compute.linear(x, packed, _compute.joined(biases) if len(biases) > 1 else bias, kind, x_scales)


def _multiply_dense(
    x: Tensor, x_scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind, dtype: torch.dtype
) -> Tensor:
    """float16 lacks bfloat16's range, and bfloat16 lacks float16's digits, so neither's kernel can serve the other.

    As nn.Linear does under autocast, it multiplies by a temporary weight in `dtype`. That is not kept for the gradient.
    """
    _compute.check_input(x, packed, kind, x_scales, dtype)
    if x_scales is not None:
        x = _compute.dequantised(x, x_scales).to(dtype)
    bias = _compute.in_layout_order(torch.cat([part.to(dtype) for part in biases]), kind) if biases else None
    weight = _operators.expand(packed, kind.bare.key).to(dtype)
    y = torch.nn.functional.linear(x.detach(), weight, None if bias is None else bias.detach())
    if torch.is_grad_enabled():
        y = columns_of(y, slice(0, kind.n, 1), x, packed, bias, kind)
    return _compute.epilogue(y, kind)


def _multiply_dual(x: Tensor, x_scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind) -> Tensor:
    """A kernel would drop the tangents, and they would be taken for zero. So a dense product supplies them."""
    if x_scales is not None:
        x = _compute.dequantised(x, x_scales).to(kind.dtype)
    bias = _compute.in_layout_order(torch.cat(list(biases)), kind) if biases else None
    y = torch.nn.functional.linear(x, _operators.expand(packed, kind.bare.key), bias)
    if kind.code_dtype is not None and x_scales is None:  # Derivatives pass straight through the rounding of x.
        own_bias = None if bias is None else bias.detach().to(kind.dtype)
        rounded = _operators.linear(x.detach().to(kind.dtype), packed, own_bias, kind.bare.key)
        y = rounded.to(y.dtype) + (y - y.detach())
    return _compute.epilogue(y, kind)


def _is_traced(x: Tensor) -> bool:
    """Whether something must see the call as an operator, which costs the host more than a whole direct one."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._get_tracing_state() is not None
