"""Times a causal sliding-window mask in fp16, beside compiled FlexAttention. Both are replayed from a CUDA graph.

Each has operands in its own layout, and its mask prepared beforehand.

python benchmarks/attention_window.py [--backward]
"""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attention_common as common
import nmgen

TOKENS, WINDOW = 8192, 1024
SHAPES = [(16, 64), (8, 128)]


def is_in_window(query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (query - key < WINDOW)


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.detach().transpose(0, 1).contiguous()[None]


def measure(
    attention: Callable[..., Tensor], operands: list[Tensor], out_gradient: Tensor, backward: bool
) -> tuple[list[Tensor], list[float]]:
    """The result and any gradients, and the time of each pass."""
    with torch.no_grad():
        results = [attention(*operands)]
        times = [common.replayed_microseconds(lambda: attention(*operands))]
    if backward:  # A compiled backward pass may run only once for each forward one, so they are timed together.
        results = common.both_passes(attention, operands, out_gradient)
        times.append(common.replayed_microseconds(lambda: common.both_passes(attention, operands, out_gradient)))
    return results, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backward", action="store_true", help="also time both passes, which compiles for longer")
    backward = parser.parse_args().backward
    common.start()

    tokens = torch.arange(TOKENS, device="cuda")
    graph = nmgen.Graph.from_edge_index(is_in_window(tokens[:, None], tokens).nonzero().t().flip(0), TOKENS)
    ours = functools.partial(nmgen.sparse_attention, graph=graph)
    mask = create_block_mask(lambda batch, head, query, key: is_in_window(query, key), 1, 1, TOKENS, TOKENS, "cuda")
    theirs = functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)

    title = f"{TOKENS} tokens, a window of {WINDOW}, {graph.edges:,} edges, µs"
    common.print_header(title, "heads × d", "pass", "family", "nmgen", "FlexAttention", "speed-up")
    for heads, d in SHAPES:
        operands, out_gradient = common.random_operands(TOKENS, heads, d)
        found, our_times = measure(ours, operands, out_gradient, backward)
        peer_operands = [heads_first(operand).requires_grad_() for operand in operands]
        expected, their_times = measure(theirs, peer_operands, heads_first(out_gradient), backward)
        common.require_agreement(f"{heads} × {d}", [heads_first(result) for result in found], expected)
        family = graph.plan(heads, d, torch.float16).family
        for name, time, peer_time in zip(("forward", "both"), our_times, their_times, strict=False):
            cells = f"{time:.0f}", f"{peer_time:.0f}", f"{peer_time / time:.2f}×"
            common.print_row(f"{heads} × {d}", name, family, *cells)


if __name__ == "__main__":
    main()
