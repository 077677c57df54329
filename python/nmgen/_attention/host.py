"""Attention on a CPU, in plain PyTorch. Like the kernels, it works in at least float32 and rounds once."""

import math

import torch
from torch import Tensor

from .._core import Error
from .operands import Edges, Operands, Wanted


class HostEdges(Edges):
    def __init__(self, edge_index: Tensor, rows: int, columns: int) -> None:
        super().__init__(edge_index.device, rows, columns, edge_index.shape[1])
        with torch.inference_mode(False):  # The graph may outlive that mode.
            self.edge_index = edge_index.to(torch.int64, copy=True)
        self.sources, self.targets = self.edge_index
        _check_range(self.sources, "source", columns)
        _check_range(self.targets, "target", rows)

    def forward(self, operands: Operands, statistics: Tensor | None) -> Tensor:
        if statistics is not None:  # Only the kernels have a use for them.
            statistics.zero_()
        terms = EdgeTerms(operands, self)
        messages = terms.after_dropout(terms.weights).unsqueeze(-1) * terms.values
        return sum_at(self.targets, messages, self.rows).to(operands.q.dtype)

    def backward(
        self, operands: Operands, out: Tensor, statistics: Tensor, out_gradient: Tensor, wanted: Wanted
    ) -> list[Tensor | None]:
        terms = EdgeTerms(operands, self)
        of_messages = out_gradient.to(terms.values.dtype)[self.targets]
        of_values = terms.after_dropout(terms.weights).unsqueeze(-1) * of_messages
        of_weights = terms.after_dropout((of_messages * terms.values).sum(-1))
        row_means = sum_at(self.targets, terms.weights * of_weights, self.rows)
        of_scores = terms.weights * (of_weights - row_means[self.targets])
        of_products = terms.scale * of_scores[..., None]
        of_keys = of_products * terms.queries
        gradients = [
            sum_at(self.targets, of_products * terms.keys, self.rows),
            sum_at(self.sources, of_keys, self.columns),
            sum_at(self.sources, of_values, self.columns),
            of_scores if wanted.bias else None,
            (of_keys + of_values if wanted.summed else of_keys) if wanted.edge_key else None,
            of_values if wanted.edge_value else None,
        ]
        return [
            None if gradient is None or operand is None else gradient.to(operand.dtype).contiguous()
            for gradient, operand in zip(gradients, operands[:6], strict=True)
        ]


class EdgeTerms:
    """What each edge brings to each head."""

    def __init__(self, operands: Operands, edges: HostEdges) -> None:
        q, k, v, bias, edge_key, edge_value, seed, scale, dropout = operands
        dtype = torch.promote_types(q.dtype, torch.float32)
        self.scale = 1 / math.sqrt(q.shape[2]) if scale is None else scale
        self.queries = q.to(dtype).index_select(0, edges.targets)
        self.keys = _plus(k.to(dtype).index_select(0, edges.sources), edge_key)
        self.values = _plus(v.to(dtype).index_select(0, edges.sources), edge_value)
        self.weights = softmax(_plus(self.scale * (self.queries * self.keys).sum(-1), bias), edges.targets, edges.rows)
        self._kept: Tensor | float | None = None
        if seed is not None:
            draws = torch.rand(self.weights.shape, generator=torch.Generator().manual_seed(int(seed)), device="cpu")
            self._kept = (draws >= dropout).to(dtype) / (1 - dropout) if dropout < 1 else 0.0

    def after_dropout(self, of_edges: Tensor) -> Tensor:
        return of_edges if self._kept is None else of_edges * self._kept


def softmax(scores: Tensor, targets: Tensor, rows: int) -> Tensor:
    """Of [edges, heads], over each row's edges. Autograd and TorchScript can follow it, on any device."""
    peaks = scores.new_full((rows, scores.shape[1]), -math.inf)
    peaks.scatter_reduce_(0, targets[:, None].expand_as(scores), scores.detach(), "amax")
    # A finite peak and the clamp serve a row whose every bias is -inf, which gives zeros.
    powers = (scores - peaks.nan_to_num_(math.nan, math.inf, 0.0).index_select(0, targets)).exp_()
    return powers / sum_at(targets, powers, rows).clamp(min=1).index_select(0, targets)


def sum_at(nodes: Tensor, terms: Tensor, count: int) -> Tensor:
    shape = list(terms.shape)
    shape[0] = count
    return terms.new_zeros(shape).index_add_(0, nodes, terms)


def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


def _check_range(ids: Tensor, role: str, nodes: int) -> None:
    if len(outside := ((ids < 0) | (ids >= nodes)).nonzero()):
        edge = int(outside[0])
        raise Error(f"the {role} of edge {edge} is {ids[edge]}, but there are {nodes} such nodes, numbered from 0")
