"""The compiler pass, on vLLM's own operators. Only a GPU's engine runs passes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from vllm import ir

import nmgen
from nmgen.integrations.vllm.norms import NormPass
from support import K, assert_near, pruned_linear

RMS, ADD_RMS = torch.ops.vllm_ir.rms_norm, torch.ops.vllm_ir.fused_add_rms_norm


def rewritten(function):
    """The operators that are left, after checking that the answers are the same."""
    operands = [torch.randn(shape, dtype=torch.float16) for shape in ((5, K), (5, K), (K,))]
    with torch.no_grad(), ir.ops.rms_norm.set_priority(["native"]), ir.ops.fused_add_rms_norm.set_priority(["native"]):
        traced = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*operands)
        NormPass()(traced.graph)
        traced.graph.eliminate_dead_code()
        traced.recompile()
        for found, wanted in zip(traced(*operands), function(*operands), strict=True):
            assert_near(found, wanted, 0.02)
    return [node for node in traced.graph.nodes if "norm" in str(node.target)]


def layer_with(quant):
    return nmgen.SparseLinear.from_linear(pruned_linear(dtype=torch.float16), quant=quant)


@pytest.mark.parametrize(("quant", "codes"), [("w4a16", "none"), ("w8a8-fp8", "fp8"), ("w8a8-int8,outliers", "none")])
def test_a_norm_ahead_of_layers_becomes_ours_and_makes_their_codes(quant, codes):
    first, second = layer_with(quant), layer_with(quant)

    def block(x, residual, weight):
        y, total = ADD_RMS(x, residual, weight, 1e-5)
        return first(y), second(y), first(RMS(total, None, 0.5)), total

    norms = rewritten(block)
    assert [(node.target, node.args[6]) for node in norms] == [(torch.ops.nmgen.norm.default, codes)] * 2


def test_static_codes_pass_from_a_norm_through_an_mlp():
    options = {"quant": "w8a8-fp8,static", "activation": "silu"}
    up, down = (
        nmgen.SparseLinear.from_linear(pruned_linear(dtype=torch.float16, n=K), input_scale=scale, **options)
        for scale in (0.02, 0.004)
    )
    (norm,) = rewritten(lambda x, residual, weight: [down(up(RMS(x, weight, 1e-5)))])
    products = [node for node in norm.graph.nodes if "linear" in str(node.target)]
    assert [node.target for node in products] == [torch.ops.nmgen.linear_codes.default, torch.ops.nmgen.linear.default]
    assert [node.args[0].meta["val"].dtype for node in products] == [torch.float8_e4m3fn] * 2


def test_other_norms_stay_with_vllm():
    plain, quantising = layer_with("w4a16"), layer_with("w8a8-fp8")

    def block(x, residual, weight):
        shared, mixed = RMS(x, weight, 1e-5), RMS(residual, weight, 1e-5)
        partial, wider = RMS(x, weight, 1e-5, K // 2), RMS(x, weight.float(), 1e-5)
        return plain(shared), shared, plain(mixed), quantising(mixed), plain(partial), plain(wider)

    assert [node.target for node in rewritten(block)] == [RMS.default] * 4
