"""Builds a transformers model from a packed folder, or from a checkpoint that is pruned or quantised already.

transformers alone knows how a checkpoint's names map to a model's modules, what is tied, and what is computed and not
stored. So it does the loading, with a stand-in of one element for each packed weight. Whichever layer ends up holding a
stand-in is then replaced.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import _dense_layers
from ._checkpoints import open_checkpoint
from ._conversion import Conversion, Replacement, by_parent
from ._core import Error, LayerRecord, PackedWeight
from ._packing import DTYPES, dtype_name, unpack
from ._report import table

DeviceMap = str | Mapping[str, torch.device | str | int]


def load(
    path: str | PathLike[str],
    device: torch.device | str | int | None = None,
    *,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    model_class: Any = None,
    exact_fp32: bool = False,
    fuse: bool | None = None,
) -> Any:
    """The transformers model in a folder, in evaluation mode. Its sparse layers are never dense in memory.

    Args:
        path: A folder from `nmgen pack` or `nmgen.save`, or any that `nmgen pack` reads, or one of PyTorch pickles.
        device: Where the whole model goes. By default, the CPU.
        device_map: In place of `device`: "auto", "balanced", "sequential", or a device for each module's name.
        dtype: By default that of the packed layers, which is what `nmgen tune` tunes.
        model_class: Such as `transformers.AutoModel`. By default, the architecture that the config names.
        exact_fp32: float32 layers multiply in true float32, and never on the tensor cores.
        fuse: Whether layers that read the same input, such as q_proj, k_proj and v_proj, run as one kernel. By default
            they do in the architectures that are known. True goes by their names in any other.
    """
    import transformers

    folder = Path(path)
    if device is not None and device_map is not None:
        raise Error("give either device or device_map, not both")
    with open_checkpoint(folder, None if dtype is None else dtype_name(dtype)) as checkpoint:
        if not (folder / "config.json").is_file():
            raise Error(f"{folder} is not a folder with a config.json; name the model's whole folder")
        layers = [_StoredLayer.of(record, checkpoint.read, dtype) for record in checkpoint.records]
        config = _config_of_decoded(folder)
        model_class = model_class or _class_named_by(config)
        if not issubclass(model_class, transformers.PreTrainedModel):  # An Auto class needs a path to choose.
            with torch.device("meta"):
                model_class = type(model_class.from_config(config))
        model = _build(model_class, config, checkpoint.ordinary_tensors(), layers, fuse, exact_fp32)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if device_map is not None:
        return _spread(model, device_map)
    return model if device is None else model.to(device)


@dataclass(frozen=True, eq=False)
class _StoredLayer:
    record: LayerRecord
    reader: Callable[[LayerRecord], PackedWeight]
    stand_in: Tensor

    @classmethod
    def of(
        cls, record: LayerRecord, reader: Callable[[LayerRecord], PackedWeight], dtype: torch.dtype | None
    ) -> "_StoredLayer":
        info = record.info
        element = torch.zeros((), dtype=DTYPES[info.dtype if dtype is None else dtype_name(dtype)], device="cpu")
        return cls(record, reader, element.expand((info.k, info.n) if record.transposed else (info.n, info.k)))

    def read(self) -> PackedWeight:
        return self.reader(self.record).converted(dtype_name(self.stand_in.dtype), self.record.tensor)

    def read_dense(self) -> Tensor:
        matrix = unpack(self.read())
        return matrix.t().contiguous() if self.record.transposed else matrix


def _config_of_decoded(folder: Path) -> Any:
    """Without its quantisation, for which transformers would build layers of another library."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _class_named_by(config: Any) -> Any:
    import transformers

    if not config.architectures:
        return transformers.AutoModel
    if not hasattr(transformers, config.architectures[0]):
        raise Error(f"transformers has no {config.architectures[0]}, which the config names; give model_class")
    return getattr(transformers, config.architectures[0])


def _build(
    model_class: Any,
    config: Any,
    tensors: dict[str, Tensor],
    layers: list[_StoredLayer],
    fuse: bool | None,
    exact_fp32: bool,
) -> Any:
    ((dtype, _),) = Counter(layer.stand_in.dtype for layer in layers).most_common(1)
    tensors = tensors | {layer.record.tensor: layer.stand_in for layer in layers}
    model, outcome = model_class.from_pretrained(
        None, config=config, state_dict=dict(tensors), dtype=dtype, output_loading_info=True
    )
    layers = _used_layers(model, layers, outcome)
    holders = _holders(model, layers)

    # transformers has merged or cast these, or they are embeddings, so it needs their real values.
    if unplaced := [layer for layer in layers if layer not in holders]:
        remarks = table((layer.record.tensor, layer.record.info.pattern) for layer in unplaced)
        warnings.warn(
            f"{model_class.__name__} does not use these as plain linear layers, so they stay dense:\n{remarks}",
            stacklevel=3,
        )
        del model, holders
        tensors |= {layer.record.tensor: layer.read_dense() for layer in unplaced}
        model = model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
        holders = _holders(model, layers)

    stored_in = {dense: layer for layer, dense in holders.items()}
    named = {name: module for name, module in model.named_modules() if module in stored_in}
    conversion = Conversion(model, fuse, exact_fp32)
    cpu = torch.device("cpu")
    for names in by_parent(named):
        conversion.add({name: Replacement(named[name], stored_in[named[name]].read(), cpu) for name in names})
    conversion.commit()
    return model


def _used_layers(model: nn.Module, layers: list[_StoredLayer], outcome: Mapping[str, Any]) -> list[_StoredLayer]:
    """A class may leave out a part of the model, or add a head. If its blocks lack weights too, the names differ."""
    unused = [layer for layer in layers if layer.record.tensor in outcome["unexpected_keys"]]
    lacking = [key for key in outcome["missing_keys"] if re.search(r"\.\d+\.", key)]
    if unused and lacking:
        raise Error(
            f"{type(model).__name__} has no place for {unused[0].record.tensor}, and would fill {min(lacking)} at "
            "random; the weights are of another architecture"
        )
    return [layer for layer in layers if layer not in unused]


def _holders(model: nn.Module, layers: list[_StoredLayer]) -> dict[_StoredLayer, nn.Module]:
    """The stand-ins that are the whole weight of one replaceable layer and of nothing else, with that layer."""
    modules_at = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            modules_at[parameter.data_ptr()].append(module)
    holders = {}
    for layer in layers:
        match modules_at[layer.stand_in.data_ptr()]:
            case [module] if _dense_layers.is_linear(module) and not _dense_layers.obstacle(module):
                info = layer.record.info
                if _dense_layers.matrix_of(module).shape == (info.n, info.k):
                    holders[layer] = module
    return holders


def _spread(model: Any, device_map: DeviceMap) -> Any:
    import accelerate

    if device_map in ("auto", "balanced", "sequential"):
        whole = list(model._no_split_modules or ())
        memory = None if device_map == "sequential" else accelerate.utils.get_balanced_memory(model, None, whole)
        device_map = accelerate.infer_auto_device_map(model, memory, whole)
    elif isinstance(device_map, str):
        device_map = {"": device_map}
    assert isinstance(device_map, Mapping)

    # To accelerate, "cpu" beside a GPU and "disk" mean weights that are fetched at each call from a state dict.
    places = {str(place) for place in device_map.values()}
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise Error(f"sparse layers cannot be offloaded, so the model must fit on its GPUs; the map is {device_map}")
    return accelerate.dispatch_model(model, dict(device_map), skip_keys=model._skip_keys_device_placement)
