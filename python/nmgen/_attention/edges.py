"""A graph's edges, checked and copied, in the form that their device computes with."""

import weakref

import torch
from torch import Tensor

from .._core import DeviceGraph, Error


class HostEdges:
    def __init__(self, edge_index: Tensor, rows: int, columns: int) -> None:
        with torch.inference_mode(False):  # The graph may outlive that mode.
            self.edge_index = edge_index.to(torch.int64, copy=True)
        self.sources, self.targets = self.edge_index
        self.device = edge_index.device
        self.rows = rows
        self.columns = columns
        self.count = edge_index.shape[1]
        _check_range(self.sources, "source", columns)
        _check_range(self.targets, "target", rows)


class GpuMemory:
    """Gives one graph its memory, from PyTorch's allocator.

    That allocator reuses a freed block at once on the stream that asked for it, unless it is told of the others.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu = device.index
        self._streams: dict[int, torch.Stream] = {}
        self._blocks: list[weakref.ref[Tensor]] = []

    def allocate(self, size: int) -> Tensor:
        block = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._blocks.append(weakref.ref(block))
        if len(self._streams) > 1:
            self._record_streams()
        return block

    def use_current_stream(self) -> int:
        stream = torch._C._cuda_getCurrentRawStream(self.gpu)
        if stream not in self._streams:
            self._streams[stream] = torch.cuda.current_stream(self.gpu)
            self._record_streams()
        return stream

    def _record_streams(self) -> None:
        for reference in self._blocks:
            if (block := reference()) is not None:
                for stream in list(self._streams.values()):  # Another thread may add one.
                    block.record_stream(stream)


class GpuEdges:
    def __init__(self, row_ids: Tensor, column_ids: Tensor, rows: int, columns: int, *, is_csr: bool) -> None:
        """`row_ids` has each edge's row, or else a CSR's offsets."""
        if torch.cuda.is_current_stream_capturing():
            raise Error("making a Graph waits for the GPU, which a CUDA graph cannot capture; make it beforehand")
        row_ids, column_ids = row_ids.contiguous(), column_ids.contiguous()
        self.device = row_ids.device
        self.rows = rows
        self.columns = columns
        self.count = column_ids.numel()
        self.memory = GpuMemory(self.device)
        self.graph = DeviceGraph(
            self.memory.gpu,
            self.memory.use_current_stream(),
            self.memory.allocate,
            (rows, columns, self.count),
            (row_ids.data_ptr(), row_ids.dtype is torch.int64),
            (column_ids.data_ptr(), column_ids.dtype is torch.int64),
            is_csr,
        )


Edges = HostEdges | GpuEdges


def from_edge_index(edge_index: Tensor, rows: int, columns: int) -> Edges:
    check_edge_index(edge_index)
    if edge_index.is_cpu:
        return HostEdges(edge_index, rows, columns)
    sources, targets = edge_index.unbind()
    return GpuEdges(targets, sources, rows, columns, is_csr=False)


def from_csr(row_offsets: Tensor, column_ids: Tensor, columns: int) -> Edges:
    for name, ids in (("row_offsets", row_offsets), ("columns", column_ids)):
        _check_ids(name, ids)
        if ids.dim() != 1:
            raise Error(f"{name} is {list(ids.shape)}, but must have one dimension")
    if row_offsets.device != column_ids.device:
        raise Error(f"row_offsets is on {row_offsets.device}, but columns is on {column_ids.device}")
    rows = row_offsets.numel() - 1
    if rows < 0:
        raise Error("row_offsets is empty, but must have one more entry than there are rows")
    if row_offsets.is_cuda:
        return GpuEdges(row_offsets, column_ids, rows, columns, is_csr=True)

    degrees = row_offsets.diff()
    if row_offsets[0] != 0 or row_offsets[-1] != len(column_ids):
        span = f"from {row_offsets[0]} to {row_offsets[-1]}"
        raise Error(f"row_offsets runs {span}, but must run from 0 to the number of edges, {len(column_ids)}")
    if len(falls := (degrees < 0).nonzero()):
        raise Error(f"row_offsets must never fall, but row {falls[0].item()} ends before it starts")
    return HostEdges(torch.stack([column_ids, torch.repeat_interleave(degrees)]), rows, columns)


def plain_ids(ids: Tensor) -> Tensor:
    """PyTorch Geometric's EdgeIndex and Index have no memory of their own, and wrap a tensor that does."""
    return ids.as_tensor() if hasattr(ids, "as_tensor") else ids


def check_edge_index(edge_index: Tensor) -> None:
    _check_ids("edge_index", edge_index)
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise Error(f"edge_index is {list(edge_index.shape)}, but must be [2, edges]: sources, then targets")


def _check_ids(name: str, ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise Error(f"{name} must be a tensor, and is a {type(ids).__name__}")
    if ids.dtype not in (torch.int32, torch.int64) or ids.layout is not torch.strided:
        raise Error(f"{name} must be a dense tensor of int32 or int64, and is {ids.dtype} in {ids.layout}")
    if not (ids.is_cuda or ids.is_cpu):
        raise Error(f"a graph is on an NVIDIA GPU or a CPU, and {name} is on {ids.device}")


def _check_range(ids: Tensor, role: str, nodes: int) -> None:
    if len(outside := ((ids < 0) | (ids >= nodes)).nonzero()):
        edge = int(outside[0])
        raise Error(f"the {role} of edge {edge} is {ids[edge]}, but there are {nodes} such nodes, numbered from 0")
