"""Between tensors and the library's packed weights, on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Error, PackedWeight, PruneLoss, WeightInfo, detect_pattern
from .._library import DTYPES, SAFETENSORS_DTYPES, dtype_name, host_bytes


class Part(NamedTuple):
    """One tensor of the packed format."""

    name: str
    dtype: torch.dtype
    shape: list[int]

    @property
    def state_dtype(self) -> torch.dtype:
        """A state dict holds fp8 as bytes, since `pickle` cannot read a tensor of it back."""
        return torch.uint8 if self.dtype is torch.float8_e4m3fn else self.dtype


def parts_of(info: WeightInfo) -> list[Part]:
    return [Part(name, SAFETENSORS_DTYPES[dtype], shape) for name, dtype, shape in info.parts]


def info_of(matrix: Tensor, pattern: str, quant: str = "none") -> WeightInfo:
    n, k = matrix.shape
    return WeightInfo(n, k, dtype_name(matrix.dtype), pattern, quant)


def pack(
    matrix: Tensor,
    name: str,
    pattern: str | None = None,
    prune: str | None = None,
    for_quant: str = "none",
    permutation: Sequence[int] = (),
) -> PackedWeight:
    """Stores an [n, k] matrix under `pattern`, or else under `prune`, or else under the pattern that it has.

    It is not quantised yet, but its own pattern is taken only if that would also shrink the codes of `for_quant`. With
    a `permutation`, the patterns are those of `matrix[:, permutation]`.
    """
    if permutation:
        stored = pack(matrix[:, permutation], f"{name}, in its permuted order,", pattern, prune, for_quant)
        return stored.with_permutation(permutation)
    dense = host_bytes(matrix)
    if prune is not None:
        pruned = PackedWeight.prune(dense, info_of(matrix, prune), name)
        return pruned if pattern is None else PackedWeight.pack(pruned.dense(), info_of(matrix, pattern), name)
    if pattern is None:
        pattern = detect_pattern(dense, info_of(matrix, "dense", for_quant))
    return PackedWeight.pack(dense, info_of(matrix, pattern), name)


def prune_loss(matrix: Tensor, pruned: PackedWeight) -> PruneLoss:
    """What was removed from `matrix`, in any way, to leave `pruned`, which is not quantised yet."""
    return PruneLoss.between(host_bytes(matrix), pruned)


def unpack(weight: PackedWeight) -> Tensor:
    info = weight.info
    return weight.dense().view(DTYPES[info.dtype]).view(info.n, info.k)


def join_parts(tensors: Sequence[Tensor], info: WeightInfo, name: str) -> PackedWeight:
    """The weight that the portable form's tensors stand for, in the order of `parts_of`. They are checked."""
    for tensor, part in zip(tensors, parts_of(info), strict=True):
        if list(tensor.shape) != part.shape or tensor.dtype not in (part.dtype, part.state_dtype):
            raise Error(
                f"{name} has {part.name} of {list(tensor.shape)} {tensor.dtype}, but {info.n}x{info.k} under "
                f"{info.pattern} with quant {info.quant} takes {part.shape} {part.dtype}"
            )
    return PackedWeight.of_parts([host_bytes(tensor) for tensor in tensors], info, name)
