"""Shows attention's memory on a random graph of 100 million edges, at two widths: it does not grow with edges × d.

Each figure is the peak of a step, less the ids, q, k, v, the result and the gradients. It includes the Graph.
"""

import torch
from torch import Tensor

import attention_common as common
import nmgen

NODES, EDGES = 2_000_000, 100_000_000
HEADS, WIDTHS = 1, (16, 128)
CHECKED_ROWS = 1000


class Peak:
    """Of PyTorch's allocator, from which nmgen takes all its memory, above what is there now."""

    def __init__(self) -> None:
        self._base = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def take(self, *operands: Tensor) -> int:
        """The peak since the last time, less operands that were made since the start."""
        peak = torch.cuda.max_memory_allocated() - self._base - sum(operand.nbytes for operand in operands)
        torch.cuda.reset_peak_memory_stats()
        return peak


def measure(edge_index: Tensor, d: int) -> None:
    operands, out_gradient = common.random_operands(NODES, HEADS, d)
    out_gradient[CHECKED_ROWS:] = 0  # PyTorch Geometric then needs only these rows' edges to check every gradient.

    peak = Peak()
    graph = nmgen.Graph.from_edge_index(edge_index, NODES)
    making = peak.take()
    out = nmgen.sparse_attention(*operands, graph)
    forward = peak.take(out)
    gradients = torch.autograd.grad(out, operands, out_gradient)
    backward = peak.take(out, *gradients)

    peer = common.geometric_step(edge_index[:, edge_index[1] < CHECKED_ROWS].long(), HEADS, d)
    peer_out, *peer_gradients = common.both_passes(peer, common.in_float32(operands), out_gradient)
    found = [out.detach()[:CHECKED_ROWS], *gradients]
    common.require_agreement(f"d={d}", found, [peer_out[:CHECKED_ROWS], *peer_gradients])
    sizes = making, forward, backward, EDGES * HEADS * d * out.itemsize
    common.print_row(d, *(f"{size / 1e6:,.0f}" for size in sizes))


def main() -> None:
    common.start()
    edge_index = torch.randint(NODES, (2, EDGES), device="cuda", dtype=torch.int32)
    title = f"Peak memory beyond the operands: {NODES:,} nodes, {EDGES:,} edges, heads={HEADS}, fp16, MB"
    common.print_header(title, "d", "making the Graph", "forward", "backward", "one tensor of edges × d")
    for d in WIDTHS:
        measure(edge_index, d)


if __name__ == "__main__":
    main()
