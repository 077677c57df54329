"""GATConv and GATv2Conv beside PyTorch Geometric's, which run in float64, and under that package's tools."""

import copy
import io
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric import explain
from torch_geometric.data import Data

import nmgen
from attention_support import HEADS, D, hub_edges, random_edges
from nmgen._attention import additive_conv, gpu
from nmgen._models import attention
from support import assert_near

FEATURES, NODES, EDGES = 12, 50, 400
EDGE_TYPES = [("a", "cites", "b"), ("b", "reads", "a"), ("a", "knows", "a")]

pytestmark = [
    pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"]),
    pytest.mark.filterwarnings("ignore:Sparse", "ignore:`torch.jit"),
]


def pair_of(name, device, make):
    """`make(a class)` for ours and for theirs, with the same random parameters."""
    ours, theirs = make(getattr(nmgen, name)), make(getattr(pyg, name))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs.to(device)


def conv_pair(name, device, in_channels=FEATURES, d=D, **options):
    ours, theirs = pair_of(name, device, lambda conv: conv(in_channels, d, HEADS, **copy.deepcopy(options)))
    return ours, theirs.double()


def features(device, nodes=NODES, width=FEATURES):
    return torch.randn(nodes, width, device=device)


def looped_edges(device, sources=NODES, targets=NODES):
    """Some are self-loops, and one of those is repeated."""
    edge_index = random_edges(sources, targets)
    edge_index[:, :4] = torch.tensor([3, 3, 0, 9])
    return edge_index.to(device)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, check_dtype=False)


def assert_match(ours, theirs, inputs, edge_index, edge_attr=None, our_edges=None, **options):
    """In the results, and in the gradients of inputs and parameters. `inputs` has one tensor or two."""

    def run(conv, dtype, edges):
        *x, attributes = (None if x is None else x.detach().to(dtype).requires_grad_() for x in (*inputs, edge_attr))
        out = conv(tuple(x) if len(x) == 2 else x[0], edges, attributes, **options)
        out, (ids, weights) = out if isinstance(out, tuple) else (out, (None, out[:0]))
        loss = out.sin().sum() + (3 * weights).sin().sum()
        leaves = [leaf for leaf in (*x, attributes, *conv.parameters()) if leaf is not None]
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return out, None if ids is None else ids.to_dense(), weights, gradients

    found = run(ours, torch.float32, edge_index if our_edges is None else our_edges)
    assert_close(found, run(theirs, torch.float64, edge_index))


@pytest.fixture
def fused_calls(monkeypatch):
    calls, attend = [], additive_conv.attend
    monkeypatch.setattr(additive_conv, "attend", lambda *arguments: calls.append(None) or attend(*arguments))
    return calls


@pytest.mark.parametrize("with_weights", [None, True])
def test_every_option_matches(name, device, with_weights, fused_calls):
    fused = [
        {},
        {"concat": False, "residual": True, "negative_slope": 1.5},
        {"bias": False, "add_self_loops": False, "negative_slope": 0},
        {"flow": "target_to_source", "edge_dim": 5, "residual": True},
        *({"edge_dim": edge_dim, "d": 40, "add_self_loops": False} for edge_dim in (1, 75, HEADS * 40)),
        *({"edge_dim": 5, "fill_value": fill} for fill in ("add", "min", "max", "mul", 2, torch.arange(5.0))),
        {"share_weights": True} if name == "GATv2Conv" else {"in_channels": (FEATURES, FEATURES)},
    ]
    plain = [{"aggr": "mean", "edge_dim": 5}, {"aggr": "max", "flow": "target_to_source"}, {"d": 257}]
    for options in fused + plain:
        ours, theirs = conv_pair(name, device, **options)
        assert repr(ours) == repr(theirs)
        assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
        edge_attr = features(device, EDGES, options["edge_dim"]) / 2 if "edge_dim" in options else None
        arguments = [features(device)], looped_edges(device), edge_attr
        assert_match(ours, theirs, *arguments, return_attention_weights=with_weights)
    assert len(fused_calls) == len(fused)


def test_a_bipartite_pair(name, device):
    inputs, edge_index = [features(device, 70, 7), features(device, 30)], looped_edges(device, 70, 30)
    pair = conv_pair(name, device, (7, FEATURES), edge_dim=1)
    assert_match(*pair, inputs, edge_index, torch.randn(EDGES, device=device), return_attention_weights=True)
    if name == "GATConv":
        assert_match(*pair, [inputs[0], None], edge_index, size=(70, 30))
        assert_match(*pair, [inputs[0], None], edge_index)
        for size in [(70, None), (None, 30)]:
            assert_match(*conv_pair(name, device, 7, add_self_loops=False), [inputs[0], None], edge_index, size=size)


def test_the_reversed_flow_is_that_of_the_flipped_edges_on_every_path(name, device):
    inputs, edge_index = [features(device, 70, 7), features(device, 30)], looped_edges(device, 70, 30)
    ours, theirs = conv_pair(name, device, (7, FEATURES))
    ours.flow = "target_to_source"
    for edges in (edge_index.flip(0), nmgen.Graph.from_edge_index(edge_index.flip(0), (30, 70))):
        assert_match(ours, theirs, inputs, edge_index, our_edges=edges)
        with ours.register_message_forward_hook(lambda *_: None):
            assert_match(ours, theirs, inputs, edge_index, our_edges=edges)


@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_every_form_of_edge_index(name, device, aggr):
    pair = conv_pair(name, device, edge_dim=5, aggr=aggr)
    adj_t = (torch.rand(30, 70, device=device) < 0.2).float()
    edge_index = adj_t.nonzero().t().flip(0).contiguous()
    inputs, edge_attr = [features(device, 70), features(device, 30)], features(device, edge_index.shape[1], 5)
    graph = nmgen.Graph.from_edge_index(edge_index, (70, 30))
    for form in (edge_index.int(), torch_geometric.EdgeIndex(edge_index), graph):
        assert_match(*pair, inputs, edge_index, edge_attr, our_edges=form, return_attention_weights=True)
    for matrix in (adj_t.to_sparse_coo(), adj_t.to_sparse_csr()):
        assert_match(*pair, inputs, matrix, return_attention_weights=True)
        assert pair[0](tuple(inputs), matrix, return_attention_weights=True)[1][0].layout == matrix.layout
    with_features = torch.sparse_coo_tensor(edge_index.flip(0), edge_attr, (30, 70, 5)).coalesce()
    assert_near(pair[0](tuple(inputs), with_features), pair[0](tuple(inputs), edge_index, edge_attr))


def test_a_flag_of_another_type_gives_a_kind_that_the_library_takes(name):
    conv = getattr(nmgen, name)(FEATURES, D, HEADS, add_self_loops=1)
    for run in (*attention.recorded_runs(conv, (features("cpu"), random_edges())), *attention.declared_runs(conv)):
        gpu.kernels_for.__wrapped__(*run.kind)  # Its cache takes 1 for True.


def test_no_edges_and_no_nodes(name, device):
    for nodes, add_self_loops in [(3, True), (3, False), (0, True)]:
        pair = conv_pair(name, device, add_self_loops=add_self_loops)
        edge_index = torch.empty(2, 0, dtype=torch.int64, device=device)
        assert_match(*pair, [features(device, nodes)], edge_index, return_attention_weights=True)


def test_the_same_seed_draws_the_same_parameters_and_lazy_ones_have_their_range(name):
    def state(package, in_channels, edge_dim):
        torch.manual_seed(1)
        conv = getattr(package, name)(in_channels, D, HEADS, edge_dim=edge_dim, residual=True)
        conv(features("cpu"), looped_edges("cpu"), features("cpu", EDGES, 5))
        return conv.state_dict()

    assert_close(state(nmgen, FEATURES, 5), state(pyg, FEATURES, 5))
    ranges = ({key: x.abs().max() for key, x in state(package, (-1, -1), -1).items()} for package in (nmgen, pyg))
    torch.testing.assert_close(*ranges, rtol=0.2, atol=0)


def test_a_lazy_layer_that_was_loaded_knows_its_kernels_and_compiles(name):
    torch.compiler.reset()
    sized, lazy = (getattr(nmgen, name)(FEATURES, D, HEADS, edge_dim=edge_dim) for edge_dim in (3, -1))
    lazy.load_state_dict(sized.state_dict())
    assert list(attention.declared_runs(lazy)) == list(attention.declared_runs(sized))
    arguments = features("cpu"), random_edges(), features("cpu", EDGES, 3)
    assert_close(torch.compile(lazy, backend="aot_eager", dynamic=True)(*arguments), sized(*arguments))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float64])
def test_edge_features_of_another_dtype_are_taken_as_numbers(name, device, dtype):
    conv, _ = conv_pair(name, device, edge_dim=3)
    x, edge_index, flags = features(device), looped_edges(device), features(device, EDGES, 3) > 0
    assert torch.equal(conv(x, edge_index, flags.to(dtype)), conv(x, edge_index, flags.float()))


def test_the_weights_are_those_that_dropout_left_and_the_result_follows_them(name, device):
    ours, theirs = conv_pair(name, device, dropout=0.5)
    x, edge_index = features(device), looped_edges(device)
    out, (_, weights) = ours(x, edge_index, return_attention_weights=True)
    is_kept = weights != 0
    assert is_kept.float().mean().item() == pytest.approx(0.5, abs=0.1)
    theirs.eval().register_edge_update_forward_hook(lambda module, inputs, alpha: 2 * is_kept * alpha)
    expected, (_, expected_weights) = theirs(x.double(), edge_index, return_attention_weights=True)
    assert_close((out, weights), (expected, expected_weights))
    assert_close(
        torch.autograd.grad(out.sin().sum(), [weights, *ours.parameters()]),
        torch.autograd.grad(expected.sin().sum(), [expected_weights, *theirs.parameters()]),
    )
    assert isinstance(ours(x, edge_index, return_attention_weights=False), Tensor)


def test_autocast_gives_their_dtype_and_the_same_bits_each_time(name, device):
    for bias in (True, False):
        ours, theirs = pair_of(name, device, lambda conv, bias=bias: conv(FEATURES, D, HEADS, edge_dim=5, bias=bias))
        x, edge_index = features(device, 100).requires_grad_(), hub_edges().to(device)
        arguments = x, edge_index, features(device, edge_index.shape[1], 5)
        with torch.autocast(device, torch.bfloat16):
            outs = [conv(*arguments) for conv in (ours, ours, theirs)]
        assert outs[0].dtype is outs[2].dtype
        assert_near(outs[0], theirs(*arguments), 2e-2)
        first, second = ((out, *torch.autograd.grad(out.sum(), [x, *ours.parameters()])) for out in outs[:2])
        assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(("edge_dim", "d"), [(3, D), (40, 128)])
def test_outside_the_kernels_no_tensor_has_edges_by_d(name, device, edge_dim, d):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            self.elements = max([self.elements, *(x.numel() for x in tree_leaves(results) if isinstance(x, Tensor))])
            return results

    conv, edge_index = getattr(nmgen, name)(FEATURES, d, HEADS, edge_dim=edge_dim).to(device), hub_edges().to(device)
    edges = edge_index.shape[1]
    # A subclass takes the route of the operators, whose insides a mode does not see.
    x = features(device, 100).as_subclass(type("Traced", (Tensor,), {}))
    with Largest() as largest:
        out, (_, weights) = conv(x, edge_index, features(device, edges, edge_dim), return_attention_weights=True)
        (out.sum() + weights.square().sum()).backward()
    assert edges < largest.elements < edges * d / 2


def test_one_compiled_layer_serves_every_batch(name, device):
    torch.compiler.reset()
    ours, theirs = conv_pair(name, device)
    ours.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, nodes, edges in [("default", 50, 400), ("fail_on_recompile", 61, 333)]:
        with torch.compiler.set_stance(stance):
            assert_match(ours, theirs, [features(device, nodes)], random_edges(nodes, nodes, edges).to(device))


def test_a_compiled_layer_leaves_the_listing_of_a_graph_to_an_operator(name, device, monkeypatch):
    torch.compiler.reset()
    conv, edge_index = getattr(nmgen, name)(4, 4, 2, edge_dim=3).to(device), random_edges(20, 20, 70).to(device)
    x, edge_attr = torch.randn(20, 4, device=device), torch.randn(70, 3, device=device)
    edges = (graph := nmgen.Graph.from_edge_index(edge_index, 20))._edges
    vars(edges).pop("edge_index", None)  # As on a GPU, where no tracer can follow `products` either.
    monkeypatch.setattr(type(edges), "products", torch.compiler.disable(type(edges).products))
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, graph, edge_attr), conv(x, edge_index, edge_attr))


@pytest.mark.gpu
def test_a_cuda_graph_of_both_passes_follows_its_input(name):
    conv, _ = conv_pair(name, "cuda")
    x, graph = features("cuda", 100), nmgen.Graph.from_edge_index(hub_edges().cuda(), 100)

    def step():
        return torch.autograd.grad(conv(x, graph).sin().sum(), list(conv.parameters()))

    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph(), stream=stream):
            found = step()
        x.normal_()
        recording.replay()
        assert_close(found, step())


def test_what_it_cannot_honour_is_refused_by_name(name):
    conv_class, x, edge_index = getattr(nmgen, name), features("cpu"), random_edges()
    conv, unlooped = (conv_class(FEATURES, D, edge_dim=3, add_self_loops=loops) for loops in (True, False))
    for call, message in [
        (lambda: conv_class(4, 4, fill_value="median"), "fill_value is 'median'"),
        (lambda: conv(x, edge_index, features("cpu", 7, 3)), "edge_attr has 7 rows, but there are 400"),
        (lambda: unlooped(x, edge_index, features("cpu", 7, 3)), "edge_attr has 7 rows, but there are 400"),
        (lambda: conv(x[:40], edge_index, features("cpu", EDGES, 3)), "there are 40 such nodes"),
        (lambda: conv(torch.stack([x, x]), edge_index), r"must be \[nodes, in_channels\]"),
        (lambda: conv(x, edge_index.tolist()), "edge_index must be"),
        (lambda: conv(x, edge_index, size=(50, 9)), "size is")
        if name == "GATConv"
        else (lambda: conv((x, None), edge_index), "pair with a None"),
    ]:
        with pytest.raises(nmgen.Error, match=message):
            call()


class Net(nn.Module):
    def __init__(self, conv, in_channels=FEATURES, **options):
        super().__init__()
        self.first, self.second = conv(in_channels, D, HEADS, **options), conv(HEADS * D, D, HEADS, **options)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.mark.parametrize("algorithm", [lambda: explain.GNNExplainer(epochs=3), explain.AttentionExplainer])
def test_explainers_find_the_same_edges_and_leave_the_layers_fused(name, device, algorithm, fused_calls):
    models, graph, masks = pair_of(name, device, Net), (features(device), looped_edges(device)), []
    for model in models:
        torch.manual_seed(0)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        masks.append(explain.Explainer(model, algorithm(), "model", config, edge_mask_type="object")(*graph).edge_mask)
    assert masks[1].any()
    assert_close(*masks)
    fused_calls.clear()
    assert_close(*(model(*graph) for model in models))
    assert len(fused_calls) == 2


def test_hooks_and_overridden_steps_are_called(name, device):
    graph = features(device), looped_edges(device)
    models = pair_of(name, device, Net)
    for model in models:
        model.first.register_edge_update_forward_hook(lambda module, inputs, alpha: alpha.sqrt())
        model.second.register_message_forward_hook(lambda module, inputs, out: out + inputs[0]["x_j"])
    assert_close(*(model(*graph) for model in models))
    models = pair_of(name, device, Net)
    for model in models:
        model.first.edge_update = lambda index, **others: index[:, None].expand(-1, HEADS).sin() / 8
    assert_close(*(model(*graph) for model in models))


@pytest.mark.parametrize("fill_value", ["mean", 2.0, torch.tensor([3.0])], ids=str)
def test_an_overridden_step_gets_edge_attr_as_it_was_given(name, device, fill_value):
    """So a subclass can weigh the edges."""
    arguments = [features(device)], looped_edges(device), torch.rand(EDGES, device=device)
    for edge_dim in (None, 1) if name == "GATConv" else (1,):
        ours, theirs = conv_pair(name, device, edge_dim=edge_dim, fill_value=fill_value)
        with ours.register_message_forward_hook(lambda *_: None):
            assert_match(ours, theirs, *arguments)
        for conv in (ours, theirs):
            conv.edge_update = lambda edge_attr, **others: edge_attr[:, None].expand(-1, HEADS) / 8
        assert_match(ours, theirs, *arguments)


@pytest.mark.parametrize("fill_value", ["mean", "add", "min", "max", "mul"])
@pytest.mark.parametrize("of_old_loops", [1e30, torch.nan])
def test_the_features_of_replaced_loops_reach_no_gradient(name, device, fill_value, of_old_loops):
    ours, theirs = conv_pair(name, device, edge_dim=3, fill_value=fill_value)
    nodes, x = torch.arange(NODES, device=device), features(device)
    edge_index = torch.cat([torch.stack([nodes, nodes.roll(1)]), nodes.expand(2, -1)], 1)
    edge_attr = torch.cat([features(device, NODES, 3), x.new_full((NODES, 3), of_old_loops)]).requires_grad_()
    found, expected = (
        torch.autograd.grad(
            conv(x.to(dtype), edge_index, edge_attr.to(dtype)).sin().sum(), [edge_attr, *conv.parameters()]
        )
        for conv, dtype in ((ours, torch.float32), (theirs, torch.float64))
    )
    assert_close(found, expected)


def test_to_hetero_stays_fused(name, device, fused_calls):
    nodes = {"a": NODES, "b": 30}
    x = {kind: features(device, count) for kind, count in nodes.items()}
    edges = {kind: random_edges(nodes[kind[0]], nodes[kind[2]]).to(device) for kind in EDGE_TYPES}
    ours, theirs = (
        pyg.to_hetero(Net(getattr(package, name), (-1, -1), add_self_loops=False), (list(nodes), EDGE_TYPES)).to(device)
        for package in (nmgen, pyg)
    )
    found = ours(x, edges)
    theirs.load_state_dict(ours.state_dict())
    assert_close(found, theirs(x, edges))
    assert len(fused_calls) == 2 * len(EDGE_TYPES)


def test_the_batches_of_loaders_match(name, device):
    models, loader = pair_of(name, device, Net), torch_geometric.loader
    graphs = [Data(features("cpu", nodes), random_edges(nodes, nodes, 3 * nodes)) for nodes in (9, 1, 30, 14)]
    for batch in (*loader.DataLoader(graphs, batch_size=3), *loader.RandomNodeLoader(graphs[2], num_parts=2)):
        assert_close(*(model(batch.x.to(device), batch.edge_index.to(device)) for model in models))


class WithWeights(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv((FEATURES, FEATURES), D, HEADS, False, edge_dim=3, residual=True, flow="target_to_source")

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        return self.conv((x, 2 * x), edge_index, edge_attr, return_attention_weights=True)


def test_a_scripted_or_pickled_model_matches(name, device):
    graph = features(device), looped_edges(device)
    for make, arguments in [(Net, graph), (WithWeights, (*graph, features(device, EDGES, 3)))]:
        ours, theirs = pair_of(name, device, make)
        torch.jit.save(torch.jit.script(ours), saved := io.BytesIO())
        loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
        assert_close([loaded(*arguments), pickle.loads(pickle.dumps(ours))(*arguments)], 2 * [theirs(*arguments)])
        assert "nmgen::" not in str(loaded.inlined_graph)


def test_the_example_learns_the_karate_club_as_well(name, device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "graph_attention.py"))
    data = torch_geometric.datasets.KarateClub()[0]
    data.val_mask, data.test_mask = data.train_mask, ~data.train_mask
    ours, theirs = example["train_both"](data.to(device), name, epochs=60)
    assert ours > max(0.55, theirs - 0.15)
