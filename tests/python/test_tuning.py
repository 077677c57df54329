import json

import pytest
import torch
from torch import nn

import nmgen
from nmgen._models.tuning import tune_arguments
from support import K, N, assert_near, exact, layer_pair, model_pair, run_command, tiny_model


def test_the_command_accepts_the_layers_that_tune_names(tmp_path):
    layers = [
        nmgen.SparseLinear(K, N),
        nmgen.SparseLinear(N, K),
        nmgen.SparseLinear(K, N, dtype=torch.bfloat16, pattern="8:32/32x1", activation="gelu"),
    ]
    compiled = []
    for _, *arguments in tune_arguments([layer._kind for layer in layers], batch=[1], trials=None):
        compiled.append(json.loads(run_command("compile", *arguments, "--gpu=H100", "--json"))["compiled"])
    assert compiled == [4, 2]


def test_a_model_with_nothing_to_tune_is_an_error():
    with pytest.raises(nmgen.Error, match="no SparseLinear"):
        nmgen.warm_up(nn.Linear(K, N))
    with pytest.raises(nmgen.Error, match=r"model\.cuda"):
        nmgen.tune(nmgen.SparseLinear(K, N))
    with pytest.raises(nmgen.Error, match="on cpu"):
        nmgen.SparseLinear(K, N).plan(1)


@pytest.mark.gpu
def test_nothing_compiles_after_warm_up(monkeypatch):
    dense, sparse = layer_pair("cuda", torch.float16, n=40, k=72)
    nmgen.warm_up(sparse, backward=True)
    monkeypatch.setenv("NMGEN_NO_COMPILE", "1")
    for m in (1, 3, 100, 10_000):
        x = torch.randn(m, 72, device="cuda", dtype=torch.float16, requires_grad=True)
        y = sparse(x)
        assert_near(y, exact(dense, x))
        assert_near(torch.autograd.grad(y.sum(), x)[0], dense.weight.double().sum(0).expand(m, 72))
    with pytest.raises(nmgen.Error, match="NMGEN_NO_COMPILE"):
        layer_pair("cuda", torch.float16, n=41, k=72)[1](x)


@pytest.mark.gpu
def test_a_layer_that_has_run_takes_the_winner_of_tune():
    """The layer with no activation has the plans that the other runs when it records gradients."""
    dense, bare = layer_pair("cuda", torch.bfloat16, n=512, k=1024)
    sparse = nmgen.SparseLinear.from_linear(dense, activation="relu")
    assert "user_database" not in {layer.plan(1).source for layer in (sparse, bare)}
    nmgen.tune(sparse, batch=1, trials=2)
    assert {layer.plan(1).source for layer in (sparse, bare)} == {"user_database"}
    with pytest.raises(nmgen.Error, match="--batch"):
        nmgen.tune(sparse, batch=0)


@pytest.mark.gpu
def test_a_model_that_the_command_tuned_runs_its_winners(tmp_path):
    _, sparse = model_pair(tiny_model("llama", hidden_size=256, intermediate_size=256).bfloat16())
    nmgen.save(sparse, tmp_path / "packed")
    run_command("tune", tmp_path / "packed", "--batch=1,16", "--trials=2")
    loaded = nmgen.load(tmp_path / "packed", device="cuda")
    layers = [module for module in loaded.modules() if isinstance(module, nmgen.SparseLinear)]
    assert {layer.plan(m).source for layer in layers for m in (1, 16)} == {"user_database"}
