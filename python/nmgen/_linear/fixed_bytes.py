"""A sparse weight's bytes among a module's buffers.

They are a buffer so that accelerate, DataParallel and the like count them and move them. But code that averages
buffers takes them for statistics, and would round them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._core import Error

AVERAGING_STEPS = {"copy_", "lerp_", "add_", "addcdiv_"}
ROUNDING = 1e-3  # More than float32 loses in an average of a byte with itself.


class FixedBytes(Tensor):
    """Bytes that take a copy of other bytes, and that an average with equal ones leaves exactly as they are."""

    plain: Tensor  # The same memory, for the layer itself. It is quicker, and torch.compile takes it.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name.startswith("_foreach_") and name.removeprefix("_foreach_") in AVERAGING_STEPS:
                for index, target in enumerate(args[0]):  # Other buffers may be among them.
                    own = [part[index : index + 1] if isinstance(part, list | tuple) else part for part in args]
                    _average(func, target, own, kwargs)
                return args[0]
            if name in AVERAGING_STEPS and not (name == "copy_" and args[1].dtype is torch.uint8):
                _average(func, args[0], args, kwargs)
                return args[0]
            result = func(*args, **kwargs)
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            args[0].plain = plain(args[1])
        is_same_weight = name in ("detach", "to", "cpu", "cuda") or func == Tensor.data.__get__  # type: ignore[attr-defined]
        return fixed(result) if is_same_weight else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return fixed(self.plain.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)


def fixed(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or tensor.dtype is not torch.uint8:
        return tensor
    guarded = Tensor._make_subclass(FixedBytes, tensor)
    guarded.plain = tensor
    return guarded


def plain(tensor: Tensor) -> Tensor:
    return tensor.plain if type(tensor) is FixedBytes else tensor


def _average(func: Any, target: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
    if not isinstance(target, FixedBytes):
        func(*args, **kwargs)
        return
    trial = target.float()
    func(*tree_map_only(Tensor, lambda tensor: trial if tensor is target else tensor.float(), args), **kwargs)
    if not target.is_meta and not trial.sub_(target).abs_().max() <= ROUNDING:
        raise Error("sparse weights that differ cannot be averaged; average the dense models, and convert that")
