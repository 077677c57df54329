"""Attention on a CPU, in plain PyTorch. Like the kernels, it works in at least float32 and rounds once."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._core import Error
from .operands import Edges, Operands, Results, Wanted, wide_dtype

OfEdges = TypeVar("OfEdges", Tensor, Tensor | None)


class HostEdges(Edges):
    def __init__(self, edge_index: Tensor, rows: int, columns: int) -> None:
        super().__init__(edge_index.device, rows, columns, edge_index.shape[1])
        with torch.inference_mode(False):  # The graph may outlive that mode.
            self.edge_index = edge_index.to(torch.int64, copy=True)
        self.sources, self.targets = self.edge_index
        _check_range(self.sources, "source", columns)
        _check_range(self.targets, "target", rows)

    def forward(self, operands: Operands, statistics: Tensor | None, weights: Tensor | None) -> Tensor:
        terms = EdgeTerms(operands, self)
        if statistics is not None:
            statistics[..., 0] = terms.tops
            statistics[..., 1] = torch.where(terms.totals == 0, 0, 1 / terms.totals)
        kept_weights = terms.after_dropout(terms.weights)
        if weights is not None:
            weights.copy_(kept_weights if operands.weights_after_dropout else terms.weights)
        return sum_at(terms.targets, kept_weights.unsqueeze(-1) * terms.values, self.rows).to(operands.q.dtype)

    def backward(
        self, operands: Operands, results: Results, of_results: Results, wanted: Wanted
    ) -> list[Tensor | None]:
        terms = EdgeTerms(operands, self)
        of_messages = of_results.out.to(terms.values.dtype)[terms.targets]
        of_values = terms.after_dropout(terms.weights).unsqueeze(-1) * of_messages
        of_logarithms = terms.weights * terms.after_dropout((of_messages * terms.values).sum(-1))  # Of the weights'.
        if results.weights is not None and of_results.weights is not None:
            of_logarithms += results.weights * of_results.weights
        offsets = sum_at(terms.targets, of_logarithms, self.rows)
        if of_results.statistics is not None:
            offsets -= of_results.statistics[..., 0]
        of_sums, of_queries, of_keys, of_att = terms.score_gradients(
            of_logarithms - terms.weights * offsets[terms.targets]
        )
        of_edge_key, of_att = terms.through_projection(of_keys, of_att)
        is_dot = operands.att is None
        gradients = [
            sum_at(terms.targets, of_queries, self.rows),
            sum_at(terms.sources, of_keys if is_dot else of_keys + of_values, self.columns),
            sum_at(terms.sources, of_values, self.columns) if is_dot else None,
            of_sums if wanted.bias else None,
            (of_edge_key + of_values if wanted.summed else of_edge_key) if wanted.edge_key else None,
            of_values if wanted.edge_value else None,
            of_att,
        ]
        return [
            None if gradient is None or operand is None else gradient.to(operand.dtype).contiguous()
            for gradient, operand in zip(gradients, (*operands[:6], operands.att), strict=True)
        ]

    def products(self, operands: Operands) -> Tensor:
        terms = EdgeTerms(operands, self)
        return terms.after_dropout(terms.unless_replaced((terms.queries * terms.values).sum(-1), 0))


class EdgeTerms:
    """What each edge brings to each head. A score has a sum that ends in the bias, and only GAT's has more."""

    def __init__(self, operands: Operands, edges: HostEdges) -> None:
        q, k, v, bias, edge_key, edge_value, seed, scale, dropout, att, negative_slope, self_loops, _ = operands
        self.sources, self.targets = edges.sources, edges.targets
        self._replaced = None
        if self_loops:
            self._replaced = (self.sources == self.targets).nonzero().squeeze(1)
            nodes = torch.arange(min(edges.rows, edges.columns), device=edges.device)
            self.sources, self.targets = torch.cat([edges.edge_index, nodes.expand(2, -1)], 1)

        dtype = wide_dtype(q)
        self.queries = q.to(dtype).index_select(0, self.targets)
        gathered = k.to(dtype).index_select(0, self.sources)
        edge_key, self._projection = self.unless_replaced(edge_key, 0), None
        if operands.edge_dim() and edge_key is not None and att is not None:
            self._features, att, self._projection = edge_key.to(dtype), att[:1], att[1:]
            edge_key = _contracted("ec,chd->ehd", self._features, self._projection)
        self._keys = _plus(gathered, edge_key)
        gathered = gathered if v is k else v.to(dtype).index_select(0, self.sources)
        self.values = _plus(gathered, self.unless_replaced(edge_value, 0))

        self._att, self._negative_slope = att, negative_slope
        self._scale = 1 / math.sqrt(q.shape[2]) if scale is None else scale
        scores = self._score(self.unless_replaced(bias, 0))
        powers, self.tops = _powers(self.unless_replaced(scores, -math.inf), self.targets, edges.rows)
        self.totals = sum_at(self.targets, powers, edges.rows)
        self.weights = powers / self.totals.clamp(min=1).index_select(0, self.targets)
        self._kept: Tensor | float | None = None
        if seed is not None:
            draws = torch.rand(self.weights.shape, generator=torch.Generator().manual_seed(int(seed)), device="cpu")
            self._kept = (draws >= dropout).to(dtype) / (1 - dropout) if dropout < 1 else 0.0

    def after_dropout(self, of_edges: Tensor) -> Tensor:
        return of_edges if self._kept is None else of_edges * self._kept

    def unless_replaced(self, of_edges: OfEdges, instead: float) -> OfEdges:
        if of_edges is None or self._replaced is None:
            return of_edges
        return of_edges.index_fill(0, self._replaced, instead)

    def _score(self, bias: Tensor | None) -> Tensor:
        att, queries, keys = self._att, self.queries, self._keys
        if att is None:
            return _plus(self._scale * (queries * keys).sum(-1), bias)
        if len(att) == 1:
            self._inputs = queries + keys  # Of the leaky ReLU.
            return _plus((att * nn.functional.leaky_relu(self._inputs, self._negative_slope)).sum(-1), bias)
        self._inputs = _plus((att[0] * queries).sum(-1) + (att[1] * keys).sum(-1), bias)
        return nn.functional.leaky_relu(self._inputs, self._negative_slope)

    def score_gradients(self, of_scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Those of each edge's sum, query and key, and that of att."""
        att = self._att
        if att is None:
            of_products = self._scale * of_scores[..., None]
            return of_scores, of_products * self._keys, of_products * self.queries, None
        if len(att) == 1:
            of_inputs = self._through_leaky_relu(of_scores[..., None])
            of_keys = of_inputs * att
            return of_scores, of_keys, of_keys, (of_inputs * self._inputs).sum(0, keepdim=True)
        of_sums = self._through_leaky_relu(of_scores)
        factors = of_sums[..., None]
        of_att = torch.stack([(factors * self.queries).sum(0), (factors * self._keys).sum(0)])
        return of_sums, factors * att[0], factors * att[1], of_att

    def through_projection(self, of_keys: Tensor, of_att: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The gradients of edge_key and att as they were given."""
        if self._projection is None or of_att is None:
            return of_keys, of_att
        of_projection = _contracted("ec,ehd->chd", self._features, of_keys)
        return _contracted("ehd,chd->ec", of_keys, self._projection), torch.cat([of_att, of_projection])

    def _through_leaky_relu(self, gradient: Tensor) -> Tensor:
        return torch.where(self._inputs > 0, gradient, self._negative_slope * gradient)


def softmax(scores: Tensor, targets: Tensor, rows: int) -> Tensor:
    """Of [edges, heads], over each row's edges. Autograd and TorchScript can follow it, on any device."""
    powers, _ = _powers(scores, targets, rows)
    return powers / sum_at(targets, powers, rows).clamp(min=1).index_select(0, targets)


def _powers(scores: Tensor, targets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each exp(score - top), and each row's top. A row whose every score is -inf gets zeros, which sum to below 1."""
    tops = scores.new_full((rows, scores.shape[1]), -math.inf)
    tops.scatter_reduce_(0, targets[:, None].expand_as(scores), scores.detach(), "amax")
    return (scores - tops.nan_to_num_(math.nan, math.inf, 0.0).index_select(0, targets)).exp_(), tops


def sum_at(nodes: Tensor, terms: Tensor, count: int) -> Tensor:
    shape = list(terms.shape)
    shape[0] = count
    return terms.new_zeros(shape).index_add_(0, nodes, terms)


def _contracted(equation: str, left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.einsum(equation, left, right)


def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


def _check_range(ids: Tensor, role: str, nodes: int) -> None:
    if len(outside := ((ids < 0) | (ids >= nodes)).nonzero()):
        edge = int(outside[0])
        raise Error(f"the {role} of edge {edge} is {ids[edge]}, but there are {nodes} such nodes, numbered from 0")
