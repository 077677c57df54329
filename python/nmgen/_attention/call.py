"""Attention over the edges of a graph."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import Error
from . import compute as _attention_compute
from . import operators as _attention_operators
from .edges import Edges
from .graph import Graph
from .operands import Operands, refuse_double_backward, refuse_tangents, wanted_gradients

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
    for name, operand in (("q", q), ("k", k), ("v", v)):
        _require_tensor(name, operand)
    for name, optional in (("bias", bias), ("edge_key", edge_key), ("edge_value", edge_value)):
        if optional is not None:
            _require_tensor(name, optional)
    if isinstance(scale, Tensor):
        raise Error("scale must be a number, and is a tensor; to learn it, multiply q by it and pass scale=1")
    return attend(q, k, v, graph._handle if is_traced(q) else graph._edges, bias, scale, edge_key, edge_value, dropout)


def is_traced(q: Tensor) -> bool:
    """Whether something must see the call as an operator. That costs more than the launch, so eager calls avoid it."""
    return torch.compiler.is_compiling() or type(q) is not Tensor or bool(torch._C._get_tracing_state())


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
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := q.device.type):
        dtype = torch.get_autocast_dtype(device)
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
        return _attention_operators.attention(graph, *arguments, for_backward)[0]  # type: ignore[no-any-return]
    if for_backward:
        return SparseAttention.apply(graph, *arguments)  # type: ignore[no-any-return]
    return _attention_compute.forward(Operands._make(arguments), graph, for_backward=False)[0]


class SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Edges, *arguments: Any) -> Tensor:
        operands = Operands._make(arguments)
        out, statistics = _attention_compute.forward(operands, edges, for_backward=True)
        ctx.save_for_backward(*arguments[:7], out, statistics)
        ctx.settings = edges, operands.scale, operands.dropout, operands.edge_key is operands.edge_value
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        *tensors, out, statistics = ctx.saved_tensors
        edges, scale, dropout, summed = ctx.settings
        operands = Operands._make([*tensors, scale, dropout])
        wanted = wanted_gradients(ctx.needs_input_grad[1:], summed)
        gradients = _attention_compute.backward(operands, edges, out, statistics, out_gradient, wanted)
        return None, *gradients, None, None, None


def _require_tensor(name: str, operand: Tensor) -> None:
    if not isinstance(operand, Tensor):
        raise Error(f"{name} must be a tensor, and is a {type(operand).__name__}")


def _autocast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """As autocast treats the operands of PyTorch's own attention."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(dtype)
