"""Attention on a GPU. Training on small graphs is bound by the host, so this reads few attributes."""

import functools
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from .._core import AttentionCall, AttentionKernels, DeviceGraph, Error
from .._library import dtype_name
from .operands import Edges, Kind, Operands, Results, Wanted

# Both in bytes.
WIDEST_LOAD = 16
STRIDE_LIMIT = 2**31


@functools.cache
def kernels_for(*fields: Any) -> AttentionKernels:
    """It takes those of a Kind."""
    kind = Kind(*fields)
    return AttentionKernels(kind.heads, kind.d, dtype_name(kind.dtype), *kind[3:])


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


class GpuEdges(Edges):
    def __init__(self, row_ids: Tensor, column_ids: Tensor, rows: int, columns: int, *, is_csr: bool) -> None:
        """`row_ids` has each edge's row, or else a CSR's offsets."""
        if torch.cuda.is_current_stream_capturing():
            raise Error("making a Graph waits for the GPU, which a CUDA graph cannot capture; make it beforehand")
        row_ids, column_ids = row_ids.contiguous(), column_ids.contiguous()
        super().__init__(row_ids.device, rows, columns, column_ids.numel())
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

    def forward(self, operands: Operands, statistics: Tensor | None, weights: Tensor | None) -> Tensor:
        out = operands.q.new_empty(*operands.q.shape)
        launch = Launch(operands, self, Results(out, statistics, weights), is_backward=False)
        launch.kernels.run(self.graph, launch.call)
        return out

    def backward(
        self, operands: Operands, results: Results, of_results: Results, wanted: Wanted
    ) -> list[Tensor | None]:
        q, bias, edge_key, att = operands.q, operands.bias, operands.edge_key, operands.att
        count = self.count_with(operands.self_loops)
        rows, heads, d = q.shape
        gradients = [
            q.new_empty(rows, heads, d),
            q.new_empty(self.columns, heads, d),
            q.new_empty(self.columns, heads, d) if att is None else None,
            bias.new_empty(count, heads) if wanted.bias and bias is not None else None,
            edge_key.new_empty(edge_key.shape) if wanted.edge_key and edge_key is not None else None,
            q.new_empty(count, heads, d) if wanted.edge_value else None,
            None if att is None else att.new_empty(att.shape),
        ]
        addresses = [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
        if wanted.summed:
            addresses[5] = addresses[4]
        launch = Launch(operands, self, results, is_backward=True)
        of_log_sum_exp = None if of_results.statistics is None else of_results.statistics[..., 0].contiguous()
        given = (launch.dense(of_results.out), launch.dense(of_results.weights), launch.dense(of_log_sum_exp))
        launch.kernels.backward(self.graph, launch.call, given, addresses)
        return gradients

    def products(self, operands: Operands) -> Tensor:
        """They are the gradient of a bias, where every score is 0, every probability 1, and the result 0."""
        rows, heads, _ = operands.q.shape
        bias = operands.q.new_zeros(self.count_with(operands.self_loops), heads, dtype=torch.float32)
        if len(bias) == 0:
            return bias
        q, out = operands.q.new_zeros(2, *operands.q.shape)  # The library refuses an `out` that is q.
        statistics = bias.new_zeros(rows, heads, 2)
        statistics[..., 1] = 1
        unscored, wanted = operands._replace(q=q, bias=bias), Wanted(True, False, False, False)
        return self.backward(unscored, Results(out, statistics), Results(operands.q), wanted)[3]  # type: ignore[return-value]


class Launch:
    """A call as the library takes it. It holds the workspace, and copies of what the kernels cannot read in place."""

    def __init__(self, operands: Operands, edges: GpuEdges, results: Results, *, is_backward: bool) -> None:
        q, k, v, bias, edge_key, edge_value, seed, scale, dropout, att, negative_slope, _, after_dropout = operands
        out, statistics, weights = results
        self.kernels = kernels_for(*operands.kind(weights is not None))
        self._alignment = math.gcd(WIDEST_LOAD, q.shape[2] * q.itemsize)
        self._held: list[Tensor] = []

        stream = edges.memory.use_current_stream()
        workspace_bytes = self.kernels.prepare(edges.graph, is_backward, stream)
        workspace = self._hold(q.new_empty(workspace_bytes, dtype=torch.uint8)) if workspace_bytes else 0
        edge_key_address = self.dense(edge_key, WIDEST_LOAD if operands.edge_dim() else 0)
        self.call = AttentionCall(
            self._strided(q),
            self._strided(k),
            self._strided(v) if att is None else (0, 0),
            self.dense(out),
            self.dense(statistics),
            self.dense(bias),
            edge_key_address,
            edge_key_address if edge_value is edge_key else self.dense(edge_value),
            scale,
            dropout,
            0 if seed is None else seed.data_ptr(),
            workspace,
            workspace_bytes,
            stream,
            self.dense(att, WIDEST_LOAD),
            negative_slope,
            self.dense(weights),
            after_dropout,
        )

    def dense(self, tensor: Tensor | None, alignment: int = 0) -> int:
        """The address of the values, with no gaps. By default they are aligned as a head must be."""
        if tensor is None:
            return 0
        address = tensor.data_ptr()
        if address % (alignment or self._alignment) == 0 and tensor.is_contiguous():
            return address
        return self._hold(tensor.clone(memory_format=torch.contiguous_format))

    def _hold(self, tensor: Tensor) -> int:
        self._held.append(tensor)
        return tensor.data_ptr()

    def _strided(self, tensor: Tensor) -> tuple[int, int]:
        """The address and the stride between nodes. A slice of one product for q, k and v needs no copy."""
        _, heads, d = tensor.shape
        node_stride, head_stride, stride = tensor.stride()
        address = tensor.data_ptr()
        is_node_dense = (d == 1 or stride == 1) and (heads == 1 or head_stride == d)
        node_bytes = node_stride * tensor.itemsize
        is_aligned = (address | node_bytes) % self._alignment == 0
        if is_node_dense and is_aligned and node_stride >= heads * d and node_bytes < STRIDE_LIMIT:
            return address, node_stride
        return self.dense(tensor), heads * d
