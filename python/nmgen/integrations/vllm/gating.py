"""Finds the activation that a layer of a gate and an up projection can apply in its own kernel."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul


def activation_after(layer: nn.Module, mlp: nn.Module) -> str:
    """It is "none" unless nothing but the activation reads the layer's product."""
    activation = getattr(*_place_of_activation(mlp), None)
    if getattr(mlp, "gate_up_proj", None) is not layer or type(activation) not in (SiluAndMul, GeluAndMul):
        return "none"
    if not _is_a_chain(mlp):
        return "none"
    approximation = getattr(activation, "approximate", None)
    return "silu" if type(activation) is SiluAndMul else "gelu_tanh" if approximation == "tanh" else "gelu"


def remove_activation(mlp: nn.Module) -> None:
    setattr(*_place_of_activation(mlp), nn.Identity())


def _place_of_activation(mlp: nn.Module) -> tuple[Any, str]:
    """Its owner and its name. vLLM wraps it in the models that it builds from transformers' code."""
    act_fn = getattr(mlp, "act_fn", None)
    return (act_fn, "act") if type(act_fn).__name__ == "ActAndMulQuant" else (mlp, "act_fn")


def _is_a_chain(mlp: Any) -> bool:
    """Whether `forward` only passes each step's result to the next. It runs on objects that allow nothing else."""
    names = ("gate_up_proj", "act_fn", "down_proj")
    values = [object() for _ in range(len(names) + 1)]

    def step(index: int, module: Any) -> Any:
        result = (values[index + 1], None) if getattr(module, "return_bias", False) else values[index + 1]
        return lambda x, *_: {values[index]: result}[x]

    # Plain attributes hide the submodules.
    vars(mlp).update({name: step(index, getattr(mlp, name, None)) for index, name in enumerate(names)})
    try:
        return mlp.forward(values[0]) is values[-1]
    except Exception:
        return False
    finally:
        for name in names:
            del vars(mlp)[name]
