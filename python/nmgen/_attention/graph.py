"""The graph that attention follows."""

import operator
from typing import Any

import torch
from torch import Tensor

from .._core import Error
from .._linear.layer import Plan
from . import edges as _edges
from .gpu import kernels_for
from .graph_handles import new_handle

NodeCounts = int | tuple[int, int]


class Graph:
    """Edges from sources to targets. A target is a row, and has a query. A source is a column, with a key and a value.

    Make one with `from_edge_index` or `from_csr`. It is on the device of the ids, and keeps a checked copy of them.
    Edges may be in any order, and one that is repeated counts each time. Values for each edge follow the order given.
    """

    def __init__(self, edges: _edges.Edges) -> None:
        if not isinstance(edges, _edges.Edges):
            raise Error("make a Graph with Graph.from_edge_index or Graph.from_csr")
        self._edges = edges
        self._handle = new_handle(edges)

    @classmethod
    def from_edge_index(cls, edge_index: Tensor, num_nodes: NodeCounts) -> "Graph":
        """The graph that PyTorch Geometric would read from `edge_index`.

        Args:
            edge_index: [2, edges] of int32 or int64: the sources, then the targets.
            num_nodes: A number, or a pair (sources, targets) like PyTorch Geometric's `size`.
        """
        if torch.compiler.is_compiling():  # As a decorator, this would make every user wait for the compiler's import.
            return torch.compiler.disable(cls.from_edge_index)(edge_index, num_nodes)  # type: ignore[no-any-return]
        columns, rows = _sources_and_targets(num_nodes)
        return cls(_edges.from_edge_index(_edges.plain_ids(edge_index), rows, columns))

    @classmethod
    def from_csr(cls, row_offsets: Tensor, columns: Tensor, num_nodes: NodeCounts | None = None) -> "Graph":
        """The graph in which row i attends to `columns[row_offsets[i] : row_offsets[i + 1]]`.

        Args:
            row_offsets: [rows + 1] of int32 or int64.
            columns: [edges] of int32 or int64.
            num_nodes: A number, or a pair (sources, targets), which is (columns, rows). By default the graph is square.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(cls.from_csr)(row_offsets, columns, num_nodes)  # type: ignore[no-any-return]
        rows = len(row_offsets) - 1
        sources, targets = (rows, rows) if num_nodes is None else _sources_and_targets(num_nodes)
        if targets != rows:
            raise Error(f"row_offsets has {rows} rows, but num_nodes, as (sources, targets), is ({sources}, {targets})")
        return cls(_edges.from_csr(_edges.plain_ids(row_offsets), _edges.plain_ids(columns), sources))

    @property
    def rows(self) -> int:
        return self._edges.rows

    @property
    def columns(self) -> int:
        return self._edges.columns

    @property
    def edges(self) -> int:
        return self._edges.count

    @property
    def device(self) -> torch.device:
        return self._edges.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """Takes a graph from the CPU to a GPU. The result is complete, whatever `non_blocking` says."""
        device = torch.empty(0, device=device).device  # Gives "cuda" its index.
        if device == self.device:
            return self
        return self.from_edge_index(self._host_ids("moved").to(device), (self.columns, self.rows))

    def plan(self, heads: int, head_dim: int, dtype: torch.dtype, *, backward: bool = False) -> Plan:
        """What runs on the graph's GPU, with no values for each edge and no dropout. It compiles that if it must."""
        edges = self._edges
        if not isinstance(edges, _edges.GpuEdges):
            raise Error(f"only a Graph on a GPU has plans, and this one is on {self.device}")
        kernels = kernels_for(heads, head_dim, dtype, False, False, False, False, False)
        kernels.prepare(edges.graph, backward, edges.memory.use_current_stream())
        return Plan(*kernels.plan(edges.graph, backward))

    def __repr__(self) -> str:
        return f"Graph(rows={self.rows}, columns={self.columns}, edges={self.edges}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        return self  # It never changes.

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph.from_edge_index, (self._host_ids("pickled"), (self.columns, self.rows))

    def _host_ids(self, purpose: str) -> Tensor:
        if not isinstance(self._edges, _edges.HostEdges):
            raise Error(f"only a Graph on the CPU can be {purpose}, and this one is on {self.device}; use its ids")
        return self._edges.edge_index


def _sources_and_targets(num_nodes: NodeCounts) -> tuple[int, int]:
    try:
        sources, targets = map(operator.index, num_nodes if isinstance(num_nodes, tuple | list) else [num_nodes] * 2)
    except (TypeError, ValueError):
        raise Error(f"num_nodes is {num_nodes!r}, but must be an integer or a pair of them") from None
    if min(sources, targets) < 0:
        raise Error(f"num_nodes is {num_nodes!r}, but must not be negative")
    return sources, targets
