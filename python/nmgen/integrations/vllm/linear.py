"""The method that vLLM calls for each linear layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from ..._core import Error
from .experts import NmgenExpertsMethod
from .products import Product, products_of
from .tracing import Copy, Piece, Source


def method_for(layer: nn.Module, config: Any) -> Any:
    if isinstance(layer, Attention):
        return BaseKVCacheMethod(config)  # It loads any scales that the checkpoint has for an fp8 cache.
    if isinstance(layer, RoutedExperts):
        return NmgenExpertsMethod(layer.moe_config)
    if not isinstance(layer, LinearBase):
        return None
    # Latent attention reads this layer's weight itself, and needs a dense copy in any case.
    return UnquantizedLinearMethod() if layer.prefix.endswith(".kv_b_proj") else NmgenLinearMethod()


class NmgenLinearMethod(LinearMethodBase):
    """A layer starts on the meta device. The loader then converts it, or gives it back to vLLM."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.activation = "none"
        # The weights are no parameters or buffers, so vLLM neither takes them for dense ones nor keeps a copy.
        self.products: list[Product] = []

    @property
    def is_gated(self) -> bool:
        return any(product.kind and product.kind.gated for product in self.products)

    @property
    def own_tensors(self) -> set[str]:
        """Those of the checkpoint that vLLM has no other use for."""
        return {piece.tensor for piece in self.pieces}

    def create_weights(self, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._device = torch.get_default_device()
        self._create_dense = partial(UnquantizedLinearMethod().create_weights, layer, *args, **kwargs)
        with torch.device("meta"):
            self._create_dense()
        self._dtype = layer.get_parameter("weight").dtype

    def read(self, source: Source) -> list[Product]:
        """On the host, from any thread."""
        weights = {name: source.read(name, self._dtype) for name in {piece.tensor for piece in self.pieces}}
        return products_of(self.pieces, weights, self.activation)

    def hold(self, layer: Any, products: list[Product]) -> None:
        self.products = [product.to(self._device) for product in products]
        del layer.weight, self._create_dense
        layer.weight_packed = self.products[0].weight  # LoRA looks here for the layer's device.

    def give_back(self, layer: Any, copies: list[Copy]) -> None:
        attributes = vars(layer.weight)  # The model may have set its own, such as how the weight is loaded.
        with self._device:
            self._create_dense()
        vars(layer.weight).update(attributes)
        layer.weight.data.zero_()  # No copy fills its padding.
        for target, source in copies:
            layer.weight.data.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(source)
        layer.quant_method = UnquantizedLinearMethod()

    def overwrite(self, products: list[Product]) -> None:
        """In place, since CUDA graphs hold the addresses."""
        if [product.structure() for product in products] != [product.structure() for product in self.products]:
            raise Error(f"{self.pieces[0].tensor} has another shape, pattern or quant than before; restart the server")
        for old, new in zip(self.products, products, strict=True):
            old.weight.copy_(new.weight)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.products:
            raise Error(f"nmgen reads the checkpoint itself, so it cannot fill {layer.prefix}; leave out --load-format")

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(self.products) == 1:
            return self.products[0](x, bias)
        y = torch.cat([product(x) for product in self.products], -1)
        return y if bias is None else y + bias
