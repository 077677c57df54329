"""A sparse weight's bytes among a module's buffers.

They are a buffer so that accelerate, DataParallel and the like count them and move them. But code that averages or
synchronises buffers takes them for statistics that change at each step, and must be kept from that.
"""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils._pytree import tree_map_only

from ._core import Error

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


def _synchronise_once(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """DistributedDataParallel sends parameters to every rank at the start, but buffers at each step as well."""
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or name != "module" or model is None:
        return
    weights = {
        key: buffer.plain
        for key, buffer in model.named_buffers()
        if isinstance(buffer, FixedBytes) and key not in parent.parameters_to_ignore
    }
    if not weights:
        return
    parent.parameters_to_ignore.update(weights)

    holders: list[Any] = [model.get_submodule(key.rpartition(".")[0]) for key in weights]
    digest = zlib.crc32(" ".join(holder._kind.key for holder in holders).encode())
    extremes = torch.tensor([digest, -digest], device=next(iter(weights.values())).device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, parent.process_group)
    if extremes.sum() != 0:
        raise Error("the ranks' sparse layers differ in shape, dtype, pattern or quant; convert them alike")
    for weight in weights.values():
        dist.broadcast(weight, group=parent.process_group, group_src=0)
    for device in {weight.device for weight in weights.values() if weight.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # As after any write to a weight.


register_module_module_registration_hook(_synchronise_once)
