"""Converts a model in place."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from . import _dense_layers
from ._calibration import input_sizes, prune_by_norms, static_scale
from ._core import Error, WeightInfo
from ._linear import SparseLinear
from ._packing import pack
from ._report import ConvertedLayer, Report, table
from ._selection import replace_modules, select_layers


def sparsify_(
    model: nn.Module,
    pattern: str | None = None,
    prune: str | None = None,
    quant: str = "none",
    *,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    calibration: Iterable[Any] | None = None,
    input_scale: float | None = None,
) -> Report:
    """Replaces the linear layers in a model's blocks with SparseLinear, each under its own pattern.

    Converting nothing is an error. After any error the model is as it was.

    Args:
        model: Any module that holds nn.Linear or GPT-2 Conv1D layers.
        pattern: Stores every layer under this pattern, and refuses a weight that breaks it.
        prune: First removes the smallest weights to reach this pattern. Nothing else removes a weight.
        quant: Rounds the weights, dense ones too, to a preset with any options, such as "w4a16,group=64".
        only: Globs on whole names, such as "*.mlp.*", that replace the usual selection.
        skip: Globs of layers to leave as they are.
        calibration: Batches for the model, each a tensor, a tuple of arguments or a mapping of keyword arguments.
            With them, `prune` ranks a weight by its magnitude times the norm of its input, and a static quant gives
            each layer the scale that covers its inputs.
        input_scale: For a static quant, one scale for the inputs of all layers, in place of measured ones.
    """
    quant_info = WeightInfo(1, 1, "bf16", "dense", quant)  # Every quant suits this dtype.
    measures_scales = quant_info.is_static and input_scale is None
    if measures_scales and calibration is None:
        raise Error("a static quant needs the scale of its inputs; give calibration batches, or an input_scale")
    if _dense_layers.is_linear(model):
        raise Error("a lone layer cannot be replaced in place; use SparseLinear.from_linear")
    if calibration is not None and prune is None and not measures_scales:
        raise Error("calibration only guides pruning and static scales; add a pattern to prune to, as in prune='2:4'")
    if isinstance(calibration, Tensor | Mapping):
        raise Error("calibration is a list of batches; for a single one, write calibration=[batch]")

    layers, skipped = select_layers(model, _globs(only), _globs(skip))
    sizes = {} if calibration is None else input_sizes(model, layers, calibration)
    converted, losses = {}, {}
    for name, layer in layers.items():
        matrix = _dense_layers.matrix_of(layer)
        device = matrix.device
        if prune is not None and name in sizes:
            matrix = prune_by_norms(matrix, sizes[name].norms, prune, f"{name}.weight")
        weight = pack(matrix, f"{name}.weight", pattern, prune, quant)
        scale = static_scale(sizes[name].maxima, quant_info, name) if measures_scales else input_scale
        weight, losses[name] = weight.quantised(quant, f"{name}.weight", scale)
        if weight.info.pattern == "dense" and quant == "none":
            skipped[name] = "dense, so it gains nothing"
        else:
            converted[name] = SparseLinear._replacing(layer, weight, device)

    if not converted:
        advice = "every selected layer is dense; to prune them, add prune='2:4'" if layers else "no layer is selected"
        raise Error(f"nothing to convert: {advice}\n{table(skipped.items())}".rstrip())
    replace_modules(model, {layers[name]: sparse for name, sparse in converted.items()})
    return Report({name: _summary(sparse, losses[name]) for name, sparse in converted.items()}, skipped)


def _globs(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _summary(layer: SparseLinear, loss: float) -> ConvertedLayer:
    kind = layer._kind
    dense_bytes = kind.n * kind.x_row_bytes
    return ConvertedLayer(kind.n, kind.k, kind.dtype, kind.pattern, dense_bytes, kind.layout_bytes, kind.quant, loss)
