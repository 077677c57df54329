"""Times attention over two masks in fp16, beside compiled FlexAttention. Both are replayed from CUDA graphs.

Both read the same operands, in FlexAttention's layout, and have their masks prepared beforehand. Memory is the peak of
both passes beyond the operands and the mask. Quantised times include making the codes.

python benchmarks/attention_masks.py [--autotune] [--forward]
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import attention_common as common
import nmgen


class Work(NamedTuple):
    name: str
    make_mask: Callable[[str], BlockMask]
    heads: int
    d: int


def window_mask(device: str) -> BlockMask:
    """A causal window of 1024 over 8192 tokens."""
    return create_block_mask(lambda b, h, query, key: (key <= query) & (query - key < 1024), 1, 1, 8192, 8192, device)


def video_mask(device: str) -> BlockMask:
    """8×8×4 tiles of 128 tokens, each of which sees the nearest 3×3×3. All its blocks are full."""
    sides = torch.tensor([8, 8, 4], device=device)
    places = torch.cartesian_prod(*(torch.arange(int(side), device=device) for side in sides))
    centres = places.clamp(min=1).minimum(sides - 2)
    sees = ((centres[:, None] - places).abs() <= 1).all(-1)[None, None]
    counts, ids = sees.sum(-1, dtype=torch.int32), sees.int().argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), torch.zeros_like(ids), counts, ids)


WORK = [Work("window", window_mask, 16, 64), Work("window", window_mask, 8, 128), Work("video", video_mask, 24, 128)]


def heads_first(q: Tensor, k: Tensor, v: Tensor, mask: nmgen.AttentionMask, quantised: bool = False) -> Tensor:
    out = nmgen.sparse_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, quantised=quantised)
    return out.transpose(1, 2)


def compare(work: Work, mode: str | None, trains: bool) -> None:
    block_mask = work.make_mask("cuda")
    mask = nmgen.AttentionMask.from_block_mask(block_mask)
    shape = (1, work.heads, mask.shape[2], work.d)
    *operands, out_gradient = (torch.randn(shape, device="cuda", dtype=torch.float16) for _ in range(4))
    ours = functools.partial(heads_first, mask=mask)
    theirs = functools.partial(torch.compile(flex_attention, dynamic=False, mode=mode), block_mask=block_mask)
    subject = f"{work.name}, {work.heads} × {work.d}"

    def report(name: str, runs: list[Callable[[], object]], note: str) -> None:
        time, peer_time = map(common.replayed_microseconds, runs)
        common.print_row(subject, name, f"{time:.0f}", f"{peer_time:.0f}", f"{peer_time / time:.2f}×", note)

    forward = [functools.partial(attention, *operands) for attention in (ours, theirs)]
    common.require_agreement(subject, *([run()] for run in forward))
    report("forward", forward, mask.plan(work.d, torch.float16).tiling)

    quantised = functools.partial(ours, *operands, quantised=True)
    cosine = torch.cosine_similarity(quantised().flatten().float(), forward[0]().flatten().float(), 0)
    report("quantised, against nmgen's 16 bits", [quantised, forward[0]], f"cosine {cosine:.5f}")

    if trains:
        leaves = [operand.requires_grad_() for operand in operands]
        both = [functools.partial(common.both_passes, attention, leaves, out_gradient) for attention in (ours, theirs)]
        common.require_agreement(subject, *(run() for run in both))
        report("both passes", both, "{:.2f} GB against {:.2f}".format(*(common.peak_bytes(run) / 1e9 for run in both)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--autotune", action="store_true", help="let FlexAttention tune its kernels, which takes minutes"
    )
    parser.add_argument("--forward", action="store_true", help="leave out training, which compiles for longer")
    options = parser.parse_args()
    common.start()
    common.print_header("Attention over masks, µs", "mask", "pass", "nmgen", "peer", "speed-up", "")
    for work in WORK:
        compare(work, "max-autotune-no-cudagraphs" if options.autotune else None, not options.forward)


if __name__ == "__main__":
    main()
