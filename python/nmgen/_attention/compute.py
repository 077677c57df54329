"""The two passes of attention, on a GPU or a CPU. Neither records a gradient."""

import torch
from torch import Tensor

from . import gpu as _attention_gpu
from . import host as _attention_host
from .edges import Edges, HostEdges
from .operands import Operands, Wanted, check_operands


def forward(operands: Operands, edges: Edges, for_backward: bool) -> tuple[Tensor, Tensor | None]:
    """The result and, if asked for, the softmax's statistics. Only the kernels have a use for those."""
    check_operands(operands, edges)
    q = operands.q
    statistics = new_statistics(q) if for_backward else None
    if edges.count == 0:
        out = q.new_zeros(q.shape)
    elif isinstance(edges, HostEdges):
        out = _attention_host.forward(operands, edges)
    else:
        return _attention_gpu.forward(operands, edges, statistics), statistics
    return out, None if statistics is None else statistics.zero_()


def backward(
    operands: Operands, edges: Edges, out: Tensor, statistics: Tensor, out_gradient: Tensor, wanted: Wanted
) -> list[Tensor | None]:
    """The gradients of q, k, v, bias, edge_key and edge_value."""
    if edges.count == 0:
        return [None if like is None else like.new_zeros(like.shape) for like in with_gradients(operands, wanted)]
    if isinstance(edges, HostEdges):
        return _attention_host.backward(operands, edges, out_gradient, wanted)
    return _attention_gpu.backward(operands, edges, out, statistics, out_gradient, wanted)


def new_statistics(q: Tensor) -> Tensor:
    rows, heads, _ = q.shape
    return q.new_empty(rows, heads, 2, dtype=torch.float32)


def with_gradients(operands: Operands, wanted: Wanted) -> list[Tensor | None]:
    """The six tensors, with None for each that gets no gradient."""
    return [
        *operands[:3],
        *(operand if is_wanted else None for operand, is_wanted in zip(operands[3:6], wanted[:3], strict=True)),
    ]
