"""Times one layer of experts, back to back, with random routes that change at each call.

With --vllm it also times vLLM 0.26's Marlin and Triton kernels, and Humming's as vLLM calls them. Triton gets the
best of vLLM's choice and those that it ships for an H200.

    python benchmarks/experts_speed.py [MODEL] [--trials N] [--vllm] [--profile]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import _nmgen_command
import nmgen
from attention_common import MOST_CALLS_IN_REPLAY, print_header, print_row, replayed_microseconds, start

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Model(NamedTuple):
    experts: int
    active: int
    hidden: int
    width: int

    def shapes(self) -> list[tuple[int, int]]:
        return [(2 * self.width, self.hidden), (self.hidden, self.width)]


MODELS = {"qwen3-30b-a3b": Model(128, 8, 2048, 768), "mixtral-8x7b": Model(8, 2, 4096, 14336)}
# Each pattern and quant, and its peers.
KINDS = [
    ("dense", "w4a16", ["Marlin", "Humming"]),
    ("dense", "w8a8-fp8,block", ["Triton fp8"]),
    ("2:4", "none", ["Triton bf16"]),
    ("2:4", "w4a16", ["Marlin", "Humming"]),
]
DISTINCT_EXPERTS = 3
GROUP = 128
PROFILED_CALLS = 12


def random_calls(model: Model, tokens: int, is_skewed: bool) -> list[tuple[Tensor, Tensor, Tensor]]:
    """If they are skewed, a tenth of the experts get half of the tokens, as far as a token's can still differ."""
    chances = torch.ones(tokens, model.experts, device="cuda")
    if is_skewed:
        popular = -(-model.experts // 10)
        chances[:, :popular] = (model.experts - popular) / popular
    x = torch.randn(tokens, model.hidden, device="cuda", dtype=torch.bfloat16)
    weights = torch.randn(tokens, model.active, device="cuda").softmax(-1)
    return [(x, chances.multinomial(model.active).int(), weights) for _ in range(MOST_CALLS_IN_REPLAY)]


def microseconds(layer: Layer, calls: list[tuple[Tensor, Tensor, Tensor]]) -> float:
    turns = itertools.cycle(calls)
    return replayed_microseconds(lambda: layer(*next(turns)))


def kernel_shares(layer: Layer, calls: list[tuple[Tensor, Tensor, Tensor]]) -> str:
    """Kernels overlap, so each is charged from the end of the one before it to its own."""
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        for call in calls[:PROFILED_CALLS]:
            layer(*call)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        recording.replay()
        torch.cuda.synchronize()
    kernels = sorted((event.time_range.end, event.name) for event in profiler.events() if "nmgen_" in event.name)
    shares = defaultdict(list)
    for (begin, _), (end, name) in itertools.pairwise(kernels):
        shares[name.removeprefix("nmgen_").removesuffix("_experts")].append(end - begin)
    return ", ".join(f"{name} {statistics.median(times):.1f}" for name, times in shares.items())


def tune(model: Model, pattern: str, quant: str, tokens: list[int], trials: int) -> None:
    layer = [f"--shape={model.width}x{model.hidden}", f"--experts={model.experts}", f"--active={model.active}"]
    options = [
        f"--pattern={pattern}",
        f"--quant={quant}",
        f"--batch={','.join(map(str, tokens))}",
        f"--trials={trials}",
    ]
    command = [_nmgen_command.PROGRAM, "tune", *layer, *options]
    subprocess.run(command, env=_nmgen_command.environment(), stdout=subprocess.DEVNULL, check=True)


def nmgen_layer(model: Model, pattern: str, quant: str) -> tuple[nmgen.Experts, Layer]:
    """The layer, whose experts repeat a few weights, and the same in float32."""
    dense = [torch.randn(DISTINCT_EXPERTS, n, k, device="cuda").mul(k**-0.5).bfloat16() for n, k in model.shapes()]
    repeated = [own[torch.arange(model.experts) % DISTINCT_EXPERTS] for own in dense]
    layer = nmgen.Experts.from_dense(*repeated, prune=None if pattern == "dense" else pattern, quant=quant)
    gate_up, down = (stack.dense()[:DISTINCT_EXPERTS].float() for stack in (layer.gate_up, layer.down))

    def exact(x: Tensor, ids: Tensor, routing_weights: Tensor) -> Tensor:
        gate, up = (x.float() @ gate_up.mT).chunk(2, -1)
        shares = torch.stack([(routing_weights * (ids % DISTINCT_EXPERTS == i)).sum(-1) for i in range(len(down))])
        return (shares[..., None] * (torch.nn.functional.silu(gate) * up @ down.mT)).sum(0)

    return layer, exact


def marlin(model: Model) -> Iterator[Layer]:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    codes, scales = [], []
    for n, k in model.shapes():
        codes.append(torch.randint(-(2**31), 2**31, (model.experts, k // 16, 2 * n), device="cuda", dtype=torch.int32))
        scales.append(torch.rand(model.experts, k // GROUP, n, device="cuda").mul(k**-0.5 / 2).bfloat16())
    workspace = marlin_make_workspace_new(codes[0].device, 4)
    yield lambda x, ids, weights: fused_marlin_moe(
        x, *codes, None, None, *scales, weights, ids, scalar_types.uint4b8.id, workspace=workspace
    )


def humming(model: Model) -> Iterator[Layer]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    layers = []
    for n, k in model.shapes():
        codes = {"dtype": "int4", "group_size": GROUP}
        layer = HummingLayer(n, k, codes, num_experts=model.experts, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(torch.randn(model.experts, n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5)
        layer.transform()
        layers.append(layer)
    tunings = [get_heuristics_config(layer.humming_config, gemm_type="indexed") for layer in layers]
    gate_up, down = (
        partial(layer, compute_config=json.dumps({"gemm_type": "indexed"}), tuning_config=json.dumps(tuning))
        for layer, tuning in zip(layers, tunings, strict=True)
    )

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        pairs = ids.numel()
        tile = next(own["block_shape"][0] for least, most, own in tunings[0] if least < pairs <= most)
        routes = moe_align_block_size(ids, tile, model.experts, ignore_invalid_experts=True)
        shared = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routes, strict=True))
        shared |= {"valid_shape_m": pairs}
        inner = x.new_empty(pairs, model.width)
        torch.ops._C.silu_and_mul(inner, gate_up(x, top_k=model.active, **shared))
        return moe_fused_mul_sum(down(inner, top_k=1, **shared).view(*ids.shape, -1), weights)

    yield run


def triton(model: Model, is_fp8: bool) -> Iterator[Layer]:
    """With vLLM's own settings, and then with any for an H200."""
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    stacks = [torch.randn(model.experts, n, k, device="cuda", dtype=torch.bfloat16) for n, k in model.shapes()]
    quant, suffix = None, ""
    if is_fp8:
        stacks = [stack.to(torch.float8_e4m3fn) for stack in stacks]
        scales = [
            torch.full((model.experts, n // GROUP, k // GROUP), k**-0.5, device="cuda") for n, k in model.shapes()
        ]
        quant = fp8_w8a8_moe_quant_config(*scales, block_shape=[GROUP, GROUP])
        suffix = f",dtype=fp8_w8a8,block_shape=[{GROUP},{GROUP}]"
    else:
        stacks = [stack * stack.shape[-1] ** -0.5 for stack in stacks]

    def run(x: Tensor, ids: Tensor, weights: Tensor, settings: Any = None) -> Tensor:
        with fused_moe.override_config(settings):
            return fused_experts(x, *stacks, weights, ids, quant_config=quant)

    yield run
    name = f"E={model.experts},N={model.width},device_name=NVIDIA_H200{suffix}.json"
    if (path := Path(fused_moe.__file__).with_name("configs") / name).exists():
        by_batch = {int(batch): own for batch, own in json.loads(path.read_text()).items() if batch.isdigit()}
        yield lambda x, *routes: run(x, *routes, by_batch[min(by_batch, key=lambda batch: abs(batch - len(x)))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=MODELS, default="qwen3-30b-a3b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 4096])
    parser.add_argument("--trials", type=int, default=8, help="for each projection and batch; 0 tunes nothing")
    parser.add_argument("--vllm", action="store_true", help="also time vLLM's kernels")
    parser.add_argument("--profile", action="store_true", help="also say what each kernel takes")
    options = parser.parse_args()
    model = MODELS[options.model]
    start()
    calls = {(skewed, m): random_calls(model, m, skewed) for skewed in (False, True) for m in options.tokens}

    times: dict[Any, float] = {}
    print_header(f"{options.model}, in µs", "layer", "tokens", "uniform", "skewed", "error", "gate_up", "down")
    for pattern, quant, _ in KINDS:
        if options.trials > 0:
            tune(model, pattern, quant, options.tokens, options.trials)
        layer, exact = nmgen_layer(model, pattern, quant)
        for m in options.tokens:
            expected = exact(*calls[True, m][0])
            error = float((layer(*calls[True, m][0]) - expected).norm() / expected.norm())
            if not error < (0.08 if "a8" in quant else 0.01):  # The reference does not round activations.
                raise SystemExit(f"{pattern} {quant} is off by {error:.2g} at {m} tokens")
            for skewed in (False, True):
                times[pattern, quant, skewed, m] = microseconds(layer, calls[skewed, m])
            own = (f"{times[pattern, quant, skewed, m]:.1f}" for skewed in (False, True))
            plans = (f"{plan.family} {plan.tiling}" for plan in layer.plan(m, model.active))
            print_row(f"{pattern} {quant}", m, *own, f"{error:.1e}", *plans)
            if options.profile:
                print_row("", m, kernel_shares(layer, calls[False, m]))
    if not options.vllm:
        return

    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    print_header("nmgen's speed-up, and the peer's µs", "layer", "peer", "routes", *map(str, options.tokens))
    peers = {"Marlin": marlin(model), "Triton fp8": triton(model, True), "Triton bf16": triton(model, False)}
    peers["Humming"] = humming(model)
    for peer, variants in peers.items():
        layers = list(variants)
        best = {key: min(microseconds(layer, own) for layer in layers) for key, own in calls.items()}
        for (pattern, quant, own_peers), skewed in itertools.product(KINDS, (False, True)):
            if peer in own_peers:
                cells = (
                    f"{best[skewed, m] / times[pattern, quant, skewed, m]:.2f}x ({best[skewed, m]:.1f})"
                    for m in options.tokens
                )
                print_row(f"{pattern} {quant}", peer, "skewed" if skewed else "uniform", *cells)


if __name__ == "__main__":
    with torch.no_grad():
        main()
