"""Converting on a GPU gives what converting on the host does."""

import copy
import dataclasses

import pytest
import torch

import nmgen
from support import prune_, pruned_linear, tiny_model

pytestmark = pytest.mark.gpu


def refuse(*_):
    raise AssertionError("a weight went to the host")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"prune": "2:4", "quant": "w4a16"}),
        ("llama", {"prune": "2:4", "permute": True}),
        ("llama", {"prune": "1:4/16x16", "quant": "w8a8-int8,static", "input_scale": 0.5}),
        ("llama", {"quant": "w8a16-fp8,tensor"}),
        ("gpt2", {"prune": "3:8", "quant": "w4a16,group=32,zero-points,group-ids"}),
        ("gpt2", {}),
    ],
)
def test_a_model_converts_to_the_hosts_bits_without_leaving_the_gpu(name, options, monkeypatch):
    on_host = tiny_model(name).bfloat16()
    if not options:
        prune_(on_host.transformer.h[0].mlp.c_fc.weight.t())
    on_gpu = copy.deepcopy(on_host).cuda()
    wanted = nmgen.sparsify_(on_host, **options)
    monkeypatch.setattr(nmgen._linear.packing, "compress_bytes", refuse)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = nmgen.sparsify_(on_gpu, **options)

    assert repr(found) == repr(wanted)
    for key, layer in wanted.converted.items():
        assert found.converted[key].loss == pytest.approx(layer.loss)
        if layer.pruning is not None:
            assert dataclasses.asdict(found.converted[key].pruning) == pytest.approx(dataclasses.asdict(layer.pruning))
        own, other = on_gpu.get_submodule(key), on_host.get_submodule(key)
        assert own._holder._kind is other._holder._kind
        assert own._packed.is_cuda
        assert torch.equal(own._packed.cpu(), other._packed)


def test_a_weight_on_a_gpu_is_refused_with_the_place_at_fault():
    linear = pruned_linear("cuda")
    with torch.no_grad():
        linear.weight[5, 8:12] = 1
    with pytest.raises(nmgen.Error, match="not 2:4: row 5, columns 8 to 11"):
        nmgen.SparseLinear.from_linear(linear, pattern="2:4")
