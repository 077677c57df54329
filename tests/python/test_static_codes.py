"""Codes under a static scale, from the norm or the layer before."""

import copy
import json

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import nmgen
from support import K, assert_near, pruned_linear, run_command, tiny_model

STATIC = "w8a8-fp8,static"
SCALE = 0.002  # Some codes saturate.


def layer_on(device, **options):
    return nmgen.SparseLinear.from_linear(pruned_linear(device, torch.float16, n=K), **options)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [3, 300])
@torch.no_grad()
def test_they_are_those_that_the_next_layer_would_make(device, rows):
    first, second = layer_on(device, activation="gelu"), layer_on(device, quant=STATIC, input_scale=SCALE)
    x, scale = 3 * torch.randn(rows, K, device=device, dtype=torch.float16), torch.tensor(SCALE, device=device)
    x[1] = torch.inf
    found = second(first.codes(x, y_scale=scale), scale)
    assert found[1].isnan().all()
    assert_same(found, second(first(x)))
    assert_same(second(*nmgen.norm(x, codes="fp8", y_scale=scale)[:2]), second(nmgen.norm(x).y))
    compiled = torch.compile(
        lambda x: second(first.codes(x, y_scale=scale), scale), fullgraph=True, backend="aot_eager"
    )
    assert_same(compiled(x), found)


@torch.no_grad()
def test_an_overflow_does_not_saturate(device):
    layer = layer_on(device)
    x = (6e4 * layer.weight[:1].sign()).half()
    y, codes = layer(x), layer.codes(x, y_scale=torch.ones(1, device=device))
    assert y[0, 0].isinf()
    assert torch.equal(codes.float().isnan(), ~y.isfinite())


def test_a_wrong_scale_is_named():
    x = torch.ones(3, K, dtype=torch.float16)
    with pytest.raises(nmgen.Error, match=r"scale of the codes is \[3\]"):
        layer_on("cpu").codes(x, y_scale=torch.ones(3))
    with pytest.raises(nmgen.Error, match="needs codes='fp8'"):
        nmgen.norm(x, codes="int8", y_scale=torch.ones(1))


def llama_on(device, quant=STATIC, **settings):
    model = tiny_model("llama", num_hidden_layers=1, **settings).to(device, torch.float16)
    nmgen.sparsify_(model, prune="2:4", quant=quant, calibration=[torch.arange(3, 11, device=device)[None]])
    return model.model.layers[0]


def compiled_code(function, x):
    """The result, and the code that Inductor wrote."""
    torch.compiler.reset()
    with torch.no_grad(), config.patch(post_grad_custom_post_pass=None):
        y, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), x)
    return y, code


@pytest.mark.parametrize(
    ("quant", "has_bias", "count"), [(STATIC, False, 1), (STATIC, True, 1), ("w8a8-int8,static", False, 0)]
)
def test_a_compiled_mlp_passes_them_on(device, quant, has_bias, count):
    mlp = llama_on(device, quant, mlp_bias=has_bias).mlp
    nmgen.warm_up(mlp, 5)
    x = torch.randn(5, mlp.up_proj.in_features, device=device, dtype=torch.float16)
    y, code = compiled_code(mlp, x)
    assert code.count("= torch.ops.nmgen.linear_codes.default(") == count
    with torch.no_grad():
        assert_same(y, mlp(x))


def test_a_compiled_norm_makes_them(device):
    block = llama_on(device)

    def second_half(x):
        return block.mlp(block.post_attention_layernorm(x + x.flip(0)))

    x = torch.randn(5, K, device=device, dtype=torch.float16)
    y, code = compiled_code(second_half, x)
    assert "'fp8', True" in code
    with torch.no_grad():
        assert_near(y, second_half(x), 0.05)


def test_the_command_compiles_the_variant(tmp_path):
    common = ["--shape=64x128", f"--quant={STATIC}", "--batch=1", "--gpu=H100", "--json", "--db", tmp_path / "ahead.db"]
    counts = [
        json.loads(run_command("compile", *common, f"--activation={name}"))["compiled"] for name in ("none", "relu")
    ]
    assert counts[1] == 2


def test_a_result_that_others_read_stays_plain(device):
    mlp = llama_on(device).mlp
    other = copy.deepcopy(mlp.down_proj)
    seen = []
    mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(other(*inputs)))
    x = torch.randn(5, mlp.up_proj.in_features, device=device, dtype=torch.float16)
    assert "linear_codes" not in compiled_code(mlp, x)[1]
