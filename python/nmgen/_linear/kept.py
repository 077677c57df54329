"""The kept values of an unfrozen weight, which are Parameters, and how they reach the kernels' layout.

An optimiser can write a Parameter and leave no trace, as the fused ones do. So nothing remembers whether the layout is
up to date: whatever reads it first copies the values there, on their device.

    values   a layer's kept weights, row after row, in the caller's order of columns
    places   [n, ⌈k / 32⌉, 2] of int32: a bit for each of 32 columns that is kept, and the index of the first such value
    slots    for each piece of up to 16 bytes of the values, the piece of the layout that holds it
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core import Error, KeptGradientKernel, PackedWeight, ScatterKernel
from .._library import dtype_name
from . import compute
from .gpu_weights import compress_on_device
from .kind import Kind
from .packing import unpack

PARAMETER = "kept_values"
MOST_VALUES = 2**31 - 1
PLACE_COLUMNS = 32
PIECE_BYTES = 16
WORDS = {2: torch.int16, 4: torch.int32}
DIGIT_BITS = 14
LEAST_CODE = 0x400  # With any digit added, these are the top 16 bits of a normal number of any dtype.


class KeptValues:
    """Those of the layers in one layout. Each Parameter lies in its layer's own table, where PyTorch may replace it."""

    def __init__(self, weight: PackedWeight, sizes: Sequence[int], tables: Sequence[dict[str, Any]]) -> None:
        """`sizes` are the layers' rows. `add_parameters` comes next."""
        self.tables = list(tables)
        mask = weight.mask().view(torch.bool).view(weight.info.n, weight.info.k)
        masks = mask.split(list(sizes))
        self.places = [places_of(rows) for rows in masks]
        self.counts = [int(rows.count_nonzero()) for rows in masks]
        self.slots: list[Tensor] = []
        self._permutation = weight.permutation

    def add_parameters(self, weight: PackedWeight, kind: Kind, dtype: torch.dtype, device: torch.device) -> Tensor:
        """They need no gradient yet. It returns the layout."""
        packed, parts = self._lay_out(weight, kind, device)
        for table, values in zip(self.tables, parts, strict=True):
            table[PARAMETER] = nn.Parameter(values.to(dtype), requires_grad=False)
        return packed

    def values(self, device: torch.device) -> list[Tensor]:
        found = [table[PARAMETER] for table in self.tables]
        for values, count in zip(found, self.counts, strict=True):
            if values.shape != (count,):
                raise Error(f"{PARAMETER} is {list(values.shape)}, but the layer keeps [{count}] values")
        return [values.to(device) for values in found]

    def write(self, packed: Tensor, kind: Kind) -> None:
        for values, slots in zip(self.values(packed.device), self.slots, strict=True):
            write(packed, values, slots, kind)

    def take(self, weight: PackedWeight, kind: Kind, device: torch.device) -> Tensor:
        """Gives the Parameters the values of `weight`, and returns its layout as one of `kind`."""
        packed, parts = self._lay_out(weight, kind, device)
        for table, values in zip(self.tables, parts, strict=True):
            old = table[PARAMETER].detach()
            new = values.to(old.device)
            old.copy_(old.where(old.to(new.dtype) == new, new))  # A value that rounds to the new one keeps its digits.
        return packed

    def move(self, device: torch.device) -> None:
        self.places = [own.to(device) for own in self.places]
        self.slots = [own.to(device) for own in self.slots]

    def broadcast(self, group: dist.ProcessGroup) -> None:
        for table in (*self.places, *self.slots):
            dist.broadcast(table, group=group, group_src=0)

    def _lay_out(self, weight: PackedWeight, kind: Kind, device: torch.device) -> tuple[Tensor, list[Tensor]]:
        """It finds the slots, and returns the layout and each layer's values."""
        if weight.info.quant != "none":
            raise Error(f"an unfrozen layer cannot take a weight in {weight.info.quant}; call nmgen.freeze_ first")
        dense = unpack(weight).to(device)
        masks = [mask_of(places.to(device), kind.k) for places in self.places]
        parts = [rows[mask] for rows, mask in zip(dense.split(list(map(len, masks))), masks, strict=True)]
        if sum(part.count_nonzero() for part in parts) != dense.count_nonzero():
            raise Error("the weight is not zero where the unfrozen layer keeps no value; call nmgen.freeze_ first")
        self.move(device)
        packed, slots = _find_slots(torch.cat(masks), kind, self._permutation)
        self.slots = [_in_pieces(own, kind) for own in slots.split([len(part) for part in parts])]
        for values, own in zip(parts, self.slots, strict=True):
            write(packed, values, own, kind)
        return packed, parts

    def __getstate__(self) -> dict[str, Any]:
        """Layouts change between versions."""
        return vars(self) | {"slots": []}


def places_of(mask: Tensor) -> Tensor:
    words = nn.functional.pad(mask, (0, -mask.shape[1] % PLACE_COLUMNS)).view(len(mask), -1, PLACE_COLUMNS)
    bits = (words.unflatten(-1, (-1, 8)) * _bit_values(mask.device)).sum(-1, dtype=torch.uint8).view(torch.int32)
    counts = words.sum(-1, keepdim=True, dtype=torch.uint8)
    ends = counts.flatten().cumsum(0).view(counts.shape)
    if ends.flatten()[-1] > MOST_VALUES:
        raise Error(f"a layer that keeps more than {MOST_VALUES} values cannot be trained")
    return torch.cat([bits, (ends - counts).int()], -1)


def mask_of(places: Tensor, k: int) -> Tensor:
    bits = places[..., :1].contiguous().view(torch.uint8)
    return (bits.unsqueeze(-1) & _bit_values(places.device)).bool().flatten(1)[:, :k]


def dense_of(values: Tensor, places: Tensor, kind: Kind) -> Tensor:
    """The [n, k] weight that the kernels multiply by. It is differentiable."""
    mask = mask_of(places, kind.k)
    return values.new_zeros(mask.shape, dtype=kind.dtype).masked_scatter(mask, values.to(kind.dtype))


def write(packed: Tensor, values: Tensor, slots: Tensor, kind: Kind) -> None:
    """Autograd does not see it, since no result depends on what the layout held before."""
    if len(slots) == 0:
        return
    values, slots, piece = values.detach(), slots.to(packed.device), len(values) // len(slots)
    if not packed.is_cuda:
        size = piece * kind.dtype.itemsize
        pieces = packed.data[: len(packed) // size * size].view(kind.dtype).view(-1, piece)
        pieces.index_put_((slots,), values.to(kind.dtype).reshape(-1, piece))
        return

    is_read_in_place = values.is_contiguous() and values.data_ptr() % (piece * values.itemsize) == 0
    if not is_read_in_place or values.dtype not in (kind.dtype, torch.float32):
        values = values.to(kind.dtype, memory_format=torch.contiguous_format, copy=True)
    gpu = packed.get_device()
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    kernel = scatter_kernel(kind.dtype, values.dtype, piece, slots.dtype)
    kernel.run(gpu, stream, values.data_ptr(), slots.data_ptr(), packed.data_ptr(), len(slots))


@functools.cache
def scatter_kernel(
    dtype: torch.dtype, values_dtype: torch.dtype, piece: int, slots_dtype: torch.dtype
) -> ScatterKernel:
    return ScatterKernel(dtype_name(dtype), dtype_name(values_dtype), piece, slots_dtype is torch.int64)


def gradient(dy: Tensor, x: Tensor, places: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """dyᵀ x at the `count` kept places, added in float32 and rounded once. It records no gradient."""
    dy, x = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
    (m, n), k = dy.shape, x.shape[1]
    if m == 0 or count == 0:
        return dy.new_zeros(count, dtype=dtype)
    if not dy.is_cuda:
        with torch.autocast("cpu", enabled=False):
            return (dy.float().t() @ x.float()).masked_select(mask_of(places, k)).to(dtype)

    (dy, _), (x, _) = (compute.aligned_gradient(rows, 0, 1) for rows in (dy, x))
    result = dy.new_empty(count, dtype=dtype if dtype is dy.dtype else torch.float32)
    gpu = dy.get_device()
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    addresses = dy.data_ptr(), x.data_ptr(), places.data_ptr(), result.data_ptr()
    gradient_kernel(n, k, dy.dtype, dtype).run(gpu, stream, *addresses, m, dy.stride(0), x.stride(0))
    return result.to(dtype)


@functools.cache
def gradient_kernel(n: int, k: int, dtype: torch.dtype, values_dtype: torch.dtype) -> KeptGradientKernel:
    """It writes float32, unless the values have the layer's dtype."""
    return KeptGradientKernel(n, k, dtype_name(dtype), dtype_name(dtype if values_dtype is dtype else torch.float32))


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def _find_slots(mask: Tensor, kind: Kind, permutation: list[int]) -> tuple[Tensor, Tensor]:
    """A layout with room for every kept value, zero or not, and the element of it that holds each.

    Every layout holds unquantised values as they are. So this lays out their numbers, one digit at a time, and sees
    where they land. The first digit is negated, which tells values from the bytes that are the same each time.
    """
    word, shift = WORDS[kind.dtype.itemsize], 8 * kind.dtype.itemsize - 16
    numbers = torch.arange(int(mask.count_nonzero()), dtype=torch.int32, device=mask.device)
    digits = range(0, max(len(numbers).bit_length(), 2 * DIGIT_BITS), DIGIT_BITS)

    def laid_out(first_bit: int) -> Tensor:
        codes = ((numbers >> first_bit) % 2**DIGIT_BITS + LEAST_CODE << shift).to(word).view(kind.dtype)
        matrix = codes.new_zeros(mask.shape).masked_scatter_(mask, codes if first_bit else -codes)
        weight, _, _ = compress_on_device(matrix, "the weight", pattern=kind.pattern, permutation=permutation)
        return weight.layout(kind.gated).to(mask.device).view(word)

    layouts = [laid_out(first_bit) for first_bit in digits]
    found = (layouts[0] != layouts[1]).nonzero().flatten()
    if len(found) != len(numbers):
        raise Error(f"a layer under {kind.pattern} cannot be trained, as its layout does not hold each value once")
    held = torch.zeros_like(numbers)
    for first_bit, layout in zip(digits, layouts, strict=True):
        held += ((layout[found].int() >> shift & 0x7FFF) - LEAST_CODE) << first_bit
    return layouts[0].view(torch.uint8), torch.empty_like(found).index_put_((held,), found)


def _in_pieces(slots: Tensor, kind: Kind) -> Tensor:
    """The slots of the longest pieces that stay together, and aligned, in the layout."""
    for _ in range((PIECE_BYTES // kind.dtype.itemsize).bit_length() - 1):
        evens, odds = slots[0::2], slots[1::2]
        if not torch.equal(evens + 1, odds) or (evens & 1).any():
            break
        slots = evens // 2
    return slots.int() if kind.layout_bytes // kind.dtype.itemsize <= MOST_VALUES else slots.clone()
