"""The arguments of one attention call, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import Error
from .._linear.packing import DTYPES
from .edges import Edges

LARGEST_HEAD_DIM = 256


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


class Wanted(NamedTuple):
    """The gradients to form beside those of q, k and v."""

    bias: bool
    edge_key: bool
    edge_value: bool
    summed: bool  # edge_key is edge_value, and gets the sum of both gradients. `edge_value` is then False.


def wanted_gradients(needed: tuple[bool, ...], summed: bool) -> Wanted:
    """`needed` follows the order of Operands."""
    return Wanted(needed[3], needed[4], needed[5] and not summed, summed and needed[4])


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
    for name, operand, wanted, meaning in (
        ("q", q, (edges.rows, heads, d), "rows, heads, d"),
        ("k", k, (edges.columns, heads, d), "columns, heads, d"),
        ("v", v, (edges.columns, heads, d), "columns, heads, d"),
        ("bias", bias, (edges.count, heads), "edges, heads"),
        ("edge_key", edge_key, (edges.count, heads, d), "edges, heads, d"),
        ("edge_value", edge_value, (edges.count, heads, d), "edges, heads, d"),
    ):
        if operand is None:
            continue
        if operand.shape != wanted:
            raise Error(f"{name} is {list(operand.shape)}, but must be [{meaning}], which is {list(wanted)}")
        if operand.dtype is not dtype and not (name == "bias" and has_fp32_bias(operands)):
            raise Error(f"{name} is {operand.dtype}, but q is {dtype}")
        if operand.device != device:
            raise Error(f"{name} is on {operand.device}, but the graph is on {device}")


def refuse_tangents(tensors: list[Tensor | None]) -> None:
    """The kernels would drop them, and what follows would take the result's for zero."""
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise Error("sparse_attention has no forward-mode derivative; use the backward pass")


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise Error("sparse_attention has no second derivative, so its backward pass cannot have create_graph=True")
