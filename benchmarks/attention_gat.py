"""Times a whole GATConv and GATv2Conv, forward and backward under bf16 autocast, beside PyTorch Geometric's.

A layer has 128 inputs and 8 heads of 16, and forms the gradients of its input and parameters. Both sides are compiled,
and replayed from CUDA graphs. PyTorch Geometric's step that adds self-loops waits for the GPU, so it gets its edges
with the loops already there, sorted by target. nmgen adds them itself. Each side's eager time is shown too, and the
speed-up compares the better time of each. With --edge-dim, both get those edges, and features with a gradient for each.

python benchmarks/attention_gat.py GRAPH.mtx[.gz] ... [--layer LAYER] [--edge-dim N]
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch_geometric
from torch import Tensor, nn

import attention_common as common
import nmgen

INPUTS, HEADS, HEAD_DIM = 128, 8, 16

Step = Callable[[], list[Tensor]]


def step_of(
    layer: nn.Module, inputs: list[Tensor], edges: Tensor | nmgen.Graph, out_gradient: Tensor, *, is_mixed: bool
) -> Step:
    x, *edge_attr = inputs

    def step() -> list[Tensor]:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            out = layer(x, edges, *edge_attr)
        return [out.detach(), *torch.autograd.grad(out, [*inputs, *layer.parameters()], out_gradient)]

    return step


def largest_error(steps: list[Step], expected: list[Tensor]) -> float:
    """Python's `max` would skip a NaN."""
    pairs = (pair for step in steps for pair in zip(step(), expected, strict=True))
    return float(torch.stack([(own - wanted).norm() / wanted.norm() for own, wanted in pairs]).max())


def compare(name: str, path: Path, edge_dim: int | None, device: str) -> float:
    """Prints a row, and returns its speed-up."""
    matrix = common.read_graph(path).tocoo()
    nodes, edge_index = matrix.shape[0], torch.stack([torch.from_numpy(matrix.col), torch.from_numpy(matrix.row)])
    edge_index = edge_index.to(device, torch.int64)
    looped, _ = torch_geometric.utils.add_remaining_self_loops(edge_index, num_nodes=nodes)
    looped = torch_geometric.utils.sort_edge_index(looped, num_nodes=nodes, sort_by_row=False)
    graph = nmgen.Graph.from_edge_index(looped if edge_dim else edge_index, nodes)

    sizes = INPUTS, HEAD_DIM, HEADS
    theirs = getattr(torch_geometric.nn, name)(*sizes, add_self_loops=False, edge_dim=edge_dim).to(device)
    ours = getattr(nmgen, name)(*sizes, add_self_loops=not edge_dim, edge_dim=edge_dim).to(device)
    ours.load_state_dict(theirs.state_dict())
    shapes = [(nodes, INPUTS), (looped.shape[1], edge_dim)] if edge_dim else [(nodes, INPUTS)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    out_gradient = torch.randn(nodes, HEADS * HEAD_DIM, device=device)
    expected = step_of(theirs, inputs, looped, out_gradient, is_mixed=False)()

    times, memory, errors = [], [], []
    for layer, edges in ((ours, graph), (theirs, looped)):
        torch.compiler.reset()
        forms = (torch.compile(layer, fullgraph=True, dynamic=False), layer)
        steps = [step_of(form, inputs, edges, out_gradient, is_mixed=True) for form in forms]
        errors.append(largest_error(steps, expected))
        times += map(common.replayed_microseconds, steps)
        memory.append(min(map(common.peak_bytes, steps)) / 1e6)
    if not errors[0] < max(2 * errors[1], 3e-2):
        raise SystemExit(f"{path}: the error of {name} is {errors[0]:.2g}, and the peer's {errors[1]:.2g}")

    speed_up = min(times[2:]) / min(times[:2])
    cells = (*(f"{number:.0f}" for number in (*times, *memory)), *(f"{error:.1e}" for error in errors))
    common.print_row(common.name_of(path), *cells, f"{speed_up:.1f}×")
    return speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="+", type=Path)
    parser.add_argument("--layer", choices=["GATConv", "GATv2Conv"], help="by default both")
    parser.add_argument("--edge-dim", type=int, metavar="N", help="the features of each edge")
    options = parser.parse_args()
    common.start()
    columns = ("nmgen", "eager", "PyG", "PyG eager", "MB", "PyG MB", "error", "PyG error")
    for name in [options.layer] if options.layer else ["GATConv", "GATv2Conv"]:
        common.print_header(f"{name}, µs", "graph", *columns, "speed-up")
        mean = statistics.geometric_mean([compare(name, path, options.edge_dim, "cuda") for path in options.graphs])
        common.print_row("geometric mean", *[""] * len(columns), f"{mean:.1f}×")


if __name__ == "__main__":
    main()
