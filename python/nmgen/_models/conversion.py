"""Puts sparse layers in the place of a model's dense ones, and joins those that can run as one kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from .._core import WeightInfo, fuse_layers
from .._linear.dense_layers import bias_of, copy_sizes
from .._linear.fusion import FusedLinear, Fusion
from .._linear.gpu_weights import Weight, stacked
from .._linear.kind import Kind
from .._linear.layer import SparseLinear
from .._linear.product import BEFORE_COMPILING
from .dispatch import hooks_lifted
from .epilogues import stand_in_for
from .norms import convert_norms
from .parents import can_share, sharing_class


class Replacement(NamedTuple):
    dense: nn.Module
    weight: Weight
    device: torch.device


class Product(NamedTuple):
    """Layers of one parent that would run as one kernel."""

    names: list[str]
    activation: str = "none"
    gated: bool = False
    stand_in: type[nn.Module] | None = None  # The parent's new class, which leaves the activation to the kernel.

    @property
    def children(self) -> tuple[str, ...]:
        return tuple(name.rpartition(".")[2] for name in self.names)


def convert(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    replacement_of: Callable[[str], Replacement | None],
    fuse: bool | None,
    exact_fp32: bool,
) -> dict[str, SparseLinear]:
    """Replaces each layer that has a replacement, under all its names. A failure leaves the model as it was."""
    sparse: dict[nn.Module, SparseLinear] = {}  # By the layer that it replaces.
    classes: dict[nn.Module, type[nn.Module]] = {}  # For the parents of fusions.
    families = by_parent(layers)
    with hooks_lifted(model, [*families, *layers]):
        for path, names in families.items():
            parent, groups = model.get_submodule(path), []
            siblings = {name: replacement for name in names if (replacement := replacement_of(name))}
            for product in products(model, path, {name: one.weight.info for name, one in siblings.items()}, fuse):
                members = [siblings[name] for name in product.names]
                joins = product.stand_in or len(members) > 1
                fused = _fused(members, product.activation, product.gated, exact_fp32) if joins else {}
                if fused and product.stand_in:
                    classes[parent] = product.stand_in
                elif fused:
                    groups.append(product.children)
                sparse |= fused or _apart(members, exact_fp32)
            if groups:
                classes[parent] = sharing_class(parent, groups)

        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in sparse:
                path, _, child = name.rpartition(".")
                copy_sizes(module, sparse[module])
                model.get_submodule(path).register_module(child, sparse[module])
        for parent, new_class in classes.items():
            parent.__class__ = new_class
    if has_constant_weights(model):
        from .._norm.matching import add_norm_pass  # Importing Inductor takes seconds, but transformers has done so.

        BEFORE_COMPILING.add(add_norm_pass)
        convert_norms(model, {replaced.in_features for replaced in sparse.values()})
        for replaced in sparse.values():
            replaced._holder._declare_constant()
    return {name: sparse[layer] for name, layer in layers.items() if layer in sparse}


def has_constant_weights(model: nn.Module) -> bool:
    """In a model of transformers, PyTorch's own kernels run between any write to a weight and the first block."""
    return bool(_config_texts(model, ""))


def by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    families = defaultdict(list)
    for name in names:
        families[name.rpartition(".")[0]].append(name)
    return families


def products(model: nn.Module, path: str, infos: dict[str, WeightInfo], fuse: bool | None) -> Iterator[Product]:
    """How these children of the module at `path` run, unless their values keep them apart."""
    parent, config = model.get_submodule(path), _config_texts(model, path)
    known = [joined for joined, _, _ in fuse_layers(infos, config, None)]
    for joined, activation, gated in fuse_layers(infos, config, fuse):
        if stand_in := stand_in_for(parent, activation, gated):
            yield Product(joined, activation, gated, stand_in)
        elif can_share(parent, Product(joined).children, joined in known):
            yield Product(joined)
        else:
            yield from (Product([name]) for name in joined)


def _apart(members: list[Replacement], exact_fp32: bool) -> dict[nn.Module, SparseLinear]:
    return {
        dense: SparseLinear._holding(weight, bias_of(dense), device, None, exact_fp32)._in_place_of(dense)
        for dense, weight, device in members
    }


def _fused(members: list[Replacement], activation: str, gated: bool, exact_fp32: bool) -> dict[nn.Module, SparseLinear]:
    """Empty where values differ that must be shared, such as permutations."""
    devices = {member.device for member in members}
    whole = stacked([member.weight for member in members])
    if whole is None or len(devices) > 1:
        return {}
    kind = Kind.of(whole.info, activation, exact_fp32, gated)
    fusion = Fusion(whole, kind, [member.weight.info.n for member in members], devices.pop())
    return {
        dense: FusedLinear(fusion, place, bias_of(dense))._in_place_of(dense)
        for place, (dense, _, _) in enumerate(members)
    }


def _config_texts(model: nn.Module, path: str) -> dict[str, str]:
    """Of the outermost config on the way to a module, which is the one that the command would read."""
    parts = path.split(".")
    for depth in range(len(parts) + 1):
        config = getattr(model.get_submodule(".".join(parts[:depth])), "config", None)
        if model_type := getattr(config, "model_type", None):
            settings = getattr(getattr(config, "text_config", config), "__dict__", {}) | {"model_type": model_type}
            return {key: value for key, value in settings.items() if isinstance(value, str)}
    return {}
