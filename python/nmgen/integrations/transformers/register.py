"""Makes nmgen known to transformers and PEFT, whether they are imported before it or after."""

from typing import Any

from ..._imports import when_imported
from .saving import save_adapters, save_model, wrap_save_pretrained
from .versions import is_supported


def install() -> None:
    when_imported("transformers.modeling_utils", _join_transformers)
    when_imported("peft.peft_model", lambda module: wrap_save_pretrained(module.PeftModel, save_adapters))


def _join_transformers(modeling_utils: Any) -> None:
    wrap_save_pretrained(modeling_utils.PreTrainedModel, save_model)
    if is_supported():
        from . import quantizer  # noqa: F401  # It registers itself.
