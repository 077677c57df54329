"""TransformerConv beside PyTorch Geometric's, which runs in float64."""

import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import nmgen
from attention_support import HEADS, D, random_edges
from nmgen import _edges
from support import assert_near

FEATURES, NODES = 12, 50


def conv_pair(device, in_channels=FEATURES, **options):
    import torch_geometric

    theirs = torch_geometric.nn.TransformerConv(in_channels, D, HEADS, **options)
    ours = nmgen.TransformerConv(in_channels, D, HEADS, **options)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours.to(device), theirs.to(device, torch.float64)


def assert_match(ours, theirs, inputs, edge_index, edge_attr=None, our_edges=None):
    """In the result, and in the gradients of inputs and parameters. `inputs` has one tensor or two."""

    def run(conv, dtype, edges):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        attributes = [] if edge_attr is None else [edge_attr.detach().to(dtype).requires_grad_()]
        out = conv(tuple(leaves) if len(leaves) == 2 else leaves[0], edges, *attributes)
        parameters = [x for x in conv.parameters() if x.requires_grad]
        return out, torch.autograd.grad(out.sin().sum(), [*leaves, *attributes, *parameters], allow_unused=True)

    found, found_gradients = run(ours, torch.float32, edge_index if our_edges is None else our_edges)
    expected, expected_gradients = run(theirs, torch.float64, edge_index)
    assert_near(found, expected)
    # The keys' bias has a gradient of zero, which only an absolute bound can check.
    torch.testing.assert_close(found_gradients, expected_gradients, rtol=1e-4, atol=2e-4, check_dtype=False)


def features(device, nodes=NODES, width=FEATURES):
    return torch.randn(nodes, width, device=device)


@pytest.fixture
def preparations(monkeypatch):
    """Weak references to the graphs that are prepared."""
    made = []
    prepare = _edges.from_edge_index

    def recording(*arguments):
        made.append(weakref.ref(edges := prepare(*arguments)))
        return edges

    monkeypatch.setattr(_edges, "from_edge_index", recording)
    return made


def test_every_option_matches(device):
    for options in [
        {},
        {"concat": False},
        {"beta": True},
        {"beta": True, "concat": False, "bias": False},
        {"beta": True, "root_weight": False},
        {"edge_dim": 5, "aggr": "sum"},
    ]:
        ours, theirs = conv_pair(device, **options)
        assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
        edge_attr = features(device, 400, 5) if "edge_dim" in options else None
        assert_match(ours, theirs, [features(device)], random_edges().to(device), edge_attr)


def test_a_bipartite_pair(device):
    ours, theirs = conv_pair(device, (7, FEATURES), edge_dim=5, beta=True)
    inputs = [features(device, 70, 7), features(device, 30)]
    assert_match(ours, theirs, inputs, random_edges(70, 30).to(device), features(device, 400, 5))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_form_of_edge_index(device):
    from torch_geometric import EdgeIndex

    ours, theirs = conv_pair(device, edge_dim=5)
    adj_t = (torch.rand(30, 70, device=device) < 0.1).float()
    edge_index = adj_t.nonzero().t().flip(0)
    inputs, edge_attr = [features(device, 70), features(device, 30)], features(device, edge_index.shape[1], 5)
    for form in (
        edge_index.int(),
        EdgeIndex(edge_index.contiguous()),
        adj_t.to_sparse_coo(),
        adj_t.to_sparse_csr(),
        nmgen.Graph.from_edge_index(edge_index, (70, 30)),
    ):
        assert_match(ours, theirs, inputs, edge_index, edge_attr, our_edges=form)


def test_no_edges_and_no_nodes(device):
    ours, theirs = conv_pair(device)
    for nodes in (3, 0):
        assert_match(ours, theirs, [features(device, nodes)], torch.empty(2, 0, dtype=torch.int64, device=device))


def test_lazy_sizes_come_from_the_input_or_a_state_dict():
    called, loaded = (nmgen.TransformerConv(-1, D, HEADS, edge_dim=-1) for _ in range(2))
    arguments = features("cpu"), random_edges(), features("cpu", 400, 5)
    expected = called(*arguments)
    loaded.load_state_dict(called.state_dict())
    assert torch.equal(loaded(*arguments), expected)
    _, theirs = conv_pair("cpu", edge_dim=5)
    theirs.load_state_dict(called.state_dict())
    assert_match(called, theirs, arguments[:1], *arguments[1:])


def test_a_hooked_or_replaced_projection_is_called():
    ours, theirs = conv_pair("cpu")
    for conv in (ours, theirs):
        conv.lin_value.register_forward_hook(lambda module, inputs, y: 2 * y)
    assert_match(ours, theirs, [features("cpu")], random_edges())
    ours, theirs = conv_pair("cpu")
    for conv in (ours, theirs):
        conv.lin_value.register_full_backward_pre_hook(lambda module, gradients: (2 * gradients[0],))
    assert_match(ours, theirs, [features("cpu")], random_edges())
    ours, theirs = conv_pair("cpu")
    for conv in (ours, theirs):
        conv.lin_query = nn.Sequential(conv.lin_query, nn.Tanh())
    assert_match(ours, theirs, [features("cpu")], random_edges())


def test_the_result_may_be_changed_in_place():
    ours, theirs = conv_pair("cpu", root_weight=False)
    for conv in (ours, theirs):
        conv.register_forward_hook(lambda module, inputs, out: out.relu_())
    assert_match(ours, theirs, [features("cpu")], random_edges())


def test_dropout_acts_only_in_training():
    ours, theirs = conv_pair("cpu", dropout=0.5)
    x, edge_index = features("cpu"), random_edges()
    assert not torch.equal(ours(x, edge_index), ours(x, edge_index))
    assert_match(ours.eval(), theirs.eval(), [x], edge_index)


def test_reset_parameters_draws_them_all_again():
    conv = nmgen.TransformerConv(FEATURES, D, beta=True, edge_dim=3)
    before = [parameter.clone() for parameter in conv.parameters()]
    conv.reset_parameters()
    assert not any(map(torch.equal, before, conv.parameters()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edge_index_is_prepared_once_until_it_changes_or_goes(device, preparations, mode):
    first, second = (nmgen.TransformerConv(FEATURES, FEATURES).to(device) for _ in range(2))
    with mode():
        x, edge_index = features(device), random_edges().to(device)
        before = second(first(x, edge_index), edge_index)
        assert len(preparations) == 1
        edge_index[0].copy_(edge_index[0].flip(0))
        after = second(first(x, edge_index), edge_index)
        assert [reference() is not None for reference in preparations] == [False, True]
        assert not torch.equal(before, after)
        assert len(first(features(device, NODES + 1), edge_index)) == NODES + 1
        del edge_index
        assert [reference() for reference in preparations] == [None] * 3


def test_a_tensor_in_the_place_of_a_freed_one_is_prepared_afresh(device):
    ours, theirs = conv_pair(device)
    for _ in range(5):
        assert_match(ours, theirs, [features(device)], random_edges().to(device))


def test_a_write_through_numpy_is_noticed():
    ours, theirs = conv_pair("cpu")
    x, edge_index = features("cpu"), random_edges()
    ours(x, edge_index)
    edge_index.numpy()[0] = 3
    assert_match(ours, theirs, [x], edge_index)


def test_one_compiled_layer_serves_every_batch(device):
    torch.compiler.reset()
    ours, theirs = conv_pair(device, edge_dim=5)
    ours.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, nodes, edges in [("default", 50, 400), ("fail_on_recompile", 61, 333)]:
        inputs, edge_attr = [features(device, nodes)], features(device, edges, 5)
        with torch.compiler.set_stance(stance):
            assert_match(ours, theirs, inputs, random_edges(nodes, nodes, edges).to(device), edge_attr)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@torch.no_grad()
def test_a_cuda_graph_takes_a_graph_but_not_a_tensor():
    conv = nmgen.TransformerConv(FEATURES, D, HEADS).cuda()
    x, edge_index = features("cuda"), random_edges().cuda()
    graph = nmgen.Graph.from_edge_index(edge_index, NODES)
    conv(x, graph)
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        out = conv(x, graph)
        with pytest.raises(nmgen.Error, match=r"pass an nmgen\.Graph"):
            conv(x, edge_index)
    x.normal_()
    recording.replay()
    assert_near(out, conv(x, edge_index))


def test_what_it_cannot_honour_is_refused_by_name():
    x, edge_index = features("cpu"), random_edges()
    conv = nmgen.TransformerConv(FEATURES, D)
    for call, message in [
        (lambda: nmgen.TransformerConv(4, 4, aggr="mean"), "aggr='mean'"),
        (lambda: nmgen.TransformerConv(4, 4, flow="target_to_source"), "flow="),
        (lambda: nmgen.TransformerConv(4, 4, hedas=2), "no argument hedas"),
        (lambda: nmgen.TransformerConv(4, 257), "out_channels is 257"),
        (lambda: nmgen.TransformerConv(FEATURES, 4, edge_dim=3)(x, edge_index), "edge_attr is missing"),
        (lambda: conv(x, edge_index, features("cpu", 400, 3)), "edge_attr unless"),
        (lambda: conv(x, edge_index, return_attention_weights=True), "return_attention_weights"),
        (lambda: conv((x, None), edge_index), "pair with a None"),
        (lambda: conv(x, edge_index.tolist()), "edge_index must be"),
        (lambda: conv(torch.stack([x, x]), edge_index), r"must be \[nodes, in_channels\]"),
        (lambda: conv(x[:40], edge_index), "there are 40 such nodes"),
        (lambda: conv(x, torch.eye(40).to_sparse_coo()), r"\[targets, sources\]"),
    ]:
        with pytest.raises(nmgen.Error, match=message):
            call()


def test_it_needs_no_pytorch_geometric():
    program = "import sys; sys.modules['torch_geometric'] = None; import nmgen; print(nmgen.TransformerConv(4, 8))"
    assert "lin_query" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_example_trains_to_the_same_loss(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "graph_transformer.py"))
    ours, theirs = example["train_both"](device, steps=15)
    assert ours == pytest.approx(theirs, rel=2e-3)
    assert ours[-1] < ours[0] / 2
