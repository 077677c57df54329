"""Linear layers of other libraries, and models that other libraries have built or placed."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import nmgen
from support import K, N, assert_near, logits, model_pair, prune_, pruned_linear, sparse_names, tiny_model


def converted_pair(model, **options):
    """The model with the weights that sparsify_ leaves, and a converted copy."""
    sparse = copy.deepcopy(model)
    for name in nmgen.sparsify_(sparse, prune="2:4", **options).converted:
        prune_(model.get_submodule(name).weight)
    return model, sparse


def layer_with(forward, bias=True):
    layer = pruned_linear(bias=bias)
    layer.__class__ = type("Own", (nn.Linear,), {"forward": forward})
    return layer


class Delegating(nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: functional.linear(x, self.weight, bias=self.bias),
        lambda self, x: x @ self.weight.T if self.bias is None else torch.matmul(x, self.weight.t()) + self.bias,
        None,
    ],
)
def test_a_subclass_converts_if_its_forward_is_the_plain_product(forward, bias):
    layer = layer_with(forward, bias) if forward else Delegating(K, N, bias)
    dense, sparse = converted_pair(nn.Sequential(layer))
    x = torch.randn(3, K)
    assert sparse_names(sparse) == {"0"}
    assert_near(sparse(x), dense(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x @ self.weight.T,
        lambda self, x: x @ self.weight + self.bias,
        lambda self, x: (x + self.bias) @ self.weight.T,
        lambda self, x: functional.linear(x, self.weight, self.bias) * 2,
        lambda self, x: functional.linear(x.float(), self.weight, self.bias),
        lambda self, x: (functional.linear(x, self.weight, self.bias), x),
        lambda self, x: x if self.training else functional.linear(x, self.weight, self.bias),
        lambda self, x: x if x[0, 0] == 0 else functional.linear(x, self.weight, self.bias),
        lambda self, x: functional.linear(x, self.weight, self.bias) if torch.is_grad_enabled() else x,
        lambda self, x, scale=None: functional.linear(x, self.weight, self.bias) if scale is None else x * scale,
        lambda self, x, *more: x if more else functional.linear(x, self.weight, self.bias),
    ],
)
def test_a_subclass_that_may_do_anything_else_is_left_as_it_is(forward):
    model = nn.Sequential(layer_with(forward).eval(), pruned_linear())
    assert nmgen.sparsify_(model).skipped == {"0": "Own has a forward of its own"}


def test_falcon_converts_and_comes_back_from_its_folder(tmp_path):
    import transformers

    config = transformers.FalconConfig(hidden_size=K, num_attention_heads=2, num_hidden_layers=1, vocab_size=100)
    dense, sparse = model_pair(transformers.FalconForCausalLM(config).eval())
    nmgen.save(sparse, tmp_path / "packed")
    for model in (sparse, nmgen.load(tmp_path / "packed")):
        assert len(sparse_names(model)) == 4
        assert_near(logits(model), logits(dense))


@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv", "GATConv", "TransformerConv", "GraphConv"])
def test_pytorch_geometrics_layers_convert(device, name):
    geometric = pytest.importorskip("torch_geometric.nn")
    dense, sparse = converted_pair(getattr(geometric, name)(K, N).to(device))
    inputs = torch.randn(5, K, device=device), torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]], device=device)
    assert not any(isinstance(module, geometric.Linear) for module in sparse.modules())
    assert {(layer.in_channels, layer.out_channels) for layer in map(sparse.get_submodule, sparse_names(sparse))} == {
        (K, N)
    }
    assert_near(sparse(*inputs), dense(*inputs))


def test_a_lazy_layer_converts_once_it_has_a_weight():
    geometric = pytest.importorskip("torch_geometric.nn")
    model = nn.Sequential(geometric.Linear(-1, K), pruned_linear())
    assert "lazy" in nmgen.sparsify_(model).skipped["0"]
    model(torch.randn(2, K))
    assert list(nmgen.sparsify_(model, prune="2:4").converted) == ["0"]


def dispatched(model, device, **options):
    import accelerate

    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], device
    )
    return accelerate.dispatch_model(model, places | {"model.layers.1": options.pop("last", device)}, **options)


def test_a_dispatched_model_converts_and_fuses_and_keeps_its_hooks(device, kinds):
    model = tiny_model("llama")
    dense, _ = model_pair(copy.deepcopy(model))
    dispatched(model, 0 if device == "cuda" else device, force_hooks=True)
    hooks = {name: module._hf_hook for name, module in model.named_modules() if hasattr(module, "_hf_hook")}
    assert "model.layers.0.mlp.up_proj" in hooks

    with pytest.raises(nmgen.Error, match="2:4"):
        nmgen.sparsify_(model, pattern="2:4")
    assert len(nmgen.sparsify_(model, prune="2:4").converted) == 14
    assert all(model.get_submodule(name)._hf_hook is hook for name, hook in hooks.items())
    assert_near(logits(model), logits(dense))
    assert len(kinds) == 8


def test_layers_that_accelerate_has_offloaded_stay_dense(tmp_path):
    model = tiny_model("llama")
    dense, _ = model_pair(copy.deepcopy(model), only="*.0.*")
    report = nmgen.sparsify_(dispatched(model, "cpu", last="disk", offload_dir=tmp_path), prune="2:4")
    assert len(report.converted) == 7
    assert report.skipped["model.layers.1.mlp.up_proj"] == "accelerate has offloaded it"
    assert_near(logits(model), logits(dense))


@torch.no_grad()
def test_a_diffusers_transformer_converts_its_blocks(device):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 8, 16),
    )
    dense, sparse = converted_pair(model.eval())
    in_blocks = {name for name, layer in dense.named_modules() if isinstance(layer, nn.Linear) and "blocks." in name}
    assert sparse_names(sparse) == in_blocks

    shapes = {"hidden_states": (1, 16, 4), "encoder_hidden_states": (1, 8, 32), "pooled_projections": (1, 32)}
    shapes |= {"timestep": (1,), "img_ids": (16, 3), "txt_ids": (8, 3)}
    inputs = {name: torch.rand(shape, device=device) for name, shape in shapes.items()}
    assert_near(sparse.to(device)(**inputs).sample, dense.to(device)(**inputs).sample)
    assert (sparse.device.type, sparse.dtype) == (device, torch.float32)
