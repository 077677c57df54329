"""Times what a transformers user does with Llama-3-8B, beside the dense model, on random weights in bf16.

    python benchmarks/transformers_speed.py [generate] [load] [sparsify] [lora] [--profile] [--head QUANT]

    generate  a token of `generate` with a static cache, at batch 1 and 2:4 w4a16
    load      `from_pretrained` to the GPU, of folders in the page cache, which take 31 GB
    sparsify  `sparsify_` of a model on the GPU, and its peak memory beyond that model's
    lora      a training step at 2:4, with adapters on every layer of the blocks

By default it runs all four. Each side of `generate` has a process of its own, so that they compile side by side.
"""

import argparse
import gc
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import nmgen

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "eos_token_id": 128001,
}
CASES = ("generate", "load", "sparsify", "lora")
QUANTS = ("none", "w4a16")
PROMPT, FEW_TOKENS = 16, 8
ERROR_LIMIT = 0.2  # Rounding grows to several percent through 32 random blocks. Unrelated logits give 1.4.

Options = argparse.Namespace


def new_model(options: Options, quant: str | None = None) -> Any:
    """It is dense unless it has a quant."""
    gc.collect()
    torch.manual_seed(0)
    config_class = transformers.LlamaConfig
    config = config_class.from_json_file(options.config) if options.config else config_class(**LLAMA_3_8B)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if quant:
        nmgen.sparsify_(model, prune="2:4", quant=quant)
    return model


def seconds_of(work: Callable[[], object], options: Options) -> float:
    synchronize = torch.get_device_module(options.device).synchronize
    synchronize()
    start = time.perf_counter()
    result = work()  # Freeing it is no part of the work.
    synchronize()
    seconds = time.perf_counter() - start
    del result
    return seconds


def show(work: str, dense: float, ours: float, unit: str) -> None:
    scale = 1e3 if unit == "ms" else 1
    print(f"{work}: dense {scale * dense:.2f} {unit}, nmgen {scale * ours:.2f} {unit}, {dense / ours:.2f}×", flush=True)


class Generation:
    """One side, in its own process."""

    current: "Generation"

    def __init__(self, options: Options, quant: str | None) -> None:
        transformers.logging.set_verbosity_error()
        self._options, self._model = options, new_model(options, quant)
        if quant and options.head:
            nmgen.sparsify_(self._model, skip="*", head=options.head)
        self._model.set_attn_implementation(options.attention)
        self._prompt = torch.arange(3, 3 + PROMPT, device=options.device)[None]
        found = self._generate(options.tokens, output_logits=True, return_dict_in_generate=True)
        with torch.no_grad():
            expected = self._model(found.sequences[:, :-1], logits_to_keep=1).logits[:, 0].float()
        self._error = ((found.logits[-1] - expected).norm() / expected.norm()).item()
        assert found.sequences.shape[1] == PROMPT + options.tokens, "it ended early"
        assert self._error < ERROR_LIMIT, f"the last logits are off by {self._error}"
        Generation.current = self

    def _generate(self, tokens: int, **settings: Any) -> Any:
        cache = {"cache_implementation": "static", "max_cache_len": PROMPT + self._options.tokens}
        return self._model.generate(self._prompt, max_new_tokens=tokens, do_sample=False, **cache, **settings)

    @staticmethod
    def times() -> tuple[float, float, str]:
        """The seconds that a further token adds, those of a whole call for each of its tokens, and remarks."""
        self = Generation.current
        options, counters = self._options, torch._dynamo.utils.counters

        def median_for(tokens: int) -> float:
            return statistics.median(seconds_of(lambda: self._generate(tokens), options) for _ in range(3))

        many, few = median_for(options.tokens), median_for(FEW_TOKENS)
        remarks = (
            f"{counters['stats']['unique_graphs']} graphs, {sum(counters['graph_break'].values())} breaks, "
            f"{counters['inductor']['cudagraph_skips']} without a CUDA graph, last logits within {self._error:.1e}"
        )
        return (many - few) / (options.tokens - FEW_TOKENS), many / options.tokens, remarks

    @staticmethod
    def profile() -> str:
        """The third step of a call and those that follow, by their time on each processor."""
        self, steps = Generation.current, 10
        schedule = torch.profiler.schedule(wait=1, warmup=2, active=steps, repeat=1)
        with torch.profiler.profile(schedule=schedule) as profile:

            def step(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                profile.step()
                return scores

            self._generate(steps + 4, logits_processor=transformers.LogitsProcessorList([step]))
        events, orders = profile.key_averages(), ("self_device_time_total", "self_cpu_time_total")
        tables = (events.table(order, row_limit=20, max_name_column_width=70) for order in orders)
        return "\n".join([f"{steps} steps:", *tables])


def warm_up(options: Options, quant: str | None) -> None:
    Generation(options, quant)


class Generations:
    """It starts compiling at once."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._sides = {quant: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for quant in (None, "w4a16")}
        self._warm_ups = [side.submit(warm_up, options, quant) for quant, side in self._sides.items()]

    def measure(self) -> None:
        for future in self._warm_ups:
            future.result()
        dense, ours = (side.submit(Generation.times).result() for side in self._sides.values())
        work = "generate, 2:4 w4a16" + (f", head {self._options.head}" if self._options.head else "")
        show(f"{work}, a further token", dense[0], ours[0], "ms")
        show(f"{work}, a token of a whole call for {self._options.tokens}", dense[1], ours[1], "ms")
        print(f"  dense: {dense[2]}\n  nmgen: {ours[2]}", flush=True)
        for quant, side in self._sides.items():
            if self._options.profile:
                print(f"\n{quant or 'dense'},", side.submit(Generation.profile).result(), flush=True)
            side.shutdown()


def write_folders(options: Options, folder: Path) -> None:
    for quant in (None, *QUANTS):
        new_model(options, quant).save_pretrained(folder / (quant or "dense"), max_shard_size="5GB")
    torch.cuda.empty_cache()


def measure_loading(options: Options, folder: Path) -> None:
    def seconds_for(name: str) -> float:
        gc.collect()
        torch.cuda.empty_cache()
        load = transformers.AutoModelForCausalLM.from_pretrained
        return seconds_of(lambda: load(folder / name, device_map=options.device), options)

    laps = [[seconds_for(name) for name in ("dense", *QUANTS)] for _ in range(2)]
    dense, *packed = map(min, zip(*laps, strict=True))
    for quant, seconds in zip(QUANTS, packed, strict=True):
        show(f"load, 2:4 {quant}", dense, seconds, "s")


def measure_sparsify(options: Options, quant: str) -> None:
    nmgen.sparsify_(new_model(options), prune="2:4", quant=quant, only="*.layers.0.*")  # It compiles the kernels.
    model, reports = new_model(options), []
    is_gpu = options.device == "cuda"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if is_gpu else 0
    seconds = seconds_of(lambda: reports.append(nmgen.sparsify_(model, prune="2:4", quant=quant)), options)
    extra = torch.cuda.max_memory_allocated() - before if is_gpu else 0
    packed = sum(layer.packed_bytes for layer in reports[0].converted.values())
    print(f"sparsify_, 2:4 {quant}: {seconds:.2f} s, {extra / 1e9:.2f} GB extra for {packed / 1e9:.2f} GB packed")


def lora_step_seconds(options: Options, quant: str | None) -> float:
    import peft

    lora = peft.LoraConfig(r=16, target_modules=r".*_proj")
    model = peft.get_peft_model(new_model(options, quant), lora, autocast_adapter_dtype=False).train()
    optimiser = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], fused=True)
    tokens = torch.randint(model.config.vocab_size, options.lora_batch, device=options.device)

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return statistics.median([seconds_of(step, options) for _ in range(6)][2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--profile", action="store_true", help="print a profile of each side's steps of generate")
    parser.add_argument("--head", metavar="QUANT", help="quantise the output head too, on our side of generate")
    parser.add_argument("--tokens", type=int, default=256, help="how many to generate")
    parser.add_argument("--attention", default="sdpa", help="the attn_implementation of both sides of generate")
    parser.add_argument("--lora-batch", type=int, nargs=2, default=[4, 1024], metavar=("SEQUENCES", "TOKENS"))
    parser.add_argument("--folder", type=Path, help="where to keep the folders meanwhile")
    parser.add_argument("--config", type=Path, help="the config.json of another Llama")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU's times mean nothing")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{min(unknown)} is not one of {', '.join(CASES)}")
    transformers.logging.disable_progress_bar()
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}", flush=True)

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        generations = Generations(options) if "generate" in options.cases else None
        if "load" in options.cases:
            write_folders(options, Path(folder))
        if generations:
            generations.measure()
        if "load" in options.cases:
            measure_loading(options, Path(folder))
    for quant in QUANTS if "sparsify" in options.cases else ():
        measure_sparsify(options, quant)
    if "lora" in options.cases:
        dense, ours = (lora_step_seconds(options, quant) for quant in (None, "none"))
        show(f"a LoRA step of {options.lora_batch[0]} × {options.lora_batch[1]} tokens, 2:4", dense, ours, "ms")


if __name__ == "__main__":
    main()
