"""What each release stored still opens, whole. tests/released/store.py wrote the files."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nmgen
from support import run_command

STORED = Path(__file__).parents[1] / "released"


def each(name, pattern):
    """The folders that have a file."""
    return pytest.mark.parametrize(name, sorted(file.parent for file in STORED.glob(pattern)), ids=lambda p: p.name)


def unpickled(folder, name):
    return torch.load(folder / f"{name}.pickle", weights_only=False)


@torch.no_grad()
def assert_answers(folder, name, module, *graph):
    stored = load_file(folder / "answers.safetensors")
    answer = module(stored["ids"])[0] if name in ("llama", "bert") else module(stored["x"], *graph)
    torch.testing.assert_close(answer, stored[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("packed", sorted(STORED.glob("*/packed/*")), ids=lambda path: path.stem)
def test_a_packed_file_unpacks_to_the_same_bits(packed, tmp_path):
    run_command("unpack", packed, "-o", tmp_path / "back.safetensors")
    wanted, found = load_file(packed.parents[1] / "decoded.safetensors"), load_file(tmp_path / "back.safetensors")
    for key in ("fc.weight", "fc.bias"):
        torch.testing.assert_close(found[key], wanted[f"{packed.stem}/{key}"], rtol=0, atol=0)


@each("folder", "*/answers.safetensors")
def test_pickles_and_a_packed_folder_give_the_same_answers(folder):
    for name in ("layer", "llama", "bert"):
        assert_answers(folder, name, unpickled(folder, name))
    assert_answers(folder, "conv", *unpickled(folder, "conv"))
    assert_answers(folder, "llama", nmgen.load(folder / "llama"))


@each("folder", "*/answers.safetensors")
def test_state_dicts_fill_new_modules(folder):
    new = {
        "layer": nmgen.SparseLinear(44, 37, pattern="4:8", quant="w4a16", activation="gelu"),
        "llama": transformers.LlamaForCausalLM(unpickled(folder, "llama").config),
        "bert": transformers.BertModel(unpickled(folder, "bert").config, add_pooling_layer=False),
        "conv": nmgen.TransformerConv(44, 8, heads=2),
    }
    for name, module in new.items():
        if name in ("llama", "bert"):
            nmgen.sparsify_(module, prune="2:4")
        module.load_state_dict(torch.load(folder / f"{name}.state"))
        assert_answers(folder, name, module.eval(), *(unpickled(folder, name)[1:] if name == "conv" else ()))


@each("folder", "*/experts.pickle")
def test_experts_and_their_state_dict_give_the_same_answer(folder):
    experts, state, routed, answer = unpickled(folder, "experts")
    new = nmgen.Experts.from_dense(torch.ones(3, 32, 32), torch.ones(3, 32, 16), prune="2:4", quant="w8a16-int8")
    new.load_state_dict(state)
    for module in (experts, new):
        torch.testing.assert_close(module(*routed), answer, rtol=1e-4, atol=1e-4)


@each("folder", "*/mask.pickle")
def test_a_mask_gives_the_same_answer(folder):
    attended, answer = unpickled(folder, "mask")
    torch.testing.assert_close(nmgen.sparse_attention(*attended), answer, rtol=2e-3, atol=2e-3)


@each("folder", "*/results.json")
def test_a_report_and_a_plan_keep_their_fields(folder):
    def restricted(found, like):
        return {key: restricted(found[key], like[key]) for key in like} if isinstance(like, dict) else found

    report, plan = unpickled(folder, "results")
    assert (type(report), type(plan)) == (nmgen.Report, nmgen.Plan)
    found = json.loads(json.dumps({"report": dataclasses.asdict(report), "plan": plan._asdict()}, default=str))
    wanted = json.loads((folder / "results.json").read_text())
    assert restricted(found, wanted) == wanted
    assert repr(report).startswith("Converted 3 of")


@each("folder", "*/operators.json")
def test_the_operators_of_an_exported_program_keep_their_schemas(folder):
    for schema in json.loads((folder / "operators.json").read_text()):
        assert str(torch._C._get_schema(schema.partition("(")[0], "")) == schema


@each("folder", "*/tuning.db")
@pytest.mark.parametrize("source", ["tuning.db", "results.txt"])
def test_tuning_results_keep_their_winners(folder, source, tmp_path):
    database = tmp_path / "tuning.db"
    if source == "tuning.db":
        shutil.copyfile(folder / source, database)
    run_command("db", "merge", shutil.copy(folder / source, tmp_path / f"other-{source}"), "--db", database)
    run_command("db", "check", "--db", database)
    wanted = json.loads((folder / "winners.json").read_text())
    found = json.loads(run_command("db", "list", "--json", "--db", database))["winners"]
    assert [{key: winner[key] for key in wanted[0]} for winner in found] == wanted
