"""Attention over the edges of a graph, by the route that autocast, autograd and tracing each need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._calls import autocast_dtype, is_forward_mode, is_traced
from .._core import Error
from .graph import OPERATOR_OPTIONS, Graph, edges_of
from .operands import Edges, Operands, Wanted, check_operands

SEEDS = 2**62


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Graph,
    bias: Tensor | None = None,
    scale: float | None = None,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """For each row i and head, over the row's edges e and their columns j:

        out[i] = Σ dropout(softmax(scale · q[i] · (k[j] + edge_key[e]) + bias[e])) · (v[j] + edge_value[e])

    A row with no edge gives zeros. All tensors are on the graph's device, and all but the bias have one dtype.

    Args:
        q: [rows, heads, d], with d from 1 to 256. The result has this shape too.
        k, v: [columns, heads, d].
        graph: The edges to follow.
        bias: [edges, heads], in the dtype of q or, beside 16 bits, in float32. Autocast never rounds it.
        scale: By default 1 / √d.
        edge_key, edge_value: [edges, heads, d].
        dropout: The chance that an edge is dropped from a head. Pass 0 when not training.
    """
    if not isinstance(graph, Graph):
        raise Error(f"graph must be an nmgen.Graph, and is a {type(graph).__name__}; see Graph.from_edge_index")
    for name, operand in zip(Operands._fields, (q, k, v, bias, edge_key, edge_value), strict=False):
        if not isinstance(operand, Tensor) and (operand is not None or name in ("q", "k", "v")):
            raise Error(f"{name} must be a tensor, and is a {type(operand).__name__}")
    if isinstance(scale, Tensor):
        raise Error("scale must be a number, and is a tensor; to learn it, multiply q by it and pass scale=1")
    return attend(q, k, v, graph._handle if is_traced(q) else graph._edges, bias, scale, edge_key, edge_value, dropout)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Edges | Tensor,
    bias: Tensor | None,
    scale: float | None,
    edge_key: Tensor | None,
    edge_value: Tensor | None,
    dropout: float,
) -> Tensor:
    """`graph` is a handle if the call is traced."""
    if not 0 <= dropout <= 1:
        raise Error(f"dropout is {dropout}, but must be from 0 to 1")
    tensors: list[Any] = [q, k, v, bias, edge_key, edge_value]
    # The kernels would drop a tangent, and what follows would take the result's for zero.
    if is_forward_mode() and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise Error("sparse_attention has no forward-mode derivative; use the backward pass")
    if (dtype := autocast_dtype(q)) is not None:
        tensors = [_autocast(tensor, dtype) for tensor in (q, k, v)]
        # Only the differences within a row's bias count, and rounding would lose them.
        tensors.append(bias if bias is None or bias.dtype is dtype else _autocast(bias, torch.float32))
        tensors.append(_autocast(edge_key, dtype))
        tensors.append(tensors[4] if edge_value is edge_key else _autocast(edge_value, dtype))
    # Drawn on the device, so that each replay of a CUDA graph drops other edges.
    seed = torch.randint(SEEDS, (1,), device=q.device) if dropout else None
    arguments = (*tensors, seed, scale, dropout)

    for_backward = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    if isinstance(graph, Tensor):
        # What torch.jit.trace records must serve with and without gradients.
        for_backward = for_backward or torch.jit.is_tracing()  # type: ignore[attr-defined]
        return attention(graph, *arguments, for_backward)[0]  # type: ignore[no-any-return]
    if for_backward:
        return SparseAttention.apply(graph, *arguments)  # type: ignore[no-any-return]
    return _forward(Operands._make(arguments), graph, for_backward=False)[0]


def _autocast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """As autocast treats the operands of PyTorch's own attention."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(dtype)


def _forward(operands: Operands, edges: Edges, for_backward: bool) -> tuple[Tensor, Tensor | None]:
    """The result and, if asked for, the softmax's statistics."""
    check_operands(operands, edges)
    q = operands.q
    statistics = _new_statistics(q) if for_backward else None
    if edges.count == 0:
        return q.new_zeros(q.shape), None if statistics is None else statistics.zero_()
    return edges.forward(operands, statistics), statistics


def _backward(
    operands: Operands, edges: Edges, out: Tensor, statistics: Tensor, out_gradient: Tensor, wanted: Wanted
) -> list[Tensor | None]:
    if edges.count == 0:
        return [None if like is None else like.new_zeros(like.shape) for like in _with_gradients(operands, wanted)]
    return edges.backward(operands, out, statistics, out_gradient, wanted)


def _new_statistics(q: Tensor) -> Tensor:
    rows, heads, _ = q.shape
    return q.new_empty(rows, heads, 2, dtype=torch.float32)


def _with_gradients(operands: Operands, wanted: Wanted) -> list[Tensor | None]:
    """The six tensors, with None for each that gets no gradient."""
    optional = zip(operands[3:6], wanted[:3], strict=True)
    return [*operands[:3], *(operand if is_wanted else None for operand, is_wanted in optional)]


def _save(ctx: Any, handle: Tensor | None, operands: Operands, out: Tensor, statistics: Tensor | None) -> None:
    ctx.save_for_backward(handle, out, statistics, *operands[:7])
    ctx.settings = operands.scale, operands.dropout, operands.edge_key is operands.edge_value


def _saved(ctx: Any) -> tuple[Tensor, Operands, Tensor, Tensor, Wanted]:
    if torch.is_grad_enabled():
        raise Error("sparse_attention has no second derivative, so its backward pass cannot have create_graph=True")
    handle, out, statistics, *tensors = ctx.saved_tensors
    scale, dropout, summed = ctx.settings
    bias, edge_key, edge_value = ctx.needs_input_grad[4:7]
    wanted = Wanted(bias, edge_key, edge_value and not summed, summed and edge_key)
    return handle, Operands._make([*tensors, scale, dropout]), out, statistics, wanted


class SparseAttention(torch.autograd.Function):
    """For eager calls. It takes a fraction of an operator's host time."""

    @staticmethod
    def forward(ctx: Any, edges: Edges, *arguments: Any) -> Tensor:
        operands, ctx.edges = Operands._make(arguments), edges
        out, statistics = _forward(operands, edges, for_backward=True)
        _save(ctx, None, operands, out, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, operands, out, statistics, wanted = _saved(ctx)
        return None, *_backward(operands, ctx.edges, out, statistics, out_gradient, wanted), None, None, None


# The operators, for traced calls. `graph` is a handle, and the next nine arguments are the Operands.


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
    out, statistics = _forward(operands, edges_of(graph), for_backward)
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
    gradients = _backward(operands, edges_of(graph), out, statistics, out_gradient, Wanted(*wanted))
    return [gradient for gradient in gradients if gradient is not None]


@attention.register_fake
def _attention_shapes(graph: Tensor, q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    for_backward = others[-1]
    return q.new_empty(q.shape), _new_statistics(q) if for_backward else q.new_empty(0)


@attention_backward.register_fake
def _gradient_shapes(graph: Tensor, *arguments: Any) -> list[Tensor]:
    operands = _with_gradients(Operands(*arguments[:9]), Wanted(*arguments[-1]))
    return [like.new_empty(like.shape) for like in operands if like is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    graph, *operands, for_backward = inputs
    if not for_backward:
        raise Error("nmgen::attention keeps what a gradient needs only if for_backward is set")
    _save(ctx, graph, Operands._make(operands), *output)
    ctx.mark_non_differentiable(output[1])


def _traced_backward(ctx: Any, out_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    graph, operands, out, statistics, wanted = _saved(ctx)
    formed = iter(attention_backward(graph, *operands, out, statistics, out_gradient, list(wanted)))
    gradients = [None if like is None else next(formed) for like in _with_gradients(operands, wanted)]
    return None, *gradients, None, None, None, None


attention.register_autograd(_traced_backward, setup_context=_save_for_backward)
