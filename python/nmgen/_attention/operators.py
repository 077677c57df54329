"""Attention as PyTorch operators, for torch.compile. `graph` is a handle, and the next nine are the Operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import Error
from . import compute as _attention_compute
from .graph_handles import OPERATOR_OPTIONS, edges_of
from .operands import Operands, Wanted, refuse_double_backward, wanted_gradients


@torch.library.custom_op("nmgen::attention", **OPERATOR_OPTIONS)
def attention(
    graph: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    edge_key: Tensor | None,
    edge_value: Tensor | None,
    seed: Tensor | None,
    scale: float | None,
    dropout: float,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    operands = Operands(q, k, v, bias, edge_key, edge_value, seed, scale, dropout)
    out, statistics = _attention_compute.forward(operands, edges_of(graph), for_backward)
    return out, q.new_empty(0) if statistics is None else statistics


@torch.library.custom_op("nmgen::attention_backward", **OPERATOR_OPTIONS)
def attention_backward(
    graph: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    edge_key: Tensor | None,
    edge_value: Tensor | None,
    seed: Tensor | None,
    scale: float | None,
    dropout: float,
    out: Tensor,
    statistics: Tensor,
    out_gradient: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """An operator cannot return None, so the gradients that are not wanted are left out."""
    operands = Operands(q, k, v, bias, edge_key, edge_value, seed, scale, dropout)
    gradients = _attention_compute.backward(operands, edges_of(graph), out, statistics, out_gradient, Wanted(*wanted))
    return [gradient for gradient in gradients if gradient is not None]


@attention.register_fake
def _attention_shapes(graph: Tensor, q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    for_backward = others[-1]
    return q.new_empty(q.shape), _attention_compute.new_statistics(q) if for_backward else q.new_empty(0)


@attention_backward.register_fake
def _gradient_shapes(graph: Tensor, *arguments: Any) -> list[Tensor]:
    operands = _attention_compute.with_gradients(Operands(*arguments[:9]), Wanted(*arguments[-1]))
    return [like.new_empty(like.shape) for like in operands if like is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    graph, *tensors, ctx.scale, ctx.dropout, for_backward = inputs
    if not for_backward:
        raise Error("nmgen::attention keeps what a gradient needs only if for_backward is set")
    operands = Operands(*inputs[1:-1])
    ctx.summed = operands.edge_key is operands.edge_value
    ctx.save_for_backward(graph, *tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, out_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    graph, *tensors, out, statistics = ctx.saved_tensors
    operands = Operands._make([*tensors, ctx.scale, ctx.dropout])
    wanted = wanted_gradients(ctx.needs_input_grad[1:], ctx.summed)
    formed = iter(attention_backward(graph, *operands, out, statistics, out_gradient, list(wanted)))
    gradients = [None if like is None else next(formed) for like in _attention_compute.with_gradients(operands, wanted)]
    return None, *gradients, None, None, None, None


attention.register_autograd(_backward, setup_context=_save_for_backward)
