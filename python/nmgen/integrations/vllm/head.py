"""The output head, if its checkpoint has packed it or the user asks for a quant.

Models tie their heads in several ways, and many give them no quantisation config. So a head is built as vLLM likes,
and gets its method from the loader.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from ..._core import Error, is_language_head
from ..._linear.packing import compress
from .linear import NmgenLinearMethod
from .products import Product, products_of
from .tracing import CopyRecorder, Piece, Source

logger = logging.getLogger("vllm.nmgen")


def head_of(model: nn.Module) -> Any:
    """The module whose weight gives the logits. It may be the embedding. None on a pipeline's earlier stages."""
    modules = dict(model.named_modules(remove_duplicate=False))
    tables = {name: module for name, module in modules.items() if isinstance(module, VocabParallelEmbedding)}
    found = {table for name, table in tables.items() if isinstance(table, ParallelLMHead) or is_language_head(name)}
    if not any(map(is_language_head, modules)) and LogitsProcessor in map(type, modules.values()):
        found = found or {table for name, table in tables.items() if name.endswith(".embed_tokens")}
    if len(found) > 1:
        raise Error(f"{type(model).__name__} has several output heads, and nmgen quantises only one")
    return found.pop() if found else None


class HeadMethod(NmgenLinearMethod):
    """Make it before the model loads its weights, and `take` the layer after."""

    def __init__(self, model: nn.Module, layer: Any, tensor: str, quant: str | None) -> None:
        """`tensor` is the checkpoint's, which is packed unless there is a quant."""
        super().__init__()
        self._layer, self._quant, self._dense_method = layer, quant, layer.quant_method
        weight, words = layer.weight, layer.shard_indices
        self._device, self._dtype = weight.device, weight.dtype
        self.pieces = [Piece(tensor, (words.org_vocab_start_index, words.org_vocab_end_index), (0, weight.shape[1]))]
        self._rows = words.org_vocab_end_index - words.org_vocab_start_index
        self._padding = len(weight) - self._rows
        if self._rows == 0 or layer.num_added_embeddings:
            raise Error("nmgen cannot quantise a head with added words, or with no words on one of its GPUs")
        holders = [module for module in model.modules() if module._parameters.get("weight") is weight]
        self.is_tied = not all(isinstance(holder, ParallelLMHead) for holder in holders)
        if not self.is_tied:
            layer.weight = nn.Parameter(weight.to("meta"), requires_grad=False)
            vars(layer.weight).update(vars(weight))

    @property
    def own_tensors(self) -> set[str]:
        return {name for name in super().own_tensors if is_language_head(name.removesuffix(".weight"))}

    def tensors(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        """For the model to load. Given a tied head's own tensor, it might take that for the embedding."""
        return source.tensors(without=self.own_tensors) if self.is_tied else source.tensors(traced=self.own_tensors)

    def take(self, recorder: CopyRecorder, source: Source) -> None:
        layer, ((tensor, _, (_, k)),) = self._layer, self.pieces
        del self._layer  # A cycle would keep a deleted model on the GPU.
        if not self.is_tied:
            if source.pieces_in(recorder.copies_to(layer.weight), torch.Size((self._rows, k))) != self.pieces:
                raise Error(f"vLLM does not take {tensor} for the head as it is, so nmgen cannot run it")
            del layer.weight
            layer.weight = torch.empty(0, k, dtype=self._dtype, device=self._device)  # LoRA looks here for both.
        self.products = [product.to(self._device) for product in self.read(source)]
        layer.quant_method = self
        with self._device:
            record_metadata_for_reloading(layer)  # Reloading would otherwise bring back the dense weight.

    def read(self, source: Source) -> list[Product]:
        (piece,) = self.pieces
        weight = source.read(piece.tensor, self._dtype)
        if isinstance(weight, Tensor) and self._quant:
            weight, _, loss = compress(weight[slice(*piece.rows)], piece.tensor, pattern="dense", quant=self._quant)
            logger.info("nmgen quantised the output head to %s, for a loss of %.2f%%.", self._quant, 100 * loss)
            piece = piece._replace(rows=(0, self._rows))
        (product,) = products_of([piece], {piece.tensor: weight}, "none")
        return [replace(product, y_padding=(0, self._padding))]

    def embedding(self, layer: nn.Module, tokens: Tensor) -> Any:
        return self._dense_method.embedding(layer, tokens)
