"""Times Llama-3-8B's four linear layers beside Humming, cuBLAS and the memory floor, as they run in a model.

Each call follows a tiny PyTorch kernel, whose own time is taken off. A peer gets the weight as it was before pruning.
Humming is the package `humming-kernels`. The peer of a case such as `6:8-w4a16` is nmgen's dense layer of that quant,
and that of `2:4/1x2` is nmgen's 2:4. A case that fails does not stop the others.

    python benchmarks/linear_peers.py [CASE...] [--tune TRIALS] [--each] [--back-to-back]
"""

import argparse
import copy
import json
import statistics
import subprocess
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product

import torch
from torch import Tensor, nn

import _nmgen_command
import nmgen

SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
BATCHES = (1, 16, 64, 256, 1024, 4096)
ROTATION_BYTES = 200e6  # So that no weight is still in L2 when its turn comes again.
LAPS, LAP_MICROSECONDS = 15, 1000
LAUNCH_MICROSECONDS, SHARE_OF_PEAK = 1.5, 0.94  # The floor's. That share is 3.15 TB/s on an H100.
ERROR_LIMIT = 0.3  # Rounding to 3 bits loses 0.25. Unrelated results give 1.4.

# Formats, as Humming names them.
INT4 = {"dtype": "int4", "group_size": 128}
INT3 = {"dtype": "int3", "group_size": 128}
MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
NVFP4 = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}

Call = Callable[..., Tensor]
Copies = Sequence[Call]
Peer = Callable[[Tensor, Sequence[int]], list[Copies]]  # From a weight and the batches to each of its settings.


@dataclass(frozen=True)
class Case:
    pattern: str
    quant: str
    bits: float  # For each dense weight, with positions and scales.
    peer: Peer | str  # Or another pattern of nmgen's.
    takes_codes: bool = False

    @property
    def patterns(self) -> list[str]:
        """Of nmgen's layers."""
        return [self.pattern, self.peer] if isinstance(self.peer, str) else [self.pattern]


def copies_for(weight: Tensor, bits: float) -> range:
    return range(int(ROTATION_BYTES / (weight.numel() * bits / 8)) + 1)


def in_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Every row has the same scale, so that a kernel which takes only one can run too."""
    scale = matrix.float().abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return (matrix.float() / scale).to(torch.float8_e4m3fn), scale.repeat(len(matrix), 1)


def humming(codes: dict[str, object], activations: str, weight: Tensor, batches: Sequence[int]) -> list[Copies]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(*weight.shape, dict(codes), {"dtype": activations}, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    layers = [copy.deepcopy(layer) for _ in copies_for(weight, 3 if codes is INT3 else 4)]
    # It would compile a kernel for every span of batches. The call's `use_pdl` reaches only the one that quantises x.
    spans = [
        span for span in get_heuristics_config(layer.humming_config) if any(span[0] < m <= span[1] for m in batches)
    ]
    tunings = {pdl: json.dumps([[*ends, own | {"use_pdl": pdl}] for *ends, own in spans]) for pdl in (False, True)}
    return [[partial(layer, use_pdl=pdl, tuning_config=tuning) for layer in layers] for pdl, tuning in tunings.items()]


def cublas(weight: Tensor, _: Sequence[int]) -> list[Copies]:
    return [[partial(nn.functional.linear, weight=weight.clone()) for _ in copies_for(weight, 16)]]


def cublas_fp8(weight: Tensor, _: Sequence[int]) -> list[Copies]:
    def multiply(rows: slice | tuple[int, int], codes: Tensor, scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        return torch._scaled_mm(x, codes.t(), x_scales[rows], scales[rows].t(), out_dtype=weight.dtype)

    weights = [in_fp8(weight) for _ in copies_for(weight, 8)]
    return [[partial(multiply, rows, *own) for own in weights] for rows in (slice(None), (0, 0))]


CASES = {
    "w4a16": Case("dense", "w4a16", 4.125, partial(humming, INT4, "bfloat16")),
    "w4a8-fp8": Case("dense", "w4a8-fp8", 4.125, partial(humming, INT4, "float8e4m3")),
    "w8a8-fp8": Case("dense", "w8a8-fp8", 8, cublas_fp8, takes_codes=True),
    "24-w4a16": Case("2:4", "w4a16", 3.125, cublas),
    "24-bf16": Case("2:4", "none", 9, cublas),
    "w4a16-mxfp4": Case("dense", "w4a16-mxfp4", 4.25, partial(humming, MXFP4, "bfloat16")),
    "w4a16-nvfp4": Case("dense", "w4a16-nvfp4", 4.5, partial(humming, NVFP4, "bfloat16")),
    "w3a16": Case("dense", "w3a16", 3.125, partial(humming, INT3, "bfloat16")),
    "w2a16": Case("dense", "w2a16", 2.125, cublas),
}
for quant, code_bits, scale_bits in (
    ("w4a16-mxfp4", 4, 0.25),
    ("w4a16-nvfp4", 4, 0.5),
    ("w4a8-mxfp4", 4, 0.25),
    ("w4a16-nf4", 4, 0.5),
    ("w6a16-fp6", 6, 0),
    *((f"w{bits}a16", bits, 0.125) for bits in (5, 6, 7)),
):
    CASES.setdefault(quant, Case("dense", quant, code_bits + scale_bits, cublas))
    CASES[f"24-{quant}"] = Case("2:4", quant, code_bits / 2 + 1 + scale_bits, cublas)
for (pattern, share, position_bits), (quant, code_bits, scale_bits) in product(
    (("4:8", 0.5, 1), ("6:8", 0.75, 1), ("16:32", 0.5, 1), ("50%", 0.5, 1)),
    (("w4a16", 4, 0.125), ("w8a16-int8", 8, 0), ("w8a8-fp8", 8, 0)),
):
    bits = min(share * code_bits + position_bits, code_bits) + scale_bits
    CASES[f"{pattern}-{quant}"] = Case(pattern, quant, bits, "dense", takes_codes="a8" in quant)
CASES |= {
    "50%-bf16": Case("50%", "none", 9, cublas),
    "70%-bf16": Case("70%", "none", 5.8, cublas),
    "2:4/1x2-bf16": Case("2:4/1x2", "none", 8.5, "2:4"),
    "2:4/1x2-w4a16": Case("2:4/1x2", "w4a16", 2.625, "2:4"),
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


def call_microseconds(sides: Sequence[Copies], *inputs: Tensor, back_to_back: bool) -> list[float]:
    tiny = torch.zeros(1, device="cuda")

    def record(calls: Copies) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for call in calls:
            if not back_to_back:
                tiny.add_(1)
            call(*inputs)
        graph.capture_end()
        return graph

    sides = sides if back_to_back else [[lambda *_: tiny] * 64, *sides]
    rotations = replay_microseconds([record(calls) for calls in sides], 1)
    sides = [list(calls) * (int(LAP_MICROSECONDS / time) + 1) for calls, time in zip(sides, rotations, strict=True)]
    laps = replay_microseconds([record(calls) for calls in sides], LAPS)
    times = [time / len(calls) for calls, time in zip(sides, laps, strict=True)]
    return times if back_to_back else [time - times[0] for time in times[1:]]


def floor_microseconds(weight_bytes: float) -> float:
    gpu = torch.cuda.get_device_properties()
    peak = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8  # The rate is in kHz.
    return LAUNCH_MICROSECONDS + weight_bytes / (SHARE_OF_PEAK * peak)


def converted(weight: Tensor, pattern: str, case: Case, back_to_back: bool) -> tuple[Copies, Tensor]:
    """nmgen's layers, and the weight that they stand for."""
    layers = []
    for _ in copies_for(weight, case.bits):  # Each is converted on the GPU, since a copy goes by the host.
        model = nn.Sequential(nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
        model[0].weight = nn.Parameter(weight)
        nmgen.sparsify_(model, prune=None if pattern == "dense" else pattern, quant=case.quant)
        if back_to_back:  # As in a model, where a layer may read its weight before the last has ended.
            model[0]._holder._declare_constant()
        layers.append(model[0])
    return layers, layers[0].weight.clone()


def measure(case: Case, n: int, k: int, batches: Sequence[int], back_to_back: bool) -> list[tuple[float, float, float]]:
    """nmgen's time, the best of the peer's and the floor, at each batch."""
    weight = nn.init.normal_(torch.empty(n, k, device="cuda", dtype=torch.bfloat16), std=k**-0.5)
    sides = [converted(weight, pattern, case, back_to_back) for pattern in case.patterns]
    sides += [] if isinstance(case.peer, str) else [(calls, weight) for calls in case.peer(weight, batches)]
    rows = []
    for m in batches:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        inputs = in_fp8(x) if case.takes_codes else (x,)
        for calls, matrix in sides:
            expected = x.float() @ matrix.float().t()
            error = max((call(*inputs) - expected).norm() / expected.norm() for call in calls)
            assert error < ERROR_LIMIT, f"{calls[0]} is off by {error} at m={m}"
        ours, *peers = call_microseconds([calls for calls, _ in sides], *inputs, back_to_back=back_to_back)
        rows.append((ours, min(peers), floor_microseconds(n * k * case.bits / 8)))
    return rows


def tune(case: Case, options: argparse.Namespace) -> None:
    command = [_nmgen_command.PROGRAM, "tune", *(f"--shape={n}x{k}" for n, k in SHAPES), f"--trials={options.tune}"]
    command += [f"--quant={case.quant}", f"--batch={','.join(map(str, options.batch))}"]
    run = partial(subprocess.run, env=_nmgen_command.environment(), stdout=subprocess.DEVNULL, check=True)
    for pattern in case.patterns:
        run([*command, f"--pattern={pattern}"])


def show(title: str, cells: Sequence[Sequence[float]]) -> None:
    texts = (f"{ours:.1f}, {peer / ours:.2f}×, {floor / ours:.0%}" for ours, peer, floor in cells)
    print(f"| {title} | {' | '.join(texts)} |", flush=True)


def show_case(name: str, options: argparse.Namespace) -> None:
    if options.tune:
        tune(CASES[name], options)
    shapes = [measure(CASES[name], n, k, options.batch, options.back_to_back) for n, k in SHAPES]
    for (n, k), cells in zip(SHAPES, shapes, strict=True) if options.each else ():
        show(f"{n}x{k}", cells)
    show(name, torch.tensor(shapes).log().mean(0).exp().tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ", ".join(CASES).replace("%", "%%")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {names}; all by default")
    parser.add_argument("--tune", type=int, metavar="TRIALS", help="first tune nmgen's layers")
    parser.add_argument("--batch", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--each", action="store_true", help="show each shape, and not only their mean")
    parser.add_argument("--back-to-back", action="store_true", help="put no kernel between the calls")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    torch.cuda.set_stream(torch.cuda.Stream())  # A CUDA graph cannot capture the default one.
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    print(f"{torch.cuda.get_device_name()}: µs, speed-up over the peer, share of the floor\n")
    print(f"| m | {' | '.join(map(str, options.batch))} |\n|---|{'--:|' * len(options.batch)}")
    failed = []
    for name in options.cases or CASES:
        try:
            show_case(name, options)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
