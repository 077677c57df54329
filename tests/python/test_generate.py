"""transformers' own `generate`, with a static cache."""

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import nmgen
from support import assert_near, logits, model_pair, tiny_model

PADDED = {
    "input_ids": torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]]),
    "attention_mask": torch.tensor([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]]),
}
STATIC = {"cache_implementation": "static", "max_new_tokens": 8, "pad_token_id": 0}


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.pieces, self.has_ended = [], False

    def put(self, value):
        self.pieces.append(value.view(2, -1))

    def end(self):
        self.has_ended = True


class Compiling(transformers.CompileConfig):
    """As `generate` compiles on a GPU, with a count of its graphs. A break is an error."""

    _compile_all_devices = True

    def __init__(self, device):
        super().__init__(fullgraph=True)
        counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
        self.graphs = lambda: counter.frame_count  # transformers copies the config, but not its functions.
        self.backend = lambda graph, inputs: counter(graph, inputs)

    def to_dict(self):
        return {"backend": self.backend, "fullgraph": True}


@pytest.fixture
def pair(device, tmp_path):
    torch.compiler.reset()
    dense, sparse = model_pair(tiny_model("llama", num_key_value_heads=1, initializer_range=0.2))
    sparse.save_pretrained(tmp_path)
    return dense.to(device), transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)


def test_one_graph_serves_every_step_of_a_padded_batch_that_is_greedy_sampled_or_streamed(device, pair):
    dense, sparse = pair
    batch, compiling = {key: tensor.to(device) for key, tensor in PADDED.items()}, Compiling(device)
    for options in ({}, {"do_sample": True, "top_k": 5}, {"max_new_tokens": 3}):
        options = STATIC | options | batch
        torch.manual_seed(1)
        expected = dense.generate(**options | {"cache_implementation": None})
        torch.manual_seed(1)
        assert torch.equal(
            sparse.generate(**options, compile_config=compiling, streamer=(seen := Collector())), expected
        )
        assert seen.has_ended
        assert torch.equal(torch.cat(seen.pieces, 1), expected.cpu())
        assert compiling.graphs() == 1


@pytest.mark.parametrize("quant", ["w4a16,group=32", "w8a8-int8"])
def test_a_quantised_model_generates_from_one_graph(device, quant, tmp_path):
    torch.compiler.reset()
    tiny_model("llama", num_hidden_layers=1).half().save_pretrained(tmp_path)
    config = nmgen.NmgenConfig(prune="2:4", quant=quant)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=device)
    prompt, compiling = torch.arange(3, 6, device=device)[None], Compiling(device)
    found = model.generate(prompt, **STATIC, compile_config=compiling, output_logits=True, return_dict_in_generate=True)
    assert compiling.graphs() == 1
    assert_near(torch.cat(found.logits), model(found.sequences[:, :-1]).logits[0, 2:], 0.02)


def test_kernels_fetch_weights_early_in_a_whole_model_but_not_in_a_lone_layer(pair, kinds):
    _, sparse = pair
    logits(sparse)
    assert [kind.constant for kind in kinds] == [True] * 8
    assert not nmgen.SparseLinear.from_linear(sparse.model.layers[0].mlp.down_proj)._kind.constant


@pytest.mark.gpu
def test_the_default_compilation_replays_a_cuda_graph():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    dense, sparse = model_pair(tiny_model("llama", initializer_range=0.2).cuda())
    batch = {key: tensor.cuda() for key, tensor in PADDED.items()}
    for _ in range(2):
        assert torch.equal(sparse.generate(**batch, **STATIC), dense.generate(**batch, **STATIC, disable_compile=True))
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
    assert not counters["graph_break"]
