"""Layers, models and comparisons. Tests share a few shapes, since each new one compiles kernels."""

import copy
import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import _nmgen_command
import nmgen

N, K = 96, 64
NORM_LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}

# New processes are forks of one that has imported these, which takes seconds, and has done nothing else.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["transformers.models.llama.modeling_llama"])


def prune_(matrix, keep=2, group=4):
    """Magnitude pruning along the last dimension, in plain PyTorch. The first of equals stays."""
    with torch.no_grad():
        k = matrix.shape[1]
        groups = nn.functional.pad(matrix.abs(), (0, -k % group)).unflatten(1, (-1, group))
        rank = groups.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        matrix.mul_((rank < keep).flatten(1)[:, :k])


def pruned_linear(device="cpu", dtype=torch.float32, n=N, k=K, bias=True, keep=2, group=4):
    linear = nn.Linear(k, n, bias, device, dtype)
    prune_(linear.weight, keep, group)
    return linear


def layer_pair(*args, **kwargs):
    """A pruned nn.Linear, and a SparseLinear that shares nothing with it."""
    dense = pruned_linear(*args, **kwargs)
    return dense, nmgen.SparseLinear.from_linear(copy.deepcopy(dense))


def model_pair(model, **options):
    """The model pruned to 2:4 in plain PyTorch, and a copy that sparsify_ pruned."""
    sparse = copy.deepcopy(model)
    for name in nmgen.sparsify_(sparse, prune="2:4", **options).converted:
        path, _, key = name.rpartition(".")
        layer = getattr(owner := model.get_submodule(path), key)
        if isinstance(layer, nn.Parameter):
            for expert in layer.detach():
                prune_(expert.t() if getattr(owner, "is_transposed", True) else expert)
        else:
            prune_(layer.weight if isinstance(layer, nn.Linear) else layer.weight.t())
    return model, sparse


def exact(linear, x):
    bias = None if linear.bias is None else linear.bias.double()
    return nn.functional.linear(x.double(), linear.weight.double(), bias)


def assert_near(found, expected, limit=None):
    """In the Frobenius norm."""
    assert found.shape == expected.shape
    error = (found.double().cpu() - expected.double().cpu()).norm().item()
    assert error <= (limit or NORM_LIMITS[found.dtype]) * expected.double().norm().item()


def tiny_model(name, **changes):
    import transformers

    blocks = {"hidden_size": K, "intermediate_size": N, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_tokens = {"bos_token_id": None, "eos_token_id": None}
    model_class, settings = {
        "llama": (transformers.LlamaForCausalLM, blocks | no_tokens),
        "mixtral": (transformers.MixtralForCausalLM, blocks | {"num_key_value_heads": 2, "num_local_experts": 2}),
        "bert": (transformers.BertForMaskedLM, blocks),
        "nomic_bert": (transformers.NomicBertForMaskedLM, blocks),
        "vit": (transformers.ViTModel, blocks | {"image_size": 8, "patch_size": 4}),
        "gpt2": (transformers.GPT2LMHeadModel, {"n_embd": K, "n_inner": N, "n_layer": 2, "n_head": 2} | no_tokens),
        "t5": (
            transformers.T5ForConditionalGeneration,
            {"d_model": K, "d_ff": N, "d_kv": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        ),
    }[name]
    return model_class(model_class.config_class(vocab_size=100, **settings | changes)).eval()


def word_tokenizer(**special_tokens):
    """For tiny_model: its tokens are the words w0 to w99."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(100)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special_tokens)


@torch.no_grad()
def logits(model):
    tokens = torch.arange(3, 11, device=model.device)[None]
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **decoder).logits


def sparse_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, nmgen.SparseLinear)}


def _finished(arguments):
    command = [_nmgen_command.PROGRAM, *map(str, arguments)]
    return subprocess.run(command, env=_nmgen_command.environment(), capture_output=True, text=True)


def messages(*arguments):
    return _finished(arguments).stderr


def run_command(*arguments):
    result = _finished(arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_in_new_process(code, **names):
    """It raises what the code does."""
    with ProcessPoolExecutor(1, FORK_SERVER) as process:
        process.submit(exec, code, names).result()
