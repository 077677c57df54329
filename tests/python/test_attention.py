"""Results and gradients of sparse_attention."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import nmgen
from attention_support import (
    EDGE_OPERANDS,
    GRADIENT_SLACK,
    HEADS,
    Case,
    D,
    assert_all_near,
    assert_same_bits,
    batched_edges,
    exact_attention,
    hub_edges,
    random_edges,
)
from support import NORM_LIMITS, assert_near


@pytest.mark.parametrize(
    ("heads", "d", "dtype", "extras"),
    [
        (1, 1, torch.float32, ()),
        (3, 7, torch.float32, EDGE_OPERANDS),
        (1, 256, torch.float32, ("bias",)),
        (8, 16, torch.float16, ()),
        (5, 33, torch.float16, ("edge_key",)),
        (1, 128, torch.float16, EDGE_OPERANDS),
        (4, 64, torch.bfloat16, ("edge_value",)),
        (2, 255, torch.bfloat16, ()),
    ],
    ids=str,
)
def test_shapes_and_dtypes(device, heads, d, dtype, extras):
    Case(device, random_edges(70, 45, 900), (70, 45), heads, d, dtype, extras).check()


@pytest.mark.parametrize(
    ("make_edges", "size"),
    [(hub_edges, (100, 100)), (batched_edges, (270, 270)), (lambda: random_edges(3, 200), (3, 200))],
    ids=["hubs", "batch", "tall"],
)
def test_kinds_of_graph_give_the_right_bits_every_time(device, make_edges, size):
    case = Case(device, make_edges(), size, extras=EDGE_OPERANDS)
    found = case.run(scale=0.3)
    assert_all_near(found, case.expected(scale=0.3))
    assert_same_bits(case.run(scale=0.3), found)
    case.graph = nmgen.Graph.from_edge_index(case.edge_index, size)
    assert_same_bits(case.run(scale=0.3), found)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_banded_mask_matches_pytorchs_attention(device, dtype):
    length = 3000 if device == "cuda" else 300  # On a GPU, enough that the cost model prefers the tensor cores.
    tokens = torch.arange(length, device=device)
    mask = (tokens[:, None] - tokens).abs() <= 100
    csr = mask.to_sparse_csr()
    graph = nmgen.Graph.from_csr(csr.crow_indices(), csr.col_indices())
    qkv = torch.randn(3, length, 2, 64, device=device, dtype=dtype, requires_grad=True)
    doubles = qkv.detach().double().requires_grad_()
    found = nmgen.sparse_attention(*qkv, graph)
    expected = torch.nn.functional.scaled_dot_product_attention(*doubles.transpose(1, 2), mask).transpose(0, 1)
    out_gradient = torch.randn_like(found)
    found.backward(out_gradient)
    expected.backward(out_gradient.double())
    assert_all_near({"out": found, "qkv": qkv.grad}, {"out": expected, "qkv": doubles.grad})
    if device == "cuda":
        assert [graph.plan(2, 64, dtype, backward=backward).family for backward in (False, True)] == ["windows", "csr"]


def test_nodes_with_no_edge_get_exact_zeros(device):
    found = Case(device, random_edges(40, 50)).run()
    assert not any(part.any() for part in (found["out"][4::5], found["q"][4::5], found["k"][40:], found["v"][40:]))


def test_a_row_whose_every_bias_is_minus_infinity_gives_zeros(device):
    case = Case(device, extras=["bias"])
    case.operands["bias"].detach()[case.edge_index[1] == 3] = -math.inf
    found = case.run()
    assert not found["out"][3].any()
    assert all(part.isfinite().all() for part in found.values())


@pytest.mark.parametrize("size", [(5, 4), (0, 4), (5, 0), (0, 0)], ids=str)
def test_a_graph_with_no_edges(device, size):
    case = Case(device, torch.empty(2, 0, dtype=torch.int64), size, extras=EDGE_OPERANDS)
    zeros = {name: torch.zeros_like(x) for name, x in (case.operands | {"out": case.out_gradient}).items()}
    assert_same_bits(case.run(), zeros)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_beyond_the_range_of_exp(device, sign):
    case = Case(device)
    with torch.no_grad():
        case.operands["q"][..., 0] = 40 * sign
        case.operands["k"][..., 0] = 40
    assert_all_near(case.run(), case.expected(), limit=2e-3)


@torch.no_grad()
def test_scores_beyond_the_range_of_float16(device):
    case = Case(device, heads=8, dtype=torch.float16)
    q, k, v = case.operands.values()
    q[..., 0] = k[..., 0] = 300
    expected = exact_attention(case.edge_index, q.double(), k.double(), v.double())
    assert_near(nmgen.sparse_attention(q, k, v, case.graph), expected, 2e-2)


def test_one_tensor_as_edge_key_and_edge_value_gets_both_gradients(device):
    case = Case(device, extras=EDGE_OPERANDS)
    case.operands["edge_value"] = case.operands["edge_key"]
    case.check()


def test_any_one_operand_may_need_a_gradient(device):
    case = Case(device, extras=EDGE_OPERANDS)
    for wanted in case.operands:
        for name, operand in case.operands.items():
            operand.requires_grad_(name == wanted)
        case.check()


LAYOUTS = {
    "a slice of a wider product": lambda x: torch.stack([x, x, x], 1)[:, 1],
    "an odd node stride": lambda x: torch.nn.functional.pad(x.flatten(1), (0, 1))[:, :-1].view_as(x),
    "misaligned": lambda x: torch.nn.functional.pad(x.flatten(), (1, 0))[1:].view_as(x),
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "every other value": lambda x: torch.stack([x, x], -1)[..., 0],
}


def test_any_strides_and_alignment(device):
    for lay_out in LAYOUTS.values():
        case = Case(device, extras=EDGE_OPERANDS)
        case.operands = {name: lay_out(x.detach()).requires_grad_() for name, x in case.operands.items()}
        case.out_gradient = lay_out(case.out_gradient)
        case.check()


def test_one_query_and_one_gradient_may_be_expanded_over_all_nodes(device):
    case = Case(device)
    case.operands["q"] = case.operands["q"].detach()[:1].expand(50, HEADS, D).requires_grad_()
    case.out_gradient = torch.ones((), device=device).expand(50, HEADS, D)
    case.check()


def test_autocast_gives_its_dtype_and_gradients_in_the_operands_own(device):
    case = Case(device, extras=EDGE_OPERANDS)
    case.operands["edge_value"] = case.operands["edge_key"]
    found = case.run(torch.autocast(device, torch.bfloat16)(nmgen.sparse_attention))
    assert (found["out"].dtype, found["q"].dtype) == (torch.bfloat16, torch.float32)
    assert_all_near(found, case.expected(), limit=4e-2)


@pytest.mark.parametrize("uses_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float32_bias_and_its_gradient_are_never_rounded(device, dtype, uses_autocast):
    case = Case(device, dtype=dtype, extras=["bias"])
    case.operands["bias"] = (1000 + torch.randn(400, HEADS, device=device)).requires_grad_()
    found = case.run(torch.autocast(device, dtype, uses_autocast)(nmgen.sparse_attention))
    assert (found["out"].dtype, found["bias"].dtype) == (dtype, torch.float32)
    assert_all_near(found, case.expected(), GRADIENT_SLACK * NORM_LIMITS[dtype])
    assert not torch.equal(found["bias"], found["bias"].to(dtype).float())


def test_autocast_does_not_round_a_bias_of_the_other_16_bits(device):
    case = Case(device, dtype=torch.bfloat16, extras=["bias"])
    case.operands["bias"] = (1000 + torch.randn(400, HEADS, device=device)).half().requires_grad_()
    found = case.run(torch.autocast(device, torch.bfloat16)(nmgen.sparse_attention))
    assert_all_near(found, case.expected(), GRADIENT_SLACK * NORM_LIMITS[torch.bfloat16])


def assert_poison_stays_on_its_edges(case, name, place, poison):
    """One value of head 0 is poisoned. The rows that meet it may change, with the gradients along their edges."""
    sources, targets = case.edge_index
    tensor = case.out_gradient if name == "out_gradient" else case.operands[name].detach()
    clean, saved = case.run(), tensor[place].clone()
    tensor[place].view(-1)[0] = poison
    found = case.run()
    tensor[place] = saved

    ends = {"q": targets, "out_gradient": targets, "k": sources, "v": sources}
    rows = targets[ends[name] == place] if name in ends else targets[place, None]
    edges = torch.isin(targets, rows)
    reached = {"out": rows, "q": rows, "k": sources[edges], "v": sources[edges]}
    if math.isnan(poison) and name != "out_gradient":
        assert found["out"][rows, 0].isnan().any(-1).all(), f"a NaN in {name} was lost"
    for result in (found, clean):
        for part, values in result.items():
            values[reached.get(part, edges), 0] = 0
    assert_all_near(found, clean)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf], ids=str)
@pytest.mark.parametrize("make_edges", [lambda: random_edges(100, 100), hub_edges], ids=["short rows", "hubs"])
def test_a_nan_or_infinity_reaches_only_the_rows_with_an_edge_to_it(device, make_edges, poison):
    case = Case(device, make_edges(), (101, 100), extras=EDGE_OPERANDS)
    # Row 4 and column 100 have no edge. The first of each kind is where a kernel's idle lanes are likeliest to read.
    for name in (*case.operands, "out_gradient"):
        for place in (0, 100 if name in ("k", "v") else 4):
            assert_poison_stays_on_its_edges(case, name, place, poison)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_nan_or_infinity_does_not_spread_through_a_window(device, dtype):
    tokens = torch.arange(3000 if device == "cuda" else 130)  # On a GPU, enough for the tensor cores.
    edge_index = ((tokens[:, None] - tokens).abs() <= len(tokens) // 30).nonzero().t()
    case = Case(device, edge_index, (len(tokens), len(tokens)), d=64, dtype=dtype)
    for name in (*case.operands, "out_gradient"):
        for place, poison in [(0, math.nan), (120, math.inf), (len(tokens) - 1, -math.inf)]:
            assert_poison_stays_on_its_edges(case, name, place, poison)


def test_the_cpu_takes_float64():
    case = Case("cpu", random_edges(4, 5, 12), (4, 5), d=2, dtype=torch.float64, extras=EDGE_OPERANDS)

    def attention(q, k, v, bias, edge_key, edge_value):
        return nmgen.sparse_attention(q, k, v, case.graph, bias, None, edge_key, edge_value)

    assert torch.autograd.gradcheck(attention, tuple(case.operands.values()))


def test_dropout_has_its_rate_and_one_mask_for_both_passes(device):
    case = Case(device, hub_edges(), (100, 100), extras=EDGE_OPERANDS)
    found = case.run(dropout=0.3)
    is_kept = found["edge_value"].any(-1)
    assert is_kept.float().mean().item() == pytest.approx(0.7, abs=0.02)
    assert is_kept.all(1).float().mean().item() == pytest.approx(0.7**HEADS, abs=0.03)
    assert_all_near(found, case.expected(kept=is_kept.double() / 0.7))
    assert not any(tensor.any() for tensor in case.run(dropout=1.0).values())


def test_dropout_follows_manual_seed(device):
    case = Case(device)
    torch.manual_seed(1)
    first, second = case.run(dropout=0.5), case.run(dropout=0.5)
    assert not torch.equal(first["out"], second["out"])
    torch.manual_seed(1)
    assert_same_bits(case.run(dropout=0.5), first)

    def checkpointed(q, **others):
        return checkpoint(nmgen.sparse_attention, q, **others, use_reentrant=False)

    torch.manual_seed(1)
    assert_same_bits(case.run(checkpointed, dropout=0.5), first)


@torch.no_grad()
def test_a_tangent_is_refused_and_never_dropped(device):
    case = Case(device)
    q, k, v = case.operands.values()
    expected = nmgen.sparse_attention(q, k, v, case.graph)
    with forward_ad.dual_level():
        assert torch.equal(nmgen.sparse_attention(q, k, v, case.graph), expected)
        with pytest.raises(nmgen.Error, match="no forward-mode derivative"):
            nmgen.sparse_attention(q, k, forward_ad.make_dual(v, v), case.graph)


def test_a_second_derivative_is_refused():
    case = Case("cpu")
    out = nmgen.sparse_attention(graph=case.graph, **case.operands)
    with pytest.raises(nmgen.Error, match="no second derivative"):
        torch.autograd.grad(out.sum(), case.operands["q"], create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(50, HEADS * D)}, r"q is \[50, 32\]"),
        ({"q": torch.zeros(50, 1, 257)}, "d from 1 to 256"),
        ({"q": torch.zeros(49, HEADS, D)}, r"q is \[49, 2, 16\].*\[50, 2, 16\]"),
        ({"q": torch.zeros(50, HEADS, D, dtype=torch.int32)}, "q is torch.int32"),
        ({"k": torch.zeros(51, HEADS, D)}, "k is .*columns"),
        ({"k": torch.zeros(50, HEADS, D, device="meta")}, "k is on meta"),
        ({"v": torch.zeros(50, HEADS, D, dtype=torch.float16)}, "v is torch.float16"),
        ({"bias": torch.zeros(400)}, r"bias is \[400\].*edges, heads"),
        ({"bias": torch.zeros(400, HEADS, dtype=torch.bfloat16)}, "bias is torch.bfloat16"),
        ({"edge_value": torch.zeros(399, HEADS, D)}, "edge_value is"),
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"graph": torch.zeros(2, 400)}, "from_edge_index"),
        ({"v": None}, "v must be a tensor"),
        ({"bias": 0.5}, "bias must be a tensor"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale must be a number"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    case = Case("cpu")
    with pytest.raises(nmgen.Error, match=message):
        nmgen.sparse_attention(**case.operands | {"graph": case.graph} | change)
