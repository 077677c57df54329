"""The registered operators, torch.compile, and PyTorch's streams, graphs and allocator."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nmgen
from support import K, assert_near, exact, layer_pair, logits, model_pair, tiny_model


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("bias", [False, True])
def test_opcheck(device, bias):
    _, layer = layer_pair(device, bias=bias)
    x = torch.randn(4, 2, K, device=device).transpose(0, 1).requires_grad_()
    linear = torch.library.opcheck(torch.ops.nmgen.linear.default, (x, layer._packed, layer.bias, layer._kind.key))
    expand = torch.library.opcheck(torch.ops.nmgen.expand.default, (layer._packed, layer._kind.key))
    dy = torch.randn(4, 2, 40, device=device).transpose(0, 1)
    gradient = torch.library.opcheck(torch.ops.nmgen.input_gradient.default, (dy, layer._packed, layer._kind.key, 7, 2))
    assert {*linear.values(), *expand.values(), *gradient.values()} == {"SUCCESS"}


def test_the_operator_refuses_another_layers_buffer(device):
    _, layer = layer_pair(device)
    with pytest.raises(nmgen.Error, match="packed buffer"):
        torch.ops.nmgen.linear(torch.randn(8, K, device=device), layer._packed[16:], None, layer._kind.key)


@torch.no_grad()
def test_one_compiled_graph_serves_every_batch(device):
    dense, sparse = layer_pair(device)
    compiled = torch.compile(sparse, fullgraph=True, dynamic=True)
    compiled(torch.randn(7, K, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (5, 8, 300):
            x = torch.randn(m, K, device=device)
            assert_near(compiled(x), exact(dense, x))


def test_compiled_gradients_under_autocast(device):
    dense, sparse = layer_pair(device)
    compiled = torch.compile(sparse, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(8, K, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = compiled(x)
    assert y.dtype == torch.bfloat16
    assert_near(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(dense(x).sum(), x)[0], 1e-2)


def test_a_compiled_model_may_look_at_the_weight_for_free(device):
    dense, sparse = model_pair(tiny_model("t5").to(device))
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    sparse.encoder.block[0].layer[1].compile(fullgraph=True, backend=backend)
    assert_near(logits(sparse), logits(dense))
    (graph,) = graphs
    assert "nmgen.linear" in graph.code
    assert "nmgen.expand" not in graph.code


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_a_trace_records_the_operator(device):
    dense, sparse = layer_pair(device)
    traced = torch.jit.trace(sparse, torch.randn(8, K, device=device), check_trace=False)
    x = torch.randn(8, K, device=device)
    assert_near(traced(x), exact(dense, x))


@pytest.mark.gpu
@torch.no_grad()
def test_a_call_allocates_only_its_result():
    _, sparse = layer_pair("cuda", torch.bfloat16)
    x = torch.randn(8, K, device="cuda", dtype=torch.bfloat16)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    sparse(x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.mark.gpu
@pytest.mark.parametrize("k", [K, 203])
@torch.no_grad()
def test_a_cuda_graph_follows_its_input_and_a_loaded_weight(k):
    _, sparse = layer_pair("cuda", torch.float16, k=k)
    x = torch.zeros(8, k, device="cuda", dtype=torch.float16)
    sparse(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = sparse(x)
    dense, other = layer_pair("cuda", torch.float16, k=k)
    sparse.load_state_dict(other.state_dict())
    x.normal_()
    graph.replay()
    assert_near(y, exact(dense, x))


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead_mode():
    dense, sparse = layer_pair("cuda", torch.bfloat16)
    compiled = torch.compile(sparse, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(8, K, device="cuda", dtype=torch.bfloat16)
        assert_near(compiled(x), exact(dense, x))


@pytest.mark.gpu
@torch.no_grad()
def test_compiled_kernels_under_pdl_wait_for_every_earlier_layer():
    """The first layer is slow, and the sum may start with it still running."""
    k = 32768
    dense_first, first = layer_pair("cuda", torch.bfloat16, n=K, k=k)
    dense_second, second = layer_pair("cuda", torch.bfloat16, n=K)

    @torch.compile(fullgraph=True, options={"triton.enable_pdl": True})
    def block(x):
        hidden = first(x.relu())
        return 2 * hidden + second(hidden)

    x = torch.zeros(8, k, device="cuda", dtype=torch.bfloat16)
    block(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block(x)
    for _ in range(50):
        x.normal_()
        graph.replay()
        hidden = exact(dense_first, x.relu())
        assert_near(y, 2 * hidden + exact(dense_second, hidden))


@pytest.mark.gpu
def test_threads_with_streams_of_their_own():
    dense, sparse = layer_pair("cuda", torch.float16, k=203)

    @torch.no_grad()
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(8, 203, device="cuda", dtype=torch.float16)
            torch.cuda._sleep(10_000_000)  # A launch on any other stream would see the zeros.
            x.normal_()
            return sparse(x).cpu(), exact(dense, x).cpu()

    with ThreadPoolExecutor(4) as pool:
        for found, expected in pool.map(work, range(8)):
            assert_near(found, expected)


@pytest.mark.gpu
@torch.no_grad()
def test_a_thread_that_has_no_context():
    dense, sparse = layer_pair("cuda")
    x = torch.randn(8, K, device="cuda")
    sparse(x)  # Leaves a block in the allocator, so that the thread asks CUDA for nothing itself.
    with ThreadPoolExecutor(1) as pool:
        assert_near(pool.submit(torch.no_grad()(sparse.forward), x).result(), exact(dense, x))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    dense, sparse = layer_pair("cuda:1")
    x = torch.randn(8, K, device="cuda:1", requires_grad=True)
    assert_near(sparse(x), exact(dense, x))
    assert_near(torch.autograd.grad(sparse(x).sum(), x)[0], torch.autograd.grad(dense(x).sum(), x)[0])
    assert torch.cuda.current_device() == 0
