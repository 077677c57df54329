"""What the attention benchmarks share: graph files, timers, the peer and tables."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import scipy.io
import scipy.sparse
import torch
from torch import Tensor

REPEATS = 9
REPLAY_MICROSECONDS = 2000
MOST_CALLS_IN_REPLAY = 50


def start() -> None:
    """Moves to a stream of its own. A CUDA graph cannot capture the default one, nor a backward pass begun there."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and PyTorch sees none.")
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


def read_graph(path: Path) -> scipy.sparse.csr_array:
    """From Matrix Market, plain or gzipped. A row is a target."""
    return scipy.sparse.csr_array(scipy.io.mmread(path, spmatrix=False))


def name_of(path: Path) -> str:
    return path.name.split(".")[0]


def wall_microseconds(run: Callable[[], object], calls: int = 1) -> float:
    """The median time of a call, from an idle GPU to an idle GPU."""
    laps = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        laps.append((time.perf_counter() - begin) / calls * 1e6)
    return statistics.median(laps)


def replayed_microseconds(run: Callable[[], object]) -> float:
    """The median time of a call among many in a CUDA graph, which leaves the host out."""
    run()
    calls = max(1, min(MOST_CALLS_IN_REPLAY, int(REPLAY_MICROSECONDS / _event_microseconds(run))))
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        for _ in range(calls):
            run()
    return statistics.median(_event_microseconds(recording.replay) for _ in range(REPEATS)) / calls


def _event_microseconds(run: Callable[[], object]) -> float:
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # Keeps the GPU busy while the host launches the one that counts.
    begin.record()
    run()
    end.record()
    end.synchronize()
    return 1000 * begin.elapsed_time(end)


def peak_bytes(run: Callable[[], object]) -> int:
    """Of the GPU's memory, beyond what is in use before."""
    # What is freed during the run would be taken off the peak: garbage, and what autograd's own thread still holds.
    with torch.autograd.set_multithreading_enabled(False):
        run()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
    return torch.cuda.max_memory_allocated() - before


def geometric_step(edge_index: Tensor, heads: int, d: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The attention of PyTorch Geometric's TransformerConv, without its linear layers."""
    from torch_geometric.nn import TransformerConv

    conv = TransformerConv(1, d, heads)
    return lambda q, k, v: conv.propagate(edge_index, query=q, key=k, value=v, edge_attr=None)


def random_operands(nodes: int, heads: int, d: int) -> tuple[list[Tensor], Tensor]:
    """q, k and v, and a gradient for the result."""
    *operands, out_gradient = (torch.randn(nodes, heads, d, device="cuda", dtype=torch.float16) for _ in range(4))
    return [operand.requires_grad_() for operand in operands], out_gradient


def both_passes(attention: Callable[..., Tensor], operands: Sequence[Tensor], out_gradient: Tensor) -> list[Tensor]:
    out = attention(*operands)
    return [out.detach(), *torch.autograd.grad(out, operands, out_gradient.to(out.dtype))]


def in_float32(operands: Iterable[Tensor]) -> list[Tensor]:
    """For a reference. PyTorch Geometric sums in the operands' dtype, which loses a long row in float16."""
    return [operand.detach().float().requires_grad_() for operand in operands]


def require_agreement(subject: str, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for name, ours, theirs in zip(("result", "dq", "dk", "dv"), found, expected, strict=False):
        error = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        if not error < 5e-3:
            raise SystemExit(f"{subject}: the {name} differs from the peer's by {error:.2g}")


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
