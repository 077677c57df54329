"""What else takes part in a call: tracing, autocast, forward mode, and hooks, which a kernel would skip.

These are asked at each call, so they are written for speed, and so that torch.compile can follow.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

# The options of an operator that `reduce-overhead` mode must not record. PyTorch 2.7 lacks the tag.
OUTSIDE_CUDA_GRAPHS: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


def is_traced(x: Tensor) -> bool:
    """Whether something must see the call as an operator, which costs the host more than a whole direct one."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._get_tracing_state() is not None


def is_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether `torch.func` is at work, whose tensors have no memory for a kernel to read."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """None unless autocast is on for the device of x."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := x.device.type):
        return torch.get_autocast_dtype(device)
    return None


def hook_tables(module: nn.Module) -> tuple[Mapping[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def are_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether calling any of them runs more than its class's `forward`."""
    return all_are_hooked() or any(map(is_hooked, modules))


def all_are_hooked() -> bool:
    return bool(
        all_modules._global_forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_backward_pre_hooks
        or all_modules._global_backward_hooks
    )


def is_hooked(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
        return True
    return "forward" in module.__dict__ and not is_only_dispatched(module)


def is_only_dispatched(module: Any) -> bool:
    """accelerate's own `forward` moves the input to the module's device, where the parent has put it already."""
    return (
        type(module.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"
        and not module._hf_hook.offload
        and getattr(getattr(module.forward, "func", None), "__module__", "") == "accelerate.hooks"
        and getattr(module._old_forward, "__code__", None) == type(module).forward.__code__
    )
