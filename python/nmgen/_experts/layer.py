"""The layer of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import Error, ExpertKernels, WeightInfo
from .._library import Plan, dtype_name
from .._linear.gpu_weights import Weight, compress_on_device
from .._linear.packing import with_any_share
from .kind import Options, experts_kind
from .product import experts as run_experts
from .stack import ExpertStack, Weights


class Experts(nn.Module):
    """A mixture of experts whose weights are sparse and fixed: y = Σ weight · down(activation(gate_up(x))).

    Make one with `from_dense`. The constructor gives a layer of zeros, for `load_state_dict` to fill. Gradients reach
    the input, the routing weights and the biases.

    Every way to make one takes these options:
        gated: By default, the first half of gate_up's rows is a gate, and the second what it multiplies.
        activation: "silu" by default. Any of SparseLinear's, or "relu2" for the square of ReLU.
        alpha: Makes "silu" x · sigmoid(alpha · x).
        limit: Clamps the gate from above, and the up projection from both sides.
        up_offset: Is added to the up projection after that.
        first_expert, total_experts: With expert parallelism, this layer's first id, and the router's count.
    """

    _is_hf_initialized = True  # As for SparseLinear.

    def __init__(
        self,
        experts: int,
        hidden: int,
        width: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        pattern: str = "2:4",
        quant: str = "none",
        gated: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        like = torch.empty(0, device=device, dtype=dtype)
        shapes = (2 * width if gated else width, hidden), (hidden, width)
        self._hold(
            experts, [WeightInfo(*shape, dtype_name(like.dtype), pattern, quant) for shape in shapes], gated, options
        )
        for stack in (self.gate_up, self.down):
            if bias:
                stack.bias = nn.Parameter(like.new_zeros(experts, stack.info.n))
            if not like.is_meta:
                stack._store_zeros(like.device)

    @classmethod
    def from_dense(
        cls,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        pattern: str | None = None,
        prune: str | None = None,
        quant: str = "none",
        input_scales: tuple[float, float] | None = None,
        **options: Any,
    ) -> "Experts":
        """The sparse form of stacked weights, on the same device and sharing any biases that are parameters.

        Args:
            gate_up: [experts, 2 · width, hidden], or [experts, width, hidden] without a gate.
            down: [experts, hidden, width].
            gate_up_bias, down_bias: [experts, rows].
            pattern, prune, quant: As for `SparseLinear.from_linear`. Any pattern that is read is the first expert's.
            input_scales: For a static quant: those of gate_up's input and of down's.
        """
        if gate_up.dim() != 3 or down.dim() != 3 or not len(gate_up) == len(down) > 0:
            raise Error(f"gate_up is {list(gate_up.shape)} and down {list(down.shape)}, but each is [experts, n, k]")

        def compressed(name: str, stacked: Tensor, input_scale: float | None) -> Weights:
            def make(expert: int, own_pattern: str | None) -> Weight:
                chosen = {"pattern": own_pattern, "prune": prune, "quant": quant, "input_scale": input_scale}
                return compress_on_device(stacked.detach()[expert], f"{name}[{expert}]", **chosen)[0]

            first = make(0, pattern)
            shared = pattern or (first.info.pattern if prune else with_any_share(first.info.pattern))
            return Weights(first.info, lambda expert: make(expert, shared) if expert else first)

        weights = list(map(compressed, ("gate_up", "down"), (gate_up, down), input_scales or (None, None)))
        return cls._holding(len(down), weights, (gate_up_bias, down_bias), gate_up.device, **options)

    @property
    def num_experts(self) -> int:
        return len(self.down)

    @property
    def hidden(self) -> int:
        return self.down.info.n

    @property
    def width(self) -> int:
        return self.down.info.k

    def forward(self, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The input is [..., hidden], and the router's `ids` and `weights` [..., active]. Others' ids add nothing."""
        gate_up, down = self.gate_up, self.down
        return run_experts(input, ids, weights, gate_up._packed, down._packed, gate_up.bias, down.bias, self._key)

    def prepare(self, max_tokens: int, active: int) -> None:
        """Compiles and loads all that calls of up to so many tokens need. A layer on a CPU needs nothing."""
        if self.down._packed.is_cuda:
            self._kernels(active).prepare(self.down._packed.get_device(), max_tokens)

    def plan(self, tokens: int, active: int) -> tuple[Plan, Plan]:
        """What runs for gate_up and for down on the layer's GPU. It compiles that if it must."""
        if not self.down._packed.is_cuda:
            raise Error(f"only a layer on a GPU has plans, and this one is on {self.down._packed.device}")
        gate_up, down = self._kernels(active).plans(self.down._packed.get_device(), tokens)
        return Plan(*gate_up), Plan(*down)

    def extra_repr(self) -> str:
        options = experts_kind(self._key).options._asdict()
        usual = Options.of(self.num_experts)._asdict() | {"activation": None}
        return ", ".join(f"{name}={value}" for name, value in options.items() if value != usual[name])

    @property
    def _key(self) -> str:
        """That of its ExpertsKind, which changes with its dtype."""
        return f"{self._options} / {self.gate_up._key} / {self.down._key}"

    def _kernels(self, active: int) -> ExpertKernels:
        return experts_kind(self._key).kernels(active)

    def _hold(self, experts: int, infos: Sequence[WeightInfo], gated: bool, options: dict[str, Any]) -> None:
        self._options = Options.of(experts, **options).key
        self.gate_up = ExpertStack(max(experts, 0), infos[0], gated, "meta")
        self.down = ExpertStack(max(experts, 0), infos[1], False, "meta")
        experts_kind(self._key)  # It refuses what does not fit together.

    @classmethod
    def _holding(
        cls,
        experts: int,
        weights: Sequence[Weights],
        biases: Sequence[Tensor | None],
        device: torch.device,
        gated: bool = True,
        **options: Any,
    ) -> "Experts":
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._hold(experts, [own.info for own in weights], gated, options)
        for stack, own, bias in zip((layer.gate_up, layer.down), weights, biases, strict=True):
            if bias is not None and bias.shape != (experts, own.info.n):
                raise Error(f"a bias is {list(bias.shape)}, but its weights are {[experts, own.info.n, own.info.k]}")
            stack._store(own, device)
            if bias is not None:
                bias = bias.to(device)
                stack.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach(), bias.requires_grad)
        return layer
