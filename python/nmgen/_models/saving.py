"""Writes a model as a packed folder, and sees that what `save_pretrained` writes of one loads as the same model."""

import copy
import functools
import importlib
import inspect
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._core import PACKED_FILE_PREFIX, PACKED_QUANT_METHOD, Error, LayerRecord, packed_metadata, write_folder
from .._linear import dense_layers, state_dicts
from .._linear.layer import SparseLinear, sparse_layers
from .._linear.packed_module import STORE_HOOKS
from .._linear.packing import parts_of
from .architectures import meta_model, optional_pooler
from .checkpoints import ADAPTER_CONFIG, COMPILED_CHILD, NO_DENSE_WEIGHTS, SavedState, transformers_weights, unwrapped

PACKED_WEIGHTS = f"{PACKED_FILE_PREFIX}model.safetensors"
PACKED_FILES = f"{PACKED_FILE_PREFIX}*.safetensors*"


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Writes a transformers model with sparse layers as the folder that `nmgen pack` would, less the tokenizer.

    The folder appears whole or not at all. It must be new or empty.
    """
    import transformers

    model = getattr(model, COMPILED_CHILD, model)
    if not isinstance(model, transformers.PreTrainedModel):
        raise Error(f"save takes a transformers model; for a {type(model).__name__}, save its state_dict()")
    if not sparse_layers(model):
        raise Error("the model has no SparseLinear; convert it with nmgen.sparsify_")
    write_folder(path, lambda folder: _write_packed(model, _loadable(model, model.state_dict()), folder))


def _loadable(model: Any, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict as a new model of the same config needs it. It fails if that would be another model."""
    for name, layer in model.named_modules():
        if isinstance(layer, SparseLinear) and layer.activation is not None:
            raise Error(f"{name} applies {layer.activation}, which a packed model cannot record; save the state_dict()")
    try:
        new = meta_model(type(model), model.config)
    except Exception as error:
        raise Error(f"a {type(model).__name__} cannot be built from its config alone; save its state_dict()") from error

    state, places = dict(given), new.state_dict()
    for key, label in state_dicts.labels_in(given).items():
        if (plain_key := unwrapped(key)) in places:
            label = label._replace(transposed=dense_layers.is_conv1d(new.get_submodule(plain_key.rpartition(".")[0])))
            # A compiled block's label needs its plain key too, where a dense model will meet it.
            state[key], state[plain_key] = label.entry(), label.entry()
    _require_places(new, SavedState(state).meta_state())
    return _without_tied_copies(state, new.all_tied_weights_keys)


def _require_places(new: Any, metas: Mapping[str, Tensor]) -> None:
    places, name = new.state_dict(), type(new).__name__
    for key, meta in metas.items():
        if key not in places:
            raise Error(
                f"a new {name} has no {key}, so the folder would not load; take out adapters and other wrappers and "
                "save them apart, or save the state_dict()"
            )
        if meta.shape != places[key].shape:
            raise Error(
                f"{key} is {list(meta.shape)}, but {list(places[key].shape)} in a new {name}, so the folder would "
                "not load; update the model's config, or save the state_dict()"
            )
    tied = {target for target, source in new.all_tied_weights_keys.items() if source in metas}
    missing = places.keys() - metas.keys() - tied
    if missing and missing != optional_pooler(new):
        raise Error(
            f"the model lacks {min(missing)}, which a new {name} has, so the folder would not load; update the model's "
            "config, or save the state_dict()"
        )


def _without_tied_copies(state: Mapping[str, Tensor], sources: Mapping[str, str]) -> dict[str, Tensor]:
    """Leaves out what transformers ties again. Whatever else shares memory, as a head tied by hand does, is copied."""

    def memory_of(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()

    by_plain_key = {unwrapped(key): tensor for key, tensor in state.items()}
    kept, storages = {}, set()
    for key, tensor in state.items():
        source = by_plain_key.get(sources.get(unwrapped(key), ""))
        if source is None or state_dicts.label_in(state, key) or memory_of(source) != memory_of(tensor):
            storage = (tensor.device, tensor.untyped_storage().data_ptr())
            kept[key] = tensor.clone() if storage in storages else tensor
            storages.add(storage)
    return kept


def _write_packed(model: Any, state: Mapping[str, Tensor], folder: Path) -> None:
    from safetensors.torch import save_file

    saved = SavedState(state)
    tensors, names = _as_in_checkpoint(model, saved)
    records = []
    for record in saved.records:
        name, bias = names[record.tensor], names.get(f"{record.tensor.removesuffix('weight')}bias", "")
        records.append(LayerRecord(name, record.info, bias, record.transposed))
        for part in parts_of(record.info):
            tensors[f"{name}.{part.name}"] = saved.state[f"{record.tensor}.{part.name}"].view(part.dtype)
    _save_configs(model, folder)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / PACKED_WEIGHTS, packed_metadata(records))
    shutil.copymode(folder / "config.json", folder / PACKED_WEIGHTS)  # safetensors lets only the owner read it.


def _as_in_checkpoint(model: nn.Module, saved: SavedState) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The ordinary tensors as a dense checkpoint has them, and the new name of each tensor that stays whole.

    Modules' names change between versions of transformers, but those in checkpoints do not.
    """
    from transformers.core_model_loading import revert_weight_conversion

    metas = saved.meta_state()
    key_of = {id(meta): key for key, meta in metas.items()}
    stored = revert_weight_conversion(model, metas)
    names = {key_of[id(meta)]: name for name, meta in stored.items() if id(meta) in key_of}
    if all(record.tensor in names for record in saved.records):
        return dict(revert_weight_conversion(model, saved.ordinary_tensors())), names
    # A checkpoint would join or reorder a sparse weight, which then need not fit its pattern.
    for key in metas.keys() & stored.keys() - names.keys():
        raise Error(f"transformers would reorder {key} as it loads a packed folder; use the model's save_pretrained")
    return saved.ordinary_tensors(), {key: key for key in metas}


def _save_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.quantization_config = {"quant_method": PACKED_QUANT_METHOD}
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def guard_save_pretrained() -> None:
    """Has the `save_pretrained` of a converted model write what `load` reads, or fail before it writes.

    The class is changed, since a layer does not know the model that holds it, and a method on the model itself would
    be a cycle that keeps it on the GPU until the next collection. A package that nobody has imported has no models.
    """
    if "transformers.modeling_utils" in sys.modules:
        _guard(importlib.import_module("transformers").PreTrainedModel, _save_model)
    if "peft.peft_model" in sys.modules:
        _guard(importlib.import_module("peft.peft_model").PeftModel, _save_adapters)


STORE_HOOKS.append(guard_save_pretrained)


@functools.cache
def _guard(model_class: Any, save: Callable[[Any, dict[str, Any], Callable[[], None]], None]) -> None:
    """`save` gets a converted model, the call's arguments, which it may change, and the original call."""
    original = model_class.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not sparse_layers(self):
            return original(self, *args, **kwargs)
        call = inspect.signature(original).bind(self, *args, **kwargs)
        call.apply_defaults()
        return save(self, call.arguments, lambda: original(*call.args, **call.kwargs))

    model_class.save_pretrained = save_pretrained


def _save_model(model: Any, options: dict[str, Any], save_as_usual: Callable[[], None]) -> None:
    folder = Path(options["save_directory"])
    if getattr(model, "_hf_peft_config_loaded", False):  # It saves the adapter alone.
        save_as_usual()
        return _name_changed_base(model, [folder]) if _is_writer(options) else None
    state = model.state_dict() if options["state_dict"] is None else options["state_dict"]
    if not state_dicts.labels_in(state):
        return save_as_usual()
    state = _loadable(model, state)
    if any(folder.glob(PACKED_FILES)) and not transformers_weights(folder):
        return _replace_packed(model, state, folder, options)
    # Trainer resumes by the modules' names, and transformers would join or reorder a weight's entries.
    options.update(state_dict=state, save_original_format=False)
    index_before = _written_at(index := folder / "model.safetensors.index.json")
    save_as_usual()
    if _written_at(index) not in (None, index_before):  # An earlier model's one file would hide these shards.
        (folder / "model.safetensors").unlink(missing_ok=True)
    if _is_writer(options) and not (options["variant"] and transformers_weights(folder)):
        _amend(folder / "config.json", {"transformers_weights": NO_DENSE_WEIGHTS})


def _replace_packed(model: Any, state: Mapping[str, Tensor], folder: Path, options: Mapping[str, Any]) -> None:
    """The folder stays a packed one. Weights under transformers' own name would hide those that it has."""
    if options["variant"] or options["push_to_hub"]:
        raise Error(f"{folder} is a packed model, which takes no variant or push_to_hub; name another folder")
    if not _is_writer(options):
        return
    old = sorted(folder.glob(PACKED_FILES))
    with tempfile.TemporaryDirectory(prefix=".nmgen-", dir=folder) as staging:
        write_folder(new := Path(staging, "model"), lambda written: _write_packed(model, state, written))
        for file in list(new.iterdir()):
            if (earlier := old[0] if file.name == PACKED_WEIGHTS else folder / file.name).exists():
                shutil.copymode(earlier, file)
            file.replace(folder / file.name)
    for file in reversed(old):  # An index goes before its shards.
        if file.name != PACKED_WEIGHTS:
            file.unlink()


def _save_adapters(model: Any, options: dict[str, Any], save_as_usual: Callable[[], None]) -> None:
    save_as_usual()
    if options["is_main_process"]:
        names = model.peft_config if options["selected_adapters"] is None else options["selected_adapters"]
        folders = [Path(options["save_directory"], "" if name == "default" else name) for name in names]
        _name_changed_base(model.get_base_model(), folders)


def _name_changed_base(base: nn.Module, folders: Iterable[Path]) -> None:
    """An adapter names the model that its base was before pruning or quantising, and would silently load on that."""
    name = getattr(base, "name_or_path", None)
    if name and any(layer._has_changed for layer in sparse_layers(base)):
        for config in (folder / ADAPTER_CONFIG for folder in folders):
            if json.loads(config.read_bytes())["base_model_name_or_path"] == name:
                _amend(config, {"base_model_name_or_path": f"{name} after nmgen.sparsify_"})


def _amend(config: Path, settings: Mapping[str, str]) -> None:
    config.write_text(json.dumps(json.loads(config.read_bytes()) | settings, indent=2) + "\n")


def _is_writer(options: Mapping[str, Any]) -> bool:
    return options["is_main_process"] and not (torch.distributed.is_initialized() and torch.distributed.get_rank() > 0)


def _written_at(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None
