"""Puts sparse layers in the place of a model's dense ones, and joins those that can run as one kernel."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from .._core import PackedWeight, fuse_layers
from .._linear import dense_layers as _dense_layers
from .._linear.fusion import FusedLinear, Fusion
from .._linear.kind import Kind
from .._linear.layer import SparseLinear
from .epilogues import stand_in_for
from .parents import Group, can_share, start_sharing


class Replacement(NamedTuple):
    dense: nn.Module
    weight: PackedWeight
    device: torch.device


def by_parent(names: Iterable[str]) -> list[list[str]]:
    siblings = defaultdict(list)
    for name in names:
        siblings[_parent_of(name)].append(name)
    return list(siblings.values())


class Conversion:
    """The model does not change before `commit`."""

    def __init__(self, model: nn.Module, fuse: bool | None, exact_fp32: bool) -> None:
        self.sparse: dict[nn.Module, SparseLinear] = {}  # By the layer that it replaces.
        self._model = model
        self._fuse = fuse
        self._exact_fp32 = exact_fp32
        self._stand_ins: dict[nn.Module, type[nn.Module]] = {}
        self._groups: dict[nn.Module, list[Group]] = defaultdict(list)  # The fusions of each other parent.

    def add(self, siblings: Mapping[str, Replacement]) -> None:
        """Takes all the layers of one parent, by name."""
        if not siblings:
            return
        path = _parent_of(next(iter(siblings)))
        parent = self._model.get_submodule(path)
        infos = {name: sibling.weight.info for name, sibling in siblings.items()}
        config = _config_texts(self._model, path)
        joined_by_default = [names for names, _, _ in fuse_layers(infos, config, None)]
        for names, activation, gated in fuse_layers(infos, config, self._fuse):
            members = [siblings[name] for name in names]
            children = tuple(name.rpartition(".")[2] for name in names)
            if stand_in := stand_in_for(parent, activation, gated):
                if self._join(members, activation, gated):
                    self._stand_ins[parent] = stand_in
                    continue
            elif can_share(parent, children, names in joined_by_default) and self._join(members, "none", False):
                self._groups[parent].append(children)
                continue
            for dense, weight, device in members:
                self.sparse[dense] = SparseLinear._replacing(dense, weight, device, exact_fp32=self._exact_fp32)

    def commit(self) -> None:
        """Replaces each layer under every name that it has."""
        for name, module in list(self._model.named_modules(remove_duplicate=False)):
            if module in self.sparse:
                parent, _, child = name.rpartition(".")
                self._model.get_submodule(parent).register_module(child, self.sparse[module])
        for module, stand_in in self._stand_ins.items():
            module.__class__ = stand_in
        for module, groups in self._groups.items():
            start_sharing(module, groups)

    def _join(self, members: list[Replacement], activation: str, gated: bool) -> bool:
        """It fails where values differ that must be shared, such as permutations."""
        devices = {member.device for member in members}
        whole = PackedWeight.stacked([member.weight for member in members])
        if whole is None or len(devices) > 1:
            return False
        kind = Kind.of(whole.info, activation, self._exact_fp32, gated)
        fusion = Fusion(whole, kind, [member.weight.info.n for member in members], devices.pop())
        for place, (dense, _, _) in enumerate(members):
            self.sparse[dense] = FusedLinear(fusion, place, _dense_layers.bias_of(dense))._in_place_of(dense)
        return True


def _parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def _config_texts(model: nn.Module, path: str) -> dict[str, str]:
    """Of the outermost config on the way to a module, which is the one that the command would read."""
    parts = path.split(".")
    for depth in range(len(parts) + 1):
        config = getattr(model.get_submodule(".".join(parts[:depth])), "config", None)
        if model_type := getattr(config, "model_type", None):
            settings = getattr(getattr(config, "text_config", config), "__dict__", {}) | {"model_type": model_type}
            return {key: value for key, value in settings.items() if isinstance(value, str)}
    return {}
