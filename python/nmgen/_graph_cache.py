"""Prepares an edge_index once for all the layers that are given it, and forgets it when the tensor goes."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from . import _edges
from ._core import Error
from ._edges import Edges, plain_ids
from ._graph_handles import OPERATOR_OPTIONS, new_handle

Stamp = tuple[int, int, torch.Size, tuple[int, ...]]


class Entry(NamedTuple):
    edges: Edges
    witness: Stamp | Tensor  # Shows a change in place: the tensor's version and place, or else a copy of its ids.
    owner: "weakref.ref[Tensor]"  # Its callback removes the entry, before another tensor can take the same id.


_entries: dict[tuple[int, int, int], Entry] = {}


def prepared(edge_index: Tensor, rows: int, columns: int, *, trust_version: bool = True) -> Edges:
    """`edge_index` may also be a sparse adj_t, [rows, columns]."""
    if edge_index.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Error(
            "a CUDA graph would not notice a change to edge_index; pass an nmgen.Graph, made before the capture"
        )
    is_dense = edge_index.layout is torch.strided
    ids = plain_ids(edge_index) if is_dense else _edge_index_of(edge_index, rows, columns)
    # An inference tensor has no version, and one on the CPU may be written through NumPy.
    has_version = trust_version and is_dense and ids.is_cuda and not ids.is_inference()
    witness = (edge_index._version + ids._version, ids.data_ptr(), ids.shape, ids.stride()) if has_version else ids

    key = (id(edge_index), rows, columns)
    entry = _entries.get(key)
    if entry is None or not _agree(entry.witness, witness):
        edges = _edges.from_edge_index(ids, rows, columns)
        forget = _entries.pop  # The module's names may be gone when the interpreter drops the tensor.
        owner = weakref.ref(edge_index, lambda _: forget(key, None))
        entry = _entries[key] = Entry(edges, witness if has_version else ids.clone(), owner)
    return entry.edges


@torch.library.custom_op("nmgen::prepare_graph", **OPERATOR_OPTIONS)
def prepared_handle(edge_index: Tensor, rows: int, columns: int) -> Tensor:
    # Compiled code overwrites its buffers without counting versions.
    return new_handle(prepared(edge_index, rows, columns, trust_version=False))


@prepared_handle.register_fake
def _handle_shape(edge_index: Tensor, rows: int, columns: int) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def _agree(kept: Stamp | Tensor, found: Stamp | Tensor) -> bool:
    if isinstance(kept, Tensor):
        return isinstance(found, Tensor) and kept.device == found.device and torch.equal(kept, found)
    return isinstance(found, tuple) and kept == found


def _edge_index_of(adj_t: Tensor, rows: int, columns: int) -> Tensor:
    if adj_t.shape != (rows, columns):
        raise Error(f"the sparse edge_index is {list(adj_t.shape)}, but must be [targets, sources]: {[rows, columns]}")
    if adj_t.layout is torch.sparse_coo:
        return adj_t._indices().flip(0)
    if adj_t.layout is not torch.sparse_csr:
        raise Error(f"a sparse edge_index must be COO or CSR, and this one is {adj_t.layout}")
    sources = adj_t.col_indices()
    return torch.stack([sources, torch.repeat_interleave(adj_t.crow_indices().diff(), output_size=len(sources))])
