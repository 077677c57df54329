"""Prepares an edge_index once for all the layers that are given it, and forgets it when the tensor goes.

A tensor's version misses writes through `.data`, NumPy, DLPack and other libraries' kernels, so only the ids themselves
can show that it still holds the same graph. Each call compares them with a copy, which on a GPU waits for the stream.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Error
from . import edges as _edges
from .edges import Edges
from .graph_handles import OPERATOR_OPTIONS, new_handle


class Entry(NamedTuple):
    edges: Edges
    ids: Tensor  # The copy that they were prepared from.
    owner: "weakref.ref[object]"  # Its callback removes the entry, before another object can take the same id.


_entries: dict[tuple[int, int, int, bool], Entry] = {}


def prepared(owner: object, ids: Tensor, rows: int, columns: int, is_reversed: bool = False) -> Edges:
    """`ids` is the [2, edges] that `owner` gave. A layer whose flow `is_reversed` gets others from the same owner."""
    if ids.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Error(
            "a CUDA graph would not notice a change to edge_index; pass an nmgen.Graph, made before the capture"
        )
    key = (id(owner), rows, columns, is_reversed)
    entry = _entries.get(key)
    if entry is None or entry.ids.device != ids.device or not torch.equal(entry.ids, ids):
        # Preparing waits for the stream, so the copy is then complete for any other.
        ids = ids.clone(memory_format=torch.contiguous_format)
        edges = _edges.from_edge_index(ids, rows, columns)
        forget = _entries.pop  # The module's names may be gone when the interpreter drops the owner.
        entry = _entries[key] = Entry(edges, ids, weakref.ref(owner, lambda _: forget(key, None)))
    return entry.edges


@torch.library.custom_op("nmgen::prepare_graph", **OPERATOR_OPTIONS)
def prepared_handle(edge_index: Tensor, rows: int, columns: int) -> Tensor:
    return new_handle(prepared(edge_index, edge_index, rows, columns))


@prepared_handle.register_fake
def _handle_shape(edge_index: Tensor, rows: int, columns: int) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")
