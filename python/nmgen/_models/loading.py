"""Builds a transformers model from a packed folder, or from a checkpoint that is pruned or quantised already.

transformers alone knows how a checkpoint's names map to a model's modules, what is tied, and what is computed and not
stored. So it does the loading, with a stand-in for each packed weight that takes no memory until it is read. A linear
layer that ends up holding an untouched stand-in is then replaced.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._core import Error, LayerRecord, PackedWeight
from .._library import DTYPES, dtype_name
from .._linear import dense_layers
from .._linear.read_only import WeightView
from .adapters import adapter_config, apply_adapter, base_of
from .architectures import blaming, class_and_config, meta_model, optional_pooler
from .checkpoints import ADAPTER_CONFIG, Checkpoint, SavedState, meta_tensor_of, open_checkpoint
from .conversion import Replacement, convert
from .report import table
from .selection import as_list, layers_touched_by_parents

DeviceMap = str | Mapping[str, torch.device | str | int]
CPU = torch.device("cpu")


def load(
    path: str | PathLike[str],
    device: torch.device | str | int | None = None,
    *,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    model_class: Any = None,
    untrained: str | Sequence[str] = (),
    exact_fp32: bool = False,
    fuse: bool | None = None,
) -> Any:
    """The transformers model in a folder, in evaluation mode. Its sparse layers are never dense in memory.

    Args:
        path: A folder from `nmgen pack`, `nmgen.save` or a converted model's `save_pretrained`, or any that
            `nmgen pack` reads, or one of PyTorch pickles. A PEFT adapter in it is applied.
        device: Where the whole model goes. By default, the CPU.
        device_map: In place of `device`: "auto", "balanced", "sequential", or a device for each module's name.
        dtype: By default that of the packed layers, which is what `nmgen tune` tunes.
        model_class: Such as `transformers.AutoModel`. By default, the architecture that the config names.
        untrained: Names of modules, such as a new head, that start at random. Any other that the folder lacks is an
            error.
        exact_fp32: float32 layers multiply in true float32, and never on the tensor cores.
        fuse: Whether layers that read the same input run as one kernel, as in `sparsify_`.
    """
    adapter = Path(path) if Path(path, ADAPTER_CONFIG).is_file() else None
    base = base_of(adapter) if adapter and not (adapter / "config.json").is_file() else path
    folder = Path(base)
    may_lack = as_list(untrained)
    if adapter:  # It brings these whole.
        may_lack += getattr(adapter_config(adapter), "modules_to_save", None) or ()
    if device is not None and device_map is not None:
        raise Error("give either device or device_map, not both")
    with open_checkpoint(folder, None if dtype is None else dtype_name(dtype)) as checkpoint:
        if not (folder / "config.json").is_file():
            raise Error(f"{folder} is not a folder with a config.json; name the model's whole folder")
        with blaming(folder / "config.json"):
            model_class, config = class_and_config(folder, model_class)
        model, missing = _from_stand_ins(folder, checkpoint, model_class, config, dtype)
        _require_weights(folder, model, missing, may_lack)
        layers = _layers_to_convert(model, checkpoint)
        convert(
            model, layers, lambda name: Replacement(layers[name], layers[name].weight.packed(), CPU), fuse, exact_fp32
        )
    _name_after(model, str(base))
    if adapter:
        apply_adapter(model, adapter)
    if device_map is not None:
        return _spread(model, device_map)
    return model if device is None else model.to(device)


class _StandIn(WeightView):
    """A stored layer's dense tensor. Whatever changes more than its dtype gives a tensor that is no stand-in."""

    checkpoint: Checkpoint
    record: LayerRecord

    @staticmethod
    def of(checkpoint: Checkpoint, record: LayerRecord, dtype: torch.dtype) -> "_StandIn":
        stand_in = _StandIn(meta_tensor_of(record).to(dtype), CPU, lambda: checkpoint.dense(record, dtype))
        stand_in.checkpoint, stand_in.record = checkpoint, record
        return stand_in

    def packed(self) -> PackedWeight:
        return self.checkpoint.read(self.record, self.dtype).converted(dtype_name(self.dtype), self.record.tensor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keeps_values = func in (Tensor.to, Tensor.detach) or (func is Tensor.__getitem__ and args[1] is ...)
        if keeps_values and isinstance(self := args[0], cls):
            dtype = func(torch.empty(0, dtype=self.dtype, device="cpu"), *args[1:], **(kwargs or {})).dtype
            return cls.of(self.checkpoint, self.record, dtype)
        return super().__torch_function__(func, types, args, kwargs)


def _from_stand_ins(
    folder: Path, checkpoint: Checkpoint, model_class: Any, config: Any, dtype: torch.dtype | None
) -> tuple[Any, set[str]]:
    """The model, and its keys that the checkpoint lacks."""
    tensors = checkpoint.ordinary_tensors()
    for record in checkpoint.records:
        tensors[record.tensor] = _StandIn.of(checkpoint, record, DTYPES[record.info.dtype])
    with blaming(folder, _gap_in_experts(tensors)):
        # A state dict has been through transformers' conversions, and not all of them can be applied twice. A key
        # that is renamed to nothing in the model is taken as it is.
        is_converted = isinstance(checkpoint, SavedState) and (
            tensors.keys() <= meta_model(model_class, config).state_dict().keys()
        )
        model, outcome = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype or _dtype_of(checkpoint.records, model_class, config),
            generation_config=_generation_config(folder) if model_class.can_generate() else None,
            key_mapping={"^.+$": "nothing"} if is_converted else None,
            ignore_mismatched_sizes=True,
            local_files_only=True,
            output_loading_info=True,
        )
    if is_converted:
        model._weight_conversions = None  # Saving then takes the architecture's own.
    for key, stored, wanted in sorted(outcome["mismatched_keys"]):
        raise Error(f"{folder} has {key} of {list(stored)}, but its config.json makes that {list(wanted)}")
    return model, set(outcome["missing_keys"]) | _excused_but_random(model)


def _dtype_of(records: Sequence[LayerRecord], model_class: Any, config: Any) -> Any:
    """That of most layers, leaving out those that the class keeps in float32 whatever the model's."""
    kept = [*(model_class._keep_in_fp32_modules or ()), *(model_class._keep_in_fp32_modules_strict or ())]
    dtypes = Counter(
        DTYPES[record.info.dtype]
        for record in records
        if record.info.dtype != "fp32" or not any(name in record.tensor for name in kept)
    )
    return dtypes.most_common(1)[0][0] if dtypes else config.dtype or torch.float32


def _generation_config(folder: Path) -> Any:
    """Older models keep those settings in config.json."""
    from transformers import GenerationConfig

    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)


def _gap_in_experts(names: Collection[str]) -> str:
    """transformers fails to merge such experts, but names them only in its log."""
    numbers, parts = defaultdict(set), defaultdict(set)
    for found in filter(None, (re.fullmatch(r"(.*experts)\.(\d+)\.(.*)", name) for name in names)):
        numbers[found[1]].add(found[2])
        parts[found[1]].add(found[3])
    wanted = (f"{block}.{number}.{part}" for block in numbers for number in numbers[block] for part in parts[block])
    return next((f", which lacks {name}" for name in wanted if name not in names), "")


def _excused_but_random(model: Any) -> set[str]:
    """A class may tell transformers not to report some keys as missing, though it has no values for them."""
    return {
        name
        for name, parameter in model.named_parameters()
        if any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())
        and name not in (model._keys_to_ignore_on_save or ())  # These are computed.
        and not getattr(parameter, "_is_hf_initialized", False)
        and parameter.min() != parameter.max()
    }


def _require_weights(folder: Path, model: Any, missing: set[str], untrained: Sequence[str]) -> None:
    missing = {key for key in missing if not any(f"{key}.".startswith(f"{name}.") for name in untrained)}
    if (pooler := optional_pooler(model)) and pooler <= missing:
        model.pooler = None
        missing -= pooler
    if missing:
        named = sorted(missing)[:8]
        others = f" and {len(missing) - len(named)} more" * (len(missing) > len(named))
        raise Error(
            f"{folder} lacks {', '.join(named)}{others}, which {type(model).__name__} would fill at random; give a "
            "`model_class` that lacks them too, such as transformers.AutoModel, or name in `untrained` any that may "
            "start at random"
        )


def _layers_to_convert(model: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The linear layers whose weight is a stand-in. Every other stand-in, or view of one, becomes a dense tensor."""
    places = defaultdict(list)
    for name, module in model.named_modules():
        for key, tensor in (module._parameters | module._buffers).items():
            if isinstance(tensor, WeightView):
                places[tensor].append((name, module, key))

    touched_by_parents = layers_touched_by_parents(model)
    layers = {}
    for tensor, ((name, module, key), *tied) in places.items():
        is_plain = key == "weight" and not tied and module not in touched_by_parents
        if is_plain and _can_replace(module, tensor, model.config.dtype):
            layers[name] = module
            continue
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        dense = nn.Parameter(dense, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else dense
        for _, owner, owners_key in places[tensor]:
            setattr(owner, owners_key, dense)

    placed = {module.weight.record.tensor for module in layers.values()}
    if remarks := table(row for row in sorted(checkpoint.made_dense.items()) if row[0] not in placed):
        warnings.warn(
            f"{type(model).__name__} does not use these as plain linear layers, so they stay dense:\n{remarks}",
            stacklevel=3,
        )
    return layers


def _can_replace(module: nn.Module, weight: Tensor, model_dtype: torch.dtype) -> bool:
    if not isinstance(weight, _StandIn) or not dense_layers.is_linear(module) or dense_layers.obstacle(module):
        return False
    info = weight.record.info
    if weight.dtype == torch.float32 != model_dtype and info.activations != "none":
        return False  # The class keeps it in float32, which a layer that quantises its input does not take.
    return weight.record.transposed == dense_layers.is_conv1d(module)


def _name_after(model: nn.Module, name: str) -> None:
    """transformers was given no path. PEFT records this one as an adapter's base."""
    for part in model.modules():
        if getattr(part, "name_or_path", None) == str(None):
            part.name_or_path = part.config.name_or_path = name  # type: ignore[assignment, union-attr]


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
