"""The operations that give transformers a stand-in for each weight that will be sparse, as it loads them."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ..._core import (
    Error,
    LayerRecord,
    PackedWeight,
    PruneLoss,
    WeightInfo,
    chosen_quants,
    expert_tensor,
    prune_patterns,
)
from ..._experts.stack import ExpertStack
from ..._library import dtype_name
from ..._linear import dense_layers
from ..._linear.gpu_weights import Weight, compress_on_device, on_host
from ..._linear.layer import SparseLinear
from ..._linear.packing import parts_of
from ..._models.adapters import Adapters
from ..._models.checkpoints import Checkpoint, PackedCheckpoint, SavedState, Stored, unwrapped
from ..._models.compression import compress_experts
from ..._models.experts import dense_experts, holds_experts
from ..._models.report import ConvertedLayer, Pruning, Report, table
from ..._models.selection import (
    as_list,
    kept_in_float32,
    output_head,
    prune_rules,
    quant_info,
    quant_rules,
    select_layers,
)
from ..._models.stacks import Stack, joined
from .config import NmgenConfig
from .stand_ins import StandIn, replace_stand_ins

PASSED_OVER = "nmgen_part"  # What a packed layer's other tensors are renamed to, since the stand-in reads them.


class Weights(ConversionOps):
    """`infos` has the keys of the model that it takes, each with its weight if that is expected to be sparse."""

    def __init__(self, model: Any, config: NmgenConfig, checkpoint: Checkpoint) -> None:
        self.infos: dict[str, WeightInfo | None] = {}
        self._model, self._config, self._checkpoint = model, config, checkpoint
        self._empty = model.state_dict(keep_vars=True)
        self._shapes = {key: tensor.shape for key, tensor in self._empty.items()}
        model.mark_tied_weights_as_initialized = self._check_shapes  # The first call after the tensors have arrived.

    def routed(self, conversions: list[Any]) -> list[Any]:
        """transformers' renamings and converters, as they must be for these weights to arrive."""
        return conversions

    def convert(self, tensors: Mapping[str, Any], source_patterns: Sequence[str], **_: Any) -> dict[str, Tensor]:
        return {
            key: self._taken(source_patterns[0], key, tensor[0] if isinstance(tensor, list) else tensor)
            for key, tensor in tensors.items()
        }

    @abstractmethod
    def _taken(self, source_key: str, key: str, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def finish(self) -> Report | None:
        """Makes the sparse layers."""

    def _check_shapes(self, outcome: Any) -> None:
        """Beside a quantizer, transformers takes our keys in any shape, and 5.17 all others too. Those become its
        mismatches, on which `ignore_mismatched_sizes` decides. A sparse layer never starts at random."""
        del self._model.mark_tied_weights_as_initialized
        for key, tensor in sorted(self._model.state_dict(keep_vars=True).items()):
            if tensor.shape != (wanted := self._shapes.get(key, tensor.shape)):
                if key in self.infos:
                    raise misshapen(key, tensor.shape, wanted)
                outcome.mismatched_keys.add((key, tensor.shape, wanted))
                path, _, name = key.rpartition(".")
                setattr(self._model.get_submodule(path), name, self._empty[key])
        self._model.mark_tied_weights_as_initialized(outcome)

    def _replace(self) -> dict[str, SparseLinear | ExpertStack]:
        return replace_stand_ins(self._model, self._checkpoint, self._config.fuse, self._config.exact_fp32)


def misshapen(key: str, stored: Sequence[int], wanted: Sequence[int]) -> Error:
    return Error(f"the checkpoint has {key} of {list(stored)}, but its config.json makes that {list(wanted)}")


class StoredWeights(Weights):
    """One small tensor of each stored layer is its token. It travels under the dense weight's name, and so comes with
    the dtype and the device that transformers chose for that."""

    def __init__(self, model: Any, config: NmgenConfig, checkpoint: Checkpoint, files: Sequence[Path]) -> None:
        """With no files, transformers is given a token under each dense weight's name."""
        super().__init__(model, config, checkpoint)
        keys = {unwrapped(key) for file in files for key in safe_open(file, "pt").offset_keys()}
        self._records: dict[str, Stored] = {}  # By token.
        self._new_names: dict[str, str] = {}
        for record in checkpoint.stored:
            if record.tensor in keys or not files:
                token = record.tensor
            elif isinstance(record, Stack):
                token = next(key for key in checkpoint.keys_of(record) if key in keys)
            else:
                smallest = min(parts_of(record.info), key=lambda part: torch.Size(part.shape).numel())
                token = f"{record.tensor}.{smallest.name}"
            self._records[token] = record
            self._new_names |= dict.fromkeys(checkpoint.keys_of(record), PASSED_OVER) | {token: self._name_of(record)}
        self._awaited: dict[str, str] = {}  # The stored name, for each key that only a stand-in can fill.
        # A state dict has been through transformers' conversions, and not all of them can be applied twice.
        self._is_converted = (
            isinstance(checkpoint, SavedState) and checkpoint.meta_state().keys() <= self._shapes.keys()
        )
        model._keys_to_ignore_on_load_unexpected = {PASSED_OVER, *(model._keys_to_ignore_on_load_unexpected or ())}

    def _name_of(self, record: Stored) -> str:
        """`nmgen pack` calls a head that it makes from the embedding `lm_head`, whatever the class calls it."""
        if record.tensor != "lm_head.weight" or record.tensor in self._shapes:
            return record.tensor
        head = self._model.get_output_embeddings()
        keys = (f"{name}.weight" for name, module in self._model.named_modules() if module is head)
        return next((key for key in keys if key in self._model.all_tied_weights_keys), record.tensor)

    def routed(self, conversions: list[Any]) -> list[Any]:
        conversions = [] if self._is_converted else conversions
        trial = copy.deepcopy(conversions)  # They remember what they have matched.
        steps = [[step for step in trial if isinstance(step, kind)] for kind in (WeightRenaming, WeightConverter)]
        prefix = self._model.base_model_prefix
        for record in sorted(self._records.values(), key=lambda record: dot_natural_key(record.tensor)):
            key, converter = rename_source_key(self._name_of(record), *steps, prefix, self._shapes)
            if key not in self._shapes and record.tensor in self._shapes:
                key, converter = record.tensor, None
            first = record.experts[0][0] if isinstance(record, Stack) else record
            if key in self._shapes and key not in self.infos:
                self.infos[key] = first.info if self._is_replaced(key, bool(converter)) else None
                self._awaited[key] = record.tensor
            if converter and not self.infos.get(key) and isinstance(self._checkpoint, PackedCheckpoint):
                self._checkpoint.read(first, torch.float32)  # In a converter, transformers would only log its damage.
        for step in conversions:
            if type(step) is WeightConverter:
                step.__class__ = _StandInConverter
        return [_Renaming(self._new_names), *conversions]

    def _is_replaced(self, key: str, is_converted: bool) -> bool:
        module = self._model.get_submodule(path := key.rpartition(".")[0])
        if len(self._shapes[key]) == 3 and holds_experts(path, module):
            return not isinstance(dense_experts(self._model, path, needs_values=False), str)
        return not is_converted and dense_layers.is_linear(module)

    def stand_in_for(self, source_key: str, tensor: Tensor) -> Tensor:
        """Any tensor but a token stays as it is."""
        record = self._records.get(unwrapped(source_key))
        return tensor if record is None else StandIn.of(self._checkpoint, record, tensor.dtype, tensor.device)

    def _taken(self, source_key: str, key: str, tensor: Tensor) -> Tensor:
        self._awaited.pop(key, None)
        return self.stand_in_for(source_key, tensor)

    def finish(self) -> None:
        for stored in self._awaited.values():
            raise Error(f"transformers finds no place for {stored} in this folder; open it with nmgen.load")
        self._model._keys_to_ignore_on_load_unexpected.discard(PASSED_OVER)
        if self._is_converted:
            self._model._weight_conversions = None  # Saving then takes the architecture's own.
        self._replace()
        self._checkpoint.finish_verifying()


class _Renaming(WeightRenaming):
    """By a table, since a pattern for each layer would take time in proportion to their square."""

    def __init__(self, new_names: Mapping[str, str]) -> None:
        super().__init__(PASSED_OVER, PASSED_OVER)
        self._new_names = new_names

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self._new_names.get(key := unwrapped(source_key), key), None


class _StandInConverter(WeightConverter):
    """It joins, splits or reorders tensors, so a token must become its stand-in first."""

    __slots__ = ()

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        weights = self.quantization_operation
        read = future if weights is None else lambda: weights.stand_in_for(source_key, future())
        super().add_tensor(target_key, source_key, source_pattern, read)


class DenseWeights(Weights):
    """Each is pruned and quantised when it arrives, so only one is ever dense on its device."""

    _checkpoint: "_InMemory"

    def __init__(self, model: Any, config: NmgenConfig) -> None:
        super().__init__(model, config, _InMemory())
        only, skip = as_list(config.only), as_list(config.skip)
        layers, experts, self._skipped = select_layers(model, Adapters(model), only, skip, needs_values=False)
        ties = model.all_tied_weights_keys  # They are not made yet.
        for key, other in (ties | {source: target for target, source in ties.items()}).items():
            if layers.pop(name := key.removesuffix(".weight"), None):
                self._skipped[name] = f"tied to {other}"
        if config.head:
            layers.pop(output_head(model, config.head, needs_values=False)[0], None)
        self._stacks = stacks = {
            name: (dense, bool(place))
            for path, dense in experts.items()
            for place, name in enumerate(dense.names(path))
        }
        self._patterns = prune_patterns(prune_rules(config.prune), [*layers, *stacks])
        self._quants = chosen_quants(quant_rules(config.quant), [*layers, *stacks])
        for name, (dense, is_down) in stacks.items():
            matrix = dense.form.matrices(dense.weights[is_down][0], is_down)[0]
            (n, k), pattern = matrix.shape, config.pattern or self._patterns.get(name, "dense")
            self.infos[name] = WeightInfo(n, k, dtype_name(matrix.dtype), pattern, self._quants[name])
        for name in layers:
            layer = model.get_submodule(name)
            n, k = dense_layers.shape_of(layer)
            pattern = config.pattern or self._patterns.get(name, "dense")
            self.infos[f"{name}.weight"] = WeightInfo(n, k, dtype_name(layer.weight.dtype), pattern, self._quants[name])
        self._losses: dict[str, tuple[PruneLoss, float]] = {}
        self._failure: Error | None = None

    def _taken(self, source_key: str, key: str, tensor: Tensor) -> Tensor:
        if key not in self.infos or tensor.shape != self._shapes[key]:
            return tensor
        try:
            return tensor.new_empty(()).expand(tensor.shape) if self._failure else self._compressed(key, tensor)
        except Error as error:  # transformers would only log it, and raise one of its own.
            self._failure = error
            return tensor

    def _compressed(self, key: str, tensor: Tensor) -> Tensor:
        name, config = key.removesuffix(".weight"), self._config
        quant = self._quants[name]
        if reason := kept_in_float32(tensor.dtype, self._model.config.dtype, quant):
            self._skipped[name] = reason
            return tensor
        scale = config.input_scale if quant_info(quant).is_static else None
        options: dict[str, Any] = {"pattern": config.pattern, "quant": quant, "input_scale": scale}
        if key in self._stacks:
            return self._compressed_stack(key, tensor, options)
        transposed = dense_layers.is_conv1d(self._model.get_submodule(name))
        matrix = tensor.t() if transposed else tensor
        weight, removed, loss = compress_on_device(matrix, key, prune=self._patterns.get(name), **options)
        if weight.info.pattern == "dense" and quant == "none":
            self._skipped[name] = "dense, so it gains nothing"
            return tensor
        self._losses[name] = removed, loss
        self._checkpoint.weights[key] = weight
        return StandIn.of(self._checkpoint, LayerRecord(key, weight.info, "", transposed), tensor.dtype, tensor.device)

    def _compressed_stack(self, key: str, tensor: Tensor, options: dict[str, Any]) -> Tensor:
        (dense, is_down), path = self._stacks[key], key.rpartition(".")[0]
        result = compress_experts(tensor, key, dense.form, is_down, prune=self._patterns.get(key), **options)
        is_asked = any(name in self._patterns or self._quants[name] != "none" for name in dense.names(path))
        if result.stays_as_it_is and not is_asked:
            self._skipped[key] = "dense, so it gains nothing"
            return tensor
        joined(result.experts[0], key)  # If one cannot be joined, none can.
        self._losses[key] = result.removed, result.loss
        experts = []
        for expert, weights in enumerate(result.experts):
            names = [expert_tensor(path, expert, role) for role in dense.form.roles(is_down)]
            self._checkpoint.weights |= dict(zip(names, weights, strict=True))
            experts.append([LayerRecord(name, weights[0].info, "", False) for name in names])
        stack = Stack(key, experts, dense.form.transposed, dense.form.interleaved and not is_down)
        return StandIn.of(self._checkpoint, stack, tensor.dtype, tensor.device)

    def finish(self) -> Report:
        if self._failure:
            raise self._failure
        summaries, whole = {}, PruneLoss()
        for name, layer in self._replace().items():
            removed, loss = self._losses[name]
            pruning = Pruning.of(removed) if name in self._patterns else None
            if pruning:
                whole.add(removed)
            layer._has_changed = loss > 0 or (pruning is not None and pruning.error > 0)
            summaries[name] = ConvertedLayer._of(layer, loss, None, pruning)
        if not summaries and not self._config.head:
            advice = "every selected layer is dense; add prune='2:4'" if self.infos else "no layer is selected"
            raise Error(f"nothing to convert: {advice}\n{table(self._skipped.items())}".rstrip())
        return Report(summaries, self._skipped, Pruning.of(whole) if self._patterns else None)


class _InMemory(Checkpoint):
    """It lets go of a weight when a layer takes that, so that no more than a few are held twice."""

    def __init__(self) -> None:
        super().__init__([])
        self.weights: dict[str, Weight] = {}

    def read(self, record: LayerRecord, wanted: torch.dtype) -> PackedWeight:
        return on_host(self.weights[record.tensor])

    def packed(self, record: LayerRecord, dtype: torch.dtype) -> Weight:
        is_unchanged = record.info.dtype == dtype_name(dtype)
        return self.weights.pop(record.tensor) if is_unchanged else super().packed(record, dtype)

    def ordinary_tensors(self) -> dict[str, Tensor]:
        return {}
