"""What nmgen.tune and nmgen.warm_up make of a model's attention."""

import json
import subprocess

import pytest
import torch
from torch import nn

import _nmgen_command
import nmgen
from attention_support import HEADS, D, random_edges
from nmgen._attention.operands import Kind
from nmgen._models import attention

WIDTH = HEADS * D


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            conv(WIDTH, D, HEADS, dropout=0.5, edge_dim=3)
            for conv in (nmgen.GATConv, nmgen.GATv2Conv, nmgen.TransformerConv)
        )
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, graph, edge_attr):
        for conv in self.convs:
            x = self.norm(conv(x, graph, edge_attr))
        q = x.view(-1, 1, WIDTH)
        return nmgen.sparse_attention(q, q, q, graph)


class LongContext(nn.Module):
    def forward(self, q, mask, ids):
        masked = nmgen.sparse_attention(q, q[:, :, :2], q[:, :, :2], mask, dropout=0.1 * self.training)
        q = q.transpose(1, 2)
        return masked + nmgen.top_k_attention(q, q[:, :2], q[:, :2], ids).transpose(1, 2)


def long_inputs_on(device, tokens=256, top_k=40):
    q = torch.randn(1, tokens, 4, 12, dtype=torch.bfloat16, device=device, requires_grad=True)
    mask = nmgen.AttentionMask.from_blocks((torch.arange(tokens // 64, device=device) % 2 == 0)[None], (tokens, 64))
    return q, mask, torch.randint(tokens, (1, 1, tokens, top_k), device=device)


def inputs_on(device, nodes=50, edges=400):
    graph = nmgen.Graph.from_edge_index(random_edges(nodes, nodes, edges).to(device), nodes)
    return torch.randn(nodes, WIDTH, device=device), graph, torch.randn(edges, 3, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_layers_declare_what_they_run_and_a_run_shows_the_rest(device, dtype):
    model = Net().to(device)
    with torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16):
        declared = {run.kind for run in attention.declared_runs(model)}
        for training in (False, True):
            run = [run.kind for run in attention.recorded_runs(model.train(training), inputs_on(device))]
            assert [kind.dropout for kind in run] == [training] * 3 + [False]
            assert set(run) - declared == {Kind(1, WIDTH, dtype)}


def test_a_run_leaves_the_model_and_the_generator_as_they_were():
    model, inputs = Net(), dict(zip(("x", "graph", "edge_attr"), inputs_on("cpu"), strict=True))
    state = torch.get_rng_state()
    nmgen.warm_up(model, inputs=inputs)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert model.norm.num_batches_tracked == 0


def test_a_run_copies_no_packed_weight():
    model = nn.Sequential(nn.Linear(256, 256, bias=False))
    nmgen.sparsify_(model, quant="w8a16-int8")
    model.forward = lambda: None
    with torch.profiler.profile(profile_memory=True) as profile:
        attention.recorded_runs(model, ())
    assert all(event.cpu_memory_usage < 256 * 256 for event in profile.events())


def test_the_command_is_given_each_attention_with_its_whole_graph():
    commands = []

    def compile_instead(arguments, gpu):
        commands.append(arguments[2:])
        if len(commands) == 1:
            command = [_nmgen_command.PROGRAM, "compile", *arguments[1:], "--gpu=H100", "--json"]
            output = subprocess.check_output(command, env=_nmgen_command.environment())
            assert json.loads(output)["compiled"] > 0
            with open(arguments[1]) as file:
                assert [list(map(int, line.split())) for line in list(file)[2:]] == (ids.flip(0).t() + 1).tolist()

    inputs = inputs_on("cpu")
    ids = inputs[1]._edges.edge_index
    attention.tune_attention(attention.recorded_runs(Net().eval(), inputs), False, None, compile_instead)
    shared = "--heads=2 --head-dim=16 --dtype=fp32 --score={} --pass=forward --repeats {}"
    assert [" ".join(command) for command in commands[:3]] == [
        shared.format("gat", "--bias --self-loops"),
        shared.format("gatv2", "--edge-features --self-loops --edge-dim=3"),
        shared.format("dot", "--edge-features"),
    ]


def test_the_command_is_given_the_kind_of_each_mask_and_the_sizes_of_top_k():
    commands = []

    def compile_instead(arguments, gpu):
        commands.append(" ".join(arguments[1:]))
        command = [_nmgen_command.PROGRAM, "compile", *arguments[1:], "--gpu=A100", "--json"]
        assert json.loads(subprocess.check_output(command, env=_nmgen_command.environment()))["compiled"] > 0

    runs = attention.recorded_runs(LongContext(), long_inputs_on("cpu"))
    attention.tune_attention(runs, False, None, compile_instead)
    assert commands == [
        "--masks --mask-kind=4,halved --head-dim=16 --dtype=bf16 --pass=forward --dropout",
        "--top-k=40 --batch=256 --heads=4 --kv-heads=2 --id-heads=1 --head-dim=12 --dtype=bf16 --pass=forward",
    ]


def test_tuning_says_what_it_lacks():
    with pytest.raises(nmgen.Error, match=r"inputs=\(x, edge_index\)"):
        nmgen.tune(Net())
    with pytest.raises(nmgen.Error, match="ran no attention on one"):
        nmgen.tune(Net(), inputs=inputs_on("cpu"))
    with pytest.raises(nmgen.Error, match="takes no backward"):
        nmgen.tune(Net(), inputs=inputs_on("cpu"), backward=True)
    with pytest.raises(nmgen.Error, match="takes no trails"):
        nmgen.tune(Net(), trails=4)
    with pytest.raises(nmgen.Error, match="inputs is a Tensor"):
        nmgen.tune(Net(), inputs=torch.ones(3, 4))
    with pytest.raises(nmgen.Error, match="as inputs="):
        nmgen.warm_up(Net(), inputs_on("cpu"))


@pytest.mark.gpu
def test_after_warming_up_no_graph_compiles_anything(monkeypatch):
    model = Net().cuda()
    nmgen.warm_up(model, backward=True, inputs=inputs_on("cuda"))
    monkeypatch.setenv("NMGEN_NO_COMPILE", "1")
    for training in (False, True):
        model.train(training)
        model.convs[0].fill_value = model.convs[1].fill_value = "mean" if training else 0.0
        model(*inputs_on("cuda", 3000, 90_000)).sum().backward()


@pytest.mark.gpu
def test_after_warming_up_no_mask_or_ids_compile_anything(monkeypatch):
    nmgen.warm_up(LongContext(), backward=True, inputs=long_inputs_on("cuda"))
    monkeypatch.setenv("NMGEN_NO_COMPILE", "1")
    inputs = long_inputs_on("cuda", 4096, 600)
    LongContext()(*inputs).sum().backward()
    assert inputs[0].grad.isfinite().all()


@pytest.mark.gpu
def test_later_calls_over_a_mask_use_the_winners():
    q, mask, ids = long_inputs_on("cuda")
    assert mask.plan(12, q.dtype).source != "user_database"
    nmgen.tune(LongContext().eval(), trials=2, inputs=(q, mask, ids))
    assert mask.plan(12, q.dtype).source == "user_database"


@pytest.mark.gpu
def test_later_calls_use_the_winners():
    class Attending(nn.Module):
        def forward(self, q, graph):
            return nmgen.sparse_attention(q, q, q, graph)

    q, (_, graph, _) = torch.randn(50, 3, 20, device="cuda"), inputs_on("cuda")
    before = graph.plan(3, 20, q.dtype, backward=True).source
    nmgen.tune(Attending(), trials=2, inputs=(q, graph))
    assert graph.plan(3, 20, q.dtype, backward=True).source != before
