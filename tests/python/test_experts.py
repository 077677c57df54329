import copy
import io
import pickle

import pytest
import torch
from torch.nn import functional

import nmgen
from support import assert_near, prune_, run_command

EXPERTS, HIDDEN, WIDTH, ACTIVE = 4, 64, 48, 2
GPT_OSS = {"alpha": 1.702, "limit": 0.5, "up_offset": 1.0}


def dense_experts(device="cpu", dtype=torch.float32, gated=True):
    """gate_up and down at 2:4, and their biases."""
    shapes = (EXPERTS, (1 + gated) * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    weights = [torch.randn(shape, device=device, dtype=dtype) / 6 for shape in shapes]
    for weight in weights:
        prune_(weight.flatten(0, 1))
    return [*weights, *(torch.randn(shape[:2], device=device, dtype=dtype) / 4 for shape in shapes)]


def routed(tokens, device="cpu", dtype=torch.float32, total=EXPERTS):
    weights, ids = torch.rand(tokens, total, device=device).topk(ACTIVE)
    return torch.randn(tokens, HIDDEN, device=device, dtype=dtype), ids, weights


def swiglu(z):
    gate, up = z.chunk(2, -1)
    return functional.silu(gate) * up


def clamped(z):
    gate, up = z.chunk(2, -1)
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-0.5, 0.5) + 1)


def exact(tensors, x, ids, weights, activation=swiglu, first=0):
    gate_up, down, gate_up_bias, down_bias = (tensor.double() for tensor in tensors)
    y = 0
    for expert in range(EXPERTS):
        z = activation(x.double() @ gate_up[expert].T + gate_up_bias[expert])
        y = y + (weights.double() * (ids == first + expert)).sum(-1, True) * (z @ down[expert].T + down_bias[expert])
    return y


@pytest.mark.parametrize(
    ("options", "activation", "dtype"),
    [
        ({}, swiglu, torch.float32),
        (GPT_OSS, clamped, torch.bfloat16),
        ({"gated": False, "activation": "relu2"}, lambda z: z.relu() ** 2, torch.float16),
    ],
)
def test_experts_match_a_loop_over_dense_ones(device, options, activation, dtype):
    tensors = dense_experts(device, dtype, options.get("gated", True))
    layer = nmgen.Experts.from_dense(*tensors, first_expert=2, total_experts=8, **options)
    assert layer.down.info.pattern == "2:4"
    assert torch.equal(layer.gate_up.dense(), tensors[0])
    for tokens in (0, 1, 37):
        x, ids, weights = routed(tokens, device, dtype, total=8)
        assert_near(layer(x, ids, weights), exact(tensors, x, ids, weights, activation, first=2))
    assert torch.equal(layer(x[None], ids[None].int(), weights[None])[0], layer(x, ids, weights))
    assert not layer(x, torch.full_like(ids, -1), weights * torch.nan).any()


@pytest.mark.parametrize(
    ("prune", "quant"),
    [
        ("2:4", "w4a16,group=32"),
        (None, "w8a16-fp8,block"),
        ("1:8/16x1", "none"),
        ("2:4", "w8a8-int8"),
        (None, "w4a16-mxfp4"),
        ("2:4", "w4a16-nvfp4"),
    ],
)
def test_experts_multiply_the_weights_that_they_hold(device, prune, quant):
    tensors = dense_experts(device, torch.bfloat16)
    layer = nmgen.Experts.from_dense(*tensors, prune=prune, quant=quant)
    alone = nmgen.SparseLinear(HIDDEN, 2 * WIDTH, False, dtype=torch.bfloat16, pattern="dense")
    alone.load_state_dict({"weight": tensors[0][3]})
    assert torch.equal(layer.gate_up.dense()[3].cpu(), type(alone).from_linear(alone, prune=prune, quant=quant).weight)
    x, ids, weights = routed(20, device, torch.bfloat16)
    held = [layer.gate_up.dense(), layer.down.dense(), *tensors[2:]]
    assert_near(layer(x, ids, weights), exact(held, x, ids, weights), 0.03 if "a8" in quant else None)


def test_outliers_keep_their_row_accurate_whatever_its_batch(device):
    tensors = dense_experts(device, torch.float16)
    layer = nmgen.Experts.from_dense(*tensors, quant="w8a8-int8,outliers=1", limit=1.0)
    x, ids, weights = routed(6, device, torch.float16)
    x.diagonal().fill_(300)
    held = [layer.gate_up.dense(), layer.down.dense(), *tensors[2:]]
    expected = exact(
        held, x, ids, weights, lambda z: functional.silu(z[:, :WIDTH].clamp(max=1)) * z[:, WIDTH:].clamp(-1, 1)
    )
    assert_near(layer(x, ids, weights), expected, 0.03)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_input_the_routing_weights_and_the_biases(device, compiled):
    tensors = dense_experts(device)
    layer = nmgen.Experts.from_dense(*tensors, first_expert=1, **GPT_OSS).requires_grad_()
    x, ids, weights = routed(9, device, total=6)
    leaves = [leaf.requires_grad_() for leaf in (x, weights, *tensors[2:])]
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    found = torch.autograd.grad(call(x, ids, weights).square().sum(), [x, weights, layer.gate_up.bias, layer.down.bias])
    expected = torch.autograd.grad(exact(tensors, x, ids, weights, clamped, first=1).square().sum(), leaves)
    for own, wanted in zip(found, expected, strict=True):
        assert_near(own, wanted)


def test_no_cuda_graph_takes_the_products_whose_launches_follow_the_routes():
    assert torch.Tag.cudagraph_unsafe in torch.ops.nmgen.expert_products.default.tags


def test_recording_gradients_changes_no_bit_and_saves_only_the_operands(device):
    layer, saved = nmgen.Experts.from_dense(*dense_experts(device, torch.bfloat16)[:2]), []
    x, ids, weights = routed(9, device, torch.bfloat16)
    expected = layer(x, ids, weights)
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own.data_ptr()), lambda _: None):
        assert torch.equal(layer(x.requires_grad_(), ids, weights), expected)
    assert set(saved) == {own.data_ptr() for own in (x, ids, weights, *layer.buffers())}


def test_a_gradient_can_be_differentiated(device):
    tensors = dense_experts(device)
    x, ids, weights = routed(5, device, total=6)
    leaves = x.requires_grad_(), weights.requires_grad_()

    def second(y):
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(own.square().sum() for own in first), leaves)

    found = second(nmgen.Experts.from_dense(*tensors)(x, ids, weights))
    for own, wanted in zip(found, second(exact(tensors, x, ids, weights)), strict=True):
        assert_near(own, wanted, 1e-4)


@torch.no_grad()
def test_a_compiled_layer_is_one_operator_at_any_batch(device):
    layer, graphs = nmgen.Experts.from_dense(*dense_experts(device)), []
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for tokens in (5, 11):
        operands = routed(tokens, device)
        assert torch.equal(compiled(*operands), layer(*operands))
    (graph,) = graphs
    assert [str(node.target) for node in graph.graph.nodes if "nmgen" in str(node.target)] == ["nmgen.experts.default"]
    buffers = layer.gate_up._packed, layer.down._packed, None, None
    torch.library.opcheck(torch.ops.nmgen.experts, (*operands, *buffers, layer._key))


def test_autocast_gives_its_own_dtype(device):
    tensors = dense_experts(device)
    x, ids, weights = routed(5, device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        y = nmgen.Experts.from_dense(*tensors)(x, ids, weights)
    assert y.dtype is torch.bfloat16
    assert_near(y, exact(tensors, x, ids, weights))


def test_experts_survive_state_dicts_pickles_and_changes_of_dtype(device):
    tensors = dense_experts(device, torch.bfloat16)
    layer = nmgen.Experts.from_dense(*tensors, quant="w8a16-int8,tensor", **GPT_OSS)
    operands = routed(6, device, torch.bfloat16)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    assert state["down.weight.scales"].unique().numel() > 1

    zeros, meta = (
        nmgen.Experts(EXPERTS, HIDDEN, WIDTH, True, at, torch.bfloat16, **GPT_OSS) for at in (device, "meta")
    )
    emptied = copy.deepcopy(meta).to_empty(device=device)
    assert not zeros(*operands).any()
    zeros.load_state_dict(state)
    meta.load_state_dict(state, assign=True)
    for key, value in state.items():
        emptied.load_state_dict({key: value}, strict=False)
    for other in (zeros, meta, emptied, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu().to(device)):
        assert torch.equal(other(*operands), layer(*operands))
    assert torch.equal(nmgen.Experts.from_dense(*tensors).float().down.dense(), tensors[1].float())


def test_one_expert_can_be_replaced(device):
    layer = nmgen.Experts.from_dense(*dense_experts(device))
    before = layer.down.dense()
    layer.down.store(1, layer.down.expert(-1))
    assert torch.equal(layer.down.dense(), before[[0, 3, 2, 3]])
    with pytest.raises(nmgen.Error, match="expert 1 is 96x64 fp32 under 2:4"):
        layer.down.store(1, layer.gate_up.expert(0))


def test_what_does_not_fit_is_refused():
    gate_up, down, *_ = dense_experts()
    layer = nmgen.Experts.from_dense(gate_up, down)
    x, ids, weights = routed(3)
    for call, message in [
        (lambda: layer(x[:, 1:], ids, weights), "the input is"),
        (lambda: layer(x, ids[1:], weights), "tensor of ids"),
        (lambda: layer(x, weights, ids), "tensor of ids"),
        (lambda: layer(x, ids, weights[:, :1]), "routing weights"),
        (lambda: nmgen.Experts.from_dense(gate_up, down.mT), "down must be 64x48"),
        (lambda: nmgen.Experts.from_dense(gate_up, down[1:]), r"each is \[experts, n, k\]"),
        (lambda: nmgen.Experts.from_dense(gate_up, torch.cat([down[:3], down[3:] + 1])), r"down\[3\]"),
        (lambda: nmgen.Experts(2, 8, 8, activation="gelu", alpha=2), "alpha is for silu"),
        (lambda: nmgen.Experts(3, HIDDEN, WIDTH).load_state_dict(layer.state_dict()), "the layer has 3 experts"),
    ]:
        with pytest.raises(nmgen.Error, match=message):
            call()


def test_the_command_compiles_what_a_layer_runs(tmp_path):
    layer = "--shape=48x64", "--experts=4", "--active=2", "--batch=1"
    assert run_command("emit", *layer, "--gpu=H100").count('extern "C" __global__') == 4
    # Four more are for the backward pass.
    assert "Compiled 8 kernels" in run_command("compile", *layer, "--gpu=H100", "--db", tmp_path / "tuning.db")


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 37])
def test_a_cuda_graph_replays_other_routes(tokens):
    layer = nmgen.Experts.from_dense(*dense_experts("cuda", torch.bfloat16))
    layer.prepare(tokens, ACTIVE)
    assert all(plan.family != "plain" for plan in layer.plan(tokens, ACTIVE))
    operands = routed(tokens, "cuda", torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*operands)
    for _ in range(3):
        for held, new in zip(operands, routed(tokens, "cuda", torch.bfloat16), strict=True):
            held.copy_(new)
        graph.replay()
        assert torch.equal(y, layer(*operands))
