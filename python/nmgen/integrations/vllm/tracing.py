"""Learns which parts of a checkpoint's weights each layer of this GPU holds, by watching vLLM load them.

Only a model's own code knows how its names map, and how it joins and splits weights. So that code runs as usual, but
it copies from stand-ins to layers on the meta device, and the views that meet in each copy show what went where.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._core import LayerRecord, PackedWeight
from ..._library import dtype_name
from ..._linear.read_only import WeightView
from ..._models.checkpoints import Checkpoint, meta_tensor_of
from ..._models.stacks import Stack

Span = tuple[int, int]
REORDERINGS = (
    torch.ops.aten.clone.default,
    torch.ops.aten._unsafe_view.default,
    torch.ops.aten.cat.default,
    torch.ops.aten.index.Tensor,
)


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
        self._stacks = {own.tensor: own for own in checkpoint.stored if isinstance(own, Stack)}
        biases = (f"{name}_bias" for name in self._stacks)  # A model may change those that it is given.
        self.biases = {name: self._ordinary[name].clone() for name in biases if name in self._ordinary}
        self._origins: dict[torch.UntypedStorage, tuple[str, int]] = {}  # Each stand-in's name and k.
        self._numbered: set[str] | None = None  # While stand-ins give indices in place of values: those that did.

    def matrices(self) -> list[str]:
        return [*self.records, *(name for name, tensor in self._ordinary.items() if tensor.dim() == 2)]

    def tensors(self, without: Collection[str] = (), traced: Collection[str] = ()) -> Iterator[tuple[str, Tensor]]:
        """Those that are `traced` are stand-ins even if they are ordinary."""
        parents = {_parent_of(name) for name in self.records}
        for name in sorted({*map(self.holder_of, self.records), *self._ordinary}.difference(without)):
            if stack := self._stacks.get(name):
                meta = self._meta_for(name, stack.shape, self._dtype)
                yield name, WeightView(meta, torch.device("cpu"), partial(self._values_of, stack))
            elif record := self.records.get(name):
                read = partial(self._values_of, record)
                meta = self._meta_for(name, (record.info.n, record.info.k), self._dtype)
                yield name, WeightView(meta.t() if record.transposed else meta, torch.device("cpu"), read)
            elif (tensor := self._ordinary[name]).dim() == 2 and (_parent_of(name) in parents or name in traced):
                # It may be joined to a converted weight.
                yield name, WeightView(self._meta_for(name, tensor.shape, tensor.dtype), tensor.device, tensor.detach)
            else:
                yield name, tensor

    def holder_of(self, name: str) -> str:
        """The dense tensor that has a converted layer."""
        return self.records[name].stack or name

    def first_record(self, name: str) -> LayerRecord:
        return self._stacks[name].experts[0][0] if name in self._stacks else self.records[name]

    def origin_of(self, values: Tensor) -> str | None:
        """The converted tensor that they are taken from, unchanged but for their order."""
        if not isinstance(values, WeightView):
            return None
        if (origin := self._origins.get(values._meta.untyped_storage())) is not None:
            return origin[0] if origin[0] not in self._ordinary else None
        self._numbered = names = set[str]()
        try:
            values._read()
        finally:
            self._numbered = None
        return names.pop() if len(names) == 1 else None

    def read(self, name: str, dtype: torch.dtype) -> PackedWeight | Tensor:
        if name in self.records:
            return self._checkpoint.read(self.records[name], dtype).converted(dtype_name(dtype), name)
        return self._ordinary[name].to(dtype)

    def pieces_in(self, copies: Sequence[Copy], shape: torch.Size) -> list[Piece] | None:
        """From the first row to the last. None if the model did more to a weight than cut it and reorder its rows."""
        pieces, next_row = [], 0
        for target, source in sorted(copies, key=lambda copy: copy.target.storage_offset()):
            if not isinstance(source, WeightView) or source.shape != target.shape:
                return None
            place = _rectangle(target, shape[-1])
            own = self._cut(source) or self._reordered(source)
            if not own or place != ((next_row, next_row + len(target)), (0, shape[-1])):
                return None
            pieces += own
            next_row += len(target)
        return pieces if next_row == shape[0] else None

    def _cut(self, view: WeightView) -> list[Piece]:
        name, k = self._origins.get(view._meta.untyped_storage(), ("", 0))
        part = _rectangle(view._meta, k) if name else None
        return [Piece(name, *part)] if part else []

    def _reordered(self, view: WeightView) -> list[Piece]:
        """The model's steps are run again on a matrix in which each value is its own index."""
        self._numbered = names = set[str]()
        try:
            indices = view._read()
        finally:
            self._numbered = None
        if len(names) != 1 or indices.dtype is not torch.int32 or indices.dim() != 2 or (indices.diff() != 1).any():
            return []
        k = self.records[name := names.pop()].info.k
        rows, (column, *others) = indices[:, 0] // k, (indices[:, 0] % k).unique().tolist()
        if others or column + view.shape[1] > k:
            return []
        runs = rows.tensor_split((rows.diff() != 1).nonzero().flatten() + 1)
        return [Piece(name, (int(run[0]), int(run[-1]) + 1), (column, column + view.shape[1])) for run in runs]

    def _values_of(self, record: LayerRecord | Stack) -> Tensor:
        if self._numbered is None:
            return self._checkpoint.dense(record, self._dtype)
        self._numbered.add(record.tensor)
        if isinstance(record, Stack):
            return meta_tensor_of(record)
        indices = torch.arange(record.info.n * record.info.k, dtype=torch.int32).view(record.info.n, -1)
        return indices.t().contiguous() if record.transposed else indices

    def _meta_for(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        self._origins[meta.untyped_storage()] = name, shape[1]
        return meta


class CopyRecorder(TorchDispatchMode):
    """Keeps each copy to the meta device, which would otherwise be lost, and puts off any reordering of a stand-in."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[torch.UntypedStorage, list[Copy]] = defaultdict(list)
        self._written = WeakSet[torch.UntypedStorage]()

    def wrote_to(self, parameter: Tensor) -> bool:
        return parameter.untyped_storage() in self._written

    def copies_to(self, weight: Tensor) -> list[Copy]:
        return self._copies[weight.untyped_storage()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default:
            self._written.add(args[0].untyped_storage())
            if args[0].is_meta:
                self.copies_to(args[0]).append(Copy(args[0], args[1]))
                return args[0]
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        is_plain_copy = func is torch.ops.aten.clone.default and args[0].is_contiguous()  # It may be written to.
        if func is torch.ops.aten.index.Tensor:  # As when Llama 4 picks a GPU's experts.
            tensors = tensors[:1]
        if func in REORDERINGS and not is_plain_copy and all(isinstance(tensor, WeightView) for tensor in tensors):

            def run(take: Callable[[WeightView], Tensor]) -> Any:
                return func(*tree_map_only(WeightView, take, args), **(kwargs or {}))

            return WeightView(run(lambda view: view._meta), tensors[0].device, lambda: run(lambda view: view._read()))
        return func(*args, **(kwargs or {}))


def _parent_of(tensor: str) -> str:
    return tensor.rsplit(".", 2)[0]


def _rectangle(view: Tensor, k: int) -> tuple[Span, Span] | None:
    """The rows and columns that it has of a contiguous matrix with k columns."""
    row, column = divmod(int(view.storage_offset()), k)
    if view.stride() != (k, 1) or column + view.shape[1] > k:
        return None
    return (row, row + view.shape[0]), (column, column + view.shape[1])
