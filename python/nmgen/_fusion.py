"""Layers that read the same input, as one kernel.

The model still calls each of them. The first call forms the whole product, and the others find their columns waiting.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _compute
from ._core import PackedWeight, WeightInfo
from ._kind import Kind
from ._linear import SparseLinear
from ._packed_module import PackedModule


class Fusion(PackedModule):
    """The weights of its members, as the rows of one. A member's place is its index among them.

    It holds no member, since a cycle would keep a deleted model on the GPU until the next collection.
    """

    def __init__(self, weight: PackedWeight, kind: Kind, sizes: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self._kind = kind
        self._ranges = [(sum(sizes[:place]), size) for place, size in enumerate(sizes)]
        self._parameter_tables: list[dict[str, Any]] = [{} for _ in sizes]  # The members' own, for their biases.
        self._waiting: dict[int, tuple[Any, ...]] = {}
        self.register_buffer("_packed", torch.empty(0, dtype=torch.uint8, device="meta"), persistent=False)
        self._store(weight, device)

    def forward(self, input: Tensor) -> Tensor:
        """With the activation, and any gate."""
        return self._product(input, None, self.biases(), self._kind)

    def share(self, place: int, input: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        """One member's result."""
        circumstances = _circumstances(input)
        waiting = self._waiting.pop(place, None)
        if waiting is None or waiting[0] is not input or waiting[1] is not scales or waiting[2] != circumstances:
            biases = [] if self._kind.gated else self.biases()
            y = self._product(input, scales, biases, self._kind.bare)
            waiting = (input, scales, circumstances, y, len(biases) > 0)
            self._waiting.update({other: waiting for other in range(len(self._ranges)) if other != place})
        *_, y, has_bias = waiting
        own: Tensor = y[..., self.rows(place)]
        return own if has_bias or bias is None else own + bias.to(own.dtype)

    def rows(self, place: int) -> slice:
        """A member's rows of the layout."""
        first, size = self._ranges[place]
        return slice(place, None, 2) if self._kind.gated else slice(first, first + size)

    def biases(self) -> list[Tensor]:
        """Those of all members, or none if any lacks a plain one."""
        found = [table["bias"] for table in self._parameter_tables if table.get("bias") is not None]
        return found if len(found) == len(self._ranges) else []

    def align_biases(self) -> None:
        """Puts them side by side in memory, where a kernel reads them with no copy."""
        biases = self.biases()
        if len(biases) < 2 or len({(bias.device, bias.dtype) for bias in biases}) > 1:
            return
        if biases[0].is_meta or _compute.are_adjacent(biases):
            return
        with torch.inference_mode(biases[0].is_inference()):
            whole = torch.cat([bias.detach() for bias in biases])
            for bias, (first, size) in zip(biases, self._ranges, strict=True):
                bias.data = whole[first : first + size]

    def weight_of(self, place: int) -> PackedWeight:
        return self._portable().unstacked(*self._ranges[place])

    def replace(self, place: int, weight: PackedWeight, device: torch.device) -> bool:
        """Stores a member's new weight, and says whether it could."""
        if self._packed.is_meta or device != self._packed.device:
            return False
        whole = self._portable()
        parts = [weight if other == place else whole.unstacked(*rows) for other, rows in enumerate(self._ranges)]
        stacked = PackedWeight.stacked(parts)
        if stacked is not None:
            self._store(stacked, device)
        return stacked is not None

    def extra_repr(self) -> str:
        kind = self._kind
        activation = "" if kind.activation == "none" else f", activation={kind.activation}"
        return f"{kind.n}x{kind.k}{activation}{', gated=True' if kind.gated else ''}"

    def _store(self, weight: PackedWeight, device: torch.device) -> None:
        self._waiting.clear()
        super()._store(weight, device)

    def __getstate__(self) -> Any:
        self._waiting.clear()
        return super().__getstate__()


def _circumstances(input: Tensor) -> tuple[Any, ...]:
    """What else must be the same for a product to serve a later call. Compiled code follows one path in one thread."""
    if torch.compiler.is_compiling():
        return (torch.is_grad_enabled(),)
    version = None if input.is_inference() else input._version
    # Nothing makes another stream wait for the product, and a CUDA graph must capture one of its own.
    stream = torch._C._cuda_getCurrentRawStream(input.get_device()) if input.is_cuda else None
    return torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(), version, threading.get_ident(), stream


class FusedLinear(SparseLinear):
    """A SparseLinear whose weight lies in a Fusion. Given one that does not fit there, it becomes a plain one."""

    _fusion: Fusion

    def __init__(self, fusion: Fusion, place: int, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.in_features = fusion._kind.k
        self.out_features = fusion._ranges[place][1]
        self.register_parameter("bias", bias)
        self._fusion = fusion
        self._place = place
        fusion._parameter_tables[place] = self._parameters
        fusion.align_biases()

    def forward(self, input: Tensor, scales: Tensor | None = None) -> Tensor:
        fusion: Fusion = self._modules["_fusion"]  # type: ignore[assignment]  # nn.Module's own look-up is slow.
        return fusion.share(self._place, input, scales, self._bias())

    @property
    def _holder(self) -> PackedModule:
        return self._fusion

    @property
    def _rows(self) -> slice:
        return self._fusion.rows(self._place)

    @property
    def _packed(self) -> Tensor:  # type: ignore[override]
        return self._fusion._packed

    @property
    def _kind(self) -> Kind:  # type: ignore[override]
        """The one that it would have alone."""
        whole = self._fusion._kind
        info = WeightInfo(self.out_features, whole.k, whole.info.dtype, whole.pattern, whole.quant, whole.permuted)
        return whole.bare.holding(info)

    def _portable(self) -> PackedWeight:
        return self._fusion.weight_of(self._place)

    def _store(self, weight: PackedWeight, device: torch.device) -> None:
        if self._fusion.replace(self._place, weight, device):
            return
        kind = self._kind
        self._fusion._parameter_tables[self._place] = {}
        del self._fusion, self._place
        self.__class__ = SparseLinear  # type: ignore[assignment]
        self._reserve(kind, torch.device("meta"))
        SparseLinear._store(self, weight, device)

    # The Fusion, as a child, looks after the weight in these.

    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        nn.Module._apply(self, fn, recurse)
        self._fusion.align_biases()
        return self
