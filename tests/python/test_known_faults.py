"""Faults that users of other sparse kernels have met. These others are tested beside their subjects:

a weight that breaks its pattern, short groups, empty rows, -0.0    formats/weight_test.cpp
4:8 that is taken for 2:4                                           compress/detection_test.cpp
converting no layer                                                 models/packed_model_test.cpp, test_sparsify.py
inputs that are 3-D, empty, transposed, sliced or misaligned        test_layer.py
m·n past 2^31                                                       kernels/large_test.cpp
a fused layer's stale product                                       test_sharing.py
two streams                                                         runtime/linear_test.cpp, test_operator.py
GPTQ's zero points                                                  test_checkpoint_forms.py
compiling while serving or capturing                                runtime/linear_test.cpp, test_tuning.py
a killed writer                                                     cache/database_test.cpp
a killed tuner                                                      tuner/processes_test.cpp
joining databases                                                   tools/database_commands_test.cpp
a fast candidate that is wrong                                      tuner/search_test.cpp
a key that leaves something out                                     generator/linear_test.cpp
"""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import _nmgen_command
from support import K, assert_near, exact, layer_pair, pruned_linear, run_command

ENTRY_POINT = [sys.executable, "-c", "import _nmgen_command; _nmgen_command.main()"]  # The wheel's.
COMPILE = [str(_nmgen_command.PROGRAM), "compile", "--shape=64x64", "--batch=1", "--gpu=H100", "--json"]


def test_inspect_says_what_each_layer_gains_and_why_one_does_not(tmp_path: Path) -> None:
    weights = {f"keeps_{keep}.weight": pruned_linear(n=1024, k=2048, keep=keep, group=8).weight for keep in (1, 7)}
    save_file({name: weight.bfloat16() for name, weight in weights.items()}, tmp_path / "model.safetensors")
    sparse, nearly_dense = json.loads(run_command("inspect", "--json", tmp_path))["layers"]
    assert sparse["packed_bytes"] < sparse["stored_bytes"] / 6
    assert sparse["expected_speed_up"]["1"] > 1
    assert (nearly_dense["gains"], nearly_dense["expected_speed_up"]["1"]) == (False, 1)
    assert re.search(r"keeps_7 .* gains nothing: too few zeros", run_command("inspect", tmp_path))


@torch.no_grad()
def test_an_eager_call_goes_round_pytorchs_dispatcher(device: str) -> None:
    """A custom operator costs the host more than nn.Linear's whole call. benchmarks/host_overhead.py has the times."""
    _, sparse = layer_pair(device, torch.bfloat16)

    def calls_the_operator(x: torch.Tensor) -> bool:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            sparse(x)
        return any(event.name == "nmgen::linear" for event in profile.events())

    x = torch.randn(8, K, device=device, dtype=torch.bfloat16)
    assert not calls_the_operator(x)
    with torch.enable_grad():
        assert calls_the_operator(x.requires_grad_())


@pytest.mark.parametrize(("n", "k"), [(37, 59136), (50257, 37), (4304, 37), (37, 7392), (37, 37)])
@torch.no_grad()
def test_the_odd_sizes_of_real_models_run(device: str, n: int, k: int) -> None:
    """Where m is n, a bias on the wrong axis would fit."""
    dense, sparse = layer_pair(device, torch.float16, n=n, k=k)
    for m in (0, 37):
        x = torch.randn(m, k, device=device, dtype=torch.float16)
        assert_near(sparse(x), exact(dense, x))


OLD_DRIVER = {
    "cuDriverGetVersion": "(int* version) { *version = 13000; return 0; }",
    "cuDeviceGetCount": "(int* count) { *count = 1; return 0; }",
    "cuDeviceGetName": '(char* name) { __builtin_strcpy(name, "Tesla T4"); return 0; }',
    "cuDeviceGetAttribute": "(int* value, int which) { *value = which == 75 ? 7 : 5; return 0; }",
}


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_a_gpu_that_is_too_old_is_named_with_what_is_needed(command: str, tmp_path: Path) -> None:
    names = re.findall(r'EntryPoint<"(\w+)"', (Path(__file__).parents[2] / "runtime/cuda/driver.hpp").read_text())
    source = "".join(f"int {name}{OLD_DRIVER.get(name, '() { return 0; }')}\n" for name in names)
    compiler = ["c++", "-shared", "-fPIC", "-x", "c", "-", "-o", str(tmp_path / "libcuda.so.1")]
    subprocess.run(compiler, input=source, text=True, check=True)
    environment = _nmgen_command.environment()
    environment["LD_LIBRARY_PATH"] = f"{tmp_path}:{environment['LD_LIBRARY_PATH']}"
    arguments = [str(_nmgen_command.PROGRAM), command, "--shape=64x64"]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search("Tesla T4 is sm_75.* needs sm_80", result.stderr)


@pytest.mark.parametrize("home", [{}, {"HOME": "/proc"}], ids=["unset", "read-only"])
def test_kernels_compile_with_no_home_and_no_toolkit(home: dict[str, str], tmp_path: Path) -> None:
    environment = {"PATH": "", "LD_LIBRARY_PATH": _nmgen_command.environment()["LD_LIBRARY_PATH"]} | home
    output = subprocess.check_output([*COMPILE, f"--db={tmp_path / 'tuning.db'}"], env=environment)
    assert json.loads(output)["compiled"] > 0
    emit = [str(_nmgen_command.PROGRAM), "emit", "--shape=64x64", "--batch=1", "--gpu=H100"]
    assert b"__global__" in subprocess.check_output(emit, env=environment)


def test_the_installed_command_finds_nvrtc(tmp_path: Path) -> None:
    output = subprocess.check_output([*ENTRY_POINT, *COMPILE[1:], f"--db={tmp_path / 'tuning.db'}"])
    assert json.loads(output)["compiled"] > 0


def test_the_installed_command_ends_quietly_when_its_reader_has_gone() -> None:
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*ENTRY_POINT, "inspect", "--shape=64x64"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


def test_eight_ranks_share_one_new_database(tmp_path: Path) -> None:
    command, environment = [*COMPILE, f"--db={tmp_path / 'tuning.db'}"], _nmgen_command.environment()
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) for _ in range(8)]
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert json.loads(subprocess.check_output(command, env=environment))["compiled"] == 0
