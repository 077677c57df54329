"""Times Llama-3-8B at 2:4 beside the same pruned model in plain PyTorch, in bf16 and on random weights.

It generates from one token until the context is full, and it reads a long prompt for its last logits. Both sides run
the serving loop below, with q, k and v as one product, and gate and up as another. An error is the relative distance of
the last logits from those of transformers' own code, which rounds to bf16 too. It holds three copies of the model, and
so needs about 50 GB on the GPU.

    python examples/llama_speed.py [--tune TRIALS]
"""

import gc
from pathlib import Path
from typing import Any

import torch
import transformers
from side_by_side import Outcome, Run, SharedInput, Table, Treatment, new_parser, relative_error, sparse_twin
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import rotate_half

import nmgen

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
ERROR_LIMIT = 0.2  # Rounding grows to several percent through 32 random blocks. Unrelated logits give 1.4.
UNSEEN = -1e4  # Added to the scores of places that are still empty.


class DenseMlp(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_up = SharedInput(mlp.gate_proj, mlp.up_proj)
        self.down = mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x)
        return self.down(silu(gate) * up)


class Block(nn.Module):
    """Made of the parts of transformers' block. It leaves its last sum to the next, which fuses it with a norm."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.head_dim = attention.head_dim
        self.attention_norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.qkv = SharedInput(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = attention.o_proj
        self.mlp = mlp if isinstance(mlp.gate_proj, nmgen.SparseLinear) else DenseMlp(mlp)

    def forward(
        self,
        x: Tensor,
        residual: Tensor,
        places: Tensor,
        rotation: tuple[Tensor, Tensor],
        cache: tuple[Tensor, Tensor],
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        residual = residual + x
        projected = self.qkv(self.attention_norm(residual))
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in projected)
        cos, sin = rotation
        q, k = (part * cos + rotate_half(part) * sin for part in (q, k))
        keys, values = cache
        keys[:, :, places] = k
        values[:, :, places] = v
        if mask is None:
            attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
        else:
            # The heads that share a key become the rows of one, so that the cache is read once. With so few rows, two
            # products take less time than PyTorch's fused attention.
            grouped = q.reshape(*keys.shape[:2], -1, self.head_dim)
            attended = (grouped @ keys.mT * self.head_dim**-0.5 + mask).softmax(-1) @ values
        residual = residual + self.out(attended.reshape(*x.shape[:2], -1))
        return self.mlp(self.mlp_norm(residual)), residual


class Head(nn.Module):
    """Gives the logits that follow each sequence, and the likeliest token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.norm, self.linear = model.model.norm, model.lm_head

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.linear(self.norm(x[:, -1] + residual[:, -1]))
        return logits, logits.argmax(-1, keepdim=True)


class Sequences:
    """A batch of random tokens, its cache of keys and values, and the two ways to fill that."""

    def __init__(self, model: Any, blocks: list[Block], head: Head, tokens: Tensor) -> None:
        self.tokens = tokens.clone()
        self._model, self._blocks, self._head = model, blocks, head
        config, like = model.config, model.lm_head.weight
        batch, length = tokens.shape
        self._places = torch.arange(length, device=tokens.device)
        self._rotations = [table[0] for table in model.model.rotary_emb(like, self._places[None])]
        shape = (batch, config.num_key_value_heads, length, config.head_dim)
        self._caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in blocks]

    def prompt(self, treatment: Treatment) -> Run:
        return treatment.capture(lambda: self._predict(self.tokens, self._places, None)[0])

    def generation(self, treatment: Treatment) -> Run:
        """Each step attends to the whole cache under a mask, so it costs as much as the last one."""
        length = self.tokens.shape[1]
        masks = self._model.lm_head.weight.new_full((length, length), UNSEEN).triu(1)
        place = self._places.new_zeros(1)
        token = self.tokens[:, :1].clone()

        def step() -> Tensor:
            self.tokens.index_copy_(1, place, token)
            logits, likeliest = self._predict(token, place, masks[place])
            token.copy_(likeliest)
            place.add_(1).remainder_(length)
            return logits

        def generate() -> Tensor:
            place.zero_()
            for _ in range(length):
                logits = next_token()
            return logits

        next_token = treatment.capture(step)
        return generate

    def _predict(self, tokens: Tensor, places: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self._model.model.embed_tokens(tokens)
        residual = torch.zeros_like(x)
        rotation = tuple(table[places] for table in self._rotations)
        for block, cache in zip(self._blocks, self._caches, strict=True):
            x, residual = block(x, residual, places, rotation, cache, mask)
        return self._head(x, residual)


class Contest:
    def __init__(self, dense: Any, sparse: Any, treatment: Treatment) -> None:
        self._dense, self._treatment = dense, treatment
        self._sides = [(model, list(map(Block, model.model.layers)), Head(model)) for model in (dense, sparse)]
        for _, blocks, head in self._sides:
            treatment.compile([*blocks, head])

    def generation(self, batch: int, length: int) -> list[Outcome]:
        """The time of one step, in which each sequence gains a token."""
        both = self._sequences(batch, length)
        timed = self._treatment.time([own.generation(self._treatment) for own in both], laps=1, calls=1)
        return [Outcome(t / length, self._error(logits, own)) for own, (t, logits) in zip(both, timed, strict=True)]

    def prompt(self, length: int) -> list[Outcome]:
        both = self._sequences(1, length)
        timed = self._treatment.time([own.prompt(self._treatment) for own in both], laps=5, calls=2)
        return [Outcome(t, self._error(logits, own)) for own, (t, logits) in zip(both, timed, strict=True)]

    def _sequences(self, batch: int, length: int) -> list[Sequences]:
        tokens = torch.randint(self._dense.config.vocab_size, (batch, length), device=self._treatment.device)
        return [Sequences(*side, tokens) for side in self._sides]

    def _error(self, logits: Tensor, sequences: Sequences) -> float:
        return relative_error(logits, self._dense(sequences.tokens, use_cache=False, logits_to_keep=1).logits[:, 0])


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--config", type=Path, help="the config.json of another Llama")
    parser.add_argument("--quant", nargs="+", default=["none", "w4a16"])
    parser.add_argument("--batch", nargs="*", type=int, default=[1, 16], help="the sequences that generate together")
    parser.add_argument("--context", type=int, default=512, help="the tokens that each generates")
    parser.add_argument("--prompt", nargs="*", type=int, default=[4096], help="the tokens of a prompt")
    parser.add_argument("--tune", type=int, metavar="TRIALS", help="first tune nmgen's layers")
    options = parser.parse_args(arguments)

    treatment = Treatment(options)
    config_class = transformers.LlamaConfig
    config = config_class.from_json_file(options.config) if options.config else config_class(**LLAMA_3_8B)
    with treatment.device:
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"A Llama of {dense.num_parameters():,} random weights. {treatment}.")

    table = Table("PyTorch")
    notes = []
    for quant in options.quant:
        name = f"2:4 {'bf16' if quant == 'none' else quant}"
        sparse, conversion = sparse_twin(dense, prune="2:4", quant=quant)
        notes.append(f"{name}: {conversion}")
        if options.tune:
            nmgen.tune(sparse, options.batch + options.prompt, trials=options.tune)
        contest = Contest(dense, sparse, treatment)
        for batch in options.batch:
            theirs, ours = contest.generation(batch, options.context)
            table.add(f"{name}, a step at batch {batch}, context {options.context}", theirs, ours, ERROR_LIMIT)
            rates = f"{batch / ours.seconds:,.0f} tokens a second, and PyTorch {batch / theirs.seconds:,.0f}"
            notes.append(f"{name}: at batch {batch}, nmgen generates {rates}.")
        for length in options.prompt:
            table.add(f"{name}, a prompt of {length} tokens", *contest.prompt(length), ERROR_LIMIT)
        del sparse, contest
        gc.collect()  # Makes room for the next: a compiled block refers to itself.
    print("", *notes, sep="\n")
    table.require_right()


if __name__ == "__main__":
    main()
