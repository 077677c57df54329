"""What PyTorch calls around a module, and what would go uncalled if a kernel took the module's place."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def hook_tables(module: nn.Module) -> tuple[Mapping[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
