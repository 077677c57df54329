"""Compresses a model block after block, each by the inputs that the compressed blocks before it give."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .._core import Error
from .._linear.dense_layers import matrix_of, shape_of
from .._linear.gpu_weights import on_host
from .._linear.packing import unpack
from .calibration.blocks import Block, Call, Chain, block_lists, chain_of
from .calibration.hessians import Hessian, hessians_of
from .calibration.inputs import Layers, inputs_of, layers_inside, require_reached, unreached, watching
from .calibration.smoothing import best_scales, can_smooth, readers_of_norms, scaled_parameters
from .compression import Compressed, Compression
from .experts import DenseExperts
from .padding import Batch, users_batch
from .running import evaluating, overridden
from .selection import quant_info

HESSIAN_BYTES = 4 << 30  # For each run of a whole model.


class Corrected(NamedTuple):
    weights: dict[str, Compressed]  # On the host, by the name of a layer or of a projection of experts.
    parameters: dict[str, Tensor]  # New values for those of smoothed norms.


class Journal(Protocol):
    def result(self, stage: str, compute: Callable[[], Corrected]) -> Corrected:
        """What an earlier run computed, or else what this one does."""

    def progress(self, done: int, total: int) -> None:
        """Counts layers."""


class Correction:
    """It writes nothing to the model."""

    def __init__(
        self,
        model: nn.Module,
        layers: Layers,
        compression: Compression,
        device: torch.device | None,
        smooth: bool,
        journal: Journal | None,
    ) -> None:
        self._model, self._compression, self._device, self._journal = model, compression, device, journal
        self._smooths = smooth and any(can_smooth(quant_info(quant)) for quant in set(compression.quants.values()))
        self._waiting, self._total = dict(layers), len(layers)
        self._whole = Corrected({}, {})

    def run(self, calibration: Sequence[Any]) -> Corrected:
        batches = [users_batch(self._model, batch) for batch in calibration]
        with evaluating(self._model):
            for blocks in list(block_lists(self._model, self._waiting)):
                if chain := chain_of(blocks, batches, self._device):
                    self._follow(chain)
            self._warn_if_slow()
            for layers in list(in_portions(self._waiting)):
                self._stage(f"from-{next(iter(layers))}", functools.partial(self._in_whole_model, layers, batches))
        return self._whole

    def _warn_if_slow(self) -> None:
        has_gpu = self._device is not None and self._device.type == "cuda"
        if has_gpu and self._waiting and all(own.is_cpu for own in self._model.parameters()):
            warnings.warn(
                f"{next(iter(self._waiting))} is in no list of blocks that can run apart, so the whole model runs on "
                "the CPU to calibrate it; if the model fits on the GPU, move it there first",
                stacklevel=4,
            )

    def _follow(self, chain: Chain) -> None:
        states = chain.states
        for (path, module), calls in zip(chain.blocks.items(), chain.calls, strict=True):
            block, found = Block(module, self._device), Corrected({}, {})
            if layers := layers_inside(module, self._waiting):
                found = self._stage(path, functools.partial(self._in_block, path, block, layers, states, calls))
            if not layers_inside(nn.ModuleList(chain.blocks.values()), self._waiting):
                return
            with _replaced(block, path, layers, found):
                for index, call in enumerate(calls):
                    states[index] = block.run(states[index], call)

    def _stage(self, name: str, compute: Callable[[], Corrected]) -> Corrected:
        found = compute() if self._journal is None else self._journal.result(name, compute)
        self._whole.weights.update(found.weights)
        self._whole.parameters.update(found.parameters)
        for key in found.weights:
            self._waiting.pop(key if key in self._waiting else key.rpartition(".")[0], None)
        if self._journal is not None:
            self._journal.progress(self._total - len(self._waiting), self._total)
        return found

    def _in_block(
        self, path: str, block: Block, layers: Layers, states: Sequence[Tensor], calls: Sequence[Call]
    ) -> Corrected:
        def inputs(state: Tensor, call: Call) -> dict[str, list[Tensor]]:
            with watching(block.module, layers, Tensor.clone) as found:
                block.run(state, call)
            return found

        hessians = hessians_of(map(inputs, states, calls))
        elsewhere = unreached(layers, hessians)  # The model itself may call these.
        layers = {name: layer for name, layer in layers.items() if name not in elsewhere}
        linear = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Module)}
        matrices, parameters = self._matrices(linear), dict[str, Tensor]()
        if self._smooths:
            paths = {module: name for name, module in block.module.named_modules(prefix=path)}
            holders = Counter(id(own) for _, own in self._model.named_parameters(remove_duplicate=False))
            for norm, names in readers_of_norms(block, states[0], calls[0], linear).items():
                if all(holders[id(own)] == 1 for own in norm.parameters()):
                    smoothed = self._smooth(norm, names, matrices, hessians)
                    parameters |= {f"{paths[norm]}.{key}": values for key, values in smoothed.items()}
        return Corrected(self._compress(layers, matrices, hessians), parameters)

    def _smooth(
        self, norm: nn.Module, names: Sequence[str], matrices: dict[str, Tensor], hessians: dict[str, Hessian]
    ) -> dict[str, Tensor]:
        """Scales the matrices and Hessians of the norm's readers, and returns its parameters to match."""
        quant, *others = {self._compression.quants[name] for name in names}
        if others or not can_smooth(quant_info(quant)):  # Scales that suit one quant may harm another.
            return {}
        scales = best_scales([matrices[name] for name in names], hessians[names[0]], quant, names[0])
        if scales is None:
            return {}
        divided = hessians[names[0]].divided(scales)
        for name in names:
            matrices[name], hessians[name] = matrices[name] * scales.to(matrices[name]), divided
        return {key: (own.cpu() / scales.cpu()).to(own.dtype) for key, own in scaled_parameters(norm).items()}

    def _in_whole_model(self, layers: Layers, batches: Sequence[Batch]) -> Corrected:
        """For layers in no chain of blocks. They are measured in the original model."""
        hessians = hessians_of(inputs_of(layers, batch, copier_to(self._device)) for batch in batches)
        require_reached(layers, hessians)
        return Corrected(self._compress(layers, self._matrices(layers), hessians), {})

    def _matrices(self, layers: Layers) -> dict[str, Tensor]:
        return {name: matrix_of(own).to(self._device) for name, own in layers.items() if isinstance(own, nn.Module)}

    def _compress(
        self, layers: Layers, matrices: Mapping[str, Tensor], hessians: Mapping[str, Hessian]
    ) -> dict[str, Compressed]:
        how, found = self._compression, {}
        orders = how.permutations(matrices, matrices.__getitem__, hessians)
        for name, layer in layers.items():
            if not isinstance(layer, DenseExperts):
                found[name] = _on_host(how.layer(name, matrices[name], hessians, orders.get(name)))
                continue
            for place, (key, stack) in enumerate(zip(layer.names(name), layer.weights, strict=True)):
                found[key] = _on_host(how.projection(key, stack.to(self._device), layer.form, bool(place), hessians))
                found[key].weights(key)  # A gate that cannot join its up projection fails now, not after all blocks.
        return found


def copier_to(device: torch.device | None) -> Callable[[Tensor], Tensor]:
    """For a layer's inputs, whose Hessian is formed where they lie."""
    return functools.partial(Tensor.to, device=device, copy=True)


def usable_device(given: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(1, device=given).device
    except (RuntimeError, AssertionError) as error:
        raise Error(f"the device {given} cannot be used: {error}") from error


@contextmanager
def parameters_set(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """They keep these values, unless an error follows."""
    before = {name: model.get_parameter(name).detach().clone() for name in values}

    def write(tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            model.get_parameter(name).detach().copy_(tensor)

    try:
        write(values)
        yield
    except BaseException:
        write(before)
        raise


@contextmanager
def _replaced(block: Block, path: str, layers: Layers, found: Corrected) -> Iterator[None]:
    """The block runs with the values that its compressed weights stand for."""

    def product(layer: Any, matrix: Tensor, input: Tensor) -> Tensor:
        return nn.functional.linear(input.to(matrix.device), matrix, layer.bias)

    for name, values in found.parameters.items():
        key = name.removeprefix(f"{path}.")
        block.tensors[key] = values.to(block.tensors[key].device)
    with ExitStack() as stack:
        for name, layer in layers.items():
            if isinstance(layer, DenseExperts):
                for place, projection in enumerate(own for own in layer.names(name) if own in found.weights):
                    key = projection.removeprefix(f"{path}.")
                    block.tensors[key] = block.tensors[key].clone()
                    for expert, weights in zip(block.tensors[key], found.weights[projection].experts, strict=True):
                        for matrix, weight in zip(layer.form.matrices(expert, bool(place)), weights, strict=True):
                            matrix.copy_(unpack(on_host(weight)))
            elif name in found.weights:
                matrix = unpack(on_host(found.weights[name].experts[0][0])).to(block.device or matrix_of(layer).device)
                stack.enter_context(overridden(layer, "forward", functools.partial(product, layer, matrix)))
        yield


def _on_host(found: Compressed) -> Compressed:
    return found._replace(experts=[[on_host(weight) for weight in expert] for expert in found.experts])


def in_portions(layers: Layers) -> Iterator[Layers]:
    """Each has as many layers as there is room for the Hessians of."""
    portion: dict[str, nn.Module | DenseExperts] = {}
    size = 0
    for name, layer in layers.items():
        if isinstance(layer, DenseExperts):
            own = sum(len(stack) * stack.shape[1 if layer.form.transposed else 2] ** 2 for stack in layer.weights)
        else:
            own = shape_of(layer)[1] ** 2
        # Siblings stay together, since they may share a permutation.
        if (
            4 * (size + own) > HESSIAN_BYTES
            and portion
            and [*portion][-1].rpartition(".")[0] != name.rpartition(".")[0]
        ):
            yield portion
            portion, size = {}, 0
        portion[name], size = layer, size + own
    if portion:
        yield portion
