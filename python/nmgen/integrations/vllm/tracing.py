"""Learns which parts of a checkpoint's weights each layer of this GPU holds, by watching vLLM load them.

Only a model's own code knows how its names map, and how it joins and splits weights. So that code runs as usual, but
it copies from stand-ins to layers on the meta device, and the views that meet in each copy show what went where.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..._core import PackedWeight
from ..._library import dtype_name
from ..._linear.read_only import WeightView
from ..._models.checkpoints import Checkpoint

Span = tuple[int, int]


class Piece(NamedTuple):
    """Some rows and columns of a checkpoint's [n, k] weight."""

    tensor: str
    rows: Span
    columns: Span


class Copy(NamedTuple):
    target: Tensor
    source: Tensor


class Source:
    """A checkpoint, as the dense tensors that a model expects. No converted weight is read until it is needed."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self.records = {record.tensor: record for record in checkpoint.records}
        self.made_dense = checkpoint.made_dense
        self._ordinary = checkpoint.ordinary_tensors()
        self._origins: dict[torch.UntypedStorage, tuple[str, int]] = {}  # Each stand-in's name and k.

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        parents = {_parent_of(name) for name in self.records}
        for name in sorted(self.records.keys() | self._ordinary.keys()):
            if record := self.records.get(name):
                read = partial(self._checkpoint.dense, record, self._dtype)
                meta = self._meta_for(name, (record.info.n, record.info.k), self._dtype)
                yield name, WeightView(meta.t() if record.transposed else meta, torch.device("cpu"), read)
            elif (tensor := self._ordinary[name]).dim() == 2 and _parent_of(name) in parents:
                # It may be joined to a converted weight.
                yield name, WeightView(self._meta_for(name, tensor.shape, tensor.dtype), tensor.device, tensor.detach)
            else:
                yield name, tensor

    def read(self, name: str, dtype: torch.dtype) -> PackedWeight | Tensor:
        if name in self.records:
            return self._checkpoint.read(self.records[name], dtype).converted(dtype_name(dtype), name)
        return self._ordinary[name].to(dtype)

    def pieces_in(self, copies: Sequence[Copy], shape: torch.Size) -> list[Piece] | None:
        """From the first row to the last. None if the model did more to a weight than cut it."""
        pieces, next_row = [], 0
        for target, source in sorted(copies, key=lambda copy: copy.target.storage_offset()):
            if not isinstance(source, WeightView) or source.shape != target.shape:
                return None
            name, k = self._origins[source._meta.untyped_storage()]
            place, part = _rectangle(target, shape[-1]), _rectangle(source._meta, k)
            if part is None or place != ((next_row, next_row + len(target)), (0, shape[-1])):
                return None
            pieces.append(Piece(name, *part))
            next_row += len(target)
        return pieces

    def _meta_for(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        self._origins[meta.untyped_storage()] = name, shape[1]
        return meta


class CopyRecorder(TorchDispatchMode):
    """Keeps each copy to the meta device, which would otherwise be lost."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[torch.UntypedStorage, list[Copy]] = defaultdict(list)

    def copies_to(self, weight: Tensor) -> list[Copy]:
        return self._copies[weight.untyped_storage()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[0].is_meta:
            self.copies_to(args[0]).append(Copy(args[0], args[1]))
            return args[0]
        return func(*args, **(kwargs or {}))


def _parent_of(tensor: str) -> str:
    return tensor.rsplit(".", 2)[0]


def _rectangle(view: Tensor, k: int) -> tuple[Span, Span] | None:
    """The rows and columns that it has of a contiguous matrix with k columns."""
    row, column = divmod(int(view.storage_offset()), k)
    if view.stride() != (k, 1) or column + view.shape[1] > k:
        return None
    return (row, row + view.shape[0]), (column, column + view.shape[1])
