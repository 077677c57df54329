"""Which weights pruning keeps, and the order of inputs in which it keeps the most."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Error, search_permutation, up_projection_of
from .._library import host_bytes
from .dense_layers import values_of
from .packing import info_of, pack


class FoundPermutation(NamedTuple):
    """`columns` is empty if no order keeps more. The others are fractions of the sum of magnitudes."""

    columns: list[int]
    kept_unpermuted: float
    kept_permuted: float


def mask(weight: Tensor, pattern: str) -> Tensor:
    """True for each weight that pruning to `pattern` keeps, as a bool tensor on the weight's device.

    Args:
        weight: [out_features, in_features], as in nn.Linear. That of a Conv1D must be transposed first.
        pattern: Such as "2:4" or "8:32/32x1". Every group keeps its N largest grains, even those that are zero.
    """
    if weight.dim() != 2:
        raise Error(f"the weight is {list(weight.shape)}, but must be a matrix of [out_features, in_features]")
    kept = pack(values_of(weight), "the weight", prune=pattern).mask()
    return kept.view(torch.bool).view(weight.shape).to(weight.device)


def find_permutations(patterns: Mapping[str, str], scores_of: Callable[[str], Tensor]) -> dict[str, FoundPermutation]:
    """By layer. As in `nmgen pack`, a gate and its up projection share one, so that they can run as one layer."""
    found: dict[str, FoundPermutation] = {}
    for name, pattern in sorted(patterns.items()):  # A gate comes before its up projection.
        if name in found:
            continue
        sharers = {name: scores_of(name)}
        up = up_projection_of(name)
        if patterns.get(up) == pattern and (up_scores := scores_of(up)).shape == sharers[name].shape:
            sharers[up] = up_scores
        columns, kept = search_permutation(
            [(host_bytes(scores), info_of(scores, pattern), sharer) for sharer, scores in sharers.items()]
        )
        found |= {sharer: FoundPermutation(columns, *both) for sharer, both in zip(sharers, kept, strict=True)}
    return found
