"""Times Llama-3-8B inside vLLM, with nmgen's kernels and with vLLM's own, on the same checkpoints of random weights.

Each run has a process of its own. A first one fills the caches, and the median of the others counts. The checkpoints
take 36 GB in FOLDER, and are kept for next time.

    python benchmarks/vllm_speed.py FOLDER [METHOD...] [--tune TRIALS]
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

import _nmgen_command

HIDDEN, INNER, KEYS, VOCABULARY, GROUP = 4096, 14336, 1024, 128256, 128
SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "dtype": "bfloat16",
}
DEVIATION = 0.01
BATCHES, PROMPTS, PROMPT_TOKENS, STEPS, CONTEXT = (1, 16, 64), 16, 128, 64, 256
Tensors = dict[str, Tensor]


def random_weight(n: int, k: int, is_sparse: bool = False) -> Tensor:
    weight = torch.randn(n, k, device="cuda")
    if is_sparse:
        groups = weight.view(n, -1, 4)
        groups.scatter_(-1, groups.abs().argsort(-1)[..., :2], 0)
    return weight


def bf16_layer(n: int, k: int) -> Tensors:
    return {"weight": (random_weight(n, k, is_sparse=True) * DEVIATION).bfloat16()}


def gptq_layer(n: int, k: int, is_sparse: bool = False) -> Tensors:
    codes = (random_weight(n, k, is_sparse) * 2.5).round().clamp(-8, 7).int() + 8
    shifts = torch.arange(0, 32, 4, device="cuda")
    return {
        "qweight": (codes.view(n, -1, 8) << shifts).sum(-1).int().t(),
        "qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
        "scales": ((torch.rand(k // GROUP, n) + 0.5) * DEVIATION / 2.5).bfloat16(),
        "g_idx": torch.arange(k, dtype=torch.int32) // GROUP,
    }


def fp8_layer(n: int, k: int) -> Tensors:
    return {
        "weight": (random_weight(n, k) * 64).to(torch.float8_e4m3fn),
        "weight_scale": (torch.rand(n, 1) + 0.5) * DEVIATION / 64,
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True},
            "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
        }
    },
}
CHECKPOINTS: dict[str, tuple[Callable[[int, int], Tensors], dict[str, Any] | None]] = {
    "w4a16": (gptq_layer, GPTQ),
    "w8a8-fp8": (fp8_layer, FP8),
    "24-bf16": (bf16_layer, None),
    "24-w4a16": (lambda n, k: gptq_layer(n, k, is_sparse=True), GPTQ),
}
NMGEN = {"quantization": "nmgen"}
METHODS = {  # The checkpoint, and the engine's arguments.
    "marlin": ("w4a16", {"linear_backend": "marlin"}),
    "machete": ("w4a16", {"linear_backend": "machete"}),
    "humming": ("w4a16", {"quantization": "humming"}),
    "nmgen-w4a16": ("w4a16", NMGEN),
    "fp8": ("w8a8-fp8", {}),
    "nmgen-w8a8-fp8": ("w8a8-fp8", NMGEN),
    "bf16": ("24-bf16", {}),
    "nmgen-24-bf16": ("24-bf16", NMGEN),
    "nmgen-24-w4a16": ("24-w4a16", NMGEN),
}


def write_checkpoint(folder: Path, name: str, blocks: int) -> None:
    """Every block has the same values. The config comes last, and so marks a whole checkpoint."""
    torch.manual_seed(0)
    make_layer, quantisation = CHECKPOINTS[name]
    norm = torch.ones(HIDDEN, dtype=torch.bfloat16)
    block = {f"{layer}.{part}": t for layer, shape in SHAPES.items() for part, t in make_layer(*shape).items()}
    block |= {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm.clone()}
    block = {key: tensor.contiguous().cpu() for key, tensor in block.items()}
    shards = [{f"model.layers.{index}.{key}": t for key, t in block.items()} for index in range(blocks)]
    words = (random_weight(VOCABULARY, HIDDEN) * DEVIATION).bfloat16().cpu()
    shards += [{"model.embed_tokens.weight": words, "model.norm.weight": norm}, {"lm_head.weight": words}]
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for index, shard in enumerate(shards, 1):
        save_file(shard, folder / (file := f"model-{index:05}-of-{len(shards):05}.safetensors"))
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = CONFIG | {"num_hidden_layers": blocks} | ({"quantization_config": quantisation} if quantisation else {})
    (folder / "config.json").write_text(json.dumps(config))


class Run(NamedTuple):
    figures: list[float]  # A step at each batch and the prompts, in ms, and then the seconds until it was ready.
    log_probabilities: list[float]  # Of one prompt's tokens.


def run(folder: Path, options: dict[str, Any], laps: int) -> Run:
    import vllm

    start = time.perf_counter()
    llm = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=CONTEXT,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=max(BATCHES) * PROMPT_TOKENS,  # All of a batch starts to decode at once.
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        kv_cache_memory_bytes=3 * 2**30,
        gpu_memory_utilization=0.05,  # With the size of the cache given, it only has to be free.
        **options,
    )
    ready = time.perf_counter() - start

    def generate(batch: int, tokens: int, **settings: Any) -> Any:
        prompts = [{"prompt_token_ids": list(range(first, first + PROMPT_TOKENS))} for first in range(batch)]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **settings)
        return llm.generate(prompts, sampling, use_tqdm=False)

    def milliseconds(batch: int, tokens: int) -> float:
        times = []
        for _ in range(1 + laps):
            start = time.perf_counter()
            generate(batch, tokens)
            times.append((time.perf_counter() - start) * 1e3)
        return statistics.median(times[1:])

    steps = [(milliseconds(batch, 1 + STEPS) - milliseconds(batch, 1)) / STEPS for batch in BATCHES]
    (answer,) = generate(1, 1, prompt_logprobs=0)
    scores = [place[token].logprob for token, place in enumerate(answer.prompt_logprobs) if place]
    return Run([*steps, milliseconds(PROMPTS, 1), ready], scores)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=f"of {', '.join(METHODS)}; all by default")
    parser.add_argument("--tune", type=int, metavar="TRIALS", help="first tune nmgen's layers")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-warm-up", action="store_true", help="the caches are full already")
    parser.add_argument("--blocks", type=int, default=32)
    options = parser.parse_args()
    if unknown := set(options.methods) - set(METHODS):
        parser.error(f"no such method: {', '.join(unknown)}")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

    print("| method | batch 1, ms | 16 | 64 | 16 prompts | ready, s | log-probabilities from its first peer's |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    first_scores: dict[str, Tensor] = {}
    for method in options.methods or METHODS:
        checkpoint, arguments = METHODS[method]
        folder = options.folder / f"{checkpoint}-{options.blocks}"
        if not (folder / "config.json").exists():
            apart(write_checkpoint, folder, checkpoint, options.blocks)
        if options.tune and arguments is NMGEN:
            batches = ",".join(map(str, [*BATCHES, PROMPTS * PROMPT_TOKENS]))
            command = [
                _nmgen_command.PROGRAM,
                "tune",
                folder,
                "--tp=1",
                f"--batch={batches}",
                f"--trials={options.tune}",
            ]
            subprocess.run(command, env=_nmgen_command.environment(), stdout=subprocess.DEVNULL, check=True)
        try:
            if not options.no_warm_up:
                apart(run, folder, arguments, 1)
            runs = [apart(run, folder, arguments, 3) for _ in range(options.runs)]
        except Exception as error:
            print(f"| {method} | failed: {error!r} |", flush=True)
            continue
        figures = (f"{statistics.median(own):.2f}" for own in zip(*(one.figures for one in runs), strict=True))
        scores = torch.tensor(runs[0].log_probabilities)
        distance = (scores - first_scores.setdefault(checkpoint, scores)).abs().mean()
        print(f"| {method} | {' | '.join(figures)} | {distance:.3f} |", flush=True)


if __name__ == "__main__":
    main()
