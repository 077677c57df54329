"""Graphs, operands and a reference for attention. Tests share HEADS and D, since each new shape compiles kernels."""

import torch

import nmgen
from support import NORM_LIMITS, assert_near

HEADS, D = 2, 16
EDGE_OPERANDS = ("bias", "edge_key", "edge_value")
GRADIENT_SLACK = 4  # A gradient is formed from the rounded result, and from differences that cancel.


def random_edges(sources=50, targets=50, edges=400):
    """Directed and shuffled. An eighth are repeats, and every fifth target has none."""
    edge_index = torch.stack([torch.randint(sources, (edges,)), torch.randint(targets, (edges,))])
    edge_index[1] -= (edge_index[1] % 5 == 4).long()
    edge_index[:, : edges // 8] = edge_index[:, edges - edges // 8 :]
    return edge_index[:, torch.randperm(edges)]


def hub_edges(nodes=100):
    """Two targets and one source have thousands of edges."""
    edge_index = random_edges(nodes, nodes, 9000)
    edge_index[1, :4000] = 7
    edge_index[1, 4000:5500] = nodes - 1
    edge_index[0, 5000:8000] = 3
    return edge_index[:, torch.randperm(9000)]


def batched_edges(graphs=30, nodes=9):
    return torch.cat([random_edges(nodes, nodes, 16) + graph * nodes for graph in range(graphs)], dim=1)


class Case:
    """A graph and random operands. `extras` names those of EDGE_OPERANDS that it has."""

    def __init__(self, device, edge_index=None, size=(50, 50), heads=HEADS, d=D, dtype=torch.float32, extras=()):
        columns, rows = size
        self.edge_index = (random_edges(*size) if edge_index is None else edge_index).to(device)
        self.graph = nmgen.Graph.from_edge_index(self.edge_index, size)
        edges = self.edge_index.shape[1]
        shapes = {"q": (rows, heads, d), "k": (columns, heads, d), "v": (columns, heads, d)}
        shapes |= {name: (edges, heads) if name == "bias" else (edges, heads, d) for name in extras}
        self.operands = {name: torch.randn(shape).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
        self.out_gradient = torch.randn(rows, heads, d).to(device, dtype)

    def run(self, attention=nmgen.sparse_attention, **options):
        """The result and the gradients, by name."""
        return self._with_gradients(attention(graph=self.graph, **self.operands, **options), self.operands)

    def expected(self, **options):
        doubles = {id(x): x.detach().double().requires_grad_(x.requires_grad) for x in self.operands.values()}
        operands = {name: doubles[id(x)] for name, x in self.operands.items()}
        return self._with_gradients(exact_attention(self.edge_index, **operands, **options), operands)

    def check(self, **options):
        assert_all_near(self.run(**options), self.expected(**options))

    def _with_gradients(self, out, operands):
        leaves = {name: x for name, x in operands.items() if x.requires_grad}
        gradients = torch.autograd.grad(out, list(leaves.values()), self.out_gradient.to(out.dtype))
        return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def exact_attention(edge_index, q, k, v, bias=0, edge_key=0, edge_value=0, scale=None, kept=1):
    """A dense softmax of each row over all edges, with those of other rows masked."""
    sources, targets = edge_index.long()
    scale = q.shape[2] ** -0.5 if scale is None else scale
    scores = scale * torch.einsum("ehd,ehd->eh", q[targets], k[sources] + edge_key) + bias
    is_own = (targets == torch.arange(len(q), device=q.device)[:, None])[..., None]
    weights = torch.where(is_own, scores, -1e300).softmax(1) * is_own * kept
    return torch.einsum("reh,ehd->rhd", weights, v[sources] + edge_value)


def assert_all_near(found, expected, limit=None):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        usual = NORM_LIMITS[tensor.dtype] * (1 if name == "out" else GRADIENT_SLACK)
        try:
            assert_near(tensor, expected[name], limit or usual)
        except AssertionError as error:
            difference = (tensor - expected[name]).norm() / expected[name].norm()
            raise AssertionError(f"{name} has a relative error of {difference:.2g}") from error


def assert_same_bits(found, expected):
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []
