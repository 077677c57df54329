"""The model that transformers builds from a config, which is the one that a saved model comes back as."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .._core import Error


def class_and_config(folder: Path, given: Any, options: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """And the options that are no settings of that config. `given` may be an Auto class, or None. No code in the
    folder is run."""
    import transformers

    is_chosen_here = given is None or not issubclass(given, transformers.PreTrainedModel)
    model_class = _class_for(folder, given) if is_chosen_here else given
    read = _any_config if model_class.config_class is None else model_class.config_class.from_pretrained
    config, others = read(folder, return_unused_kwargs=True, **options)
    return model_class, _without_quantisation(config), {name: options[name] for name in options.keys() & others}


def meta_model(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_class(copy.deepcopy(config))


def optional_pooler(model: Any) -> set[str]:
    """The keys of a pooler that the model can be built without, as it is under most heads."""
    is_optional = "add_pooling_layer" in inspect.signature(type(model)).parameters
    pooler = getattr(model, "pooler", None)
    return set(pooler.state_dict(prefix="pooler.")) if is_optional and pooler is not None else set()


@contextmanager
def blaming(source: Path, hint: str = "") -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"transformers cannot load {source}{hint}: {error}") from error


def _class_for(folder: Path, auto_class: Any) -> Any:
    import transformers

    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    name = (settings.get("architectures") or ["AutoModel"])[0]
    is_unknown = settings.get("model_type") not in transformers.CONFIG_MAPPING
    code = ", ".join(sorted({str(place) for place in (settings.get("auto_map") or {}).values()}))
    if code and (is_unknown or (auto_class is None and not hasattr(transformers, name))):
        raise Error(
            f"the auto_map in {folder / 'config.json'} names code of the model's own ({code}), which nmgen does not "
            "run unasked; give trust_remote_code=True, or its class as model_class"
        )
    if auto_class is None and not hasattr(transformers, name):
        raise Error(f"transformers has no {name}, which the config names; give model_class")

    model_class = auto_class or getattr(transformers, name)
    if not issubclass(model_class, transformers.PreTrainedModel):  # An Auto class needs a path to choose.
        with torch.device("meta"):
            model_class = type(model_class.from_config(_any_config(folder), trust_remote_code=False))
    if code:
        warnings.warn(
            f"the auto_map in {folder / 'config.json'} names code of the model's own ({code}), but this is "
            f"transformers' {model_class.__name__}, as without trust_remote_code; give model_class to choose",
            stacklevel=4,
        )
    return model_class


def _any_config(folder: Path, **options: Any) -> Any:
    import transformers

    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **options)


def _without_quantisation(config: Any) -> Any:
    """For that, transformers would build layers of another library. Nor is it to look for a file of weights."""
    import transformers

    vars(config).pop("quantization_config", None)
    vars(config).pop("transformers_weights", None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _without_quantisation(part)
    return config
