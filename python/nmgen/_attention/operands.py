"""What one attention call is given, and the checks of it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Error
from .._library import DTYPES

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


class Edges(ABC):
    """A graph's edges, checked and copied, in the form that their device computes with. No pass records a gradient."""

    def __init__(self, device: torch.device, rows: int, columns: int, count: int) -> None:
        self.device = device
        self.rows = rows
        self.columns = columns
        self.count = count

    @abstractmethod
    def forward(self, operands: Operands, statistics: Tensor | None) -> Tensor:
        """The result. It also writes the softmax's statistics, if it is given a tensor for them."""

    @abstractmethod
    def backward(
        self, operands: Operands, out: Tensor, statistics: Tensor, out_gradient: Tensor, wanted: Wanted
    ) -> list[Tensor | None]:
        """The gradients of q, k, v, bias, edge_key and edge_value."""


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
