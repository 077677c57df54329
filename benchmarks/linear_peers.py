"""Times Llama-3-8B's four linear layers beside Humming, cuBLAS and the memory floor, as they run in a model.

Each call follows a tiny PyTorch kernel, whose own time is taken off. A peer gets the weight as it was before pruning.
Humming is the package `humming-kernels`.

    python benchmarks/linear_peers.py [CASE...] [--tune TRIALS] [--each]
"""

import argparse
import copy
import statistics
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import _nmgen_command
import nmgen

SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
BATCHES = (1, 16, 64, 256, 1024, 4096)
ROTATION_BYTES = 200e6  # So that no weight is still in L2 when its turn comes again.
LAPS, LAP_MICROSECONDS = 15, 1000
LAUNCH_MICROSECONDS, SHARE_OF_PEAK = 1.5, 0.94  # The floor's. That share is 3.15 TB/s on an H100.
ERROR_LIMIT = 0.2  # Rounding to 4 bits loses 0.12. Unrelated results give 1.4.

Call = Callable[..., Tensor]
Copies = Sequence[Call]


@dataclass(frozen=True)
class Case:
    pattern: str
    quant: str
    bits: float  # For each dense weight, with positions and scales.
    peer: Callable[[Tensor], list[Copies]]  # It gives each of the peer's settings, and the best counts.
    takes_codes: bool = False


def copies_for(weight: Tensor, bits: float) -> range:
    return range(int(ROTATION_BYTES / (weight.numel() * bits / 8)) + 1)


def in_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Every row has the same scale, so that a kernel which takes only one can run too."""
    scale = matrix.float().abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return (matrix.float() / scale).to(torch.float8_e4m3fn), scale.repeat(len(matrix), 1)


def humming(activations: str, weight: Tensor) -> list[Copies]:
    from humming.layer import HummingLayer

    codes = {"dtype": "int4", "group_size": 128}
    layer = HummingLayer(*weight.shape, codes, {"dtype": activations}, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    layers = [copy.deepcopy(layer) for _ in copies_for(weight, 4)]
    return [[partial(layer, use_pdl=use_pdl) for layer in layers] for use_pdl in (False, True)]


def cublas(weight: Tensor) -> list[Copies]:
    return [[partial(nn.functional.linear, weight=weight.clone()) for _ in copies_for(weight, 16)]]


def cublas_fp8(weight: Tensor) -> list[Copies]:
    def product(rows: slice | tuple[int, int], codes: Tensor, scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        return torch._scaled_mm(x, codes.t(), x_scales[rows], scales[rows].t(), out_dtype=weight.dtype)

    weights = [in_fp8(weight) for _ in copies_for(weight, 8)]
    return [[partial(product, rows, *own) for own in weights] for rows in (slice(None), (0, 0))]


CASES = {
    "w4a16": Case("dense", "w4a16", 4.125, partial(humming, "bfloat16")),
    "w4a8-fp8": Case("dense", "w4a8-fp8", 4.125, partial(humming, "float8e4m3")),
    "w8a8-fp8": Case("dense", "w8a8-fp8", 8, cublas_fp8, takes_codes=True),
    "24-w4a16": Case("2:4", "w4a16", 3.125, cublas),
    "24-bf16": Case("2:4", "none", 9, cublas),
}


def replay_microseconds(graphs: Sequence[torch.cuda.CUDAGraph], laps: int) -> list[float]:
    """They take turns, since a GPU's speed drifts with its temperature."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(laps * len(graphs) + 1)]
    for event, graph in zip(events, [graphs[-1], *list(graphs) * laps], strict=True):
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [1e3 * begin.elapsed_time(end) for begin, end in pairwise(events)]
    return [statistics.median(times[index :: len(graphs)]) for index in range(len(graphs))]


def call_microseconds(sides: Sequence[Copies], *inputs: Tensor) -> list[float]:
    tiny = torch.zeros(1, device="cuda")

    def record(calls: Copies) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for call in calls:
            tiny.add_(1)
            call(*inputs)
        graph.capture_end()
        return graph

    sides = [[lambda *_: tiny] * 64, *sides]
    rotations = replay_microseconds([record(calls) for calls in sides], 1)
    sides = [list(calls) * (int(LAP_MICROSECONDS / time) + 1) for calls, time in zip(sides, rotations, strict=True)]
    laps = replay_microseconds([record(calls) for calls in sides], LAPS)
    spacer, *spaced = (time / len(calls) for calls, time in zip(sides, laps, strict=True))
    return [time - spacer for time in spaced]


def floor_microseconds(weight_bytes: float) -> float:
    gpu = torch.cuda.get_device_properties()
    peak = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8  # The rate is in kHz.
    return LAUNCH_MICROSECONDS + weight_bytes / (SHARE_OF_PEAK * peak)


def measure(case: Case, n: int, k: int, batches: Sequence[int]) -> list[tuple[float, float, float]]:
    """nmgen's time, the peer's and the floor, at each batch."""
    model = nn.Sequential(nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16))
    weight = nn.init.normal_(model[0].weight, std=k**-0.5).clone()
    nmgen.sparsify_(model, prune=None if case.pattern == "dense" else case.pattern, quant=case.quant)
    converted = model[0].weight.float()
    sides = [[copy.deepcopy(model[0]) for _ in copies_for(weight, case.bits)], *case.peer(weight)]
    rows = []
    for m in batches:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        inputs = in_fp8(x) if case.takes_codes else (x,)
        for calls in sides:
            expected = x.float() @ (converted if calls is sides[0] else weight.float()).t()
            error = max((call(*inputs) - expected).norm() / expected.norm() for call in calls)
            assert error < ERROR_LIMIT, f"{calls[0]} is off by {error} at m={m}"
        ours, *peers = call_microseconds(sides, *inputs)
        rows.append((ours, min(peers), floor_microseconds(n * k * case.bits / 8)))
    return rows


def tune(case: Case, options: argparse.Namespace) -> None:
    command = [_nmgen_command.PROGRAM, "tune", *(f"--shape={n}x{k}" for n, k in SHAPES), f"--trials={options.tune}"]
    command += [f"--pattern={case.pattern}", f"--quant={case.quant}", f"--batch={','.join(map(str, options.batch))}"]
    subprocess.run(command, env=_nmgen_command.environment(), stdout=subprocess.DEVNULL, check=True)


def show(title: str, cells: Sequence[Sequence[float]]) -> None:
    texts = (f"{ours:.1f}, {peer / ours:.2f}×, {floor / ours:.0%}" for ours, peer, floor in cells)
    print(f"| {title} | {' | '.join(texts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--tune", type=int, metavar="TRIALS", help="first tune nmgen's layers")
    parser.add_argument("--batch", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--each", action="store_true", help="show each shape, and not only their mean")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    torch.cuda.set_stream(torch.cuda.Stream())  # A CUDA graph cannot capture the default one.
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    print(f"{torch.cuda.get_device_name()}: µs, speed-up over the peer, share of the floor\n")
    print(f"| m | {' | '.join(map(str, options.batch))} |\n|---|{'--:|' * len(options.batch)}")
    for name in options.cases or CASES:
        if options.tune:
            tune(CASES[name], options)
        shapes = [measure(CASES[name], n, k, options.batch) for n, k in SHAPES]
        for (n, k), cells in zip(SHAPES, shapes, strict=True) if options.each else ():
            show(f"{n}x{k}", cells)
        show(name, torch.tensor(shapes).log().mean(0).exp().tolist())


if __name__ == "__main__":
    main()
