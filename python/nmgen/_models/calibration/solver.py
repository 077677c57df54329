"""Prunes and rounds a matrix column by column, while the columns still to come make up for each error.

That is SparseGPT (Frantar and Alistarh, 2023) and GPTQ (Frantar et al., 2022). The columns with the largest inputs go
first, while there are most others to make up for them. Weights are transposed here, [k, n], so that a column is
contiguous, and nothing in a loop over columns waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import Error, PackedWeight, PruneLoss, WeightInfo
from ..._linear.packing import compress, info_of, mask
from .grid import Grid
from .hessians import Hessian

BLOCK = 128  # Columns whose errors reach the later ones in one product.
REFIT_STEPS = 8


class Sweep(NamedTuple):
    """An order of the columns, and for that order, what their errors do."""

    order: Tensor
    feedback: Tensor  # [i, j]: how much of column i's error to take from the later column j.
    costs: Tensor  # Of a squared error in each column, once the later ones have made up for it.

    @staticmethod
    def of(hessian: Tensor, width: int) -> "Sweep":
        """Each run of `width` columns stays together, and a short last one stays last."""
        k = len(hessian)
        columns, whole = torch.arange(k, device=hessian.device), k - k % width
        runs = hessian.diagonal()[:whole].view(-1, width).sum(1).argsort(descending=True, stable=True)
        order = torch.cat([columns[:whole].view(-1, width)[runs].flatten(), columns[whole:]])
        # With H = R Rᵀ and R upper triangular, R⁻¹ is the Cholesky factor of H⁻¹.
        backwards = order.flip(0)
        factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
        roots = factor.diagonal().clone()
        feedback = torch.linalg.solve_triangular(factor, roots.diag(), upper=True, left=False)
        return Sweep(order, feedback, roots.square())

    def run(self, weights: Tensor, width: int, settle: Callable[[int, Tensor], None]) -> None:
        """`settle` is given each run of columns in turn, and the number of its first. It leaves their errors there."""
        block = max(BLOCK // width, 1) * width
        for start in range(0, len(weights), block):
            stop = min(start + block, len(weights))
            for first in range(start, stop, width):
                columns = weights[first : first + width]
                columns.addmm_(self.feedback[start:first, first : first + width].t(), weights[start:first], alpha=-1)
                settle(first, columns)
            weights[stop:].addmm_(self.feedback[start:stop, stop:].t(), weights[start:stop], alpha=-1)

    def restored(self, rows: Tensor) -> Tensor:
        """From its order to the first one."""
        return rows[self.order.argsort()]


def corrected(
    matrix: Tensor,
    name: str,
    hessian: Hessian,
    info: WeightInfo,
    prune: str | None,
    permutation: Sequence[int],
    input_scale: float | None,
) -> tuple[PackedWeight, PruneLoss, float]:
    """As `compress`, for a result of `info`. The matrix's zeros stay zero."""
    with torch.autocast(matrix.device.type, enabled=False):
        before, damped = matrix.t().float().contiguous(), hessian.damped(matrix.device)
        if not before.isfinite().all():
            raise Error(f"{name} has a weight that is not finite; mend the weight, or skip the layer")
        columns = torch.tensor(permutation or range(info.k), device=matrix.device)
        if permutation:
            before, damped = before[columns], damped[columns][:, columns]

        weights, kept = before, before != 0
        non_zeros = int(kept.sum())
        if prune is not None and (wanted := info_of(matrix, prune)).pattern != "dense":
            weights, kept = _pruned(before, damped, wanted)
            largest = torch.finfo(matrix.dtype).max
            weights = _refitted(weights, kept, before, damped).clamp_(-largest, largest)
        removed = PruneLoss.of_sums(
            _squares(weights - before), _squares(before), non_zeros, non_zeros - int(kept.sum())
        )

        if info.quant == "none":
            values = weights[columns.argsort()].t().to(matrix.dtype)
            return compress(values, name, permutation=permutation, pattern=info.pattern)[0], removed, 0.0
        grid = Grid(info, matrix.device)
        steps, values, scalings = _rounded(weights, kept, damped, grid)
        stored = scalings[..., :-1].contiguous().cpu()  # Wide rows show in their steps.
        weight = grid.codebook.pack(steps.t().contiguous().cpu(), stored, permutation, input_scale, name)
        return weight, removed, (_squares(values - weights) / (_squares(weights) or 1)) ** 0.5


def _squares(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix, dim=1).double().square().sum())


def _pruned(before: Tensor, hessian: Tensor, info: WeightInfo) -> tuple[Tensor, Tensor]:
    """The weights, and which are kept. Each group chooses when its turn comes, by what its weights are by then."""
    keep, group, _, block_columns = info.pattern_sizes
    is_unstructured = keep == group
    sweep = Sweep.of(hessian, group * block_columns)
    weights = before[sweep.order]
    kept, result, costs = weights != 0, torch.zeros_like(weights), sweep.costs[:, None]
    if is_unstructured:  # A first ranking of whole rows says how many each keeps among each run of columns.
        count = int(mask(torch.ones(1, info.k), info.pattern).sum())
        planned = _among_largest(weights.square() * costs, count)

    def settle(first: int, columns: Tensor) -> None:
        own = slice(first, first + len(columns))
        scores = (columns.square() * costs[own]).mul_(kept[own])
        kept[own] &= _among_largest(scores, planned[own].sum(0)) if is_unstructured else _best_blocks(scores, info)
        feedback = sweep.feedback[own, own].t()
        for i, (column, is_kept, value) in enumerate(zip(columns, kept[own], result[own], strict=True)):
            if i > 0:
                column.addmv_(columns[:i].t(), feedback[i, :i], alpha=-1)
            column.sub_(torch.mul(column, is_kept, out=value))

    sweep.run(weights, BLOCK if is_unstructured else group * block_columns, settle)
    return sweep.restored(result), sweep.restored(kept)


def _among_largest(scores: Tensor, count: Tensor | int) -> Tensor:
    """Along the first dimension. The first of equals wins."""
    ranks = torch.arange(len(scores), device=scores.device)[:, None]
    order = scores.argsort(dim=0, descending=True, stable=True)
    return torch.empty_like(scores, dtype=torch.bool).scatter_(0, order, (ranks < count).expand_as(scores))


def _best_blocks(scores: Tensor, info: WeightInfo) -> Tensor:
    """Which weights of one group of columns lie in the blocks that it keeps."""
    keep, _, rows, columns = info.pattern_sizes
    if rows * columns == 1:
        return _among_largest(scores, keep)
    width, n = scores.shape
    blocks = torch.nn.functional.pad(scores, (0, -n % rows, 0, -width % columns))
    blocks = blocks.unflatten(1, (-1, rows)).unflatten(0, (-1, columns))
    best = _among_largest(blocks.sum((1, 3)), keep)
    return best[:, None, :, None].expand_as(blocks).flatten(2).flatten(0, 1)[:width, :n]


def _refitted(weights: Tensor, kept: Tensor, before: Tensor, hessian: Tensor) -> Tensor:
    """In a sweep only later columns make up for an error. Conjugate gradients let all of a row's kept weights do so."""
    diagonal = hessian.diagonal()[:, None]
    residual = (hessian @ (before - weights)).mul_(kept)
    direction, last_size = torch.zeros_like(weights), weights.new_zeros(weights.shape[1])
    for _ in range(REFIT_STEPS):
        scaled = residual / diagonal
        size = (residual * scaled).sum(0)
        direction = scaled.addcmul_(direction, _ratio(size, last_size))
        change = (hessian @ direction).mul_(kept)
        length = _ratio(size, (direction * change).sum(0))
        weights.addcmul_(direction, length)
        residual.addcmul_(change, -length)
        last_size = size
    return weights


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """Zero for a row that has nothing left to gain."""
    return (above / below).nan_to_num_(0, 0, 0)


def _rounded(pruned: Tensor, kept: Tensor, hessian: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Steps, the values that they stand for, and scalings. Scales are fixed first, so any order of columns serves."""
    sweep = Sweep.of(hessian, 1)
    scalings = grid.best_scalings(pruned.t(), sweep.restored(sweep.costs))
    by_group = grid.by_group(scalings, pruned.shape[1])
    groups = (sweep.order // grid.codebook.tile[1]).tolist()
    weights, kept = pruned[sweep.order], kept[sweep.order]
    steps, values = torch.empty_like(weights), torch.empty_like(weights)

    def settle(index: int, column: Tensor) -> None:
        scales, own = by_group[groups[index]], slice(index, index + 1)
        torch.mul(grid.steps(column, scales), kept[own], out=steps[own])
        values[own] = value = grid.values(steps[own], scales)
        column.sub_(value)

    sweep.run(weights, 1, settle)
    return sweep.restored(steps), sweep.restored(values), scalings
