"""Checks loading and saving against transformers, on a tiny model of every architecture that it can build.

    python tools/check_architectures.py [MODEL_TYPE...]

Each model makes these trips, and comes back the same, is refused with an nmgen.Error, or is WRONG, which fails the run.

    pack             nmgen pack --prune 2:4, then nmgen.load, against from_pretrained of the unpacked folder
    from_pretrained  the same, with from_pretrained in place of nmgen.load
    fp16             nmgen.load of that unpacked folder in float16, against from_pretrained's
    config           from_pretrained with an NmgenConfig, against sparsify_
    save             sparsify_, nmgen.save and nmgen.load, against the model that was saved
    save_pretrained  likewise, with save_pretrained and from_pretrained

Parameters and buffers must be equal. Outputs are compared too, where an input can be guessed that the model takes.
"""

import argparse
import contextlib
import copy
import functools
import inspect
import itertools
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import _nmgen_command
import nmgen
from nmgen._models.experts import ModelExperts, converted_weights

SAME, SAME_PARAMETERS, REFUSED, WRONG = "same", "same parameters, not run", "refused", "WRONG"
NOT_BUILT, NO_MODEL, NO_LAYERS = "could not be built", "only a part of another", "has no layer to prune"
TRIPS = ("pack", "from_pretrained", "fp16", "config", "save", "save_pretrained")

MOST_PARAMETERS = 80e6
MOST_MEMORY = 5 << 30
MOST_SECONDS = 600
HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "OBJECT_DETECTION")
PARTS = {  # Of the composite models that have no default. GPT-2 brings Conv1D layers.
    "encoder-decoder": {"encoder": "bert", "decoder": "gpt2"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "gpt2"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "gpt2"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
}
BLANKS = {  # For the settings that some default configs leave at None, though their models need them.
    "head_dim": 32,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "prediction_length": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "vocabulary_map": {"<image>": 1},
    "layer_types": ["full_attention"] * 2,
}
DERIVED = {"per_layer_config", "out_features", "out_indices", "stage_names", "_name_or_path", "output_attentions"}

# The largest value of each setting whose name ends so. The first match counts.
COUNTS = {
    r"index_topk": 16,
    r"experts_per_tok(en)?|top_?k(_experts)?|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace|shared_experts": 1,
    r"experts": 4,
    r"kv_shared_layers": 0,
    r"layers?|depths?|blocks": 2,
    r"vocab_size.*|hash_group_vocab": 512,
    r"max_position_embeddings": 512,
}
WIDTHS = {
    r"mamba_(n|num)_heads": 4,
    r"heads|n_head": 2,
    r"n_groups": 1,
    r"upsample_groups": 64,
    r"rotary_dim": 16,
    r"head_(dim|size)|d_kv|d_head|kv_channels|lora_rank": 32,
    r"hidden_(size|dim)|d_model|n_embd|emb(ed|edding)?_(dim|size)|^dim|d_embed|projection_dim|width": 64,
}
MLP_WIDTHS = {r"intermediate_(size|dim)(_mlp)?|ffn_(dim|hidden_size)|d_ff|dff|d_inner|n_inner|mlp_dim|feedforward": 96}


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


def shrunk(settings: dict[str, Any], limits: dict[str, int], repairs: bool) -> dict[str, Any]:
    """With `repairs`, it also fills the BLANKS, and leaves the config to work out what is DERIVED."""
    depth = settings.get("num_hidden_layers")
    result = {}
    for key, value in settings.items():
        limit = next((limit for ending, limit in limits.items() if re.search(f"({ending})$", key)), None)
        if key in DERIVED and repairs:
            continue
        if value is None and repairs:
            value = BLANKS.get(key)
        elif isinstance(value, dict) and all(isinstance(name, str) for name in value):
            value = shrunk(value, limits, repairs)
        elif type(value) is int and re.search("token_(id|index)$", key) and value >= 512:
            value = 256 + value % 256
        elif type(value) is int and limit is not None:
            value = min(value, limit)
        elif isinstance(value, list | tuple) and key.endswith("depths"):
            value = [min(count, 2) for count in value]
        elif isinstance(value, list | tuple) and len(value) == depth and depth > 4 and limits.keys() & COUNTS.keys():
            value = [value[0], next((other for other in value if other != value[0]), value[0])]  # Each kind of block.
        result[key] = value
    if settings.get("model_type") == "mamba2":
        result["num_heads"] = result["hidden_size"] * result["expand"] // result["head_dim"]
    if settings.get("rope_parameters") and re.search("_vl|omni|glm4v|glm_(image|ocr)", settings.get("model_type", "")):
        half = (result.get("head_dim") or 32) * settings["rope_parameters"].get("partial_rotary_factor", 1) // 2
        result["rope_parameters"]["mrope_section"] = [int(half * share) for share in (3 / 8, 3 / 8, 1 / 4)]
    return result


def class_of(model_type: str) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    config_class = transformers.CONFIG_MAPPING[model_type]
    for mapping in (*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS), "MODEL_MAPPING_NAMES"):
        if name := getattr(modeling_auto, mapping).get(model_type):
            return getattr(transformers, name if isinstance(name, str) else name[0], None)
    package = sys.modules[config_class.__module__.rpartition(".")[0]]
    classes = [getattr(package, name) for name in package.__all__ if re.search("Model|For|Backbone|coder$", name)]
    for found in classes:
        if getattr(found, "config_class", None) is config_class and "PreTrained" not in found.__name__:
            return found
    return None


def tiny_models(model_type: str) -> Iterator[Callable[[], Any]]:
    """Ways to make one, since not every architecture can be narrowed, or keep its default token ids."""
    import transformers

    config_class = transformers.CONFIG_MAPPING[model_type]
    parts = {key: transformers.AutoConfig.for_model(name).to_dict() for key, name in PARTS.get(model_type, {}).items()}
    if "decoder" in parts:
        parts["decoder"] |= {"is_decoder": True, "add_cross_attention": True}

    def build(limits: dict[str, int], repairs: bool) -> Any:
        config = config_class.from_dict(shrunk(parts or config_class().to_dict(), limits, repairs))
        with torch.device("meta"):
            size = class_of(model_type)(copy.deepcopy(config)).num_parameters()
        if size > MOST_PARAMETERS:
            raise MemoryError(f"it still has {size} parameters")
        model = class_of(model_type)(config).eval()
        for parameter in model.parameters():  # So that a bias or a norm which is not loaded differs.
            if parameter.is_floating_point():
                parameter.data.add_(0.02 * torch.randn_like(parameter))
        return model

    for limits in (COUNTS | WIDTHS | MLP_WIDTHS, COUNTS | MLP_WIDTHS, WIDTHS | MLP_WIDTHS, COUNTS, {}):
        yield from (functools.partial(build, limits, repairs) for repairs in (False, True))


def guessed_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    def setting(name: str, default: int) -> int:
        configs = [model.config, *(getattr(model.config, part, None) for part in model.config.sub_configs)]
        value = next((value for config in configs if (value := getattr(config, name, None))), default)
        return value if isinstance(value, int) else value[0]

    tokens, side = torch.arange(3, 11)[None], min(setting("image_size", 64), 512)
    image, bins = torch.randn(1, setting("num_channels", 3), side, side), setting("num_mel_bins", 80)
    choices = {
        "input_ids": [tokens],
        "decoder_input_ids": [tokens],
        "pixel_values": [image, image[:, None].repeat(1, min(setting("num_frames", 2), 16), 1, 1, 1)],
        "input_values": [torch.randn(1, 4000), torch.randn(1, 1, 4000)],
        "input_features": [torch.randn(1, bins, 2 * setting("max_source_positions", 32)), torch.randn(1, 64, bins)],
    }
    names = [name for name in choices if name in inspect.signature(model.forward).parameters]
    for count in range(len(names), 0, -1):
        for chosen in itertools.combinations(names, count):
            for values in itertools.product(*(choices[name] for name in chosen)):
                yield dict(zip(chosen, values, strict=True))


@torch.no_grad()
def outputs(model: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
    torch.manual_seed(0)
    leaves = tree_leaves(copy.deepcopy(model)(**copy.deepcopy(inputs)))  # A call may change either.
    return [leaf.double().nan_to_num(torch.nan, 0, 0) for leaf in leaves if torch.is_tensor(leaf)]


def build(model_type: str) -> tuple[Any, dict[str, Tensor] | None]:
    """The first model that takes one of the guessed inputs, or else the first of all."""
    first, errors = None, []
    for make in tiny_models(model_type):
        try:
            model = make()
        except Exception as error:
            errors.append(error)
            continue
        first = first or model
        for inputs in guessed_inputs(model):
            with contextlib.suppress(Exception):
                if (results := outputs(model, inputs)) and not any(result.isnan().any() for result in results):
                    return model, inputs
    if first is None:
        raise errors[0]
    return first, None


def dense_state(model: nn.Module) -> dict[str, Tensor]:
    sparse = {name: layer for name, layer in model.named_modules(remove_duplicate=False) if is_sparse(layer)}
    state = {key: tensor for key, tensor in model.state_dict().items() if key.rpartition(".weight")[0] not in sparse}
    for name, layer in sparse.items():
        state[f"{name}.weight"] = (layer.weight.t() if layer._was_transposed else layer.weight).clone()
    for name, experts in model.named_modules(remove_duplicate=False):
        if isinstance(experts, ModelExperts):
            form, gate_up, down = experts.form, experts.gate_up.dense(), experts.down.dense()
            gate_up = gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if form.interleaved else gate_up
            state = {key: own for key, own in state.items() if not key.startswith(f"{name}.") or key.endswith("_bias")}
            for key, stack in zip(form.keys, (gate_up, down), strict=True):
                state[f"{name}.{key}"] = stack.mT if form.transposed else stack
    return state


def is_sparse(module: nn.Module) -> bool:
    return isinstance(module, nmgen.SparseLinear)


def compare(found: Any, wanted: Any, inputs: dict[str, Tensor] | None) -> Outcome:
    assert type(found) is type(wanted), f"it is a {type(found).__name__}"
    torch.testing.assert_close(dense_state(found), dense_state(wanted), rtol=0, atol=0, equal_nan=True)
    if inputs is None:
        return Outcome(SAME_PARAMETERS)
    try:
        results = outputs(found, inputs)
    except nmgen.Error as error:
        raise AssertionError(f"it loads, but a call fails: {error}") from error
    for result, expected in zip(results, outputs(wanted, inputs), strict=True):
        assert (result - expected).norm() <= 1e-3 * expected.norm(), "the outputs differ"
    return Outcome(SAME)


def run_command(*arguments: object) -> None:
    done = subprocess.run([_nmgen_command.PROGRAM, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode == 1:
        raise nmgen.Error(done.stderr)
    assert done.returncode == 0, done.stderr


class Trips:
    """Each is a method, and they run in the order of TRIPS."""

    def __init__(self, model_type: str, folder: Path) -> None:
        self.folder = folder
        model, self.inputs = build(model_type)
        model.save_pretrained(folder / "dense")
        self.read = type(model).from_pretrained
        self.model = self.read(folder / "dense")

    def pack(self) -> Outcome:
        run_command("pack", self.folder / "dense", "-o", self.folder / "packed", "--prune", "2:4")
        run_command("unpack", self.folder / "packed", "-o", self.folder / "plain")
        return compare(nmgen.load(self.folder / "packed"), self.read(self.folder / "plain"), self.inputs)

    def from_pretrained(self) -> Outcome:
        if not (self.folder / "plain").exists():
            self.pack()
        return compare(self.read(self.folder / "packed"), self.read(self.folder / "plain"), self.inputs)

    def fp16(self) -> Outcome:
        plain = self.folder / "plain"
        if not plain.exists():
            self.pack()
        return compare(nmgen.load(plain, dtype=torch.float16), self.read(plain, dtype=torch.float16), None)

    def config(self) -> Outcome:
        loaded = self.read(self.folder / "dense", quantization_config=nmgen.NmgenConfig(prune="2:4"))
        return self._compare_sparse(loaded)

    def save(self) -> Outcome:
        return self._saved_by(nmgen.save, nmgen.load, self.folder / "saved")

    def save_pretrained(self) -> Outcome:
        return self._saved_by(type(self.model).save_pretrained, self.read, self.folder / "pretrained")

    @functools.cached_property
    def _sparse(self) -> Any:
        nmgen.sparsify_(self.model, prune="2:4")
        return self.model

    def _saved_by(self, save: Callable[[Any, Path], None], load: Callable[[Path], Any], folder: Path) -> Outcome:
        try:
            save(self._sparse, folder)
        except nmgen.Error:
            assert not folder.exists(), "the save failed after it wrote"
            raise
        try:
            loaded = load(folder)
        except nmgen.Error as error:
            raise AssertionError(f"it is saved, but does not load: {error}") from error
        return self._compare_sparse(loaded)

    def _compare_sparse(self, loaded: Any) -> Outcome:
        assert len(converted_weights(loaded)) == len(converted_weights(self._sparse)), "some are dense"
        return compare(loaded, self._sparse, self.inputs)


def check(model_type: str) -> dict[str, Outcome]:
    """By trip."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if class_of(model_type) is None:
                return dict.fromkeys(TRIPS, Outcome(NO_MODEL))
            trips = Trips(model_type, Path(folder))
        except Exception as error:
            return dict.fromkeys(TRIPS, Outcome(NOT_BUILT, repr(error)))
        return {name: outcome_of(getattr(trips, name)) for name in TRIPS}


def outcome_of(trip: Callable[[], Outcome]) -> Outcome:
    try:
        return trip()
    except nmgen.Error as error:
        return Outcome(NO_LAYERS if re.search("no layer|nothing to", str(error)) else REFUSED, str(error))
    except Exception as error:
        return Outcome(WRONG, repr(error))


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs would fetch a backbone's.
    import transformers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(transformers.CONFIG_MAPPING.keys()))
    model_types = parser.parse_args().model_types
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    class_of("llama")  # What it imports, the children need not.
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))

    counts: Counter[tuple[str, str]] = Counter()
    for model_type in model_types:
        with multiprocessing.get_context("fork").Pool(1) as child:  # It takes its memory with it.
            try:
                outcomes = child.apply_async(check, [model_type]).get(MOST_SECONDS)
            except multiprocessing.TimeoutError:
                outcomes = dict.fromkeys(TRIPS, Outcome(WRONG, "it crashed or hung"))
        counts.update((trip, outcome.verdict) for trip, outcome in outcomes.items())
        for outcome in dict.fromkeys(outcomes.values()):
            trips = ", ".join(trip for trip in TRIPS if outcomes[trip] == outcome)
            print(f"{model_type} ({trips}): {outcome.verdict}", *outcome.reason[:300].split(), flush=True)

    print(f"\n{'':26}" + "".join(f"{trip:>17}" for trip in TRIPS))
    for verdict in (SAME, SAME_PARAMETERS, NO_LAYERS, NO_MODEL, REFUSED, NOT_BUILT, WRONG):
        print(f"{verdict:26}" + "".join(f"{counts[trip, verdict]:17}" for trip in TRIPS))
    sys.exit(any(verdict == WRONG for _, verdict in counts))


if __name__ == "__main__":
    main()
