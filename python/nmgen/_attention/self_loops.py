"""GAT's self-loops, for what needs them listed. The kernels do not, and count them after all other edges."""

import torch
from torch import Tensor

from .conv import widened
from .host import sum_at


def with_self_loops(edge_index: Tensor, loops: int) -> tuple[Tensor, Tensor]:
    """The edges as the kernels count them, and the places of those that no loop replaces."""
    nodes = torch.arange(loops, dtype=edge_index.dtype, device=edge_index.device)
    is_kept = torch.cat([edge_index[0] != edge_index[1], torch.ones_like(nodes, dtype=torch.bool)])
    return torch.cat([edge_index, nodes.expand(2, loops)], 1), is_kept.nonzero().squeeze(1)


def reduced_at_targets(edge_attr: Tensor, edge_index: Tensor, loops: int, reduction: str) -> Tensor:
    """For each node with a loop, a reduction of the [edges, edge_dim] that come to it from others."""
    targets = edge_index[1].long().clamp(max=loops).masked_fill(edge_index[0] == edge_index[1], loops)
    if reduction in ("min", "max", "mul"):
        empty = edge_attr.new_full((loops + 1, edge_attr.shape[1]), int(reduction == "mul"))
        places = targets[:, None].expand_as(edge_attr)
        name = "prod" if reduction == "mul" else f"a{reduction}"
        # The last row is dropped, but a NaN or an overflow there would still reach its edges' gradients.
        terms = edge_attr.masked_fill(places == loops, 1)
        return empty.scatter_reduce(0, places, terms, name, include_self=False)[:loops]
    terms = widened(torch.cat([edge_attr, torch.ones_like(edge_attr[:, :1])], 1))  # The last column counts.
    if terms.is_cuda:  # There, only this adds in a fixed order.
        sums = terms.new_zeros(loops + 1, terms.shape[1]).index_put([targets], terms, accumulate=True)[:loops]
    else:
        sums = sum_at(targets, terms, loops + 1)[:loops]
    reduced = sums[:, :-1] / sums[:, -1:].clamp(min=1) if reduction == "mean" else sums[:, :-1]
    return reduced.to(edge_attr.dtype)
