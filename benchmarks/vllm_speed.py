"""Times Llama-3-8B inside vLLM, with nmgen's kernels and with vLLM's own, on the same checkpoints of random weights.

The engines start side by side, each in a process of its own. In each run they are timed one at a time. The checkpoints
take 36 GB in FOLDER, and are kept for next time. With --mixture it is Qwen3-30B-A3B, which takes 17 GB.

    python benchmarks/vllm_speed.py FOLDER [METHOD...] [--tune TRIALS] [--mixture]
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import timeit
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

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
CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "dtype": "bfloat16",
}
MIXTURE_HIDDEN, WIDTH, EXPERTS, HEAD = 2048, 768, 128, 128
EXPERT = {
    "gate_proj": (WIDTH, MIXTURE_HIDDEN),
    "up_proj": (WIDTH, MIXTURE_HIDDEN),
    "down_proj": (MIXTURE_HIDDEN, WIDTH),
}
MIXTURE_SHAPES = {
    "self_attn.q_proj": (32 * HEAD, MIXTURE_HIDDEN),
    "self_attn.k_proj": (4 * HEAD, MIXTURE_HIDDEN),
    "self_attn.v_proj": (4 * HEAD, MIXTURE_HIDDEN),
    "self_attn.o_proj": (MIXTURE_HIDDEN, 32 * HEAD),
    **{f"mlp.experts.{expert}.{name}": shape for expert in range(EXPERTS) for name, shape in EXPERT.items()},
}
MIXTURE_CONFIG = CONFIG | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": MIXTURE_HIDDEN,
    "head_dim": HEAD,
    "num_key_value_heads": 4,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
DEVIATION = 0.01
BATCHES, PROMPTS, PROMPT_TOKENS, STEPS, CONTEXT = (1, 16, 64), 16, 128, 64, 256
LAPS = 3
HOST_GAP = 20  # In µs. A GPU that idles for longer is waiting for the host, which a profiler slows.
FORK_SERVER = multiprocessing.get_context("forkserver")
Tensors = dict[str, Tensor]
Ask = Callable[[Callable[["Engine"], Any]], Any]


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
    "mixture-w4a16": (gptq_layer, GPTQ),
}
NMGEN: dict[str, Any] = {"quantization": "nmgen"}
HEAD_QUANT = "w4a16"
WITH_HEAD = NMGEN | {"additional_config": {"nmgen": {"head": HEAD_QUANT}}}
METHODS: dict[str, tuple[str, dict[str, Any]]] = {  # The checkpoint, and the engine's arguments.
    "marlin": ("w4a16", {"linear_backend": "marlin"}),
    "machete": ("w4a16", {"linear_backend": "machete"}),
    "humming": ("w4a16", {"linear_backend": "humming"}),
    "nmgen-w4a16": ("w4a16", NMGEN),
    "fp8": ("w8a8-fp8", {}),
    "nmgen-w8a8-fp8": ("w8a8-fp8", NMGEN),
    "bf16": ("24-bf16", {}),
    "nmgen-24-bf16": ("24-bf16", NMGEN),
    "nmgen-24-w4a16": ("24-w4a16", NMGEN),
    "nmgen-24-w4a16-head": ("24-w4a16", WITH_HEAD),
    "marlin-mixture": ("mixture-w4a16", {"linear_backend": "marlin", "moe_backend": "marlin"}),
    "nmgen-mixture": ("mixture-w4a16", NMGEN),
}


def is_mixture(checkpoint: str) -> bool:
    return checkpoint.startswith("mixture")


def write_checkpoint(folder: Path, name: str, blocks: int) -> None:
    """Every block has the same values. The config comes last, and so marks a whole checkpoint."""
    torch.manual_seed(0)
    make_layer, quantisation = CHECKPOINTS[name]
    config, shapes = (MIXTURE_CONFIG, MIXTURE_SHAPES) if is_mixture(name) else (CONFIG, SHAPES)
    norm = torch.ones(config["hidden_size"], dtype=torch.bfloat16)
    head = embedding = (random_weight(config["vocab_size"], len(norm)) * DEVIATION).bfloat16().cpu()
    block = {f"{layer}.{part}": t for layer, shape in shapes.items() for part, t in make_layer(*shape).items()}
    block |= {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm.clone()}
    if is_mixture(name):
        block |= {f"self_attn.{own}_norm.weight": torch.ones(HEAD, dtype=torch.bfloat16) for own in "qk"}
        block["mlp.gate.weight"] = (random_weight(EXPERTS, len(norm)) * DEVIATION).bfloat16()
        # The prompts are alike, so each token must outweigh its context, or a batch would share its experts.
        embedding = head / DEVIATION
        block["self_attn.o_proj.scales"] /= 10
    block = {key: tensor.contiguous().cpu() for key, tensor in block.items()}
    shards = [{f"model.layers.{index}.{key}": t for key, t in block.items()} for index in range(blocks)]
    shards += [{"model.embed_tokens.weight": embedding, "model.norm.weight": norm}, {"lm_head.weight": head}]
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for index, shard in enumerate(shards, 1):
        save_file(shard, folder / (file := f"model-{index:05}-of-{len(shards):05}.safetensors"))
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = config | {"num_hidden_layers": blocks} | ({"quantization_config": quantisation} if quantisation else {})
    (folder / "config.json").write_text(json.dumps(config))


class Engine:
    """It lives in a process of its own."""

    running: "Engine"

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        import vllm

        start = time.perf_counter()
        self.llm = vllm.LLM(
            str(folder),
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=CONTEXT,
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=max(BATCHES) * PROMPT_TOKENS,  # All of a batch starts to decode at once.
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            kv_cache_memory_bytes=2 * 2**30,
            gpu_memory_utilization=0.02,  # With the size of the cache given, it only has to be free.
            **options,
        )
        self.seconds = time.perf_counter() - start
        self.sampling = partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)
        for batch in BATCHES:
            self.generate(batch, 3)
        torch.cuda.empty_cache()
        Engine.running = self

    def generate(self, batch: int, tokens: int, **settings: Any) -> Any:
        prompts = [{"prompt_token_ids": list(range(first, first + PROMPT_TOKENS))} for first in range(batch)]
        return self.llm.generate(prompts, self.sampling(max_tokens=tokens, **settings), use_tqdm=False)

    def seconds_to_start(self) -> float:
        return self.seconds

    def figures(self) -> list[float]:
        """A step at each batch, and then the prompts, in ms."""

        def milliseconds(batch: int, tokens: int) -> float:
            return 1e3 * statistics.median(timeit.repeat(lambda: self.generate(batch, tokens), number=1, repeat=LAPS))

        steps = [(milliseconds(batch, 1 + STEPS) - milliseconds(batch, 1)) / STEPS for batch in BATCHES]
        return [*steps, milliseconds(PROMPTS, 1)]

    def log_probabilities(self) -> list[float]:
        """Of one prompt's tokens."""
        (answer,) = self.generate(1, 1, prompt_logprobs=0)
        return [place[token].logprob for token, place in enumerate(answer.prompt_logprobs) if place]

    def profile(self) -> str:
        """Kernels overlap, so each is charged from the end of the one before it to its own."""
        steps, shares = 8, defaultdict[str, list[float]](lambda: [0.0] * len(BATCHES))
        for (column, batch), (tokens, sign) in product(enumerate(BATCHES), ((1 + steps, 1), (1, -1))):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                self.generate(batch, tokens)
            events = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
            for before, event in pairwise(sorted(events, key=lambda event: event.time_range.end)):
                gap = event.time_range.start - before.time_range.end
                busy = event.time_range.end - before.time_range.end - (gap if gap > HOST_GAP else 0)
                shares[event.name[:70]][column] += sign * busy / steps
        rows = sorted(shares.items(), key=lambda row: -sum(row[1]))[:16]
        rows.append(("all", [sum(column) for column in zip(*shares.values(), strict=True)]))
        return "\n".join(f"| {name} | {' | '.join(f'{time:.0f}' for time in times)} |" for name, times in rows)


def start(folder: Path, options: dict[str, Any]) -> None:
    Engine(folder, options)


def on_engine(question: Callable[[Engine], Any]) -> Any:
    return question(Engine.running)


def ask(process: ProcessPoolExecutor, question: Callable[[Engine], Any]) -> Any:
    return process.submit(on_engine, question).result()


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, FORK_SERVER)


@contextmanager
def engines(folders: dict[str, Path]) -> Iterator[dict[str, Ask]]:
    """Starts one for each method, and waits until all are idle. One that fails is left out."""
    with ExitStack() as stack:
        processes = {method: stack.enter_context(new_process()) for method in folders}
        starts = {method: processes[method].submit(start, folders[method], METHODS[method][1]) for method in folders}
        for method, started in starts.items():
            if error := started.exception():
                print(f"{method} failed:", *traceback.format_exception(error), file=sys.stderr, flush=True)
                del processes[method]
        yield {method: partial(ask, process) for method, process in processes.items()}


def prepare(method: str, options: argparse.Namespace) -> Path:
    checkpoint, arguments = METHODS[method]
    blocks = options.blocks or (48 if is_mixture(checkpoint) else 32)
    folder: Path = options.folder / f"{checkpoint}-{blocks}"
    if not (folder / "config.json").exists():
        with new_process() as process:
            process.submit(write_checkpoint, folder, checkpoint, blocks).result()
    if options.tune and arguments in (NMGEN, WITH_HEAD):
        batches = ",".join(map(str, [*BATCHES, PROMPTS * PROMPT_TOKENS]))
        command = [_nmgen_command.PROGRAM, "tune", folder, "--tp=1", f"--batch={batches}", f"--trials={options.tune}"]
        command += [f"--head={HEAD_QUANT}"] * (arguments is WITH_HEAD)
        subprocess.run(command, env=_nmgen_command.environment(), stdout=subprocess.DEVNULL, check=True)
    return folder


def compare(folders: dict[str, Path], runs: int, profiles: bool) -> None:
    figures = defaultdict(list)
    with engines(folders) as running:
        for run, (method, engine) in product(range(1, runs + 1), running.items()):
            figures[method].append(own := engine(Engine.figures))
            print(f"run {run}, {method}:", *(f"{figure:.2f}" for figure in own), file=sys.stderr, flush=True)
        scores = {method: torch.tensor(engine(Engine.log_probabilities)) for method, engine in running.items()}
        for method, engine in running.items() if profiles else ():
            print(f"\n| {method}: µs a step | batch 1 | 16 | 64 |\n|---|--:|--:|--:|\n{engine(Engine.profile)}")

    print("\n| method | batch 1, ms | 16 | 64 | 16 prompts | log-probabilities from its first peer's |")
    print("|---|--:|--:|--:|--:|--:|")
    for method, own in figures.items():
        medians = " | ".join(f"{statistics.median(column):.2f}" for column in zip(*own, strict=True))
        peer = next(other for other in scores if folders[other] == folders[method])
        print(f"| {method} | {medians} | {(scores[method] - scores[peer]).abs().mean():.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "methods", nargs="*", metavar="METHOD", help=f"of {', '.join(METHODS)}; all of one model's by default"
    )
    parser.add_argument("--tune", type=int, metavar="TRIALS", help="first tune nmgen's layers")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also say where a step's time goes")
    parser.add_argument("--mixture", action="store_true", help="by default, take Qwen3-30B-A3B's methods")
    parser.add_argument("--blocks", type=int, help="in place of the model's own number")
    options = parser.parse_args()
    if unknown := set(options.methods) - set(METHODS):
        parser.error(f"no such method: {', '.join(unknown)}")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    FORK_SERVER.set_forkserver_preload(["vllm.entrypoints.llm"])

    usual = [method for method, (checkpoint, _) in METHODS.items() if is_mixture(checkpoint) == options.mixture]
    folders = {method: prepare(method, options) for method in options.methods or usual}
    for is_sparse in (False, True):  # Each half fits in 80 GB.
        if half := {method: folder for method, folder in folders.items() if folder.name.startswith("24") == is_sparse}:
            compare(half, options.runs, options.profile)
    for method in (method for method in folders if method in ("marlin", "nmgen-w4a16")):
        with engines({method: folders[method]}) as running:
            seconds = running[method](Engine.seconds_to_start)
            print(f"\nAlone, and with its caches full, {method} is ready in {seconds:.1f} s.", flush=True)


if __name__ == "__main__":
    main()
