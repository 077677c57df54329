"""Makes the kept values of a model's sparse layers trainable, and fixed again."""

import fnmatch
from collections.abc import Sequence

import torch
from torch import nn

from .._core import Error
from .._experts.layer import Experts
from .._linear.kept import gradient_kernel
from .._linear.layer import SparseLinear, sparse_layers
from .selection import as_list


def unfreeze_(
    model: nn.Module, *, dtype: torch.dtype = torch.float32, skip: str | Sequence[str] = ()
) -> list[nn.Parameter]:
    """Gives each sparse layer a Parameter, `kept_values`, with only the weights that it keeps, and returns those.

    The layers' zeros stay where they are. If one cannot be trained, that is an error, and the model is as it was.

    Args:
        model: A converted model, a part of one, or one layer.
        dtype: Of the Parameters, and so of their gradients and an optimiser's state. It is float32, which keeps the
            small steps that 16 bits would round away, or the layers' own. They multiply in their own either way.
        skip: Globs on whole names, of layers or experts to leave as they are.
    """
    converted = {name: own for name, own in model.named_modules() if isinstance(own, SparseLinear | Experts)}
    chosen = dict(converted)
    for glob in as_list(skip):
        matches = [name for name in converted if fnmatch.fnmatchcase(name, glob)]
        if not matches:
            raise Error(f"skip has {glob!r}, which matches no converted layer")
        chosen = {name: own for name, own in chosen.items() if name not in matches}
    layers = [_trainable(own, name, dtype) for name, own in chosen.items()]
    if not layers:
        raise Error("there is no sparse layer to train; convert the model with nmgen.sparsify_, or skip less")
    for layer in layers:
        layer._holder._unfreeze(dtype)
        layer.kept_values.requires_grad_()
        layer._has_changed = True
    return [layer.kept_values for layer in layers]


def freeze_(model: nn.Module) -> None:
    """Rounds the trained values into their layers, which lose their `kept_values` and regain their speed."""
    for layer in sparse_layers(model):
        layer._holder._freeze()


def prepare_unfrozen(model: nn.Module, backward: bool) -> None:
    """Compiles and loads the kernels that write the kept values to their layout, and those of their gradients."""
    layers = [layer for layer in sparse_layers(model) if layer._packed.is_cuda]
    for holder in dict.fromkeys(layer._holder for layer in layers):  # Fused layers share one.
        if holder._kept is not None:
            holder._kept.write(holder._packed, holder._kind)
    for layer in layers:
        if backward and layer._holder._kept is not None:
            kernel = gradient_kernel(layer.out_features, layer.in_features, layer._kind.dtype, layer.kept_values.dtype)
            kernel.prepare(layer._packed.get_device())


def _trainable(layer: SparseLinear | Experts, name: str, dtype: torch.dtype) -> SparseLinear:
    def refusal(reason: str) -> Error:
        return Error(f"cannot train {name or 'the layer'}: {reason}")

    if isinstance(layer, Experts):
        raise refusal("converted experts are fixed; pass skip='*.experts'")
    if layer.quant != "none":
        raise refusal(f"its values are codes of {layer.quant}; skip it, or prune, train and quantise in that order")
    if layer._packed.is_meta:
        raise refusal("it is on the meta device, so it has no values; load them first")
    if dtype not in (torch.float32, layer._kind.dtype):
        raise refusal(f"dtype is {dtype}, but must be torch.float32 or the layer's own {layer._kind.dtype}")
    if layer._holder._kept is not None and layer.kept_values.dtype is not dtype:
        raise refusal(f"it is unfrozen already, in {layer.kept_values.dtype}; call nmgen.freeze_ first")
    return layer
