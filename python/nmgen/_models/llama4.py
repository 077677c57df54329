"""Llama 4 is outside transformers' experts interface: it weights the input, and gives each expert all tokens."""

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class Llama4Moe(Llama4TextMoe):  # type: ignore[misc]
    """Gives each token to its one expert."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.max(-1, keepdim=True)
        return self.shared_expert(x) + self.experts(x * weights, ids, torch.ones_like(weights)), logits
