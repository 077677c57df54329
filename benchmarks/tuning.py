"""How long tuning takes, how good its winners and the untuned choices are, and what a first call costs, as Markdown.

It needs a GPU, and build/nmgen and build/call_latency.

    python benchmarks/tuning.py [--part model|search|calls] [--shape NxK] [--batch M,M...] [--trials N] [--keep FILE]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

BUILD = Path(__file__).parent.parent / "build"
LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
UNSHIPPED_SHAPES = ["5120x5120", "2560x9728"]
EVERY_CANDIDATE = f"--trials={1 << 20}"


def run(program: str, *arguments: str, database: Path) -> str:
    environment = {**os.environ, "NMGEN_DB": str(database), "CUDA_CACHE_DISABLE": "1"}
    result = subprocess.run([BUILD / program, *arguments], env=environment, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        raise SystemExit(f"{program} {' '.join(arguments)} ended with status {result.returncode}")
    return result.stdout


def trial_count(database: Path) -> int:
    rows = [line.split("\t") for line in run("nmgen", "db", "export", database=database).splitlines()]
    return len({tuple(row[1:6]) for row in rows if row[0] == "trial"})


def tune_whole_model(trials: str, database: Path) -> None:
    config = database.with_name("config.json")
    config.write_text(json.dumps(LLAMA_3_8B))
    start = time.monotonic()
    lesson = run("nmgen", "tune", str(config), trials, database=database).splitlines()[-1]
    seconds = time.monotonic() - start
    cores = len(os.sched_getaffinity(0))
    print(f"Llama-3-8B at 2:4, every bucket, from an empty database: {seconds:.0f} s with {cores} cores,")
    print(f"in {trial_count(database)} trials. {lesson}\n", flush=True)


def bench(problems: list[str], database: Path) -> list[dict[str, Any]]:
    return json.loads(run("nmgen", "bench", *problems, "--json", database=database))["results"]


def compare_searches(problems: list[str], trials: str, database: Path, folder: Path) -> None:
    """`database` may hold cost weights, and has no trial of these shapes."""
    runs = {"untuned, empty database": bench(problems, folder / "empty.db")}
    working = folder / "search.db"
    if database.exists():
        shutil.copy(database, working)
        runs["untuned, after Llama-3-8B"] = bench(problems, working)
    earlier = trial_count(working) if working.exists() else 0
    for name, option in (("tuned", trials), ("exhaustive", EVERY_CANDIDATE)):
        run("nmgen", "tune", *problems, option, database=working)
        runs[name] = bench(problems, working)
        print(f"The {name} search had {(trial_count(working) - earlier) / len(runs[name]):.0f} trials a problem.")

    print(f"\n| µs | m | {' | '.join(runs)} |\n|---|--:|{'--:|' * len(runs)}")
    for rows in zip(*runs.values(), strict=True):
        times = " | ".join(f"{row['nmgen_us']:.2f}" for row in rows)
        print(f"| {rows[0]['n']}×{rows[0]['k']} | {rows[0]['m']} | {times} |")
    print("\n| choice | against | slower in the mean | at worst |\n|---|---|--:|--:|")
    for name in list(runs)[:-1]:
        better = "exhaustive" if name == "tuned" else "tuned"
        ratios = [own["nmgen_us"] / other["nmgen_us"] for own, other in zip(runs[name], runs[better], strict=True)]
        print(f"| {name} | {better} | {statistics.geometric_mean(ratios) - 1:.1%} | {max(ratios) - 1:.1%} |")
    print(flush=True)


def first_call_text(call: dict[str, float]) -> str:
    """Finding and loading the kernels, and then the driver's time to launch them."""
    return f"{(call['first_us'] - call['first_launch_us']) / 1000:.1f} + {call['first_launch_us'] / 1000:.1f} ms"


def time_calls(shape: str, folder: Path) -> None:
    print("| m | first call, nothing cached | cubin cached | tuned too | warm call | bare launch |")
    print("|--:|--:|--:|--:|--:|--:|")
    for m in (1, 16, 256, 4096):
        database = folder / f"calls-{m}.db"
        calls = [json.loads(run("call_latency", shape, str(m), database=database)) for _ in range(2)]
        run("nmgen", "tune", f"--shape={shape}", f"--batch={m}", "--trials=2", database=database)
        calls.append(json.loads(run("call_latency", shape, str(m), database=database)))
        firsts = " | ".join(map(first_call_text, calls))
        print(f"| {m} | {firsts} | {calls[-1]['warm_us']:.2f} µs | {calls[-1]['bare_us']:.2f} µs |", flush=True)


def main() -> None:
    parts = ["model", "search", "calls"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", action="append", choices=parts, help="only this one; may be repeated")
    parser.add_argument("--shape", action="append", help="NxK, in place of the two usual ones; may be repeated")
    parser.add_argument("--batch", default="1,16,256,2048", help="the batch sizes at which searches are compared")
    parser.add_argument("--trials", type=int, default=14, help="for each problem, except in the exhaustive search")
    parser.add_argument("--keep", type=Path, help="a database to merge Llama-3-8B's trials into")
    arguments = parser.parse_args()
    chosen = arguments.part or parts
    shapes = arguments.shape or UNSHIPPED_SHAPES
    problems = [*(f"--shape={shape}" for shape in shapes), f"--batch={arguments.batch}"]
    trials = f"--trials={arguments.trials}"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        database = folder / "model.db"
        if "model" in chosen:
            tune_whole_model(trials, database)
            if arguments.keep:
                run("nmgen", "db", "merge", str(database), database=arguments.keep)
        if "search" in chosen:
            compare_searches(problems, trials, database, folder)
        if "calls" in chosen:
            time_calls(shapes[0], folder)


if __name__ == "__main__":
    main()
