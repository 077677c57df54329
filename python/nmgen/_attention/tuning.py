"""Attention over a graph, as `nmgen.tune` and `nmgen.warm_up` see it."""

from pathlib import Path
from typing import NamedTuple

import torch

from .._library import dtype_name
from .gpu import kernels_for
from .operands import Edges, Kind

LINES_AT_ONCE = 2**16
LISTING = Kind(4, 1, torch.float32, bias=True)  # Of the backward pass that Edges.edge_index runs.


class GraphRun(NamedTuple):
    kind: Kind
    device: torch.device
    edges: Edges | None = None  # A layer knows its kinds before it meets a graph.

    def warm_up(self, backward: bool) -> None:
        kernels_for(*self.kind).warm_up(self.device.index, False)
        for kind in _backward_kinds(self.kind) if backward else ():
            kernels_for(*kind).warm_up(self.device.index, True)
        if self.edges is None:  # A layer may list a Graph's edges, as for the features of its self-loops.
            kernels_for(*LISTING).warm_up(self.device.index, True)

    def tune_arguments(self, backward: bool, folder: Path) -> list[str]:
        kind, edges = self.kind, self.edges
        if edges is None or edges.count == 0:
            return []
        path = folder / f"graph-{id(edges):x}.mtx"
        if not path.exists():
            _write_matrix_market(edges, path)
        flags = {
            "--repeats": True,
            "--bias": kind.bias,
            "--edge-features": kind.edge_key or kind.edge_value,
            "--dropout": kind.dropout,
            "--self-loops": kind.self_loops,
            "--return-weights": kind.weights,
            f"--edge-dim={kind.edge_dim}": kind.edge_dim > 0,
        }
        return [
            str(path),
            f"--heads={kind.heads}",
            f"--head-dim={kind.d}",
            f"--dtype={dtype_name(kind.dtype)}",
            f"--score={kind.score}",
            f"--pass={'both' if backward else 'forward'}",
            *(flag for flag, is_set in flags.items() if is_set),
        ]

    def forget_plans(self) -> None:
        kernels_for(*self.kind).forget_plans(self.device.index)
        kernels_for.cache_clear()  # Other kinds may have the same winners.


def _backward_kinds(kind: Kind) -> list[Kind]:
    if not kind.weights:
        return [kind]
    # A loss may leave the weights out, and a layer takes the result's gradient by them from Edges.products.
    products = Kind(*kind[:3], bias=True, edge_value=kind.edge_value, fp32_bias=kind.dtype.itemsize == 2)
    products = products._replace(dropout=kind.dropout and kind.score == "dot", self_loops=kind.self_loops)
    return [kind, kind._replace(weights=False), products]


def _write_matrix_market(edges: Edges, path: Path) -> None:
    with path.open("w") as file:
        file.write(f"%%MatrixMarket matrix coordinate pattern general\n{edges.rows} {edges.columns} {edges.count}\n")
        for part in edges.edge_index.split(LINES_AT_ONCE, 1):
            file.writelines(f"{target} {source}\n" for source, target in (part.t() + 1).tolist())
