"""When fused layers share a product, and that they never serve a stale one."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn
from transformers.utils.deprecation import deprecate_kwarg

import nmgen
from support import K, assert_near, logits, model_pair, tiny_model


class Members(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(K, K) for _ in range(3))
        self.norm = nn.LayerNorm(K)


class Plain(Members):
    def forward(self, x):
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)


class Normed(Members):
    def forward(self, x, scale=2, *, shift=1):
        self.q_proj.forward(x)
        x.mul_(scale)
        q = self.norm(self.q_proj(x).view(-1, K)) + shift
        k = self.k_proj(x).view(-1, 8)
        v = self.v_proj(x)
        self.k_proj.forward(x.add_(1))
        return q, k, v.mul_(3)


class Looping(Plain):
    def forward(self, x):
        for _ in super().children():
            results = self.v_proj(x), self.k_proj(x), self.q_proj(x)
            x.mul_(0.5)
        return results


class Viewing(Members):
    def view(self, first, second):
        return first + second

    def forward(self, x):
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        return q, self.view(k, v)


class Decorated(Members):
    @torch.autocast("cpu", enabled=False)
    @deprecate_kwarg("old", "99", new_name="x")  # Later releases of transformers have this on every attention.
    def forward(self, x):
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)


def results(model, x):
    return torch.cat([part.flatten() for part in model(x.clone())])


@pytest.mark.parametrize(("parent", "products"), [(Plain, 1), (Normed, 3), (Looping, 4), (Viewing, 1), (Decorated, 1)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_parent_that_changes_nothing_between_its_calls_has_one_product(device, kinds, parent, products, mode):
    dense, sparse = model_pair(parent().to(device), fuse=True)
    x = torch.randn(4, K, device=device)
    with mode():
        assert_near(results(sparse, x), results(dense, x))
    assert [kind.n for kind in kinds] == products * [3 * K]
    assert isinstance(sparse, parent)
    assert type(sparse).__name__ == parent.__name__


UNSHAREABLE = {
    "in place": "q = self.q_proj(x); x.mul_(2); k = self.k_proj(x)",
    "augmented": "q = self.q_proj(x); x *= 2; k = self.k_proj(x)",
    "item": "q = self.q_proj(x); x[0] = 1; k = self.k_proj(x)",
    "target": "x[:] = q = self.q_proj(x); k = self.k_proj(x)",
    "data": "q = self.q_proj(x); x.data = 2 * x; k = self.k_proj(x)",
    "numpy": "q = self.q_proj(x); x.numpy().fill(1); k = self.k_proj(x)",
    "out": "q = self.q_proj(x); torch.sigmoid(q, out=x); k = self.k_proj(x)",
    "inplace argument": "q = self.q_proj(x); torch.nn.functional.relu(x, True); k = self.k_proj(x)",
    "inplace child": "q = self.q_proj(x); self.relu(x); k = self.k_proj(x)",
    "method": "q = self.q_proj(x); self.double_(x); k = self.k_proj(x)",
    "argument": "q, k = self.q_proj(x), self.k_proj(x.mul_(2))",
    "bias": "q = self.q_proj(x); self.k_proj.bias.add_(1); k = self.k_proj(x)",
    "weight": "q = self.q_proj(x); self.k_proj.load_state_dict(self.q_proj.state_dict()); k = self.k_proj(x)",
    "autocast": "q = self.q_proj(x)\n        with self.autocast: k = self.k_proj(x)",
    "loop": "q = self.q_proj(x)\n        for _ in 'ab': k = self.k_proj(x); x.mul_(2)",
    "condition": "q = self.q_proj(x); k = self.k_proj(x) if x.mul_(2) is x else 0",
    "later": "q = self.q_proj(x); call = lambda: self.k_proj(x); x.mul_(2); k = call()",
    "by name": "q, k = (getattr(self, name)(x) for name in ('q_proj', 'k_proj'))",
    "another input": "y = 2 * x; q, k = self.q_proj(x), self.k_proj(y)",
    "renamed": "q = self.q_proj(x); x = 2 * x; k = self.k_proj(x)",
    "another method": "return self.q_proj(x), self.k_proj(x), self.v_proj(x)\n    def keys(self, x):",
    "skipped": "q = self.q_proj(x); k = self.k_proj(x) if self.training else q",
    "returned": "q = self.q_proj(x)\n        if not self.training: return (q,)\n        k = self.k_proj(x)",
}
PARENT = """
import torch
from test_sharing import Members

class Parent(Members):
    def __init__(self):
        super().__init__()
        self.relu = torch.nn.ReLU(inplace=True)
        self.autocast = torch.autocast("cpu", torch.bfloat16)

    def double_(self, x):
        x.mul_(2)

    def forward(self, x):
        {}
        return q, k, self.v_proj(x)
"""


@pytest.fixture
def parent_with(tmp_path, monkeypatch):
    """Makes a module from some lines of its `forward`, in a file of its own."""
    monkeypatch.syspath_prepend(tmp_path)

    def make(lines):
        (tmp_path / f"{tmp_path.name}.py").write_text(PARENT.format(lines))
        importlib.invalidate_caches()
        return importlib.import_module(tmp_path.name).Parent().eval()

    return make


@pytest.mark.parametrize("lines", UNSHAREABLE.values(), ids=UNSHAREABLE)
@torch.no_grad()
def test_layers_stay_apart_if_their_parent_may_change_something_or_would_not_gain(kinds, parent_with, lines):
    dense, sparse = model_pair(parent_with(lines), fuse=True)
    x = torch.randn(4, K)
    assert_near(results(sparse, x), results(dense, x), 1e-2)
    assert {kind.n for kind in kinds} == {K}


@pytest.mark.parametrize("source", ["as it runs", "edited", "broken", "gone"])
@torch.no_grad()
def test_only_the_source_of_the_code_that_runs_counts(kinds, parent_with, tmp_path, source):
    lines = "q, k = self.q_proj(x), 2 * self.k_proj(x)"
    parent = parent_with(lines)
    text = PARENT.format(lines)
    texts = {"as it runs": text, "edited": text.replace("2 *", "3 *"), "broken": text + "(", "gone": ""}
    (tmp_path / f"{tmp_path.name}.py").write_text(texts[source])
    dense, sparse = model_pair(parent, fuse=True)
    x = torch.randn(4, K)
    assert_near(results(sparse, x), results(dense, x))
    assert len(kinds) == (1 if source == "as it runs" else 3)


def double_input(module, arguments, *_):
    arguments[0].mul_(2)


class Doubling(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x):
        y = self.base_layer(x)
        x.mul_(2)
        return y


CHANGES = {
    "hook": lambda block: block.q_proj.register_forward_hook(double_input),
    "pre-hook": lambda block: block.k_proj.register_forward_pre_hook(double_input),
    "hook between": lambda block: block.norm.register_forward_hook(lambda *hook: hook[2] + block.v_proj.bias.add_(1)),
    "wrapper": lambda block: setattr(block, "q_proj", Doubling(block.q_proj)),
    "forward": lambda block: setattr(block.k_proj, "forward", lambda x, old=block.k_proj.forward: old(x.mul_(2))),
    "one member twice": lambda block: setattr(block, "k_proj", block.v_proj),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_what_is_attached_after_converting_takes_effect(device, kinds, change, compiled):
    dense, sparse = model_pair(Normed().to(device), fuse=True)
    for model in (dense, sparse):
        change(model)
    if compiled:
        sparse.compile(fullgraph=True, backend="aot_eager")
    x = torch.randn(1, K, device=device)
    assert_near(results(sparse, x), results(dense, x))


@torch.inference_mode()
def test_a_hook_on_all_modules_takes_effect():
    dense, sparse = model_pair(tiny_model("llama"))

    def change(module, arguments, y):
        if isinstance(module, nn.Linear):
            arguments[0].mul_(2)

    with nn.modules.module.register_module_forward_hook(change):
        assert_near(logits(sparse), logits(dense))


@pytest.mark.parametrize(("name", "first"), [("self_attn", True), ("self_attn", False), ("mlp", True)])
def test_a_patch_to_the_parents_class_takes_effect(monkeypatch, name, first):
    model = tiny_model("llama")
    parent = type(getattr(model.model.layers[0], name))
    forward = parent.forward

    def patched(self, hidden_states, **others):
        return forward(self, 3 * hidden_states, **others)

    if first:
        monkeypatch.setattr(parent, "forward", patched)
    dense, sparse = model_pair(model)
    monkeypatch.setattr(parent, "forward", patched)
    assert_near(logits(sparse), logits(dense))


@pytest.mark.parametrize(("parent", "first", "second"), [("self_attn", "q", "k"), ("mlp", "gate", "up")])
@torch.inference_mode()
def test_a_member_that_is_called_alone_gives_a_fresh_result(device, parent, first, second):
    x = torch.randn(4, K, device=device)
    found = []
    for model in model_pair(tiny_model("llama").to(device)):
        block, own = getattr(model.model.layers[0], parent), x.clone()
        getattr(block, f"{first}_proj")(own)
        found.append(getattr(block, f"{second}_proj")(own.mul_(2)).view(-1))
    assert_near(found[1], found[0])


@torch.inference_mode()
def test_a_call_that_fails_half_way_leaves_nothing_behind():
    dense, sparse = model_pair(Normed(), fuse=True)
    x = torch.randn(4, K)
    with pytest.raises(TypeError):
        sparse(x, shift=None)
    assert_near(sparse.k_proj(x.mul_(2)), dense.k_proj(x))


def test_each_member_has_a_backward_pass_of_its_own(device, kinds):
    x = torch.randn(4, K, device=device)
    gradients = []
    for model in model_pair(Plain().to(device), fuse=True):
        leaf = x.clone().requires_grad_()
        q, k, v = model(leaf)
        loss = k.square().sum()
        q.relu_().sum().backward()
        assert model.k_proj.bias.grad is None
        loss.backward()
        v.sum().backward()
        gradients.append(torch.cat([leaf.grad.flatten(), model.q_proj.bias.grad, model.k_proj.bias.grad]))
    assert_near(gradients[1], gradients[0])
    assert len(kinds) == 1


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_call_together_shares_outside_the_parent(device, kinds, compiled):
    def project(model, x):
        block = model.model.layers[0].self_attn
        return torch.cat(nmgen.call_together([block.v_proj, block.o_proj, block.q_proj], x), -1)

    dense, sparse = model_pair(tiny_model("llama").to(device))
    x = torch.randn(4, K, device=device)
    run = torch.compile(project, fullgraph=True, backend="aot_eager") if compiled else project
    assert_near(run(sparse, x), project(dense, x))
    assert [kind.n for kind in kinds] == [3 * K, K]


@torch.no_grad()
def test_a_graph_may_break_between_the_members(kinds):
    dense, sparse = model_pair(Normed(), fuse=True)
    sparse.norm = torch.compiler.disable(sparse.norm)
    sparse.compile(backend="aot_eager")
    x = torch.randn(4, K)
    assert_near(results(sparse, x), results(dense, x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_accelerate_dispatched_still_shares(kinds, compiled):
    import accelerate

    dense, sparse = model_pair(tiny_model("llama", num_hidden_layers=1))
    accelerate.dispatch_model(sparse, {"": "cpu"}, force_hooks=True)
    if compiled:
        sparse.compile(backend="aot_eager")
    assert_near(logits(sparse), logits(dense))
    assert len(kinds) == 4


class TwoGroups(Members):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = nn.Linear(K, K), nn.Linear(K, K)

    def forward(self, x):
        return self.q_proj(x), self.w1(x), self.k_proj(x), self.w3(x), self.v_proj(x)


@torch.no_grad()
def test_a_parent_with_two_fusions_from_two_conversions_can_be_pickled(kinds):
    dense, _ = model_pair(TwoGroups())
    sparse = copy.deepcopy(dense)
    for only in ("*_proj", "w?"):
        nmgen.sparsify_(sparse, only=only, fuse=True)
    x = torch.randn(4, K)
    assert_near(results(pickle.loads(pickle.dumps(sparse)), x), results(dense, x))
    assert [kind.n for kind in kinds] == [3 * K, 2 * K]
