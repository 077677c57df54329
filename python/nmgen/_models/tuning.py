"""Work on a model's kernels ahead of serving."""

import inspect
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import _nmgen_command

from .._core import LARGEST_BATCH_BUCKET, Error, WeightInfo, chosen_quants, prune_patterns
from .._experts.steps import prepare_backward
from .._library import dtype_name
from .._linear.dense_layers import shape_of
from .._linear.kind import Kind, kind_named
from .._linear.layer import sparse_layers
from .adapters import Adapters
from .attention import Inputs, attention_layers, recorded_runs, tune_attention, warm_up_attention
from .conversion import by_parent, has_constant_weights, products
from .experts import DenseExperts, Routed, converted_weights, model_experts
from .norms import warm_up_norms
from .report import table
from .selection import as_list, output_head, prune_rules, quant_rules, select_layers
from .unfreezing import prepare_unfrozen

MESSAGES_IN_ERROR = 5


def tune(
    model: nn.Module,
    batch: int | Sequence[int] | None = None,
    *,
    trials: int | None = None,
    inputs: Inputs | None = None,
    **conversion: Any,
) -> None:
    """Runs `nmgen tune` for the model's sparse layers and attention, on their GPUs. Later calls use the winners.

    Each layer is tuned as it runs: with its own pattern, quant, permutation and `exact_fp32`, or in its fusion.
    A float32 layer follows `torch.set_float32_matmul_precision` as it now stands.

    Args:
        model: A SparseLinear, or a module that holds some. Or a dense model on the meta device, which is tuned on the
            current GPU as it would run once converted.
        batch: The numbers of rows to tune for. By default, every batch bucket.
        trials: The most candidates to time for each layer and bucket.
        inputs: A tuple or a dict of arguments for the model. It is run once on them, and each attention that it runs is
            tuned on its graph, mask or ids, under autocast as it now stands, and with its backward pass if the model
            is training.
        conversion: For a dense model: the `pattern`, `prune`, `quant`, `head`, `only`, `skip`, `permute`,
            `exact_fp32` and `fuse` of `sparsify_`. With neither of the first two, the pattern is "2:4".
    """
    if unknown := conversion.keys() - inspect.signature(planned_kinds).parameters.keys():
        raise Error(f"tune takes no {', '.join(sorted(unknown))}")
    is_converted = bool(converted_weights(model))
    if is_converted or not any(parameter.is_meta for parameter in model.parameters()):
        if conversion:
            raise Error(f"{', '.join(conversion)} is only for a dense model on the meta device")
        if inputs is not None:
            _tune_attention(model, inputs, trials, is_required=not is_converted)
            if not is_converted:
                return
        elif not is_converted and attention_layers(model):
            raise Error("attention is tuned on a graph; pass the model's arguments, as in inputs=(x, edge_index)")
        kinds_by_gpu = _kinds_by_gpu(model)
        if not kinds_by_gpu:
            raise Error("tuning times kernels on a GPU, and no sparse layer of the model is on one; call model.cuda()")
    else:
        if inputs is not None:
            raise Error("inputs are for running the model, which it cannot do on the meta device")
        planned = planned_kinds(model, **conversion)
        if not torch.cuda.is_available():
            raise Error("tuning times kernels on a GPU, and PyTorch finds none")
        kinds_by_gpu = {torch.cuda.current_device(): planned}
    for gpu, kinds in kinds_by_gpu.items():
        for arguments in tune_arguments(kinds, batch, trials):
            _run_command(arguments, gpu)
        for kind in kinds:
            kind.kernels.forget_plans(gpu)
            if isinstance(kind, Routed):
                continue
            kind.code_kernels.forget_plans(gpu)
            kind.bare.kernels.forget_plans(gpu)  # It runs when gradients are recorded, and may have the same winners.
            kind_named(kind.unfrozen_key).kernels.forget_plans(gpu)


def _tune_attention(model: nn.Module, inputs: Inputs, trials: int | None, is_required: bool) -> None:
    runs = [run for run in recorded_runs(model, inputs) if run.device.type == "cuda"]
    if is_required and not runs:
        raise Error("tuning times kernels on a GPU, and the model ran no attention on one; call model.cuda()")
    tune_attention(runs, model.training, trials, _run_command)
    for run in runs:
        run.forget_plans()


def warm_up(
    model: nn.Module, max_batch: int | None = None, *, backward: bool = False, inputs: Inputs | None = None
) -> None:
    """Compiles and loads every kernel that the model's sparse layers, experts, norms and attention can need.

    A CPU needs none. Attention is covered on every graph, mask and number of ids, under autocast as it now stands.

    An Experts that you made yourself does not know how many experts a token has, so call its `prepare`.

    Args:
        model: A SparseLinear, or a module that holds some.
        max_batch: The most rows that a call will have. By default, any number.
        backward: Also covers calls that record gradients, the gradients themselves, and reading `weight`.
        inputs: As for `tune`. Only a run shows calls of `sparse_attention` and `top_k_attention`, those that
            return attention weights, and a lazy `edge_dim`.
    """
    if isinstance(max_batch, (tuple, list, dict)):
        raise Error("the second argument is max_batch; give the model's arguments as inputs=")
    rows = LARGEST_BATCH_BUCKET if max_batch is None else max_batch
    if rows < 1:
        raise Error(f"max_batch is {rows}, but must be at least 1")
    if warm_up_attention(model, inputs, backward) and not converted_weights(model):
        return
    for gpu, kinds in _kinds_by_gpu(model).items():
        for kind in kinds:
            kind.prepare(gpu, rows)
            if not backward:
                continue
            if isinstance(kind, Routed):
                prepare_backward(kind.kind, gpu, rows)
            else:
                kind.bare.kernels.prepare(gpu, rows)
                kind.bare.kernels.prepare_gradient(gpu, rows, kind.gated)
                kind.kernels.prepare_expand(gpu)
    prepare_unfrozen(model, backward)
    warm_up_norms(model)


def tune_arguments(
    kinds: Sequence[Kind | Routed], batch: int | Sequence[int] | None, trials: int | None
) -> list[list[str]]:
    """One command line for the kinds that differ only in shape."""
    options = [] if trials is None else [f"--trials={trials}"]
    if batch is not None:
        options.append("--batch=" + ",".join(map(str, [batch] if isinstance(batch, int) else batch)))
    shapes = defaultdict[tuple[str, ...], dict[str, None]](dict)
    for kind in kinds:
        if isinstance(kind, Routed):
            for shared in _experts_arguments(kind):
                shapes[shared][f"--shape={kind.kind.down.k}x{kind.kind.down.n}"] = None
            continue
        shared = (
            f"--pattern={kind.pattern}",
            f"--dtype={kind.info.dtype}",
            f"--quant={kind.quant}",
            f"--activation={kind.activation}",
            *(["--gated"] if kind.gated else []),
            *(["--permute"] if kind.permuted else []),
            *(["--exact-fp32"] if kind.exact_fp32 and kind.dtype is torch.float32 else []),
            *(["--fast-fp32"] if kind.is_fast_fp32 else []),
        )
        shapes[shared][f"--shape={kind.n}x{kind.k}"] = None
    return [["tune", *own, *shared, *options] for shared, own in shapes.items()]


def _experts_arguments(routed: Routed) -> Iterator[tuple[str, ...]]:
    """The command gives both projections one pattern and quant, so it runs for each if they differ."""
    kind, options = routed.kind, routed.kind.options
    for own in (kind.gate_up, kind.down):
        yield (
            f"--experts={options.experts}",
            f"--active={routed.active}",
            f"--total-experts={options.total_experts}",
            f"--pattern={own.pattern}",
            f"--dtype={own.info.dtype}",
            f"--quant={own.quant}",
            f"--activation={options.activation.removesuffix('2')}",
            *([] if kind.gate_up.gated else ["--ungated"]),
            *(["--permute"] if own.permuted else []),
        )


def kinds_by_device(model: nn.Module) -> dict[torch.device, list[Kind | Routed]]:
    """Those of the products that the model runs."""
    found: list[tuple[torch.device, Kind | Routed]] = [
        (own.down._packed.device, own.routed) for own in model_experts(model)
    ]
    found += [(layer._holder._packed.device, layer._holder._kind) for layer in sparse_layers(model)]
    if not found:
        raise Error("the model has no SparseLinear; convert it with nmgen.sparsify_, or open it with nmgen.load")
    kinds = defaultdict(list)
    for device, kind in dict.fromkeys(found):
        kinds[device].append(kind)
    return kinds


def planned_kinds(
    model: nn.Module,
    pattern: str | Mapping[str, str] | None = None,
    prune: str | Mapping[str, str] | None = None,
    quant: str | Mapping[str, str] = "none",
    head: str | None = None,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    permute: bool = False,
    exact_fp32: bool = False,
    fuse: bool | None = None,
) -> list[Kind | Routed]:
    """Those of the products that a dense model would run, once converted. It reads no weight."""
    layers, experts, skipped = select_layers(model, Adapters(model), as_list(only), as_list(skip), needs_values=False)
    heads = dict([] if head is None else [output_head(model, head, needs_values=False)])
    others = [name for name in layers if name not in heads]
    stacks = [name for path, dense in experts.items() for name in dense.names(path)]
    patterns = prune_patterns(prune_rules(pattern or prune or "2:4"), others + stacks)
    quants = chosen_quants(quant_rules(quant), others + stacks) | dict.fromkeys(heads, str(head))
    changed = {name for name, own in quants.items() if name in patterns or own != "none"}
    layers |= heads

    def info_of(names: list[str]) -> WeightInfo:
        """Of their rows together."""
        first = layers[names[0]]
        n, k = sum(shape_of(layers[name])[0] for name in names), shape_of(first)[1]
        dtype, is_pruned = dtype_name(first.weight.dtype), names[0] in patterns  # type: ignore[arg-type]
        return WeightInfo(n, k, dtype, patterns.get(names[0], "dense"), quants[names[0]], permute and is_pruned)

    def expert_info(dense: DenseExperts, name: str, is_down: bool) -> WeightInfo:
        matrix = dense.form.matrices(dense.weights[is_down][0], is_down)[0]
        (n, k), is_permuted = matrix.shape, permute and name in patterns
        return WeightInfo(n, k, dtype_name(matrix.dtype), patterns.get(name, "dense"), quants[name], is_permuted)

    kinds: list[Kind | Routed] = [
        Kind.of(info_of(product.names), product.activation, exact_fp32, product.gated, has_constant_weights(model))
        for path, names in by_parent(name for name in [*others, *heads] if name in changed).items()
        for product in products(model, path, {name: info_of([name]) for name in names}, fuse)
    ]
    for path, dense in experts.items():
        first, down = dense.names(path)
        if first in changed or down in changed:
            kinds.append(dense.routed(expert_info(dense, first, False), expert_info(dense, down, True)))
    if not kinds:
        raise Error(f"nothing to tune: no layer would be converted\n{table(skipped.items())}".rstrip())
    return list(dict.fromkeys(kinds))


def _kinds_by_gpu(model: nn.Module) -> dict[int, list[Kind | Routed]]:
    return {device.index: kinds for device, kinds in kinds_by_device(model).items() if device.type == "cuda"}


def _run_command(arguments: list[str], gpu: int) -> None:
    """The command takes the first GPU that it sees, so it is shown only this one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = _nmgen_command.environment()
    environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    torch.cuda.synchronize(gpu)  # Our own work would disturb the timings.
    torch.cuda.empty_cache()  # The command needs memory that PyTorch may hold and not use.
    command = [str(_nmgen_command.PROGRAM), *arguments]
    messages = []
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():  # Progress is shown as it comes, and an error comes last.
            sys.stderr.write(line)
            messages.append(line)
    if process.returncode != 0:
        raise Error(f"nmgen tune ended with status {process.returncode}:\n{''.join(messages[-MESSAGES_IN_ERROR:])}")
