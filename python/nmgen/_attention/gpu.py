"""Attention on a GPU. Training on small graphs is bound by the host, so this reads few attributes."""

import functools
import math

import torch
from torch import Tensor

from .._core import AttentionCall, AttentionKernels
from .._linear.packing import dtype_name
from .edges import GpuEdges
from .operands import Operands, Wanted, has_fp32_bias

# Both in bytes.
WIDEST_LOAD = 16
STRIDE_LIMIT = 2**31


@functools.cache
def kernels_for(
    heads: int, d: int, dtype: torch.dtype, bias: bool, edge_key: bool, edge_value: bool, dropout: bool, fp32_bias: bool
) -> AttentionKernels:
    return AttentionKernels(heads, d, dtype_name(dtype), bias, edge_key, edge_value, dropout, fp32_bias)


def forward(operands: Operands, edges: GpuEdges, statistics: Tensor | None) -> Tensor:
    out = operands.q.new_empty(*operands.q.shape)
    launch = Launch(operands, edges, out, statistics, is_backward=False)
    launch.kernels.run(edges.graph, launch.call)
    return out


def backward(
    operands: Operands, edges: GpuEdges, out: Tensor, statistics: Tensor, out_gradient: Tensor, wanted: Wanted
) -> list[Tensor | None]:
    q, bias = operands.q, operands.bias
    rows, heads, d = q.shape
    gradients = [
        q.new_empty(rows, heads, d),
        q.new_empty(edges.columns, heads, d),
        q.new_empty(edges.columns, heads, d),
        bias.new_empty(edges.count, heads) if wanted.bias and bias is not None else None,
        q.new_empty(edges.count, heads, d) if wanted.edge_key else None,
        q.new_empty(edges.count, heads, d) if wanted.edge_value else None,
    ]
    addresses = [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
    if wanted.summed:
        addresses[5] = addresses[4]
    launch = Launch(operands, edges, out, statistics, is_backward=True)
    launch.kernels.backward(edges.graph, launch.call, launch.dense(out_gradient), addresses)
    return gradients


class Launch:
    """A call as the library takes it. It holds the workspace, and copies of what the kernels cannot read in place."""

    def __init__(
        self, operands: Operands, edges: GpuEdges, out: Tensor, statistics: Tensor | None, *, is_backward: bool
    ) -> None:
        q, k, v, bias, edge_key, edge_value, seed, scale, dropout = operands
        _, heads, d = q.shape
        options = (bias is not None, edge_key is not None, edge_value is not None, seed is not None)
        self.kernels = kernels_for(heads, d, q.dtype, *options, has_fp32_bias(operands))
        self._alignment = math.gcd(WIDEST_LOAD, d * q.itemsize)
        self._held: list[Tensor] = []

        stream = edges.memory.use_current_stream()
        workspace_bytes = self.kernels.prepare(edges.graph, is_backward, stream)
        workspace = self._hold(q.new_empty(workspace_bytes, dtype=torch.uint8)) if workspace_bytes else 0
        edge_key_address = self.dense(edge_key)
        self.call = AttentionCall(
            self._strided(q),
            self._strided(k),
            self._strided(v),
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
        )

    def dense(self, tensor: Tensor | None) -> int:
        """The address of the values, aligned and with no gaps."""
        if tensor is None:
            return 0
        address = tensor.data_ptr()
        if address % self._alignment == 0 and tensor.is_contiguous():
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
