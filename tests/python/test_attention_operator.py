"""Attention under torch.compile, and with PyTorch's streams, graphs and allocator."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nmgen
from attention_support import EDGE_OPERANDS, HEADS, Case, D, assert_all_near, assert_same_bits, hub_edges, random_edges
from support import assert_near


@pytest.fixture
def compile_():
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


@pytest.mark.parametrize("extras", [(), EDGE_OPERANDS], ids=str)
def test_opcheck(extras):
    case = Case("cpu", extras=extras)
    tensors = [case.operands.get(name) for name in ("q", "k", "v", *EDGE_OPERANDS)]
    arguments = (case.graph._handle, *tensors, torch.tensor([7]), None, 0.25, True)
    assert set(torch.library.opcheck(torch.ops.nmgen.attention.default, arguments).values()) == {"SUCCESS"}


def test_one_compiled_function_serves_every_graph(device, compile_):
    compiled = compile_(nmgen.sparse_attention, dynamic=True)
    for stance, size, edges in [("default", (50, 60), 400), ("fail_on_recompile", (71, 33), 250)]:
        case = Case(device, random_edges(*size, edges), size, extras=EDGE_OPERANDS)
        case.operands["edge_value"] = case.operands["edge_key"]
        with torch.compiler.set_stance(stance):
            assert_all_near(case.run(compiled), case.expected())


def test_compiled_autocast_keeps_a_float32_bias(device, compile_):
    case = Case(device, dtype=torch.bfloat16, extras=["bias"])
    case.operands["bias"] = (1000 + torch.randn(400, HEADS, device=device)).requires_grad_()
    autocast = torch.autocast(device, torch.bfloat16)
    assert_same_bits(case.run(autocast(compile_(nmgen.sparse_attention))), case.run())


def test_compiled_dropout_follows_manual_seed(compile_):
    case = Case("cpu")
    compiled = compile_(nmgen.sparse_attention)
    torch.manual_seed(1)
    expected = case.run(dropout=0.5)
    torch.manual_seed(1)
    assert_same_bits(case.run(compiled, dropout=0.5), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_backward_may_outlive_the_graph(compile_, is_compiled):
    case = Case("cpu")
    attention = compile_(nmgen.sparse_attention) if is_compiled else nmgen.sparse_attention
    out = attention(graph=nmgen.Graph.from_edge_index(case.edge_index, 50), **case.operands)
    gc.collect()
    assert_near(torch.autograd.grad(out, case.operands["v"], case.out_gradient)[0], case.expected()["v"])


def test_a_compiled_function_may_make_its_graph(compile_):
    def attention(edge_index, graph, **operands):
        return nmgen.sparse_attention(graph=nmgen.Graph.from_edge_index(edge_index, 50), **operands)

    compiled = compile_(attention, fullgraph=False)
    for case in (Case("cpu"), Case("cpu")):
        assert_all_near(case.run(compiled, edge_index=case.edge_index), case.expected())


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead_mode_follows_a_new_graph(compile_):
    compiled = compile_(nmgen.sparse_attention, backend="inductor", mode="reduce-overhead")
    for _ in range(4):
        case = Case("cuda")
        assert_near(
            compiled(graph=case.graph, **case.operands), nmgen.sparse_attention(graph=case.graph, **case.operands)
        )


@pytest.mark.gpu
def test_a_new_batch_compiles_nothing(monkeypatch):
    Case("cuda", random_edges(3000, 3000, 6500), (3000, 3000)).run()
    monkeypatch.setenv("NMGEN_NO_COMPILE", "1")
    for nodes, edges in [(2900, 6300), (3111, 6800)]:
        Case("cuda", random_edges(nodes, nodes, edges), (nodes, nodes)).check()
    with pytest.raises(nmgen.Error, match="NMGEN_NO_COMPILE"):
        Case("cuda", heads=7, d=11).run()


@pytest.mark.gpu
@torch.no_grad()
def test_slices_of_one_product_are_not_copied():
    graph = Case("cuda").graph
    qkv = torch.randn(50, 3, HEADS, D, device="cuda")

    def allocations(operands):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        nmgen.sparse_attention(*operands, graph)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    dense = [part.contiguous() for part in qkv.unbind(1)]
    allocations(dense)
    assert allocations(qkv.unbind(1)) == allocations(dense) <= 2  # The result, and perhaps a workspace.


def captured(run):
    """A CUDA graph of `run`, after a warm-up, and the results that it overwrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph(), stream=stream):
        results = run()
    return recording, results


@pytest.mark.gpu
def test_a_cuda_graph_of_both_passes_follows_its_operands():
    case = Case("cuda", hub_edges(), (100, 100))
    recording, found = captured(case.run)
    with torch.no_grad():
        for operand in case.operands.values():
            operand.normal_()
    recording.replay()
    assert_all_near(found, case.expected())


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_drops_other_edges():
    case = Case("cuda", extras=EDGE_OPERANDS)
    recording, found = captured(lambda: case.run(dropout=0.5))
    masks = []
    for _ in range(2):
        recording.replay()
        masks.append(found["edge_value"].any(-1))
        assert_all_near(found, case.expected(kept=masks[-1].double() * 2))
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_threads_with_streams_of_their_own_share_a_new_graph():
    edge_index = hub_edges()
    cases = [Case("cuda", edge_index, (100, 100)) for _ in range(4)]
    with torch.inference_mode():
        graph = nmgen.Graph.from_edge_index(cases[0].edge_index, 100)
    torch.cuda.synchronize()

    def work(case):
        case.graph = graph
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            case.run()
            torch.cuda._sleep(10_000_000)  # A launch on any other stream would see the old values.
            case.operands["v"].detach().neg_()
            found = case.run()
        stream.synchronize()
        return found

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, cases))
    for case, found in zip(cases, results, strict=True):
        assert_all_near(found, case.expected())


@pytest.mark.gpu
def test_a_dropped_graph_lasts_until_another_stream_has_used_it():
    case = Case("cuda")
    expected = case.run()["out"]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        nmgen.sparse_attention(graph=case.graph, **case.operands)  # The allocator then has blocks for this stream.
        torch.cuda._sleep(100_000_000)
        found = nmgen.sparse_attention(graph=case.graph, **case.operands)
    del case.graph
    successors = [torch.zeros(128, device="cuda") for _ in range(200)]  # They would take its blocks.
    torch.cuda.synchronize()
    del successors
    assert torch.equal(found, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_graph_on_a_gpu_that_is_not_the_current_one():
    Case("cuda:1").check()
    assert torch.cuda.current_device() == 0
