"""Writes one of everything that users store, with what it means: python tests/released/store.py FOLDER

Run it once for each release, from the project's root, with that release installed. tests/python/test_released.py holds
every later one to these files.
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import _nmgen_command
import nmgen

PACKED = {
    "2-4": "--prune 2:4",
    "2-4-fp32-permuted": "--prune 2:4 --dtype fp32 --permute",
    "6-8-fp16": "--prune 6:8 --dtype fp16",
    "3-32": "--prune 3:32",
    "2-4-16x16": "--prune 2:4/16x16",
    "w4a16": "--quant w4a16",
    "2-4-w4a16-zero-points": "--prune 2:4 --quant w4a16,group=32,zero-points",
    "4-8-w4a16": "--prune 4:8 --quant w4a16",
    "w8a16-int8-tensor": "--quant w8a16-int8,tensor",
    "2-4-w8a16-fp8": "--prune 2:4 --quant w8a16-fp8",
    "w8a8-int8-outliers": "--quant w8a8-int8,outliers",
    "2-4-w8a8-int8-static": "--prune 2:4 --quant w8a8-int8,static --input-scale 0.03",
    "w8a8-fp8-block": "--quant w8a8-fp8,block",
    "2-4-w4a8-int8": "--prune 2:4 --quant w4a8-int8",
    "w4a8-fp8": "--quant w4a8-fp8",
    "unstructured": "--prune 60%",
    "unstructured-w8a16-int8": "--prune 50% --quant w8a16-int8",
    "2-4-1x2": "--prune 2:4/1x2",
    "w4a16-wide": "--quant w4a16,wide=10%",
    **{quant: f"--quant {quant}" for quant in ("w2a16", "w3a16", "w5a16", "w6a16", "w7a16", "w6a16-fp6", "w4a16-nf4")},
    **{f"2-4-{quant}": f"--prune 2:4 --quant {quant}" for quant in ("w4a16-mxfp4", "w4a16-nvfp4", "w4a8-mxfp4")},
}
BLOCK = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}


def run(*arguments):
    return subprocess.check_output([_nmgen_command.PROGRAM, *map(str, arguments)], text=True)


def write_json(file, value):
    file.write_text(json.dumps(value, indent=1, default=str) + "\n")


def packed_files(folder, scratch):
    dense = {"fc.weight": torch.randn(32, 136).bfloat16(), "fc.bias": torch.randn(32).bfloat16()}
    save_file(dense, scratch / "dense.safetensors")
    (folder / "packed").mkdir()
    decoded = {}
    for name, flags in PACKED.items():
        run("pack", scratch / "dense.safetensors", "-o", folder / f"packed/{name}.safetensors", *flags.split())
        run("unpack", folder / f"packed/{name}.safetensors", "-o", scratch / "back.safetensors")
        decoded |= {f"{name}/{key}": value.clone() for key, value in load_file(scratch / "back.safetensors").items()}
    save_file(decoded, folder / "decoded.safetensors")


def python_files(folder):
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=64, num_key_value_heads=1, **BLOCK)
    llama, ids = transformers.LlamaForCausalLM(config).eval(), torch.arange(8)[None]
    nmgen.sparsify_(llama, prune="2:4", quant="w4a16,group=32")
    nmgen.save(llama, folder / "llama")
    layer = nmgen.SparseLinear.from_linear(torch.nn.Linear(44, 37), prune="4:8", quant="w4a16", activation="gelu")
    conv, edges = nmgen.TransformerConv(44, 8, heads=2).eval(), torch.randint(5, (2, 12))
    x = torch.randn(5, 44)

    # It adds biases, a fused activation and permutations.
    config = transformers.BertConfig(hidden_size=16, intermediate_size=32, max_position_embeddings=8, **BLOCK)
    bert = transformers.BertModel(config, add_pooling_layer=False).eval()
    for name, parameter in bert.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    nmgen.sparsify_(bert, prune="2:4", only="*.self.*")
    report = nmgen.sparsify_(bert, prune="2:4", permute=True, exact_fp32=True)

    for name, module in {"llama": llama, "layer": layer, "conv": conv, "bert": bert}.items():
        pickled = (conv, nmgen.Graph.from_edge_index(edges, 5)) if module is conv else module
        torch.save(pickled, folder / f"{name}.pickle")
        torch.save(module.state_dict(), folder / f"{name}.state")
    answers = {"layer": layer(x), "conv": conv(x, edges), "llama": llama(ids).logits, "bert": bert(ids)[0]}
    save_file(answers | {"x": x, "ids": ids}, folder / "answers.safetensors")

    plan = nmgen.Plan("decode", "warps=8", "cost_model")
    torch.save((report, plan), folder / "results.pickle")
    write_json(folder / "results.json", {"report": dataclasses.asdict(report), "plan": plan._asdict()})
    operators = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("nmgen::")]
    schemas = [str(torch._C._get_schema(name, "")) for name in sorted(operators)]
    write_json(folder / "operators.json", schemas)


def experts_and_mask(folder):
    experts = nmgen.Experts.from_dense(torch.randn(3, 32, 32), torch.randn(3, 32, 16), prune="2:4", quant="w8a16-int8")
    routed = (torch.randn(5, 32), torch.randint(3, (5, 2)), torch.rand(5, 2))
    torch.save((experts, experts.state_dict(), routed, experts(*routed)), folder / "experts.pickle")
    attended = (*torch.randn(3, 20, 2, 8).half(), nmgen.AttentionMask.from_window(20, before=5))
    torch.save((attended, nmgen.sparse_attention(*attended)), folder / "mask.pickle")


def databases(folder, scratch):
    lines = min(Path("cache/shipped").iterdir()).read_text().splitlines(keepends=True)
    (scratch / "some.txt").write_text("".join(lines[:1] + lines[1 :: len(lines) // 40]))
    database = ("--db", folder / "tuning.db")
    run("db", "merge", scratch / "some.txt", *database)
    run("compile", "--shape", "64x64", "--batch", "1", "--gpu", "H100", *database)
    run("db", "export", "-o", folder / "results.txt", *database)
    write_json(folder / "winners.json", json.loads(run("db", "list", "--json", *database))["winners"])


if __name__ == "__main__":
    torch.manual_seed(0)
    out = Path(sys.argv[1])
    out.mkdir()
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        packed_files(out, Path(temporary))
        databases(out, Path(temporary))
        python_files(out)
        experts_and_mask(out)
