"""Has the RMSNorm of Llama, which most models of transformers copy, run as one kernel where nothing is compiled.

Under a compiler it keeps its own steps, in which `_norm/matching.py` can find the residual too.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._calls import autocast_dtype, is_forward_mode, is_traced
from .._norm.call import has_kernel, rms_norm


def convert_norms(model: nn.Module, features: Collection[int]) -> None:
    """Those over one of these numbers of features get a subclass with the same name."""
    for module in model.modules():
        kind: Any = type(module)
        if kind.__name__.endswith("RMSNorm") and _is_llamas(kind) and _weight_of(module).numel() in features:
            module.__class__ = _subclass(kind)


def warm_up_norms(model: nn.Module) -> None:
    for module in model.modules():
        if "_plain_norm" in vars(type(module)) and _suits_kernel(module, x := _weight_of(module)) and x.is_cuda:
            rms_norm(x, x, 1.0)


def new_norm(original: Any) -> Any:
    """For a pickle or a copy to fill."""
    return object.__new__(_subclass(original) if _is_llamas(original) else original)


def _is_llamas(kind: type[nn.Module]) -> bool:
    if (steps := _steps_of(kind.forward)) is None:
        return False
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return steps == _steps_of(LlamaRMSNorm.forward)


def _steps_of(forward: Any) -> tuple[Any, ...] | None:
    """None unless it is transformers' own code."""
    if not getattr(forward, "__globals__", {}).get("__name__", "").startswith("transformers.models."):
        return None
    return forward.__code__.co_code, forward.__code__.co_consts, forward.__code__.co_names


@functools.cache
def _subclass(original: Any) -> type[nn.Module]:
    known = original.forward

    @functools.wraps(known)
    def forward(self: Any, hidden_states: Tensor) -> Any:
        x, current = hidden_states, original.forward  # It may have been patched since.
        if is_traced(x) or current is not known or not _is_inference(self, x) or not _suits_kernel(self, x):
            return current(self, x)
        return rms_norm(x, _weight_of(self), self.variance_epsilon)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if "_plain_norm" not in vars(type(self)):  # Someone has given it a further subclass.
            return original.__reduce_ex__(self, protocol)
        return new_norm, (original,), self.__getstate__()

    attributes = {"forward": forward, "_plain_norm": original, "__reduce_ex__": reduce}
    return type(original.__name__, (original,), attributes | {"__module__": original.__module__})


def _is_inference(norm: nn.Module, x: Tensor) -> bool:
    """Checkpointing first runs a block with no gradients, and must get the same values again."""
    return not (norm.training or torch.is_grad_enabled() or is_forward_mode() or autocast_dtype(x))


def _weight_of(norm: nn.Module) -> Tensor:
    """nn.Module's own look-up is slow. One that is not in its table, such as a pruned one, comes as an empty tensor."""
    weight = norm._parameters.get("weight")
    return torch.empty(0) if weight is None else weight


def _suits_kernel(norm: nn.Module, x: Tensor) -> bool:
    weight = _weight_of(norm)
    is_alike = (weight.shape, weight.dtype, weight.device) == (x.shape[-1:], x.dtype, x.device)
    return is_alike and type(weight) is nn.Parameter and has_kernel(len(weight), x.dtype, x.device)
