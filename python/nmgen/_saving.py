"""Writes a model as a packed folder."""

import copy
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ._core import PACKED_FILE_PREFIX, Error, LayerRecord, packed_metadata, write_folder
from ._linear import SparseLinear
from ._packing import parts_of
from ._state import texts_of


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Writes a transformers model with sparse layers as the folder that `nmgen pack` would, less the tokenizer.

    The folder appears whole or not at all. It must be new or empty.
    """
    from safetensors.torch import save_file

    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise Error(f"save takes a transformers model; for a {type(model).__name__}, save its state_dict()")
    modules = model.named_modules(remove_duplicate=False)
    records = [_record(name, module) for name, module in modules if isinstance(module, SparseLinear)]
    if not records:
        raise Error("the model has no SparseLinear; convert it with nmgen.sparsify_")

    def write(folder: Path) -> None:
        folder.mkdir()
        tensors = _without_tied_copies(model.state_dict())
        for record in records:
            for part in parts_of(record.info):
                name = f"{record.tensor}.{part.name}"
                tensors[name] = tensors[name].view(part.dtype)
            for key in texts_of(record.info):
                del tensors[f"{record.tensor}.{key}"]  # The file's metadata has it.
        save_file(tensors, folder / f"{PACKED_FILE_PREFIX}model.safetensors", packed_metadata(records))
        _save_configs(model, folder)

    write_folder(path, write)


def _record(name: str, layer: SparseLinear) -> LayerRecord:
    if layer.activation is not None:
        raise Error(f"{name} applies {layer.activation}, which a packed model cannot record; save the state_dict()")
    bias = "" if layer.bias is None else f"{name}.bias"
    return LayerRecord(f"{name}.weight", layer._kind.info, bias, layer._was_transposed)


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
