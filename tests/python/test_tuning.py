import json

import pytest
import torch
from torch import nn

import nmgen
from nmgen._models.tuning import kinds_by_device, planned_kinds, tune_arguments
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
    # For each shape: the product, its gradient, and reading the weight. The band's product also has x transposed.
    assert compiled == [6, 4]


def test_a_model_with_nothing_to_tune_is_an_error():
    with pytest.raises(nmgen.Error, match="no SparseLinear"):
        nmgen.warm_up(nn.Linear(K, N))
    with pytest.raises(nmgen.Error, match=r"model\.cuda"):
        nmgen.tune(nmgen.SparseLinear(K, N))
    with pytest.raises(nmgen.Error, match="on cpu"):
        nmgen.SparseLinear(K, N).plan(1)


@pytest.mark.parametrize(
    ("name", "pattern", "options"),
    [
        ("llama", "2:4", {}),
        ("llama", {"*": "2:4", "*.k_proj": "1:4", "*.up_proj": "dense"}, {"exact_fp32": True}),
        ("llama", "2:4", {"permute": True, "skip": "*.o_proj"}),
        ("llama", "dense", {"quant": "w4a16,group=32", "fuse": False}),
        ("gpt2", "2:4", {"permute": True, "head": "w8a16-int8"}),
        ("nomic_bert", "2:4", {"fuse": True}),
        *((name, "2:4", {}) for name in ("mixtral", "bert", "gpt2", "t5")),
    ],
)
def test_a_model_on_the_meta_device_has_the_kernels_that_converting_it_gives(name, pattern, options):
    with torch.device("meta"):
        planned = planned_kinds(tiny_model(name), prune=pattern, **options)
    model = tiny_model(name)
    nmgen.sparsify_(model, prune=pattern, **options)
    assert set(planned) == set(kinds_by_device(model)[torch.device("cpu")])


def test_a_conversion_is_described_only_for_a_model_with_no_weights():
    with pytest.raises(nmgen.Error, match="quant is only for a dense model on the meta device"):
        nmgen.tune(nmgen.SparseLinear(K, N), quant="w4a16")
    with pytest.raises(nmgen.Error, match="nothing to tune"):
        nmgen.tune(nn.Embedding(N, K, device="meta"))


@pytest.mark.gpu
def test_a_model_that_was_tuned_without_its_weights_runs_its_winners():
    sizes = {"hidden_size": 128, "intermediate_size": 384}
    with torch.device("meta"):
        empty = tiny_model("llama", **sizes).bfloat16()
    nmgen.tune(empty, batch=1, trials=2)
    _, sparse = model_pair(tiny_model("llama", **sizes).bfloat16())
    layers = [module for module in sparse.cuda().modules() if isinstance(module, nmgen.SparseLinear)]
    assert {layer.plan(1).source for layer in layers} == {"user_database"}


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
