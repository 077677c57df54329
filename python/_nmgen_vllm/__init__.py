"""vLLM's entry point. vLLM calls it for every model, so nmgen itself is imported only for one that asks for it."""

import warnings
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "nmgen"
OLDEST_VLLM, NEWEST_VLLM = "0.26", "0.36"


def register() -> None:
    register_quantization_config(NAME)(NmgenConfig)


class NmgenConfig(QuantizationConfig):
    """It has no settings: the loader finds each layer's pattern and quant in the checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        _check_vllm(version("vllm"))
        _install_loader()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This is how it reaches a worker's process."""
        self.__dict__.update(state)
        _install_loader()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NmgenConfig":
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        return NAME if user_quant == NAME else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from nmgen.integrations.vllm.linear import method_for

        return method_for(layer, self)

    def get_name(self) -> Any:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


def _check_vllm(installed: str) -> None:
    release = Version(installed).release[:2]
    known = f"nmgen supports vLLM {OLDEST_VLLM} to {NEWEST_VLLM}, and this is {installed}"
    if release < Version(OLDEST_VLLM).release:
        raise RuntimeError(f"{known}; upgrade vLLM")
    if release > Version(NEWEST_VLLM).release:
        warnings.warn(f"{known}; upgrade nmgen if the model fails to load", stacklevel=1)


def _install_loader() -> None:
    from nmgen.integrations.vllm.loader import install

    install()
