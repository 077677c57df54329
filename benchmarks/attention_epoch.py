"""Times fp32 training with a new graph at each step: nmgen's TransformerConv beside PyTorch Geometric's.

Both have the same model, initial weights, fused Adam and batches. The batches are made beforehand, in pinned memory.
Each step copies one to the GPU, so nmgen prepares its graph within the time, in every epoch.

python benchmarks/attention_epoch.py --molecules nci1.mtx.gz --sampled pubmed.mtx.gz
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch_geometric
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

import attention_common as common
import nmgen

FEATURES, CLASSES, LAYERS, HEADS, HEAD_DIM = 64, 8, 3, 4, 32
MOLECULES_IN_BATCH, FEWEST_ATOMS = 128, 4
SEEDS_IN_BATCH, FANOUTS = 512, (15, 10, 5)
TIMED_EPOCHS = 7


class Batch(NamedTuple):
    x: Tensor
    edge_index: Tensor
    labels: Tensor  # Of the first nodes, or of each molecule.
    molecule_of_node: Tensor | None


class Model(nn.Module):
    def __init__(self, conv: type[nn.Module]) -> None:
        super().__init__()
        widths = [FEATURES] + [HEADS * HEAD_DIM] * (LAYERS - 1)
        self.convs = nn.ModuleList(conv(width, HEAD_DIM, heads=HEADS) for width in widths)
        self.classifier = nn.Linear(HEADS * HEAD_DIM, CLASSES)

    def forward(self, batch: Batch) -> Tensor:
        x, count = batch.x, len(batch.labels)
        for conv in self.convs:
            x = conv(x, batch.edge_index).relu()
        if batch.molecule_of_node is not None:
            return self.classifier(x.new_zeros(count, x.shape[1]).index_add_(0, batch.molecule_of_node, x))
        return self.classifier(x[:count])


class Trainer:
    def __init__(self, model: Model) -> None:
        self.model = model.cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-4, fused=True)

    def epoch(self, batches: list[Batch]) -> tuple[float, float]:
        """Its milliseconds, and its mean loss."""
        losses = []
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for on_host in batches:
            batch = Batch._make(None if part is None else part.to("cuda", non_blocking=True) for part in on_host)
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(batch), batch.labels)
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach())
        torch.cuda.synchronize()
        return (time.perf_counter() - begin) * 1e3, torch.stack(losses).mean().item()


def new_batch(nodes: int, edges: list[np.ndarray], labels: int, molecule_of_node: np.ndarray | None = None) -> Batch:
    """Features and labels are random, which changes no time."""
    return Batch(
        torch.randn(nodes, FEATURES).pin_memory(),
        torch.from_numpy(np.stack(edges)).long().pin_memory(),
        torch.randint(CLASSES, (labels,)).pin_memory(),
        None if molecule_of_node is None else torch.from_numpy(molecule_of_node).long().pin_memory(),
    )


def molecule_batches(graph: scipy.sparse.csr_array, random: np.random.Generator) -> list[Batch]:
    """Each connected part of the graph is a molecule."""
    _, part_of_node = connected_components(graph)
    parts = np.split(part_of_node.argsort(kind="stable"), np.bincount(part_of_node).cumsum()[:-1])
    molecules = [parts[index] for index in random.permutation(len(parts)) if len(parts[index]) >= FEWEST_ATOMS]
    batches = []
    for first in range(0, len(molecules), MOLECULES_IN_BATCH):
        chosen = molecules[first : first + MOLECULES_IN_BATCH]
        nodes = np.concatenate(chosen)
        edges = graph[nodes][:, nodes].tocoo()
        molecule_of_node = np.repeat(np.arange(len(chosen)), [len(molecule) for molecule in chosen])
        batches.append(new_batch(len(nodes), [edges.row, edges.col], len(chosen), molecule_of_node))
    return batches


def sampled_batch(graph: scipy.sparse.csr_array, seeds: np.ndarray, random: np.random.Generator) -> Batch:
    """At each hop, every node that the last one found takes some of its neighbours, without replacement."""
    nodes = frontier = seeds
    sources, targets = [], []
    for fanout in FANOUTS:
        edges = graph[frontier].tocoo()
        shuffled = np.argsort(edges.row + random.random(edges.nnz))
        place_in_row = np.arange(edges.nnz) - np.searchsorted(edges.row, edges.row)
        taken = shuffled[place_in_row < fanout]
        sources.append(edges.col[taken])
        targets.append(frontier[edges.row[taken]])
        frontier = np.setdiff1d(sources[-1], nodes)
        nodes = np.concatenate([nodes, frontier])
    local_ids = np.empty(graph.shape[0], np.int64)
    local_ids[nodes] = np.arange(len(nodes))
    return new_batch(len(nodes), [local_ids[np.concatenate(ids)] for ids in (sources, targets)], len(seeds))


def sampled_batches(graph: scipy.sparse.csr_array, random: np.random.Generator) -> list[Batch]:
    order = random.permutation(graph.shape[0])
    starts = range(0, len(order), SEEDS_IN_BATCH)
    return [sampled_batch(graph, order[start : start + SEEDS_IN_BATCH], random) for start in starts]


def compare(name: str, batches: list[Batch]) -> None:
    models = Model(nmgen.TransformerConv), Model(torch_geometric.nn.TransformerConv)
    models[0].load_state_dict(models[1].state_dict())
    trainers = [Trainer(model) for model in models]
    our_loss, their_loss = (trainer.epoch(batches)[1] for trainer in trainers)
    if not math.isclose(our_loss, their_loss, rel_tol=1e-2):
        raise SystemExit(f"{name}: the first epoch's loss is {our_loss}, and PyTorch Geometric's is {their_loss}")

    # They take turns, so that both meet the same noise.
    epochs = [[trainer.epoch(batches)[0] for trainer in trainers] for _ in range(TIMED_EPOCHS)]
    ours, theirs = (statistics.median(times) for times in zip(*epochs, strict=True))
    nodes = statistics.mean(len(batch.x) for batch in batches)
    edges = statistics.mean(batch.edge_index.shape[1] for batch in batches)
    times = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}×"
    common.print_row(
        name, len(batches), f"{nodes:,.0f}", f"{edges:,.0f}", *times, f"{our_loss:.4f}", f"{their_loss:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--molecules", nargs="+", default=[], type=Path, help="graphs made of many small ones")
    parser.add_argument("--sampled", nargs="+", default=[], type=Path, help="graphs to sample neighbourhoods from")
    arguments = parser.parse_args()
    if not arguments.molecules and not arguments.sampled:
        parser.error("name a graph with --molecules or --sampled")
    common.start()
    random = np.random.default_rng(0)

    title = f"An epoch of {LAYERS} layers with {HEADS} heads of {HEAD_DIM}, fp32, ms"
    common.print_header(title, "batches", "steps", "nodes", "edges", "nmgen", "PyG", "speed-up", "loss", "PyG's loss")
    for path in arguments.molecules:
        name = f"{common.name_of(path)}, {MOLECULES_IN_BATCH} molecules"
        compare(name, molecule_batches(common.read_graph(path), random))
    for path in arguments.sampled:
        name = f"{common.name_of(path)}, {SEEDS_IN_BATCH} seeds, fan-out {FANOUTS}"
        compare(name, sampled_batches(common.read_graph(path), random))


if __name__ == "__main__":
    main()
