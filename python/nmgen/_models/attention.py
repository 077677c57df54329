"""The attention that a model runs, for tuning and warming up."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._attention.operands import Kind
from .._attention.tuning import GraphRun
from .._core import Error
from .._linear.read_only import FixedBytes
from .._runs import Run, listener
from .running import evaluating

Inputs = tuple[Any, ...] | Mapping[str, Any]


def attention_layers(model: nn.Module) -> list[Any]:
    conv = sys.modules.get("nmgen._attention.conv")  # Importing it would import PyTorch Geometric.
    return [module for module in model.modules() if conv is not None and isinstance(module, conv.AttentionConv)]


def recorded_runs(model: nn.Module, inputs: Inputs) -> list[Run]:
    """It runs the model in its present mode, and puts back its buffers and the random generators."""
    if not isinstance(inputs, (tuple, list, Mapping)):
        raise Error(f"inputs is a {type(inputs).__name__}, but must be a tuple or a dict of the model's arguments")
    runs: list[Run] = []
    modes = {module: module.training for module in model.modules()}
    changeable = [own for own in model.buffers() if not nn.parameter.is_lazy(own) and not isinstance(own, FixedBytes)]
    buffers = {buffer: buffer.clone() for buffer in changeable}
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    with evaluating(model), torch.random.fork_rng(list(gpus)):
        token = listener.set(runs.append)
        try:
            for module, training in modes.items():
                module.training = training
            model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)
        finally:
            listener.reset(token)
            for buffer, before in buffers.items():
                buffer.data.copy_(before)
    return list(dict.fromkeys(runs))


def declared_runs(model: nn.Module) -> Iterator[Run]:
    """Those that its layers can run, in either mode, under autocast as it now stands."""
    for layer in attention_layers(model):
        if not layer._suits_kernels():
            continue
        weight = next(module.weight for module in layer.modules() if hasattr(module, "weight"))
        device, dtype = weight.device, weight.dtype
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        for kind in layer._kinds(Kind(layer.heads, layer.out_channels, dtype)):
            yield GraphRun(kind, device)
            if layer.dropout > 0:
                yield GraphRun(kind._replace(dropout=True), device)


def warm_up_attention(model: nn.Module, inputs: Inputs | None, backward: bool) -> bool:
    """Returns whether the model has any."""
    runs = [*declared_runs(model), *([] if inputs is None else recorded_runs(model, inputs))]
    for run in dict.fromkeys(runs):
        if run.device.type == "cuda":
            run.warm_up(backward)
    return bool(runs or attention_layers(model))


def tune_attention(
    runs: Iterable[Run], backward: bool, trials: int | None, command: Callable[[list[str], int], None]
) -> None:
    """`command` takes its arguments and a GPU."""
    options = [] if trials is None else [f"--trials={trials}"]
    with tempfile.TemporaryDirectory() as folder:
        for run in runs:
            if arguments := run.tune_arguments(backward, Path(folder)):
                command(["tune", *arguments, *options], run.device.index)
