"""Times attention on square graphs in fp16, beside PyTorch Geometric's, and the time to prepare each graph.

PyTorch Geometric gets edges sorted by target, and is replayed from a CUDA graph as nmgen is, so that its many launches
cost the host nothing. The speed-up is over that time. Its eager time, which is what most users see, is also shown.

python benchmarks/attention_graphs.py GRAPH.mtx[.gz] ...
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import attention_common as common
import nmgen

SHAPES = [(1, 128), (8, 16), (4, 64)]


class Subject:
    def __init__(self, path: Path) -> None:
        matrix = common.read_graph(path)
        self.name = common.name_of(path)
        self.csr = [torch.from_numpy(ids).to("cuda", torch.int32) for ids in (matrix.indptr, matrix.indices)]
        self.graph = nmgen.Graph.from_csr(*self.csr)
        self.edge_index = torch.stack([self.csr[1], torch.repeat_interleave(self.csr[0].diff())]).long()


def time_passes(attention: Callable[..., Tensor], operands: list[Tensor], out_gradient: Tensor) -> tuple[float, float]:
    with torch.no_grad():
        forward = common.replayed_microseconds(lambda: attention(*operands))
    out = attention(*operands)
    backward = common.replayed_microseconds(lambda: torch.autograd.grad(out, operands, out_gradient, retain_graph=True))
    return forward, backward


def compare(subject: Subject, heads: int, d: int) -> list[float]:
    """Prints a row, and returns its ratios."""
    ours = functools.partial(nmgen.sparse_attention, graph=subject.graph)
    theirs = common.geometric_step(subject.edge_index, heads, d)
    operands, out_gradient = common.random_operands(subject.graph.rows, heads, d)
    expected = common.both_passes(theirs, common.in_float32(operands), out_gradient)
    common.require_agreement(subject.name, common.both_passes(ours, operands, out_gradient), expected)

    forward, backward = time_passes(ours, operands, out_gradient)
    peer_forward, peer_backward = time_passes(theirs, operands, out_gradient)
    with torch.no_grad():
        eager = common.wall_microseconds(lambda: theirs(*operands), calls=2)
    ratios = [peer_forward / forward, eager / forward, backward / forward, peer_backward / backward]
    times = (forward, peer_forward, eager, backward, peer_backward)
    family = subject.graph.plan(heads, d, torch.float16).family
    common.print_row(subject.name, family, *(f"{time:.1f}" for time in times), *(f"{ratio:.1f}×" for ratio in ratios))
    return ratios


@torch.no_grad()
def print_preparation(subject: Subject) -> None:
    operands, _ = common.random_operands(subject.graph.rows, *SHAPES[0])
    warm = common.wall_microseconds(lambda: nmgen.sparse_attention(*operands, subject.graph))
    first = common.wall_microseconds(lambda: nmgen.sparse_attention(*operands, nmgen.Graph.from_csr(*subject.csr)))
    common.print_row(subject.name, f"{subject.graph.edges:,}", f"{first:.0f}", f"{warm:.0f}", f"{first - warm:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="+", type=Path)
    paths = parser.parse_args().graphs
    common.start()
    subjects = [Subject(path) for path in paths]

    times = ("forward", "PyG", "PyG eager", "backward", "PyG backward")
    ratios = ("speed-up", "over eager", "backward ÷ forward", "backward speed-up")
    for heads, d in SHAPES:
        common.print_header(f"heads={heads}, d={d}, µs", "graph", "family", *times, *ratios)
        rows = [compare(subject, heads, d) for subject in subjects]
        means = (f"{statistics.geometric_mean(column):.1f}×" for column in zip(*rows, strict=True))
        common.print_row("geometric mean", "", *[""] * len(times), *means)

    title = "Preparing the forward pass from a CSR on the GPU, wall clock, µs"
    common.print_header(title, "graph", "edges", "Graph and first call", "warm call", "preparation")
    for subject in subjects:
        print_preparation(subject)


if __name__ == "__main__":
    main()
