"""What `SparseLinear.weight` gives."""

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


class WeightView(Tensor):
    """A tensor with a shape, a dtype and a device, but no memory.

    An operation that reads it gets a temporary dense copy. One that writes it, or any view of it, raises.
    """

    _outline: Tensor
    _read: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, outline: Tensor, device: torch.device, read: Callable[[], Tensor]) -> "WeightView":
        """`outline` is a tensor like this one on the meta device."""
        view = Tensor._make_wrapper_subclass(
            cls, outline.shape, outline.stride(), outline.storage_offset(), dtype=outline.dtype, device=device
        )
        view._outline = outline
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
        outlines = take(self._outline)
        if isinstance(outlines, Tensor):
            return WeightView(outlines, self.device, lambda: take(self._read()))

        def part(index: int) -> WeightView:
            return WeightView(outlines[index], self.device, lambda: take(self._read())[index])

        return [part(index) for index in range(len(outlines))]


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write])
