"""Small models in vLLM, and how their answers are compared with transformers'."""

import json
from contextlib import contextmanager

import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

import nmgen
from nmgen._experts.kind import experts_kind
from nmgen._linear.kind import kind_named
from nmgen._models.experts import Routed
from nmgen._models.tuning import tune_arguments
from support import run_command

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
PROMPTS = [list(range(5, 8)), [3 + step * 7 % 29 for step in range(40)]]
NEW_TOKENS = 3
# Of any log-probability. Another model's differ by more than 1.
LIMITS = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def random_model(model_type="llama", dtype=torch.float16, **changes):
    settings = SIZES | {"vocab_size": 128, "num_hidden_layers": 1, "head_dim": 64, "initializer_range": 0.05} | changes
    config = transformers.AutoConfig.for_model(
        model_type,
        max_position_embeddings=128,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def packed(model, folder, *options):
    model.save_pretrained(folder / "dense")
    run_command("pack", folder / "dense", "-o", folder / "packed", *options)
    return folder / "packed"


def reference_for(folder):
    """transformers' own dense model, except that only nmgen's layers round their inputs."""
    if "a8" in run_command("inspect", folder):
        return nmgen.load(folder, fuse=False)
    run_command("unpack", folder, "-o", decoded := folder.with_name("decoded"))
    return transformers.AutoModelForCausalLM.from_pretrained(decoded)


@contextmanager
def engine(folder, **options):
    usual = {
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 2**24,
        "gpu_memory_utilization": 0.02,
        "max_model_len": 64,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 4,
        "max_logprobs": -1,
    }
    # vLLM would start a process to inspect a class that it has not imported.
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    try:
        llm = vllm.LLM(str(folder), **usual | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()
        torch.set_default_dtype(torch.float32)  # vLLM leaves the model's if it fails to load.


@torch.no_grad()
def error_of(llm, reference, **options):
    """The largest difference in a log-probability, over the whole vocabulary and every new token."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=-1, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False, **options)
    errors = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        (answer,) = result.outputs
        logits = reference(torch.tensor([[*prompt, *answer.token_ids[:-1]]])).logits[0, -NEW_TOKENS:]
        found = torch.tensor([[step[token].logprob for token in sorted(step)] for step in answer.logprobs])
        errors.append(found - logits.float().log_softmax(-1))
    return torch.cat(errors).abs().max().item()


def assert_answers(llm, reference, slack=1, **options):
    error = error_of(llm, reference, **options)
    assert error <= LIMITS[reference.dtype] * slack, error


def _kinds_in(model):
    methods = {name.rpartition(".")[2]: vars(layer).get("quant_method") for name, layer in model.named_modules()}
    return {
        name: [product.kind and product.kind.key for product in method.products]
        for name, method in methods.items()
        if hasattr(method, "products")
    }


def kinds_of(llm):
    """For each rank, and each converted layer of its last block: the kind of each product, or None for a dense one."""
    return [
        {name: [key and kind_named(key) for key in keys] for name, keys in layers.items()}
        for layers in llm.apply_model(_kinds_in)
    ]


def _experts_in(model):
    from nmgen.integrations.vllm.experts import experts_layers

    assert not any("w13_weight" in name for name, _ in model.named_parameters()) or not experts_layers(model)
    return [(layer.quant_method.routed.kind.key, layer.quant_method.routed.active) for layer in experts_layers(model)]


def experts_of(llm):
    """For each rank, what each of its converted layers of experts runs."""
    return [[Routed(experts_kind(key), active) for key, active in rank] for rank in llm.apply_model(_experts_in)]


def assert_compiled_ahead(llm, folder, *options):
    """`nmgen compile` covers each kernel that the engine runs."""
    common = ["--batch=1", "--gpu=H100", "--json", "--db", folder.with_name("ahead.db")]
    run_command("compile", folder, *options, *common)
    kinds = {kind for layers in kinds_of(llm) for own in layers.values() for kind in own if kind}
    kinds |= {own for rank in experts_of(llm) for own in rank}
    for _, *arguments in tune_arguments(list(kinds), None, None):
        assert json.loads(run_command("compile", *arguments, *common))["compiled"] == 0, arguments
