"""What the *_speed.py examples share, so that nmgen and its peer get the same treatment."""

import argparse
import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import nmgen

Run = Callable[[], Tensor]

WARM_UP_CALLS = 2
MOST_COMPILED_FORMS = 64  # Of one block's code: each side and each case has its own.


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU's times mean nothing")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, on both sides")
    parser.add_argument("--profile", action="store_true", help="list each side's slowest kernels; it spoils the times")
    return parser


class Treatment:
    """Compiles, captures and times."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.device = torch.device(options.device)
        self._compiles = not options.no_compile
        self._profiles = options.profile
        if self.device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # A CUDA graph cannot capture the default stream.
        torch.manual_seed(0)
        torch._dynamo.config.recompile_limit = MOST_COMPILED_FORMS

    def __str__(self) -> str:
        place = f"{torch.cuda.get_device_name()}, under CUDA graphs" if self.device.type == "cuda" else "CPU"
        return f"{place}, PyTorch {torch.__version__}, {'blocks compiled' if self._compiles else 'not compiled'}"

    def compile(self, blocks: Iterable[nn.Module], dynamic: bool = False) -> None:
        """Blocks that are alike share one compilation."""
        for block in blocks if self._compiles else ():
            block.compile(fullgraph=True, dynamic=dynamic)

    def capture(self, step: Run) -> Run:
        """Calls `step` a few times. On a GPU, the result replays it from a CUDA graph, always into the same tensor."""
        gc.collect()  # Or an earlier CUDA graph, left in a cycle, might be destroyed during this capture and spoil it.
        for _ in range(WARM_UP_CALLS):
            step()
        run = _Replay(step) if self.device.type == "cuda" else step
        if self._profiles:
            with torch.profiler.profile() as profile:
                self._lap(run, 1)
            print(profile.key_averages().table(f"self_{self.device.type}_time_total", row_limit=16))
        return run

    def time(self, runs: Sequence[Run], laps: int, calls: int) -> list[tuple[float, Tensor]]:
        """For each, the median seconds of a call, and its last result. They take turns, to meet the same noise."""
        turns = [[self._lap(run, calls) for run in runs] for _ in range(laps)]
        return [(statistics.median(seconds for seconds, _ in own), own[-1][1]) for own in zip(*turns, strict=True)]

    def _lap(self, run: Run, calls: int) -> tuple[float, Tensor]:
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        synchronize()
        return (time.perf_counter() - start) / calls, result


class _Replay:
    def __init__(self, step: Run) -> None:
        self._step = step  # A graph holds only the addresses of its operands, and this keeps them alive.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
            self._result = step()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result


class Outcome(NamedTuple):
    seconds: float
    error: float


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


class Table:
    """Prints each row as it comes, in Markdown."""

    def __init__(self, peer: str) -> None:
        self._wrong: list[str] = []
        print(f"\n| case | {peer}, ms | nmgen, ms | speed-up | {peer}'s error | nmgen's error |")
        print("|---|--:|--:|--:|--:|--:|")

    def add(self, case: str, peer: Outcome, ours: Outcome, error_limit: float) -> None:
        times = f"{1e3 * peer.seconds:.3f} | {1e3 * ours.seconds:.3f} | {peer.seconds / ours.seconds:.2f}×"
        print(f"| {case} | {times} | {peer.error:.1e} | {ours.error:.1e} |", flush=True)
        if not ours.error <= error_limit:
            self._wrong.append(f"{case}: nmgen's error is {ours.error:.1e}, and the limit is {error_limit:.0e}")

    def require_right(self) -> None:
        if self._wrong:
            raise SystemExit("\n".join(self._wrong))


class SharedInput(nn.Module):
    """Layers that read the same input, as one product. nmgen has joined its own already."""

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        self.sparse = nn.ModuleList(layer for layer in layers if isinstance(layer, nmgen.SparseLinear))
        if not self.sparse:
            self.sizes = [layer.out_features for layer in layers]
            self.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
            self.bias = None if layers[0].bias is None else nn.Parameter(torch.cat([layer.bias for layer in layers]))

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        if self.sparse:
            return nmgen.call_together(self.sparse, x)
        return nn.functional.linear(x, self.weight, self.bias).split(self.sizes, -1)


@torch.no_grad()
def sparse_twin(model: nn.Module, **options: Any) -> tuple[nn.Module, str]:
    """A copy that `nmgen.sparsify_` converted, and a line about it. The model takes its weights, but stays dense."""
    sparse = copy.deepcopy(model)
    start = time.perf_counter()
    names = nmgen.sparsify_(sparse, **options).converted
    seconds = time.perf_counter() - start
    for name in names:
        model.get_submodule(name).weight.copy_(sparse.get_submodule(name).weight)

    before = sum(model.get_submodule(name).weight.nbytes for name in names)
    after = sum(buffer.nbytes for buffer in nn.ModuleList(map(sparse.get_submodule, names)).buffers())
    memory = f"{after / 1e6:,.1f} MB, {after / before:.1%} of their dense {before / 1e6:,.1f} MB"
    return sparse, f"{len(names)} layers were converted in {seconds:.1f} s. They take {memory}."
