"""Stand-ins for the modules of transformers whose activation a kernel can apply.

Each has the children of the original. It calls them as the original does if any is hooked or replaced, as with LoRA.
"""

from typing import Any

from torch import Tensor, nn

from .._calls import are_watched
from .._linear.fusion import FusedLinear, Sharing

ACTIVATION_OF_CLASS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


class GatedMlp(nn.Module):
    """For LlamaMLP and its copies."""

    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: Any

    def forward(self, x: Tensor) -> Any:
        gate, up, activation = self.gate_proj, self.up_proj, self.act_fn
        if (y := _by_one_kernel(x, activation, gate, up)) is not None:
            return self.down_proj(y)
        sharing = Sharing((gate, activation, up))
        return self.down_proj(activation(sharing.call(gate, x)) * sharing.call(up, x))


class Intermediate(nn.Module):
    """For BertIntermediate and its copies."""

    dense: Any
    intermediate_act_fn: Any

    def forward(self, hidden_states: Tensor) -> Any:
        dense, activation = self.dense, self.intermediate_act_fn
        y = _by_one_kernel(hidden_states, activation, dense)
        return activation(dense(hidden_states)) if y is None else y


def stand_in_for(module: nn.Module, activation: str, gated: bool) -> type[nn.Module] | None:
    """None unless the module runs transformers' own code, with that activation."""
    stand_in, child = (GatedMlp, "act_fn") if gated else (Intermediate, "intermediate_act_fn")
    homes = (type(module).__module__, getattr(module.forward, "__globals__", {}).get("__name__", ""))
    is_original = all(home.startswith("transformers.models.") for home in homes) and "forward" not in vars(module)
    return stand_in if is_original and _name_of(getattr(module, child, None)) == activation else None


def _name_of(activation: object) -> str | None:
    return ACTIVATION_OF_CLASS.get(type(activation).__name__)


def _by_one_kernel(x: Tensor, activation: nn.Module, *layers: Any) -> Any:
    """The layers' result with the activation, or None if their kernel cannot stand for those modules."""
    if any(type(layer) is not FusedLinear for layer in layers):
        return None
    fusion = layers[0]._fusion
    if (
        not all(layer._fusion is fusion and layer._place == place for place, layer in enumerate(layers))
        or _name_of(activation) != fusion._operands()[1].activation
        or are_watched((activation, *layers))
    ):
        return None
    biases = [bias for bias in [layer._bias() for layer in layers] if bias is not None]
    return fusion(x, biases) if len(biases) in (0, len(layers)) else None
