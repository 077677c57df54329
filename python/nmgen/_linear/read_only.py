"""The two tensors as which PyTorch sees a sparse weight. Each refuses the writes that would be lost, or damage it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core import Error

READ_ONLY = (
    "the weight of a SparseLinear is read-only; change a dense copy, such as weight.clone(), and give that to "
    "load_state_dict or SparseLinear.from_linear"
)
AVERAGING_STEPS = {"copy_", "lerp_", "add_", "addcdiv_"}
ROUNDING = 1e-3  # More than float32 loses in an average of a byte with itself.


class WeightView(Tensor):
    """What `SparseLinear.weight` gives: a tensor with a shape, a dtype and a device, but no memory.

    An operation that reads it gets a temporary dense copy. One that writes it, or any view of it, raises.
    """

    _meta: Tensor
    _read: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, meta: Tensor, device: torch.device, read: Callable[[], Tensor]) -> "WeightView":
        """`meta` is a tensor of the same shape, strides and dtype."""
        view = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        view._meta = meta
        view._read = read
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    # Having this method also keeps nn.TransformerEncoderLayer from its fused path, which would bypass the layer.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], WeightView):  # type: ignore[attr-defined]
            raise Error(READ_ONLY)
        if func in (Tensor.numpy, Tensor.tolist):  # These read memory without dispatching.
            args = (args[0]._read(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, WeightView) for tensor in _written_by(func, args, kwargs)):
            raise Error(READ_ONLY)
        # In inference mode, operators such as `to` arrive whole, and claim to be views even when they copy.
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        if func.is_view and isinstance(args[0], WeightView):
            return args[0]._viewed(lambda tensor: func(tensor, *args[1:], **kwargs))
        args, kwargs = tree_map_only(WeightView, lambda view: view._read(), (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, take: Callable[[Tensor], Any]) -> "WeightView | list[WeightView]":
        metas = take(self._meta)
        if isinstance(metas, Tensor):
            return WeightView(metas, self.device, lambda: take(self._read()))

        def part(index: int) -> WeightView:
            return WeightView(metas[index], self.device, lambda: take(self._read())[index])

        return [part(index) for index in range(len(metas))]


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write])


class FixedBytes(Tensor):
    """A sparse weight among a module's buffers, where accelerate, DataParallel and the like count it and move it.

    Code that averages buffers takes them for statistics, and would round them. These take a copy of other bytes, and an
    average with equal ones leaves them exactly as they are.
    """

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
