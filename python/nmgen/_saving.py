"""Writes a model as a packed folder."""

import copy
import shutil
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._core import PACKED_FILE_PREFIX, Error, LayerRecord, packed_metadata, write_folder
from ._linear import SparseLinear
from ._packing import parts_of
from ._state import texts_of

COMPILED_CHILD = "_orig_mod"  # Where torch.compile keeps the module that it wraps.


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Writes a transformers model with sparse layers as the folder that `nmgen pack` would, less the tokenizer.

    The folder appears whole or not at all. It must be new or empty.
    """
    import transformers
    from safetensors.torch import save_file

    model = getattr(model, COMPILED_CHILD, model)
    if not isinstance(model, transformers.PreTrainedModel):
        raise Error(f"save takes a transformers model; for a {type(model).__name__}, save its state_dict()")
    modules = model.named_modules(remove_duplicate=False)
    layers = {_unwrapped(name): module for name, module in modules if isinstance(module, SparseLinear)}
    if not layers:
        raise Error("the model has no SparseLinear; convert it with nmgen.sparsify_")
    for name, layer in layers.items():
        if layer.activation is not None:
            raise Error(f"{name} applies {layer.activation}, which a packed model cannot record; save the state_dict()")

    def write(folder: Path) -> None:
        tensors, records = _contents(model, layers)
        _save_configs(model, folder)
        weights = folder / f"{PACKED_FILE_PREFIX}model.safetensors"
        save_file(tensors, weights, packed_metadata(records))
        shutil.copymode(folder / "config.json", weights)  # safetensors lets only the owner read it.

    write_folder(path, write)


def _contents(model: nn.Module, layers: dict[str, SparseLinear]) -> tuple[dict[str, Tensor], list[LayerRecord]]:
    state = {_unwrapped(key): tensor for key, tensor in model.state_dict().items()}
    parts = {name: _take_weight(state, name, layer) for name, layer in layers.items()}
    outlines = {f"{name}.weight": _outline(layer) for name, layer in layers.items()}
    _require_places(model, [*outlines, *state])
    tensors, names = _as_in_checkpoint(model, _without_tied_copies(state), outlines)

    records = []
    for name, layer in layers.items():
        weight = names[f"{name}.weight"]
        records.append(LayerRecord(weight, layer._kind.info, names.get(f"{name}.bias", ""), layer._was_transposed))
        tensors |= {f"{weight}.{key}": part for key, part in parts[name].items()}
    return tensors, records


def _unwrapped(name: str) -> str:
    return name.replace(f".{COMPILED_CHILD}", "")


def _take_weight(state: dict[str, Tensor], name: str, layer: SparseLinear) -> dict[str, Tensor]:
    """Removes the layer's weight from `state`, and returns its tensors in the packed format."""
    info = layer._kind.info
    del state[f"{name}.weight"]
    for key in texts_of(info):
        del state[f"{name}.weight.{key}"]  # The file's metadata has it.
    return {part.name: state.pop(f"{name}.weight.{part.name}").view(part.dtype) for part in parts_of(info)}


def _outline(layer: SparseLinear) -> Tensor:
    outline = torch.empty(layer.out_features, layer.in_features, device="meta")
    return outline.t() if layer._was_transposed else outline


def _require_places(model: Any, keys: list[str]) -> None:
    """`load` builds the model from its config, and would drop whatever has been added since."""
    with torch.device("meta"):
        places = type(model)(copy.deepcopy(model.config)).state_dict()
    for key in keys:
        if key not in places:
            raise Error(
                f"a new {type(model).__name__} has no {key}, so the folder would not load; take out adapters and other "
                "wrappers and save them apart, or save the state_dict()"
            )


def _as_in_checkpoint(
    model: nn.Module, tensors: dict[str, Tensor], sparse_outlines: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors as `save_pretrained` would store them, and the new name of each one or outline that stays whole.

    Modules' names change between versions of transformers, but those in checkpoints do not.
    """
    from transformers.core_model_loading import revert_weight_conversion

    outlines = {key: tensor.to("meta") for key, tensor in tensors.items()} | sparse_outlines
    key_of = {id(outline): key for key, outline in outlines.items()}
    stored = revert_weight_conversion(model, outlines)
    names = {key_of[id(outline)]: name for name, outline in stored.items() if id(outline) in key_of}
    if not sparse_outlines.keys() <= names.keys():
        # A checkpoint would join or reorder a sparse weight, which then need not fit its pattern.
        return tensors, {key: key for key in outlines}
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, tensors).items()}, names


def _without_tied_copies(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Keeps the first name of a tied matrix, as transformers ties the others again."""
    kept, seen = {}, set()
    for name, tensor in state.items():
        identity = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
        if identity not in seen:
            kept[name] = tensor.contiguous()
        elif tensor.dim() != 2 or tensor.numel() == 0:
            kept[name] = tensor.clone()  # safetensors refuses tensors that share memory.
        seen.add(identity)
    return kept


def _save_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
