"""Measures layers' inputs: for static scales, and to prune by weight × input norm as Wanda does (Sun et al., 2023)."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import OUTLIER_THRESHOLD, Error, WeightInfo
from .._library import NUMBER_FORMATS
from .experts import DenseExperts
from .padding import Batch, KeyPadding, inner_batches

SMALLEST_NORM = 1e-12  # Among inputs that were always zero, the larger weights still win.


class InputSizes(NamedTuple):
    """The sum of squares and the largest magnitude of each input feature."""

    squares: Tensor
    maxima: Tensor

    @property
    def norms(self) -> Tensor:
        return self.squares.sqrt()


Layers = Mapping[str, nn.Module | DenseExperts]


def input_sizes(model: nn.Module, layers: Layers, batches: Iterable[Any]) -> dict[str, InputSizes]:
    """Padding is left out. Experts that are reached have entries such as `experts.down_proj[3]`."""
    sizes: dict[str, InputSizes] = {}
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            for batch in batches:
                _add(sizes, _measure_tokens(layers, Batch(model, batch)))
    finally:
        for module, training in modes.items():
            module.training = training

    for name in layers:
        if name not in sizes:
            raise Error(f"no calibration input reached {name}; give inputs that do, or skip it")
    for name, own in sizes.items():
        if not own.squares.isfinite().all():
            raise Error(f"calibration gave {name} an input that is not finite")
    return sizes


def static_scale(maxima: Tensor, info: WeightInfo, name: str) -> float:
    """The smallest that clips nothing. An outlier's column is quantised too, in calls where it stays small."""
    largest = maxima.sort(descending=True).values
    largest[: info.outliers].clamp_(max=OUTLIER_THRESHOLD)
    if largest.max() == 0:
        raise Error(
            f"calibration gave {name} only zeros, which say nothing of its scale; give other inputs, or skip it"
        )
    return largest.max().item() / NUMBER_FORMATS[info.activations].largest


def scores_by_norms(matrix: Tensor, norms: Tensor) -> Tensor:
    """In float32. A score's magnitude says how much its weight matters."""
    return matrix * norms.to(matrix.device).clamp_min(SMALLEST_NORM)


def _measure_tokens(layers: Layers, batch: Batch) -> dict[str, InputSizes]:
    """A layer may see its tokens flattened, reordered or routed, so the sure way is to run them with no padding."""
    if batch.is_padded and (sequences := batch.sequences()) is not None:
        # Some models take only one length, and a batch's images need not be one for each sequence.
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
            return _measure(layers, batch, sequences, _all_rows)
    with inner_batches(batch) as inner:
        sizes = _measure(layers, batch, [batch.arguments], batch.tokens_of if batch.is_padded else _all_rows)
    of_parts: dict[str, InputSizes] = {}
    for own in inner:
        inside = set(own.model.modules())
        _add(
            of_parts,
            _measure_tokens({name: layer for name, layer in layers.items() if _module_of(layer) in inside}, own),
        )
    return sizes | of_parts


def _measure(
    layers: Layers,
    batch: Batch,
    calls: Iterable[dict[str, Any]],
    rows_of: Callable[[Tensor, str], Tensor],
) -> dict[str, InputSizes]:
    sizes: dict[str, InputSizes] = {}

    def observe(name: str, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x, *routes = (*args, *kwargs.values())
        add(name, rows_of(key_padding.without(layer, x), name))
        if isinstance(experts := layers[name], DenseExperts):
            ids = rows_of(routes[0], name) if routes else None
            x = (
                rows_of(x, name)
                if routes
                else torch.stack([rows_of(own, name) for own in x.chunk(len(experts.weights[1]))])
            )
            for expert, *inputs in experts.inputs(x, ids):
                for projection, rows in zip(experts.names(name), inputs, strict=True):
                    add(f"{projection}[{expert}]", rows)

    def add(name: str, rows: Tensor) -> None:
        rows = rows.float().abs()
        maxima = rows.amax(0) if len(rows) > 0 else rows.new_zeros(rows.shape[1])
        _add(sizes, {name: InputSizes(rows.square().sum(0), maxima)})

    with contextlib.ExitStack() as hooks:
        key_padding = KeyPadding(batch.model, hooks)
        for name, layer in layers.items():
            hook = functools.partial(observe, name)
            hooks.enter_context(_module_of(layer).register_forward_pre_hook(hook, with_kwargs=True))
        for arguments in calls:
            batch.run(arguments)
    return sizes


def _module_of(layer: nn.Module | DenseExperts) -> nn.Module:
    return layer.module if isinstance(layer, DenseExperts) else layer


def _all_rows(x: Tensor, layer: str) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _add(sizes: dict[str, InputSizes], more: Mapping[str, InputSizes]) -> None:
    for name, new in more.items():
        old = sizes.get(name)
        sizes[name] = new if old is None else InputSizes(old.squares + new.squares, old.maxima.maximum(new.maxima))
