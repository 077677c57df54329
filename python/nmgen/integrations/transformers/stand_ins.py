"""transformers alone knows how a checkpoint's names map to a model's modules, what is tied, and what is computed and
not stored. So it does the loading, with a stand-in for each packed weight that takes no memory until it is read. A
linear layer, or a module of experts, that ends up holding untouched stand-ins is then replaced.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import LayerRecord, WeightInfo, expert_tensor, mixtures_among
from ..._experts.stack import ExpertStack, Weights
from ..._linear import dense_layers
from ..._linear.gpu_weights import Weight, moved
from ..._linear.layer import SparseLinear
from ..._linear.read_only import WeightView
from ..._models.checkpoints import Checkpoint, Stored, meta_tensor_of
from ..._models.conversion import Replacement, convert
from ..._models.experts import DenseExperts, ModelExperts, dense_experts, install
from ..._models.report import table
from ..._models.selection import kept_in_float32, layers_touched_by_parents
from ..._models.stacks import Apart, Stack, joined
from ..._read_ahead import read_ahead


class StandIn(WeightView):
    """A stored layer's dense tensor. Whatever changes more than its dtype or device gives one that is no stand-in,
    except for the steps by which transformers stacks experts."""

    checkpoint: Checkpoint
    record: Stored

    @staticmethod
    def of(checkpoint: Checkpoint, record: Stored, dtype: torch.dtype, device: torch.device) -> "StandIn":
        meta = meta_tensor_of(record).to(dtype)
        stand_in = StandIn(meta, device, lambda: checkpoint.dense(record, dtype).to(device))
        stand_in.checkpoint, stand_in.record = checkpoint, record
        return stand_in

    def packed(self) -> Weight:
        assert isinstance(self.record, LayerRecord)
        return moved(self.checkpoint.packed(self.record, self.dtype), self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.to, Tensor.detach) and isinstance(self := args[0], cls):
            like = func(torch.empty(0, dtype=self.dtype, device=self.device), *args[1:], **(kwargs or {}))
            return cls.of(self.checkpoint, self.record, like.dtype, like.device)
        if func in (torch.stack, torch.cat, torch.transpose):
            sources = list(args[0]) if isinstance(args[0], Sequence) else [args[0]]
            first, dims = sources[0], (*args[1:], *(kwargs or {}).values())
            are_alike = all(
                isinstance(own, cls) and (own.shape, own.dtype, own.device) == (first.shape, first.dtype, first.device)
                for own in sources
            )
            if are_alike and (stack := _restacked(func, [own.record for own in sources], dims)):
                return cls.of(first.checkpoint, stack, first.dtype, first.device)
        return super().__torch_function__(func, types, args, kwargs)


def _restacked(func: Any, sources: list[Any], dims: tuple[Any, ...]) -> Stack | None:
    first = sources[0]
    if func is torch.transpose:
        is_flip = isinstance(first, Stack) and dims in ((1, 2), (2, 1))
        return first._replace(transposed=not first.transposed) if is_flip else None
    if any(own.transposed for own in sources):
        return None
    if func is torch.stack and dims == (0,) and isinstance(first, LayerRecord):
        return Stack(first.tensor, [[record] for record in sources])
    if (
        func is torch.cat
        and dims == (1,)
        and isinstance(first, Stack)
        and [len(own.experts[0]) for own in sources] == [1, 1]
    ):
        return Stack(first.tensor, list(zip(first.records, sources[1].records, strict=True)))
    return None


def replace_stand_ins(
    model: Any, checkpoint: Checkpoint, fuse: bool | None, exact_fp32: bool
) -> dict[str, SparseLinear | ExpertStack]:
    stacks, reasons = _replace_experts(model)
    layers = _layers_to_convert(model, checkpoint, reasons)
    with closing(read_ahead(layer.weight.packed for layer in layers.values())) as weights:
        arriving = zip(layers, weights, strict=True)
        arrived: dict[str, Weight] = {}  # Siblings are converted together, so a layer may be passed over for now.

        def replacement_of(name: str) -> Replacement:
            while name not in arrived:
                arrived.update([next(arriving)])
            return Replacement(layers[name], arrived.pop(name), layers[name].weight.device)

        return convert(model, layers, replacement_of, fuse, exact_fp32) | stacks


def _replace_experts(model: Any) -> tuple[dict[str, ExpertStack], dict[str, str]]:
    """The new projections, and for each stored tensor of the others, why it stays dense."""
    layers, reasons = {}, dict[str, str]()
    for path, module in model.named_modules():
        tensors = [own for own in module._parameters.values() if isinstance(own, StandIn)]
        if stacks := [own.record for own in tensors if isinstance(own.record, Stack)]:
            found = dense_experts(model, path)
            if isinstance(outcome := found if isinstance(found, str) else _experts_from(found, model), str):
                reasons |= {stack.tensor: outcome for stack in stacks}
            else:
                layers[path] = outcome
    return install(model, layers), reasons


def _experts_from(dense: DenseExperts, model: Any) -> ModelExperts | str:
    """Or the reason why there is none."""
    if not all(isinstance(own, StandIn) for own in dense.weights):
        return "only some of its experts' layers are packed"
    form, infos = dense.form, dict[str, WeightInfo]()
    for is_down, own in enumerate(dense.weights):
        stack, roles = own.record, form.roles(bool(is_down))
        wanted = form.transposed, form.interleaved and not is_down, len(roles)
        if (stack.transposed, stack.interleaved, len(stack.experts[0])) != wanted:
            return "its experts are stored in another order than the model's"
        for expert, records in enumerate(stack.experts):
            infos |= {
                expert_tensor("experts", expert, role): one.info for role, one in zip(roles, records, strict=True)
            }
    if not mixtures_among(infos):
        return "its experts differ in pattern or quant, or cut a block of rows"
    if reason := kept_in_float32(own.dtype, model.config.dtype, stack.experts[0][0].info.quant):
        return reason

    def read(own: StandIn, records: Sequence[LayerRecord]) -> Weight:
        return moved(joined([own.checkpoint.packed(one, own.dtype) for one in records], records[0].tensor), own.device)

    with ExitStack() as readers:

        def weights_of(own: Any) -> Weights:
            arriving = read_ahead(partial(read, own, records) for records in own.record.experts)
            readers.enter_context(closing(arriving))
            return Weights.made_by(lambda _: next(arriving))

        try:
            return dense.replacement([weights_of(own) for own in dense.weights])
        except Apart as error:
            return str(error)


def _layers_to_convert(model: Any, checkpoint: Checkpoint, reasons: dict[str, str]) -> dict[str, Any]:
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
    if remarks := table(row for row in sorted((checkpoint.made_dense | reasons).items()) if row[0] not in placed):
        warnings.warn(
            f"{type(model).__name__} does not use these as plain layers or experts, so they stay dense:\n{remarks}",
            stacklevel=3,
        )
    return layers


def _can_replace(module: nn.Module, weight: Tensor, model_dtype: torch.dtype) -> bool:
    if not isinstance(weight, StandIn) or isinstance(weight.record, Stack):
        return False
    if not dense_layers.is_linear(module) or dense_layers.obstacle(module):
        return False
    if kept_in_float32(weight.dtype, model_dtype, weight.record.info.quant):
        return False
    return weight.record.transposed == dense_layers.is_conv1d(module)
