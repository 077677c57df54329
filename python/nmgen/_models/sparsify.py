"""Converts a model in place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import Error, PruneLoss, WeightInfo, permutation_sharers, prune_patterns
from .._linear.dense_layers import is_linear, matrix_of
from .._linear.gpu_weights import compress_on_device
from .._linear.packing import Kept, best_permutation, info_of
from .adapters import Adapters, adapt_to_sparse_layers
from .calibration import input_sizes, scores_by_norms, static_scale
from .compressed_experts import CompressedExperts, compress_experts
from .conversion import Replacement, convert
from .experts import DenseExperts, ModelExperts, install
from .report import ConvertedLayer, Pruning, Report, table
from .selection import as_list, kept_in_float32, output_head, prune_rules, select_layers


def sparsify_(
    model: nn.Module,
    pattern: str | None = None,
    prune: str | Mapping[str, str] | None = None,
    quant: str = "none",
    *,
    head: str | None = None,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    calibration: Iterable[Any] | None = None,
    input_scale: float | None = None,
    permute: bool = False,
    exact_fp32: bool = False,
    fuse: bool | None = None,
) -> Report:
    """Replaces the linear layers in a model's blocks with SparseLinear, each under its own pattern, and its
    stacked experts with Experts.

    Converting nothing is an error. After any error the model is as it was.

    Args:
        model: Any module that holds nn.Linear or GPT-2 Conv1D layers. PEFT's adapters stay as they are.
        pattern: Stores every layer under this pattern, and refuses a weight that breaks it.
        prune: First removes the smallest weights to reach this pattern. Nothing else removes a weight. It may map
            globs to patterns: the last glob that matches a layer decides, "*" serves the rest wherever it stands, and
            "dense" removes nothing.
        quant: Rounds the weights, dense ones too, to a preset with any options, such as "w4a16,group=64".
        head: A quant for a transformers model's output head, which is not pruned, whatever the other arguments say. An
            embedding that was tied to it stays as it is.
        only: Globs on whole names, such as "*.mlp.*", that replace the usual selection.
        skip: Globs of layers to leave as they are.
        calibration: Batches for the model, each a tensor, a tuple of arguments or a mapping of keyword arguments.
            With them, `prune` ranks a weight by its magnitude times the norm of its input, and a static quant gives
            each layer the scale that covers its inputs. Tokens that an attention mask hides are left out.
        input_scale: For a static quant, one scale for the inputs of all layers, in place of measured ones.
        permute: Looks for an order of each pruned layer's inputs in which it keeps more. Callers see no difference.
        exact_fp32: float32 layers multiply in true float32, and never on the tensor cores.
        fuse: Whether layers that read the same input, such as q_proj, k_proj and v_proj, run as one kernel. By default
            they do in the architectures that are known. True joins them in any other too, where the source of their
            parent's `forward` shows that it calls them all on one unchanged input.
    """
    quant_info = WeightInfo(1, 1, "bf16", "dense", quant)  # Every quant suits this dtype.
    measures_scales = quant_info.is_static and input_scale is None
    if measures_scales and calibration is None:
        raise Error("a static quant needs the scale of its inputs; give calibration batches, or an input_scale")
    if is_linear(model):
        raise Error("a lone layer cannot be replaced in place; use SparseLinear.from_linear")
    rules = prune_rules(prune)
    if permute and not prune:
        raise Error("permute only guides pruning; add a pattern to prune to, as in prune='2:4'")
    if calibration is not None and not prune and not measures_scales:
        raise Error("calibration only guides pruning and static scales; add a pattern to prune to, as in prune='2:4'")
    if isinstance(calibration, Tensor | Mapping):
        raise Error("calibration is a list of batches; for a single one, write calibration=[batch]")

    adapters = Adapters(model)
    layers, experts, skipped = select_layers(model, adapters, as_list(only), as_list(skip))
    heads = dict([] if head is None else [output_head(model, head)])
    for name in heads:
        layers.pop(name, None)
        skipped.pop(name, None)
    names = [*layers, *(name for path, dense in experts.items() for name in dense.names(path))]
    rules = [(glob, wanted) for given, wanted in rules for glob in adapters.globs_for(given, names)]
    patterns = prune_patterns(rules, names)
    sizes = {} if calibration is None else input_sizes(model, {**layers, **experts}, calibration)

    def scores_of(name: str) -> Tensor:
        matrix = matrix_of(layers[name])
        return scores_by_norms(matrix, sizes[name].norms) if name in sizes else matrix

    pruned_layers = {name: patterns[name] for name in patterns if name in layers}
    permutations, kept = _permutations(layers, pruned_layers, scores_of) if permute else ({}, {})
    model_dtype = getattr(model, "dtype", None)
    losses, prunings, whole_pruning = {}, {}, PruneLoss()

    def replacement_of(name: str) -> Replacement | None:
        if name in heads:
            matrix = matrix_of(heads[name])
            weight, _, losses[name] = compress_on_device(matrix, f"{name}.weight", pattern="dense", quant=head)
            return Replacement(heads[name], weight, matrix.device)
        matrix = matrix_of(layers[name])
        if reason := kept_in_float32(matrix.dtype, model_dtype, quant):
            skipped[name] = reason
            return None
        weight, removed, losses[name] = compress_on_device(
            matrix,
            f"{name}.weight",
            permutation=permutations.get(name, ()),
            prune=patterns.get(name),
            scores=scores_of(name) if name in patterns and name in sizes else None,
            pattern=pattern,
            quant=quant,
            input_scale=static_scale(sizes[name].maxima, quant_info, name) if measures_scales else input_scale,
        )
        if name in patterns:
            whole_pruning.add(removed)
            prunings[name] = Pruning.of(removed)
        if weight.info.pattern == "dense" and quant == "none":
            skipped[name] = "dense, so it gains nothing"
            return None
        return Replacement(layers[name], weight, matrix.device)

    def projection_of(dense: DenseExperts, name: str, is_down: bool) -> CompressedExperts:
        stack = dense.weights[is_down]
        reached = {expert: sizes[key] for expert in range(len(stack)) if (key := f"{name}[{expert}]") in sizes}
        scale = input_scale
        if measures_scales:  # One for all, since some experts see few tokens or none.
            scale = static_scale(torch.stack([own.maxima for own in reached.values()]).amax(0), quant_info, name)
        norms = {expert: own.norms for expert, own in reached.items()}
        chosen = {"prune": patterns.get(name), "pattern": pattern, "quant": quant, "input_scale": scale}
        result = compress_experts(stack, name, dense.form, is_down, permute=permute, norms=norms, **chosen)  # type: ignore[arg-type]
        losses[name] = result.loss
        if result.kept:
            kept[name] = result.kept
        if name in patterns:
            whole_pruning.add(result.removed)
            prunings[name] = Pruning.of(result.removed)
        return result

    new_experts: dict[str, ModelExperts] = {}
    for path, dense in experts.items():
        own_names = dense.names(path)
        if not (reason := kept_in_float32(dense.weights[1].dtype, model_dtype, quant)):
            both = {name: projection_of(dense, name, bool(place)) for place, name in enumerate(own_names)}
            reason = "dense, so it gains nothing" * all(own.stays_as_it_is for own in both.values())
        if reason:
            skipped |= dict.fromkeys(own_names, reason)
        else:
            new_experts[path] = dense.replacement([own.weights(name) for name, own in both.items()])

    converted = convert(model, layers | heads, replacement_of, fuse, exact_fp32) | install(model, new_experts)
    if not converted:
        advice = "every selected layer is dense; to prune them, add prune='2:4'" if names else "no layer is selected"
        raise Error(f"nothing to convert: {advice}\n{table(skipped.items())}".rstrip())
    adapt_to_sparse_layers(model)
    summaries = {}
    for name, sparse in converted.items():
        sparse._has_changed = losses[name] > 0 or (name in prunings and prunings[name].error > 0)
        summaries[name] = ConvertedLayer._of(sparse, losses[name], kept.get(name), prunings.get(name))
    return Report(summaries, skipped, Pruning.of(whole_pruning) if prunings else None)


def _permutations(
    layers: Mapping[str, nn.Module], patterns: Mapping[str, str], scores_of: Callable[[str], Tensor]
) -> tuple[dict[str, list[int]], dict[str, Kept]]:
    """By layer: its order of inputs, and what pruning keeps without and with it."""
    permutations: dict[str, list[int]] = {}
    kept: dict[str, Kept] = {}
    for sharers in permutation_sharers({name: info_of(matrix_of(layers[name]), patterns[name]) for name in patterns}):
        columns, shares = best_permutation({name: scores_of(name) for name in sharers}, patterns[sharers[0]])
        permutations |= dict.fromkeys(sharers, columns)
        kept |= dict(zip(sharers, shares, strict=True))
    return permutations, kept
