"""The hooks with which accelerate runs a model on several devices."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from .._calls import is_only_dispatched


@contextmanager
def hooks_lifted(model: nn.Module, paths: Iterable[str]) -> Iterator[None]:
    """Takes the hooks off these modules, and then puts each on whichever module has come to stand in that place."""
    hooks = {}
    for path in paths:
        if is_only_dispatched(module := model.get_submodule(path)):
            hooks[path] = module._hf_hook
            # accelerate's own removal would leave the old `forward` on the instance.
            del module._hf_hook, module._old_forward, module.forward
    try:
        yield
    finally:
        for path, hook in hooks.items():
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(model.get_submodule(path), hook)
