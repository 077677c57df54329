"""Causal attention over a paged cache, a request at a time."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

LONGEST_SEQUENCE = 64


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):  # It is abstract in the base.
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(AttentionImpl):
    def __init__(self, heads, head_size, scale, kv_heads, slopes, window, cache_dtype, cap, kind, *args, **kwargs):
        if slopes or (window and window < LONGEST_SEQUENCE) or cap or kind != "decoder" or cache_dtype != "auto":
            raise NotImplementedError("plain_cpu has only causal attention over the whole of an unquantised cache")
        self.num_heads, self.head_size, self.scale = heads, head_size, scale

    def forward(self, layer, query, key, value, cache, batch, output, **kwargs):
        """The cache is [block, head, token, key and value]. vLLM's warm-up passes no batch."""
        if batch is None:
            return output.zero_()
        tokens, block_size = batch.num_actual_tokens, cache.shape[2]
        slots = batch.slot_mapping[:tokens]
        cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)[:tokens]
        spans = pairwise(batch.query_start_loc.tolist())
        for (start, stop), length, blocks in zip(
            spans, batch.seq_lens.tolist(), batch.block_table_tensor, strict=False
        ):
            places = torch.arange(length)
            k, v = cache[blocks[places // block_size], :, places % block_size].transpose(0, 1).chunk(2, -1)
            q = query[start:stop].transpose(0, 1)
            seen = places <= places[length - (stop - start) :, None]
            attended = scaled_dot_product_attention(q, k, v, seen, scale=self.scale, enable_gqa=True)
            output[start:stop] = attended.transpose(0, 1)
        return output


class Backend(CPUAttentionBackend):
    forward_includes_kv_cache_update = True
    get_builder_cls = staticmethod(lambda: Builder)
    get_impl_cls = staticmethod(lambda: Attention)
