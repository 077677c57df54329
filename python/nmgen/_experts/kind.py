"""What layers of experts that run the same kernels have in common."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Error, ExpertKernels
from .._linear.kind import ACTIVATIONS, kind_named
from .stack import layout_of


class Options(NamedTuple):
    """All of a layer but its weights."""

    experts: int
    total_experts: int
    first_expert: int
    activation: str
    alpha: float
    limit: float
    up_offset: float

    @staticmethod
    def of(
        experts: int,
        *,
        activation: str = "silu",
        alpha: float = 1.0,
        limit: float | None = None,
        up_offset: float = 0.0,
        first_expert: int = 0,
        total_experts: int | None = None,
    ) -> "Options":
        if activation not in (*ACTIVATIONS, "relu2"):
            raise Error(f"the activation {activation!r} is not one of {', '.join(ACTIVATIONS)}, relu2")
        if first_expert < 0:
            raise Error(f"first_expert is {first_expert}, but cannot be negative")
        numbers = map(float, (alpha, math.inf if limit is None else limit, up_offset))
        return Options(experts, total_experts or first_expert + experts, first_expert, activation, *numbers)

    @property
    def key(self) -> str:
        return " ".join(map(str, self))


class ExpertsKind:
    """There is one object for each key: those of the options, of gate_up and of down, joined by slashes and spaces."""

    def __init__(self, key: str) -> None:
        options, gate_up, down = key.split(" / ")
        experts, total, first, activation, *numbers = options.split()
        self.key = key
        self.options = Options(int(experts), int(total), int(first), activation, *map(float, numbers))
        self.gate_up = kind_named(gate_up)
        self.down = kind_named(down)
        self.buffer_bytes = tuple(self.options.experts * layout_of(own).stride for own in (gate_up, down))
        self._kernels: dict[int, ExpertKernels] = {}
        self.kernels(1)  # The library refuses what does not fit together.

    def kernels(self, active: int) -> ExpertKernels:
        if active not in self._kernels:
            experts, total, _, name, alpha, limit, up_offset = self.options
            activation = name.removesuffix("2"), name == "relu2", alpha, limit, up_offset
            infos = self.gate_up.info, self.down.info
            self._kernels[active] = ExpertKernels(*infos, (experts, active, total), self.gate_up.gated, activation)
        return self._kernels[active]


@functools.cache
def experts_kind(key: str) -> ExpertsKind:
    return ExpertsKind(key)


def activated(z: Tensor, options: Options, gated: bool) -> Tensor:
    """What gate_up's kernel makes of the bare product, whose first half is any gate."""
    gate = (z.chunk(2, -1)[0] if gated else z).clamp(max=options.limit)
    if options.alpha != 1:
        value = gate * torch.sigmoid(options.alpha * gate)
    else:
        value = gate.relu().square() if options.activation == "relu2" else ACTIVATIONS[options.activation](gate)
    return value * (z.chunk(2, -1)[1].clamp(-options.limit, options.limit) + options.up_offset) if gated else value
