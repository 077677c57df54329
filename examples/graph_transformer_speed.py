"""Times a graph transformer of 10 layers beside PyTorch Geometric (PyG), on random weights, features and labels.

It times inference, and a training step with Adam. On both sides the attention's four projections are one product, and
the graph is prepared beforehand. An error is the relative distance of the logits, or of all gradients, from those of
PyG's own layers in fp32. Reading Matrix Market needs SciPy 1.15 or later; with no file, it makes a random one.

    python examples/graph_transformer_speed.py [GRAPH...]
"""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch_geometric
from side_by_side import Outcome, Run, Table, Treatment, new_parser, relative_error
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import nmgen

FEATURES, CLASSES = 64, 8
RANDOM_DEGREE = 16
ERROR_LIMITS = {"bf16": 5e-2, "fp32": 1e-3}


class Block(nn.Module):
    conv_class: type[nn.Module] = torch_geometric.nn.TransformerConv

    def __init__(self, heads: int, d: int) -> None:
        super().__init__()
        width = heads * d
        self.conv = self.conv_class(width, d, heads)
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.conv_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, edges: Any) -> Tensor:
        x = self.conv_norm(x + self.attend(x, edges))
        return self.feed_forward_norm(x + self.feed_forward(x))

    def attend(self, x: Tensor, edges: Any) -> Tensor:
        return self.conv(x, edges)


class NmgenBlock(Block):
    conv_class = nmgen.TransformerConv


class JoinedBlock(Block):
    """PyG's attention, with its projections joined as nmgen's layer joins them."""

    def attend(self, x: Tensor, edges: Any) -> Tensor:
        conv = self.conv
        layers = (conv.lin_query, conv.lin_key, conv.lin_value, conv.lin_skip)
        weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
        q, k, v, skip = nn.functional.linear(x, weight, bias).view(-1, 4, conv.heads, conv.out_channels).unbind(1)
        out = conv.propagate(edges, query=q, key=k, value=v, edge_attr=None)
        conv._alpha = None  # As its own forward does, so that the attention weights need not be stored.
        return (out + skip).flatten(1)


class ReferenceBlock(Block):
    """It keeps one layer's tensors of edges × d at a time."""

    def attend(self, x: Tensor, edges: Any) -> Tensor:
        return checkpoint(self.conv, x, edges, use_reentrant=False)


class GraphTransformer(nn.Module):
    def __init__(self, block_class: type[Block], layers: int, heads: int, d: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(FEATURES, heads * d)
        self.blocks = nn.ModuleList(block_class(heads, d) for _ in range(layers))
        self.classifier = nn.Linear(heads * d, CLASSES)

    def forward(self, x: Tensor, edges: Any) -> Tensor:
        x = self.embedding(x).float()
        for block in self.blocks:
            x = block(x, edges)
        return self.classifier(x)

    def gradients(self) -> Tensor:
        return torch.cat([parameter.grad.flatten() for parameter in self.parameters()])


class Data(NamedTuple):
    name: str
    x: Tensor
    labels: Tensor
    edge_index: Tensor

    @classmethod
    def of(cls, name: str, nodes: int, edge_index: Tensor, device: torch.device) -> "Data":
        x, labels = torch.randn(nodes, FEATURES, device=device), torch.randint(CLASSES, (nodes,), device=device)
        return cls(name, x, labels, edge_index.to(device, torch.int64))

    @classmethod
    def read(cls, path: Path, device: torch.device) -> "Data":
        """A row is a target, and the edges are sorted by it."""
        import scipy

        matrix = scipy.sparse.csr_array(scipy.io.mmread(path, spmatrix=False)).tocoo()
        edge_index = torch.stack([torch.from_numpy(matrix.col), torch.from_numpy(matrix.row)])
        return cls.of(path.name.split(".")[0], max(matrix.shape), edge_index, device)


class Side:
    def __init__(self, model: GraphTransformer, data: Data, edges: Any, dtype: str, treatment: Treatment) -> None:
        self.model, self._data, self._edges, self._dtype, self._treatment = model, data, edges, dtype, treatment

    def inference(self) -> Run:
        return self._treatment.capture(torch.no_grad()(self._logits))

    def training(self) -> Run:
        optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-4, fused=True, capturable=self._data.x.is_cuda)

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self._logits(), self._data.labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return self._treatment.capture(step)

    def _logits(self) -> Tensor:
        # A CUDA graph must convert the weights at each replay, so autocast may not keep them.
        with torch.autocast(self._data.x.device.type, torch.bfloat16, self._dtype == "bf16", cache_enabled=False):
            return self.model(self._data.x, self._edges).float()


def compare(models: list[GraphTransformer], data: Data, dtype: str, treatment: Treatment) -> dict[str, list[Outcome]]:
    reference, theirs, ours = models
    reference.zero_grad()
    logits = reference(data.x, data.edge_index)
    nn.functional.cross_entropy(logits, data.labels).backward()
    graph = nmgen.Graph.from_edge_index(data.edge_index, len(data.x))
    sides = [Side(theirs, data, data.edge_index, dtype, treatment), Side(ours, data, graph, dtype, treatment)]

    for side in sides:
        side.model.load_state_dict(reference.state_dict())
    timed = treatment.time([side.inference() for side in sides], laps=3, calls=5)
    inference = [Outcome(seconds, relative_error(found, logits)) for seconds, found in timed]

    steps = [side.training() for side in sides]
    training = []
    for side, step, (seconds, _) in zip(sides, steps, treatment.time(steps, laps=3, calls=3), strict=True):
        side.model.load_state_dict(reference.state_dict())
        step()
        training.append(Outcome(seconds, relative_error(side.model.gradients(), reference.gradients())))
    return {"inference": inference, "training": training}


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("graphs", nargs="*", type=Path, metavar="GRAPH", help="Matrix Market, plain or gzipped")
    parser.add_argument("--nodes", type=int, default=20_000, help="of the random graph")
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--heads", type=int, default=1)
    parser.add_argument("--head-dim", nargs="+", type=int, default=[64, 128, 256])
    parser.add_argument("--dtype", choices=ERROR_LIMITS, default="bf16", help="bf16 is by autocast")
    options = parser.parse_args(arguments)

    treatment = Treatment(options)
    device, nodes = treatment.device, options.nodes
    graphs = [Data.read(path, device) for path in options.graphs]
    graphs = graphs or [Data.of("random", nodes, torch.randint(nodes, (2, RANDOM_DEGREE * nodes)), device)]
    # One compilation serves all graphs, and is fitted to the first. The largest has the most to gain from that.
    graphs.sort(key=lambda data: -data.edge_index.shape[1])
    print(f"{options.layers} layers, heads={options.heads}, {options.dtype}, with random weights. {treatment}.")

    table = Table("PyG")
    speed_ups = defaultdict(list)
    for d in options.head_dim:
        block_classes = (ReferenceBlock, JoinedBlock, NmgenBlock)
        models = [GraphTransformer(block, options.layers, options.heads, d).to(device) for block in block_classes]
        for model in models[1:]:
            treatment.compile(model.blocks, dynamic=True)
        for data in graphs:
            for job, (theirs, ours) in compare(models, data, options.dtype, treatment).items():
                table.add(f"{data.name}, d={d}, {job}", theirs, ours, ERROR_LIMITS[options.dtype])
                for group in (f"{job} at d={d}", job):
                    speed_ups[group].append(theirs.seconds / ours.seconds)
    print("\nGeometric means:")
    for group, ratios in sorted(speed_ups.items()):
        print(f"  {group}: {statistics.geometric_mean(ratios):.2f}×")
    table.require_right()


if __name__ == "__main__":
    main()
