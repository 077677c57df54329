"""The norms of a converted model of transformers, compiled or not."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops

import nmgen
from nmgen._norm.matching import add_norm_pass
from support import K, assert_near, logits, pruned_linear, tiny_model


@pytest.fixture(autouse=True)
def _no_pass_yet():
    torch.compiler.reset()
    with config.patch(post_grad_custom_post_pass=None):
        yield


def norms_in(function, *operands, limit=0.02):
    """Whether each of ours centres, and its codes, after checking the answer. It stops short of generating code."""
    found = []

    def after_the_pass(module, _):
        remove_noop_ops(module.graph)
        if own_pass := config.post_grad_custom_post_pass:
            own_pass(module.graph)
        found.extend(node.args[5:7] for node in module.graph.nodes if node.target is torch.ops.nmgen.norm.default)
        module.recompile()
        return module

    backend = aot_autograd(fw_compiler=after_the_pass, decompositions=select_decomp_table())
    assert_near(torch.compile(function, backend=backend, fullgraph=True)(*operands), function(*operands), limit)
    return found


def converted(model, dtype=torch.float16, **options):
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            torch.nn.init.normal_(parameter, mean=name.endswith("weight"), std=0.3)
    nmgen.sparsify_(model.to(dtype), prune="2:4", **options)
    return model


def model_norms(model):
    with torch.no_grad():
        return norms_in(lambda tokens: model(tokens, use_cache=False).logits, torch.arange(3, 9)[None])


@pytest.mark.parametrize(
    ("name", "dtype", "quant", "norm"),
    [
        ("llama", torch.bfloat16, "none", (False, "none")),
        ("llama", torch.float16, "w8a8-int8", (False, "int8")),
        ("gpt2", torch.float16, "none", (True, "none")),
    ],
)
def test_a_norm_between_a_residual_and_our_layers_becomes_ours(name, dtype, quant, norm):
    # Llama's first follows no sum, and the last of each feeds a dense head.
    assert model_norms(converted(tiny_model(name), dtype, quant=quant)) == [norm] * (3 if name == "llama" else 4)


def test_the_last_norm_is_ours_before_a_quantised_head():
    model = converted(tiny_model("llama", num_hidden_layers=1), head="w8a8-int8")
    assert model_norms(model) == [(False, "none"), (False, "int8")]


def test_gemma_keeps_its_own_norm():
    sizes = {"hidden_size": K, "intermediate_size": K, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 16}
    assert model_norms(converted(transformers.GemmaForCausalLM(transformers.GemmaConfig(**sizes)).eval())) == []


@pytest.fixture
def runs(monkeypatch):
    """The shapes that our norm is given outside a compiler."""
    found, run = [], nmgen._norm.call._run
    monkeypatch.setattr(nmgen._norm.call, "_run", lambda x, *others: found.append(x.shape) or run(x, *others))
    return found


@pytest.mark.parametrize(("model_type", "count"), [("llama", 3), ("qwen3", 3), ("gemma", 0), ("olmo2", 0)])
def test_llamas_norm_and_its_copies_are_ours_with_no_compiler(device, runs, model_type, count):
    """Qwen's norms of heads are no layer's input."""
    heads = {"head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0}
    sizes = {"hidden_size": K, "intermediate_size": K, "num_hidden_layers": 1, "vocab_size": 16}
    settings = transformers.AutoConfig.for_model(model_type, **sizes, **heads)
    original = transformers.AutoModelForCausalLM.from_config(settings).to(device).eval()
    model = converted(copy.deepcopy(original))
    assert type(model.model.norm).__name__ == type(original.model.norm).__name__
    assert isinstance(model.model.norm, type(original.model.norm))
    expected = model(torch.arange(3, 11, device=device)[None]).logits  # It records gradients.
    assert not runs
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(logits(same), expected, 4e-3)
    assert runs == [(1, 8, K)] * 3 * count


def test_it_is_the_original_in_training_under_autocast_and_once_changed(runs, monkeypatch):
    model = converted(tiny_model("llama", num_hidden_layers=1), torch.bfloat16)
    norm, x = model.model.norm, torch.randn(2, K).bfloat16()
    logits(model.train())
    with torch.autocast("cpu"):
        logits(model.eval())
    with torch.no_grad():
        assert norm(x.float()).dtype is torch.float32
        monkeypatch.setattr(type(norm).__base__, "forward", lambda _, x: -x)
        assert torch.equal(norm(x), -x)
    assert not runs


def rms(x, exponent=2, dim=-1):
    return x * torch.rsqrt(x.float().pow(exponent).mean(dim, keepdim=True) + 0.5)


def centred(x, correction=0):
    variance, mean = torch.var_mean(x.float(), -1, correction=correction, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 0.5)


FORMULAS = {
    "no weight": (1, lambda x, r, w: rms(x + r)),
    "weighted before rounding": (1, lambda x, r, w: rms(x + r) * w.float()),
    "PyTorch's": (1, lambda x, r, w: torch.nn.functional.rms_norm(x + r, [K], w, 0.5)),
    "centred": (1, lambda x, r, w: centred(x + r) * w + w),
    "unbiased": (0, lambda x, r, w: centred(x + r, correction=1)),
    "another power": (0, lambda x, r, w: rms(x + r, exponent=4)),
    "over tokens": (0, lambda x, r, w: rms(x + r, dim=0)),
    "another's variance": (0, lambda x, r, w: (x + r) * torch.rsqrt(x.float().pow(2).mean(-1, True) + 0.5)),
    "one plus the weight": (0, lambda x, r, w: rms(x + r) * (1 + w)),
    "one weight for all": (0, lambda x, r, w: rms(x + r) * w[:1]),
    "gated": (0, lambda x, r, w: rms(x + r) * r.sigmoid()),
    "a scaled residual": (0, lambda x, r, w: rms(x.add(r, alpha=2))),
    "a broadcast residual": (0, lambda x, r, w: rms(x + w)),
    "a wider residual": (0, lambda x, r, w: rms(x + r.float())),
    "rounded to a third dtype": (0, lambda x, r, w: rms(x + r).bfloat16() * w),
}


@pytest.fixture
def layer():
    layer = nmgen.SparseLinear.from_linear(pruned_linear(dtype=torch.float16, bias=False))
    layer._declare_constant()
    add_norm_pass()
    return layer


@pytest.mark.parametrize("name", FORMULAS)
def test_only_the_kernels_own_formula_is_taken(layer, name):
    count, formula = FORMULAS[name]
    x, residual = torch.randn(2, K, K, dtype=torch.float16)
    found = norms_in(lambda *operands: layer(formula(*operands).half()), x, residual, torch.randn(K).half(), limit=4e-3)
    assert len(found) == count


def test_training_and_hooks_that_keep_a_result_get_the_original():
    model, seen = converted(tiny_model("llama", num_hidden_layers=1)), []
    assert norms_in(lambda tokens: model(tokens, use_cache=False).logits, torch.arange(3, 9)[None]) == []
    model.model.layers[0].post_attention_layernorm.register_forward_hook(lambda _, __, y: seen.append(y))
    assert model_norms(model) == []
    assert_near(*seen, 0.01)


def test_a_pass_of_the_users_own_stays(layer):
    graphs = []
    config.post_grad_custom_post_pass = graphs.append
    add_norm_pass()
    assert norms_in(lambda x: layer(rms(x + x).half()), torch.randn(2, K).half()) == []
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "quant"), [("llama", "none"), ("llama", "w8a8-int8"), ("gpt2", "none")])
def test_inductor_runs_our_kernel_from_any_thread(name, quant):
    model = converted(tiny_model(name).cuda(), quant=quant)
    compiled = torch.compile(model)
    with ThreadPoolExecutor(1) as thread:
        assert_near(thread.submit(logits, compiled).result(), logits(model), 0.02)
    with torch.profiler.profile() as profile:
        logits(compiled)
    assert sum(event.name == "nmgen::norm" for event in profile.events()) >= 3


@pytest.mark.gpu
def test_a_norm_with_no_stored_kernel_stays_if_compiling_is_forbidden(monkeypatch):
    linear = pruned_linear("cuda", torch.float16, k=K + 8, bias=False)  # No other test has this norm.
    (layer := nmgen.SparseLinear.from_linear(linear))._declare_constant()
    add_norm_pass()
    layer(x := torch.randn(2, K + 8, device="cuda").half())
    monkeypatch.setenv("NMGEN_NO_COMPILE", "1")
    assert norms_in(lambda x: layer(rms(x + x).half()), x) == []


@pytest.mark.gpu
def test_a_model_that_is_warmed_up_compiles_no_norm(runs, monkeypatch):
    model = converted(tiny_model("llama", hidden_size=K + 16).cuda())  # No other test has this norm.
    nmgen.warm_up(model, 8)
    runs.clear()
    monkeypatch.setenv("NMGEN_NO_COMPILE", "1")
    assert logits(model).isfinite().all()
    assert len(runs) == 5


def test_a_model_that_was_made_for_inference_warms_up_on_a_cpu():
    with torch.inference_mode():
        model = tiny_model("llama")
        nmgen.sparsify_(model, prune="2:4")
        before = logits(model)
    nmgen.warm_up(model)
    with torch.inference_mode():
        assert torch.equal(logits(model), before)
