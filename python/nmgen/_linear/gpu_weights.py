"""Weights that are compressed, stacked and laid out on the device that holds them. A GPU gives the host's bits."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import CompressOptions, DeviceWeight, GpuCompressor, PackedWeight, PruneLoss, WeightInfo
from .packing import compress, info_of


class GpuWeight(NamedTuple):
    """The portable form in a GPU's memory. It has what a layer needs of a PackedWeight to store one."""

    parts: DeviceWeight
    device: torch.device

    @property
    def info(self) -> WeightInfo:
        return self.parts.info

    def layout(self, gated: bool = False) -> Tensor:
        packed = _new_bytes(self.device, self.info.layout_bytes)
        _compressor(self.device).lay_out(self.parts, gated, packed.data_ptr())
        return packed

    def on_host(self) -> PackedWeight:
        return PackedWeight.of_layout(self.layout().cpu(), self.info)


Weight = PackedWeight | GpuWeight


def compress_on_device(matrix: Tensor, name: str, **options: Any) -> tuple[Weight, PruneLoss, float]:
    """As `compress`, but a matrix on a GPU stays there. `scores` are on its device, and no `dtype` is taken."""
    scores = options.pop("scores", None)
    if matrix.is_cuda and (compressor := _compressor(matrix.device)).is_available():
        info = info_of(matrix, "dense")
        found = compressor.compress(_fields(matrix), info, CompressOptions(info, name, **options), _fields(scores))
        if found is not None:  # Otherwise the host chooses wide rows, or finds the weight at fault.
            return GpuWeight(found[0], matrix.device), found[1], found[2]
    return compress(matrix, name, scores=scores, **options)


def on_host(weight: Weight) -> PackedWeight:
    return weight.on_host() if isinstance(weight, GpuWeight) else weight


def moved(weight: Weight, device: torch.device) -> Weight:
    """On the GPU that will hold it, which stacks and lays it out far sooner than the host."""
    if isinstance(weight, GpuWeight) or device.type != "cuda" or weight.info.has_wide_rows:
        return weight
    return GpuWeight(_compressor(device).upload(weight), device) if _compressor(device).is_available() else weight


def stacked(weights: Sequence[Weight]) -> Weight | None:
    """The rows of all in one weight, or None if they differ in what those would share, or in their GPU."""
    on_gpus = [weight for weight in weights if isinstance(weight, GpuWeight)]
    if not on_gpus or len(on_gpus) < len(weights):  # Wide rows are on the host, as is what a fusion gave back.
        return PackedWeight.stacked([*map(on_host, weights)])
    device = on_gpus[0].device
    if any(weight.device != device for weight in on_gpus):
        return None
    parts = _compressor(device).stack([weight.parts for weight in on_gpus])
    return None if parts is None else GpuWeight(parts, device)


def _compressor(device: torch.device) -> GpuCompressor:
    stream = torch.cuda.current_stream(device).cuda_stream
    return GpuCompressor(device.index, stream, functools.partial(_new_bytes, device))


def _new_bytes(device: torch.device, count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def _fields(matrix: Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if matrix is None else (matrix.data_ptr(), matrix.stride(0), matrix.stride(1))
