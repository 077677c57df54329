"""What else runs when a module is called: hooks, which a kernel in its place would skip, and code that we do not know.

These are asked at each call of a fused parent, so they are written for speed, and so that torch.compile can follow.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.nn.modules import module as all_modules

# Where the modules are from that change nothing which a layer reads, unless they are `inplace`.
HARMLESS_CODE = (
    "nmgen.",
    "torch.nn.modules.",
    "transformers.activations",
    "peft.tuners.lora.layer",
    "peft.tuners.lora.dora",
    "peft.tuners.ia3.layer",
)


def hook_tables(module: nn.Module) -> tuple[Mapping[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def are_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether calling any of them runs more than its class's `forward`."""
    return all_are_hooked() or any(map(_is_hooked, modules))


def are_harmless(modules: Iterable[nn.Module | None]) -> bool:
    """Whether calling them is known to change no input, weight, bias or mode."""
    return not all_are_hooked() and all(map(_is_harmless, modules))


def all_are_hooked() -> bool:
    return bool(
        all_modules._global_forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_backward_pre_hooks
        or all_modules._global_backward_hooks
    )


def _is_hooked(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
        return True
    return "forward" in module.__dict__ and not _is_only_dispatched(module)


def _is_only_dispatched(module: Any) -> bool:
    """accelerate's own `forward` moves the input to the module's device, where the parent has put it already."""
    return (
        type(module.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"
        and not module._hf_hook.offload
        and getattr(getattr(module.forward, "func", None), "__module__", "") == "accelerate.hooks"
        and getattr(module._old_forward, "__code__", None) == type(module).forward.__code__
    )


def _is_harmless(module: nn.Module | None) -> bool:
    if module is None or _is_hooked(module):
        return False
    kind = type(module)
    if kind.__module__ == "nmgen._linear.fusion":  # Its child is never called.
        return True
    home = kind.forward.__module__
    is_norm = home.startswith("transformers.models.") and kind.__name__.endswith("Norm")
    return (
        (is_norm or home.startswith(HARMLESS_CODE))
        and (kind.__module__ == home or kind.__module__.startswith(HARMLESS_CODE))
        and not module.__dict__.get("inplace")
        and all(map(_is_harmless, module._modules.values()))
    )
