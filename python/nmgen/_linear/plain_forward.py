"""Tells whether a layer's own `forward` is x Wᵀ + bias and nothing else, by running it on symbols."""

import functools
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import nn

# With no other names, a `forward` can depend on no flag or mode, and can leave no trace.
PLAIN_NAMES = {"weight", "bias", "T", "t", "matmul", "linear", "F", "functional", "nn", "torch", "super", "forward"}


class _Term:
    """A formula. Any operation that a plain product does not need is an error."""

    def __init__(self, text: str) -> None:
        self.text = text

    def t(self) -> "_Term":
        return _Term(f"{self.text}ᵀ")

    def matmul(self, other: "_Term") -> "_Term":
        return _Term(f"({self.text} {other.text})")

    def __add__(self, other: "_Term") -> "_Term":
        return _Term(f"({self.text} + {other.text})")

    def __bool__(self) -> bool:
        raise TypeError("a branch on values")

    T = property(t)
    __matmul__ = matmul
    __eq__ = None  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operations: dict[Any, Any] = {torch.matmul: cls.matmul, nn.functional.linear: _linear}
        return operations[func](*args, **kwargs or {})


def _linear(input: _Term, weight: _Term, bias: _Term | None = None) -> _Term:
    return input @ weight.t() if bias is None else input @ weight.t() + bias


def has_plain_forward(layer: nn.Module) -> bool:
    kind: Any = type(layer)
    forwards = tuple(
        vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base) and base is not nn.Module
    )
    return forwards[0] is nn.Linear.forward or _are_plain(kind, forwards, layer.bias is not None)


@functools.cache
def _are_plain(kind: type[nn.Module], forwards: tuple[Any, ...], has_bias: bool) -> bool:
    """`forwards` are those of the class and of its bases, which the first may call."""
    for forward in forwards:
        if not isinstance(forward, FunctionType):
            return False
        code = forward.__code__
        names = {*code.co_names, *code.co_freevars} - {"__class__"}
        if len(inspect.signature(forward).parameters) != 2 or not names <= PLAIN_NAMES:
            return False
    x, weight, bias = _Term("x"), _Term("W"), _Term("b") if has_bias else None
    symbolic = object.__new__(kind)
    vars(symbolic).update(weight=weight, bias=bias)
    try:
        return bool(symbolic.forward(x).text == _linear(x, weight, bias).text)
    except Exception:
        return False
