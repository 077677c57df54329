"""What one attention call is given, and the checks of it."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Error
from .._library import DTYPES

LARGEST_HEAD_DIM = 256
ID_BASE = 2**15  # float32 cannot hold a node's id, but holds each of its two digits in this base.

# By the length of `att`, less any projection. nmgen/attention.hpp defines them.
SCORES = ("dot", "gatv2", "gat")


class Kind(NamedTuple):
    """What kernels are specialised on."""

    heads: int
    d: int
    dtype: torch.dtype
    bias: bool = False
    edge_key: bool = False
    edge_value: bool = False
    dropout: bool = False
    fp32_bias: bool = False
    score: str = "dot"
    self_loops: bool = False
    weights: bool = False
    edge_dim: int = 0


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    edge_key: Tensor | None
    edge_value: Tensor | None
    seed: Tensor | None  # One int64 that decides what is dropped. None if nothing is.
    scale: float | None
    dropout: float
    att: Tensor | None = None  # [2, heads, d] for GAT's score, or [1, heads, d] for GATv2's. Then v is k.
    negative_slope: float = 0.0
    self_loops: bool = False  # They replace the graph's own, and follow all other edges.
    weights_after_dropout: bool = False

    def edge_dim(self) -> int:
        """With GATv2's score, edge_key may be [edges, edge_dim], for as many further parts of att to project."""
        is_projected = self.att is not None and self.edge_key is not None and self.edge_key.dim() == 2
        return self.edge_key.shape[1] if is_projected else 0  # type: ignore[union-attr]

    def kind(self, with_weights: bool) -> Kind:
        q, _, _, bias, edge_key, edge_value, seed, _, _, att, _, self_loops, _ = self
        _, heads, d = q.shape
        given = (bias is not None, edge_key is not None, edge_value is not None, seed is not None)
        edge_dim = self.edge_dim()
        score = SCORES[0 if att is None else att.shape[0] - edge_dim]
        return Kind(heads, d, q.dtype, *given, has_fp32_bias(self), score, self_loops, with_weights, edge_dim)


class Results(NamedTuple):
    """Or their gradients."""

    out: Tensor
    # [rows, heads, 2]: the top score, and 1 / Σ exp(score - top), or 0 for a row with no edge. The gradient of the top
    # stands for that of the log-sum-exp.
    statistics: Tensor | None = None
    weights: Tensor | None = None  # [edges, heads]


class Wanted(NamedTuple):
    """The gradients to form beside those of q, k, v and att."""

    bias: bool
    edge_key: bool
    edge_value: bool
    summed: bool  # edge_key is edge_value, and gets the sum of both gradients. `edge_value` is then False.


class Edges(ABC):
    """A graph's edges, checked and copied, in the form that their device computes with. No pass records a gradient."""

    def __init__(self, device: torch.device, rows: int, columns: int, count: int) -> None:
        self.device = device
        self.rows = rows
        self.columns = columns
        self.count = count

    def count_with(self, self_loops: bool) -> int:
        return self.count + min(self.rows, self.columns) if self_loops else self.count

    @functools.cached_property
    def edge_index(self) -> Tensor:
        """[2, edges], in the caller's order. A GPU keeps no such list, so it has each edge multiply out its ends."""

        def factors(nodes: int, side: int) -> Tensor:
            ids = torch.arange(nodes, device=self.device)
            own = torch.ones(nodes, 2, 2, dtype=torch.float32, device=self.device)
            own[:, side] = torch.stack([ids % ID_BASE, ids // ID_BASE], 1)
            return own.view(nodes, 4, 1)

        with torch.inference_mode(False):  # The graph may outlive that mode.
            of_rows, of_columns = factors(self.rows, 1), factors(self.columns, 0)
            products = self.products(Operands(of_rows, of_columns, of_columns, None, None, None, None, 1.0, 0.0))
            low, high = products.round().long().view(-1, 2, 2).permute(2, 1, 0)
            ids: Tensor = (low + ID_BASE * high).contiguous()
        if ids.is_cuda:
            torch.cuda.current_stream(self.device).synchronize()  # Any stream may read it.
        return ids

    @abstractmethod
    def forward(self, operands: Operands, statistics: Tensor | None, weights: Tensor | None) -> Tensor:
        """The result. It also writes the statistics and the weights, if it is given tensors for them."""

    @abstractmethod
    def backward(
        self, operands: Operands, results: Results, of_results: Results, wanted: Wanted
    ) -> list[Tensor | None]:
        """The gradients of q, k, v, bias, edge_key, edge_value and att. With att, that of k includes that of v."""

    @abstractmethod
    def products(self, operands: Operands) -> Tensor:
        """[edges, heads]: each q[i] · (v[j] + edge_value[e]), after dropout. A self-loop that is replaced has zero."""


def wide_dtype(q: Tensor) -> torch.dtype:
    """That of att, the statistics and the weights."""
    return torch.float64 if q.dtype is torch.float64 else torch.float32


def has_fp32_bias(operands: Operands) -> bool:
    """Whether the bias is float32 in an attention of 16 bits."""
    return operands.bias is not None and operands.bias.dtype is torch.float32 and operands.q.itemsize == 2


def check_operands(operands: Operands, edges: Edges) -> None:
    q, k, v, bias, edge_key, edge_value, *_ = operands
    dtype, device, shape = q.dtype, edges.device, q.shape
    if len(shape) != 3 or shape[1] < 1 or not 1 <= shape[2] <= LARGEST_HEAD_DIM:
        raise Error(f"q is {list(shape)}, but must be [rows, heads, d], with a head and d from 1 to {LARGEST_HEAD_DIM}")
    if dtype not in DTYPES.values() and not (dtype is torch.float64 and q.is_cpu):
        raise Error(f"attention takes float32, float16 or bfloat16, and q is {dtype}")
    _, heads, d = shape
    count, att = edges.count_with(operands.self_loops), operands.att
    of_values = (count, heads, d), "edges, heads, d"
    of_keys = ((count, edge_dim), "edges, edge_dim") if (edge_dim := operands.edge_dim()) else of_values
    for name, operand, wanted, meaning in (
        ("q", q, (edges.rows, heads, d), "rows, heads, d"),
        ("k", k, (edges.columns, heads, d), "columns, heads, d"),
        ("v", v, (edges.columns, heads, d), "columns, heads, d"),
        ("bias", bias, (count, heads), "edges, heads"),
        ("edge_key", edge_key, *of_keys),
        ("edge_value", edge_value, *of_values),
    ):
        if operand is None:
            continue
        if operand.shape != wanted:
            raise Error(f"{name} is {list(operand.shape)}, but must be [{meaning}], which is {list(wanted)}")
        if operand.dtype is not dtype and not (name == "bias" and has_fp32_bias(operands)):
            raise Error(f"{name} is {operand.dtype}, but q is {dtype}")
        if operand.device != device:
            raise Error(f"{name} is on {operand.device}, but the graph is on {device}")
    if att is not None and (att.shape[1:] != (heads, d) or att.dtype is not wide_dtype(q) or att.device != device):
        found = f"{list(att.shape)} of {att.dtype} on {att.device}"
        raise Error(f"att is {found}, but must have {heads} heads of {d} in {wide_dtype(q)} on {device}")
