"""Prunes and quantises one projection of a dense module's experts, as `nmgen pack` would."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._core import Error, PruneLoss
from .._experts.stack import Weights
from .._linear.gpu_weights import Weight, compress_on_device
from .._linear.packing import Kept, best_permutation
from .calibration import scores_by_norms
from .stacks import Form, joined


class CompressedExperts(NamedTuple):
    experts: list[list[Weight]]  # Each has a gate and up, or just one weight.
    removed: PruneLoss
    loss: float
    kept: Kept | None

    @property
    def stays_as_it_is(self) -> bool:
        info = self.experts[0][0].info
        return (info.pattern, info.quant) == ("dense", "none")

    def weights(self, name: str) -> Weights:
        return Weights.made_by(lambda expert: joined(self.experts[expert], f"{name}[{expert}]"))


def compress_experts(
    stack: Tensor,
    name: str,
    form: Form,
    is_down: bool,
    *,
    prune: str | None,
    pattern: str | None,
    permute: bool = False,
    norms: Mapping[int, Tensor] | None = None,
    **options: Any,
) -> CompressedExperts:
    """`norms` has those of the inputs of each expert that calibration reached. `options` are for `compress`."""

    def under(pattern: str | None) -> CompressedExperts:
        experts, whole, kept, error, total = [], PruneLoss(), list[Kept](), 0.0, 0.0
        for index, expert in enumerate(stack.detach()):
            label, matrices = f"{name}[{index}]", form.matrices(expert, is_down)
            own = norms.get(index) if norms and prune else None
            scores = matrices if own is None else [scores_by_norms(matrix, own) for matrix in matrices]
            columns: list[int] = []
            if permute and prune:
                columns, shares = best_permutation({f"{label}[{i}]": part for i, part in enumerate(scores)}, prune)
                kept += shares
                columns = columns or list(range(matrices[0].shape[1]))  # All experts are permuted, or none.
            experts.append(weights := list[Weight]())
            for matrix, ranked in zip(matrices, scores, strict=True):
                chosen = {"permutation": columns, "scores": None if own is None else ranked} | options
                weight, removed, loss = compress_on_device(matrix, label, prune=prune, pattern=pattern, **chosen)
                weights.append(weight)
                whole.add(removed)
                squares = matrix.float().square().sum().item() * (1 - removed.error**2)
                error, total = error + squares * loss**2, total + squares
        before, after = (sum(share[side] for share in kept) / max(len(kept), 1) for side in (0, 1))
        return CompressedExperts(experts, whole, math.sqrt(error / (total or 1)), (before, after) if kept else None)

    return _with_one_pattern(under, pattern)


def _with_one_pattern(under: Callable[[str | None], CompressedExperts], pattern: str | None) -> CompressedExperts:
    """One kernel runs them all, so they take the densest of their patterns, or else none."""
    found = under(pattern)
    infos = [weight.info for expert in found.experts for weight in expert]
    if len({info.pattern for info in infos}) == 1:
        return found
    try:
        return under(max(infos, key=lambda info: info.layout_bytes).pattern)
    except Error:
        return under("dense")
