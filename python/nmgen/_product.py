"""A layer's product, by the route that autocast, autograd and tracing each need."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _compute, _operators
from ._kind import Kind


def product(input: Tensor, scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind) -> Tensor:
    """`packed` is the weight in the kernels' layout, and `biases` are the consecutive parts of the bias."""
    if scales is not None:
        return _multiply(input.detach(), scales.detach(), packed, biases, kind)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := input.device.type):
        # The weight exists in one dtype, so the product is formed in that.
        x = input.to(kind.dtype) if input.is_floating_point() else input
        return _multiply(x, None, packed, biases, kind).to(torch.get_autocast_dtype(device))
    return _multiply(input, None, packed, biases, kind)


def _multiply(x: Tensor, x_scales: Tensor | None, packed: Tensor, biases: Sequence[Tensor], kind: Kind) -> Tensor:
    bias = biases[0] if biases else None
    if torch.is_grad_enabled() and (x.requires_grad or any(part.requires_grad for part in biases)):
        # The activation's gradient needs its input, which a fused kernel never stores.
        bias = _compute.in_layout_order(torch.cat(list(biases)), kind) if len(biases) > 1 else bias
        return _compute.epilogue(_operators.linear(x, packed, bias, kind.bare.key, x_scales), kind)
    if torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._get_tracing_state():
        if len(biases) > 1:
            return _operators.fused_linear(x, packed, biases, kind.key, x_scales)  # type: ignore[no-any-return]
        return _operators.linear(x, packed, bias, kind.key, x_scales)  # type: ignore[no-any-return]
    return _compute.linear(x, packed, _compute.joined(biases) if len(biases) > 1 else bias, kind, x_scales)
