import copy
import gc
import pickle
import subprocess
import sys

import pytest
import torch

import nmgen
from attention_support import Case, assert_all_near, random_edges


def csr_of(edge_index, rows):
    """The edges must be sorted by target."""
    return torch.searchsorted(edge_index[1].contiguous(), torch.arange(rows + 1).to(edge_index)), edge_index[0]


def test_every_form_of_the_ids_gives_the_same_graph(device):
    edge_index = random_edges(70, 30)
    case = Case(device, edge_index[:, edge_index[1].argsort(stable=True)], (70, 30), extras=["bias"])
    expected = case.expected()
    offsets, columns = csr_of(case.edge_index, 30)
    for graph in (
        nmgen.Graph.from_edge_index(case.edge_index.int(), (70, 30)),
        nmgen.Graph.from_edge_index(case.edge_index.t().contiguous().t(), [70, 30]),
        nmgen.Graph.from_edge_index(case.edge_index.cpu(), (70, 30)).to(device),
        nmgen.Graph.from_csr(offsets, columns, (70, 30)),
        nmgen.Graph.from_csr(offsets.int(), columns.int(), (70, 30)),
        nmgen.Graph.from_csr(offsets, columns.int(), (70, 30)),
    ):
        case.graph = graph
        assert (graph.rows, graph.columns, graph.edges) == (30, 70, 400)
        assert graph.device == case.edge_index.device
        assert_all_near(case.run(), expected)


def test_a_csr_is_square_by_default():
    graph = nmgen.Graph.from_csr(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1]))
    assert repr(graph) == "Graph(rows=3, columns=3, edges=2, device='cpu')"


def test_a_graph_keeps_its_own_copy_of_the_ids(device):
    case = Case(device)
    expected = case.expected()
    case.edge_index.zero_()
    assert_all_near(case.run(), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_csr_keeps_its_own_copy_too(device, dtype):
    edge_index = random_edges()
    case = Case(device, edge_index[:, edge_index[1].argsort()].to(dtype))
    expected, parts = case.expected(), csr_of(case.edge_index, 50)
    case.graph = nmgen.Graph.from_csr(*parts)
    for ids in parts:
        ids.data.zero_()
    assert_all_near(case.run(), expected)


def test_a_graph_made_in_inference_mode_can_train(device):
    case = Case(device)
    with torch.inference_mode():
        case.graph = nmgen.Graph.from_edge_index(case.edge_index.clone(), 50)
    case.check()


def test_a_graph_can_be_copied_and_pickled():
    case = Case("cpu", size=(20, 30))
    case.graph = pickle.loads(pickle.dumps(copy.deepcopy(case.graph)))
    case.check()


@pytest.mark.parametrize(
    ("edges", "named"),
    [([[0, 7], [0, 1]], "7"), ([[0, 1], [0, 4]], "4"), ([[0, -2], [0, 1]], "-2"), ([[0, 2**32], [0, 1]], "4294967296")],
)
def test_an_id_out_of_range_is_named(device, edges, named):
    with pytest.raises(nmgen.Error, match=f"of edge 1 is {named},"):
        nmgen.Graph.from_edge_index(torch.tensor(edges, device=device), (7, 4))


@pytest.mark.parametrize("offsets", [[1, 2, 3, 3], [0, 1, 2, 2], [0, 2, 1, 3], [0, 9, 9, 3]])
def test_offsets_that_do_not_rise_from_zero_to_the_edges_are_refused(device, offsets):
    with pytest.raises(nmgen.Error, match="offset"):
        nmgen.Graph.from_csr(torch.tensor(offsets, device=device), torch.tensor([0, 1, 2], device=device))


def test_wrong_arguments_are_named():
    ids = random_edges()
    for make, message in [
        (lambda: nmgen.Graph(ids), "from_edge_index"),
        (lambda: nmgen.Graph.from_edge_index(ids, 50).plan(1, 16, torch.float32), "only a Graph on a GPU"),
        (lambda: nmgen.Graph.from_edge_index(ids.t(), 50), r"edge_index is \[400, 2\]"),
        (lambda: nmgen.Graph.from_edge_index(ids.float(), 50), "int32 or int64"),
        (lambda: nmgen.Graph.from_edge_index(ids.tolist(), 50), "must be a tensor"),
        (lambda: nmgen.Graph.from_edge_index(ids.to("meta"), 50), "is on meta"),
        (lambda: nmgen.Graph.from_edge_index(ids, 50.0), "num_nodes"),
        (lambda: nmgen.Graph.from_edge_index(ids, (50, 50, 50)), "num_nodes"),
        (lambda: nmgen.Graph.from_edge_index(ids, -1), "negative"),
        (lambda: nmgen.Graph.from_csr(torch.tensor([0, 400]), ids[0], 50), "row_offsets has 1 rows"),
        (lambda: nmgen.Graph.from_csr(torch.tensor([0, 800]), ids), "columns is"),
        (lambda: nmgen.Graph.from_csr(ids[0, :0], ids[0]), "row_offsets is empty"),
    ]:
        with pytest.raises(nmgen.Error, match=message):
            make()


@pytest.mark.gpu
def test_a_graph_takes_its_memory_from_pytorch_and_gives_it_back():
    case = Case("cuda", random_edges(edges=20_000))
    gc.collect()
    before = torch.cuda.memory_allocated()
    graph = nmgen.Graph.from_edge_index(case.edge_index, 50)
    torch.autograd.grad(nmgen.sparse_attention(graph=graph, **case.operands).sum(), case.operands["k"])
    assert torch.cuda.memory_allocated() >= before + 4 * 20_000
    del graph
    assert torch.cuda.memory_allocated() < before + 20_000  # Autograd's thread may still hold the gradient.


@pytest.mark.gpu
def test_a_graph_on_a_gpu_stays_there():
    with pytest.raises(nmgen.Error, match="only a Graph on the CPU can be moved"):
        Case("cuda").graph.to("cpu")


@pytest.mark.gpu
def test_the_interpreter_exits_with_a_graph_alive():
    program = "import nmgen, torch; graph = nmgen.Graph.from_edge_index(torch.tensor([[0], [1]]).cuda(), 2)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
