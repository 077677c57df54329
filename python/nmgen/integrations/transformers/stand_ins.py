"""transformers alone knows how a checkpoint's names map to a model's modules, what is tied, and what is computed and
not stored. So it does the loading, with a stand-in for each packed weight that takes no memory until it is read. A
linear layer that ends up holding an untouched stand-in is then replaced.
"""

import warnings
from collections import defaultdict
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import LayerRecord
from ..._linear import dense_layers
from ..._linear.gpu_weights import Weight, moved
from ..._linear.layer import SparseLinear
from ..._linear.read_only import WeightView
from ..._models.checkpoints import Checkpoint, meta_tensor_of
from ..._models.conversion import Replacement, convert
from ..._models.report import table
from ..._models.selection import kept_in_float32, layers_touched_by_parents
from ..._read_ahead import read_ahead


class StandIn(WeightView):
    """A stored layer's dense tensor. Whatever changes more than its dtype or device gives one that is no stand-in."""

    checkpoint: Checkpoint
    record: LayerRecord

    @staticmethod
    def of(checkpoint: Checkpoint, record: LayerRecord, dtype: torch.dtype, device: torch.device) -> "StandIn":
        meta = meta_tensor_of(record).to(dtype)
        stand_in = StandIn(meta, device, lambda: checkpoint.dense(record, dtype).to(device))
        stand_in.checkpoint, stand_in.record = checkpoint, record
        return stand_in

    def packed(self) -> Weight:
        return moved(self.checkpoint.packed(self.record, self.dtype), self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.to, Tensor.detach) and isinstance(self := args[0], cls):
            like = func(torch.empty(0, dtype=self.dtype, device=self.device), *args[1:], **(kwargs or {}))
            return cls.of(self.checkpoint, self.record, like.dtype, like.device)
        return super().__torch_function__(func, types, args, kwargs)


def replace_stand_ins(
    model: Any, checkpoint: Checkpoint, fuse: bool | None, exact_fp32: bool
) -> dict[str, SparseLinear]:
    layers = _layers_to_convert(model, checkpoint)
    with closing(read_ahead(layer.weight.packed for layer in layers.values())) as weights:
        arriving = zip(layers, weights, strict=True)
        arrived: dict[str, Weight] = {}  # Siblings are converted together, so a layer may be passed over for now.

        def replacement_of(name: str) -> Replacement:
            while name not in arrived:
                arrived.update([next(arriving)])
            return Replacement(layers[name], arrived.pop(name), layers[name].weight.device)

        return convert(model, layers, replacement_of, fuse, exact_fp32)


def _layers_to_convert(model: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The linear layers whose weight is a stand-in. Every other stand-in, or view of one, becomes a dense tensor."""
    places = defaultdict(list)
    for name, module in model.named_modules():
        for key, tensor in (module._parameters | module._buffers).items():
            if isinstance(tensor, WeightView):
                places[tensor].append((name, module, key))

    touched_by_parents = layers_touched_by_parents(model)
    layers = {}
    for tensor, ((name, module, key), *tied) in places.items():
        is_plain = key == "weight" and not tied and module not in touched_by_parents
        if is_plain and _can_replace(module, tensor, model.config.dtype):
            layers[name] = module
            continue
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        dense = nn.Parameter(dense, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else dense
        for _, owner, owners_key in places[tensor]:
            setattr(owner, owners_key, dense)

    placed = {module.weight.record.tensor for module in layers.values()}
    if remarks := table(row for row in sorted(checkpoint.made_dense.items()) if row[0] not in placed):
        warnings.warn(
            f"{type(model).__name__} does not use these as plain linear layers, so they stay dense:\n{remarks}",
            stacklevel=3,
        )
    return layers


def _can_replace(module: nn.Module, weight: Tensor, model_dtype: torch.dtype) -> bool:
    if not isinstance(weight, StandIn) or not dense_layers.is_linear(module) or dense_layers.obstacle(module):
        return False
    if kept_in_float32(weight.dtype, model_dtype, weight.record.info.quant):
        return False
    return weight.record.transposed == dense_layers.is_conv1d(module)
