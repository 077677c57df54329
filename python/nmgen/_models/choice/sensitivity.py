"""What the model would lose if one layer alone took a recipe, for every layer and recipe.

Each layer is really compressed, since correction wins back far more in some layers than in others. It then runs on a
sample of its inputs in the original model, whose gradients say what the change in its output costs.
"""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import Error, WeightInfo
from ..._linear.dense_layers import matrix_of
from ..._linear.gpu_weights import moved
from ..._linear.layer import SparseLinear
from ..calibration.hessians import Hessian, hessians_of
from ..calibration.inputs import Layers, inputs_of, module_of, require_reached
from ..comparison import COSTED_ROWS, LayerCall, batch_for, layer_calls
from ..compression import Compression
from ..correction import copier_to, in_portions
from ..experts import DenseExperts
from ..journal import FolderJournal
from ..running import WideProducts, evaluating
from ..selection import kept_in_float32
from .recipes import UNCHANGED, Recipe


class Effect(NamedTuple):
    """Of a recipe on a layer. A weight that has zeros already may get a sparser pattern than the recipe's."""

    loss: float
    weights: list[tuple[int, int, str, str, str]]  # As for WeightInfo. Experts have an up and a down projection.

    @property
    def infos(self) -> list[WeightInfo]:
        return [WeightInfo(*fields) for fields in self.weights]


Sensitivity = dict[Recipe, dict[str, Effect]]


def measure(
    model: nn.Module,
    layers: Layers,
    calibration: Sequence[Any],
    recipes: Sequence[Recipe],
    device: torch.device | None,
    journal: FolderJournal | None,
) -> Sensitivity:
    """It writes nothing to the model."""
    found: Sensitivity = {recipe: {} for recipe in recipes}
    with evaluating(model):
        for portion in in_portions(layers):
            probe = _Probe(model, portion, calibration, device)
            for recipe in recipes:
                if journal is None:
                    found[recipe] |= _as_effects(probe.effects(recipe))
                    continue
                part = journal.part(recipe, *portion)
                found[recipe] |= part.kept("effects", functools.partial(probe.effects, recipe), _as_effects)
                part.progress(sum(map(len, found.values())), len(layers) * len(recipes))
    return found


def _as_effects(fields: Mapping[str, Any]) -> dict[str, Effect]:
    return {name: Effect(*own) for name, own in fields.items()}


class _Probe:
    """Some layers, and what the calibration says of them once it is needed."""

    def __init__(
        self, model: nn.Module, layers: Layers, calibration: Sequence[Any], device: torch.device | None
    ) -> None:
        self._model, self._layers, self._calibration, self._device = model, layers, calibration, device

    def effects(self, recipe: Recipe) -> dict[str, tuple[Any, ...]]:
        """As plain tuples, which a journal can keep."""
        return {name: tuple(self._effect(name, recipe)) for name in self._layers}

    def _effect(self, name: str, recipe: Recipe) -> Effect:
        run, infos = self._compressed(name, recipe)
        (calls, rows), loss = self._sample, 0.0
        if recipe != UNCHANGED and name in calls:
            arguments = calls[name].arguments
            loss = calls[name].cost(run(*arguments), self._original(name, *arguments)) / rows
        fields = [(own.n, own.k, own.dtype, own.pattern, own.quant) for own in infos]
        return Effect(math.inf if math.isnan(loss) else loss, fields)

    def _original(self, name: str, x: Tensor, *routes: Tensor) -> Tensor:
        if isinstance(layer := self._layers[name], DenseExperts):
            return self._compressed(name, UNCHANGED)[0](x, *routes)
        with WideProducts():
            return nn.functional.linear(x, matrix_of(layer))

    def _compressed(self, name: str, recipe: Recipe) -> tuple[Callable[..., Tensor], list[WeightInfo]]:
        layer, hessians = self._layers[name], self._hessians
        names = layer.names(name) if isinstance(layer, DenseExperts) else [name]
        weights = layer.weights if isinstance(layer, DenseExperts) else [matrix_of(layer)]
        if kept_in_float32(weights[0].dtype, getattr(self._model, "dtype", None), recipe.quant):
            recipe = UNCHANGED  # As `sparsify_` would leave it.
        prune = dict.fromkeys(names, recipe.pattern) if recipe.prunes else {}
        how = Compression(prune, None, dict.fromkeys(names, recipe.quant), None, False)
        if isinstance(layer, DenseExperts):
            both = {
                key: how.projection(key, stack.to(self._device), layer.form, bool(place), hessians)
                for place, (key, stack) in enumerate(zip(names, weights, strict=True))
            }
            experts = layer.replacement([own.weights(key) for key, own in both.items()])
            return experts, [own.experts[0][0].info for own in both.values()]
        (matrix,) = weights
        weight = moved(how.layer(name, matrix.to(self._device), hessians, None).experts[0][0], matrix.device)
        return SparseLinear._holding(weight, None, matrix.device, None, False), [weight.info]

    @functools.cached_property
    def _hessians(self) -> dict[str, Hessian]:
        batches = (batch_for(self._model, given) for given in self._calibration)
        hessians = hessians_of(inputs_of(self._layers, batch, copier_to(self._device)) for batch in batches)
        require_reached(self._layers, hessians)
        return hessians

    @functools.cached_property
    def _sample(self) -> tuple[dict[str, LayerCall], int]:
        """For each layer, its calls as one, and the rows of the model's results. Batches come from all over."""
        modules = {name: module_of(layer) for name, layer in self._layers.items()}
        signs, rows = torch.Generator().manual_seed(0), 0
        by_layer, tokens = defaultdict[str, list[LayerCall]](list), defaultdict[str, int](int)
        for given in random.Random(0).sample(self._calibration, len(self._calibration)):
            with WideProducts():
                calls, count = layer_calls(batch_for(self._model, given), modules, signs)
            rows += count
            for name, call in calls:
                by_layer[name].append(flat := _in_rows(call, self._layers[name]))
                tokens[name] += len(flat.gradient)
            if rows and max(tokens.values()) >= COSTED_ROWS:
                break
        if not rows:
            raise Error("the model's result has no gradient, so it cannot say which layers matter")
        return {name: _joined(by_layer.pop(name)) for name in list(by_layer)}, rows


def _in_rows(call: LayerCall, layer: nn.Module | DenseExperts) -> LayerCall:
    gradient, x, *routes = (own.reshape(-1, own.shape[-1]) for own in (call.gradient, *call.arguments))
    if routes or not isinstance(layer, DenseExperts):
        return LayerCall([x, *routes], gradient)
    # Llama 4 gives every expert all the tokens, as zeros where they are not its own.
    (rows,) = x.any(-1).nonzero(as_tuple=True)
    ids = rows[:, None] // (len(x) // len(layer.weights[1]))
    return LayerCall([x[rows], ids, x.new_ones(ids.shape)], gradient[rows])


def _joined(calls: Sequence[LayerCall]) -> LayerCall:
    arguments = zip(*(call.arguments for call in calls), strict=True)
    return LayerCall([torch.cat(own) for own in arguments], torch.cat([call.gradient for call in calls]))
