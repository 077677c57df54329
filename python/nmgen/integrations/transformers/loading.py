"""Opens a packed folder, or a checkpoint that is pruned or quantised already, and fills nothing at random."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._core import Error, LayerRecord
from ..._library import DTYPES, dtype_name
from ..._models.adapters import adapter_config, apply_adapter
from ..._models.architectures import blaming, class_and_config, optional_pooler
from ..._models.checkpoints import ADAPTER_CONFIG, Checkpoint, open_checkpoint
from ..._models.selection import as_list

DeviceMap = str | Mapping[str, torch.device | str | int]
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
REFUSED_OPTIONS = {"variant", "quantization_config", "config", "output_loading_info"}


def load(
    path: str | PathLike[str],
    device: torch.device | str | int | None = None,
    *,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    untrained: str | Sequence[str] = (),
    head: str | None = None,
    exact_fp32: bool = False,
    fuse: bool | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """The transformers model in a folder, in evaluation mode. Its sparse layers are never dense in memory.

    It is `from_pretrained` for any checkpoint that nmgen reads, with a missing tensor as an error.

    Args:
        path: A folder from `nmgen pack`, `nmgen.save` or a converted model's `save_pretrained`, or any that
            `nmgen pack` reads, or one of PyTorch pickles, or its id on the Hub. A PEFT adapter in it is applied.
        device: Where the whole model goes. By default, the CPU.
        device_map: In place of `device`: "auto", "balanced", "sequential", or a device for each module's name.
        dtype: By default that of the packed layers, which is what `nmgen tune` tunes.
        model_class: Such as `transformers.AutoModel`. By default, the architecture that the config names.
        untrained: Names of modules, such as a new head, that start at random. Any other that the folder lacks, or has
            in another shape, is an error.
        head: A quant for an output head that is not packed, as in `sparsify_`.
        exact_fp32: float32 layers multiply in true float32, and never on the tensor cores.
        fuse: Whether layers that read the same input run as one kernel, as in `sparsify_`.
        trust_remote_code: Runs the code that the config's `auto_map` names.
        options: Others of `from_pretrained`, such as `revision`, `attn_implementation` and `num_labels`.
    """
    from .config import NmgenConfig

    if device is not None and device_map is not None:
        raise Error("give either device or device_map, not both")
    if refused := REFUSED_OPTIONS & options.keys():
        raise Error(f"nmgen.load takes no {min(refused)}; give that to from_pretrained")
    own_config = NmgenConfig(head=head, exact_fp32=exact_fp32, fuse=fuse)
    dtype = _named_dtype(options.pop("torch_dtype", dtype))
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    base, folder, may_lack = path, _folder_of(path, hub) / options.pop("subfolder", ""), as_list(untrained)
    if adapter := folder if (folder / ADAPTER_CONFIG).is_file() else None:
        settings = adapter_config(adapter)
        may_lack += getattr(settings, "modules_to_save", None) or ()  # It brings these whole.
        if not (adapter / "config.json").is_file():
            if not (base := settings.base_model_name_or_path):
                raise Error(f"{adapter / ADAPTER_CONFIG} names no base model; load that first")
            folder = _folder_of(base, hub | {"revision": settings.revision})
    with open_checkpoint(folder, None if dtype is None else dtype_name(dtype)) as checkpoint:
        if not (folder / "config.json").is_file():
            raise Error(f"{folder} is not a folder with a config.json; name the model's whole folder")
        with blaming(folder / "config.json"):
            chosen = _own_class(folder, model_class) if trust_remote_code else model_class
            model_class, config, options = class_and_config(folder, chosen, options)
        options["dtype"] = dtype or _dtype_of(checkpoint.records, model_class, config)
        options["device_map"] = device_map if device is None else {"": device}
        options["quantization_config"] = own_config
        model, outcome = _from_pretrained(folder, checkpoint, model_class, config, options)
    _require_weights(folder, model, outcome, may_lack)
    _name_after(model, str(base))
    if adapter:
        apply_adapter(model, adapter)
    return model


def _named_dtype(given: Any) -> torch.dtype | None:
    """A name that PyTorch lacks stays as it is, and is refused like any other dtype that no layer takes."""
    return None if given == "auto" else getattr(torch, str(given), given)


def _folder_of(name: str | PathLike[str], hub: Mapping[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    if not isinstance(name, str) or Path(name).exists():
        return Path(name)
    try:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.py", "*.safetensors"], **hub))
        if not any(folder.rglob("*.safetensors")):
            snapshot_download(name, allow_patterns="*.bin", **hub)
    except Exception as error:
        raise Error(f"{name} is no folder, and cannot be downloaded from the Hub: {error}") from error
    return folder


def _own_class(folder: Path, given: Any) -> Any:
    """The class of the folder's own code, if its config names one for `given`, which may be None."""
    from transformers import PreTrainedConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    settings, _ = PreTrainedConfig.get_config_dict(folder)
    wanted = given.__name__ if given else (settings.get("architectures") or ["AutoModel"])[0]
    for auto_name, place in (settings.get("auto_map") or {}).items():
        if auto_name == wanted or (given is None and str(place).endswith(f".{wanted}")):
            own = get_class_from_dynamic_module(place, folder)
            own.register_for_auto_class(auto_name)  # Saving then copies the code.
            return own
    return given


def _from_pretrained(
    folder: Path, checkpoint: Checkpoint, model_class: Any, config: Any, options: dict[str, Any]
) -> tuple[Any, Mapping[str, Any]]:
    """The model, and transformers' account of its keys."""
    tokens = {record.tensor: torch.empty(0, device="cpu") for record in checkpoint.stored}
    tensors = checkpoint.ordinary_tensors() | tokens
    options["quantization_config"]._checkpoint = lambda: checkpoint
    with blaming(folder, _gap_in_experts(tensors)):
        if model_class.can_generate() and "generation_config" not in options:
            options["generation_config"] = _generation_config(folder)
        options |= {"ignore_mismatched_sizes": True, "local_files_only": True, "output_loading_info": True}
        model, outcome = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    del model.config.quantization_config  # A dense model that is made from this config would keep it.
    return model, outcome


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


def _require_weights(folder: Path, model: Any, outcome: Mapping[str, Any], untrained: Sequence[str]) -> None:
    from .weights import misshapen

    def is_needed(key: str) -> bool:
        return not any(f"{key}.".startswith(f"{name}.") for name in untrained)

    for key, stored, wanted in sorted(outcome["mismatched_keys"]):
        if is_needed(key):
            raise misshapen(key, stored, wanted)
    missing = set(filter(is_needed, {*outcome["missing_keys"], *_excused_but_random(model)}))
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


def _name_after(model: nn.Module, name: str) -> None:
    """transformers was given no path. PEFT records this one as an adapter's base."""
    for part in model.modules():
        if getattr(part, "name_or_path", None) == str(None):
            part.name_or_path = part.config.name_or_path = name  # type: ignore[assignment, union-attr]
