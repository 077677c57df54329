"""Trains one graph transformer twice from the same weights: with nmgen's layers, and with PyTorch Geometric's.

The task is to name each node's community. Its own features are too noisy for that, so it must ask its neighbours.

python examples/graph_transformer.py
"""

import torch
import torch_geometric
from torch import Tensor, nn

import nmgen

NODES, EDGES, COMMUNITIES, FEATURES = 2000, 24_000, 8, 16
HEADS, HEAD_DIM = 2, 16
STEPS = 60


class GraphTransformer(nn.Module):
    def __init__(self, conv: type[nn.Module]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(inputs, HEAD_DIM, heads=HEADS) for inputs in (FEATURES, HEADS * HEAD_DIM))
        self.classifier = nn.Linear(HEADS * HEAD_DIM, COMMUNITIES)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs:
            x = nn.functional.gelu(conv(x, edge_index))
        return self.classifier(x)


def communities() -> tuple[Tensor, Tensor, Tensor]:
    """Features, edges and labels. Most edges stay within a community."""
    labels = torch.arange(NODES) % COMMUNITIES
    x = torch.randn(COMMUNITIES, FEATURES)[labels] + 3 * torch.randn(NODES, FEATURES)
    targets, strangers = torch.randint(NODES, (2, EDGES))
    peers = strangers - labels[strangers] + labels[targets]
    return x, torch.stack([torch.where(torch.rand(EDGES) < 0.7, peers, strangers), targets]), labels


def train(model: nn.Module, x: Tensor, edge_index: Tensor, labels: Tensor, steps: int) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x, edge_index), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_both(device: str, steps: int) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    data = [tensor.to(device) for tensor in communities()]
    theirs = GraphTransformer(torch_geometric.nn.TransformerConv).to(device)
    ours = GraphTransformer(nmgen.TransformerConv).to(device)
    ours.load_state_dict(theirs.state_dict())
    return train(ours, *data, steps), train(theirs, *data, steps)


def main() -> None:
    ours, theirs = train_both("cuda" if torch.cuda.is_available() else "cpu", STEPS)
    print("step     nmgen  PyTorch Geometric")
    for step in (0, *range(9, STEPS, 10)):
        print(f"{step + 1:4}  {ours[step]:8.5f}  {theirs[step]:8.5f}")


if __name__ == "__main__":
    main()
