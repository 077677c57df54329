"""What pack and save leave on disk, and what they say of it."""

import json

import pytest
import torch
import xxhash

import nmgen
from nmgen._linear import packing
from support import model_pair, prune_, run_command, tiny_model


@pytest.mark.parametrize("writer", ["pack", "save", "save_pretrained"])
def test_every_tensor_has_the_documented_checksum_and_load_verifies_it(writer, tmp_path):
    dense, sparse = model_pair(tiny_model("llama"))
    if writer == "pack":
        dense.save_pretrained(tmp_path / "source")
        run_command("pack", tmp_path / "source", "-o", tmp_path / "packed")
    elif writer == "save":
        nmgen.save(sparse, tmp_path / "packed")
    else:
        sparse.save_pretrained(tmp_path / "packed")
    (file,) = (tmp_path / "packed").glob("*.safetensors")
    sound = file.read_bytes()
    start = 8 + int.from_bytes(sound[:8], "little")
    header = json.loads(sound[8:start])
    metadata = header.pop("__metadata__")
    covered = {"__metadata__": (metadata["nmgen.layers"] + metadata["nmgen.source_metadata"]).encode()}
    for name, entry in header.items():
        covered[name] = f"{entry['dtype']} {entry['shape']}".encode() + sound[start:][slice(*entry["data_offsets"])]
    checksums = {name: xxhash.xxh3_64_hexdigest(data) for name, data in covered.items()}
    assert json.loads(metadata["nmgen.checksums"]) == checksums

    for name in ("model.norm.weight", "model.layers.1.mlp.up_proj.weight.values"):
        damaged = bytearray(sound)
        damaged[start + header[name]["data_offsets"][0]] ^= 1
        file.write_bytes(damaged)
        for load in (nmgen.load, type(dense).from_pretrained):
            with pytest.raises(nmgen.Error, match=f"{file.name} is damaged: tensor {name} "):
                load(file.parent)


def test_a_damaged_expert_is_named(tmp_path):
    (model := tiny_model("mixtral")).save_pretrained(tmp_path / "source")
    run_command("pack", tmp_path / "source", "-o", tmp_path / "packed", "--prune=2:4", "--only=*.experts.*")
    file = tmp_path / "packed" / "nmgen-model.safetensors"
    file.write_bytes((sound := file.read_bytes())[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(nmgen.Error, match=r"damaged: tensor .*experts"):
        type(model).from_pretrained(file.parent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_loss_of_pruning_is_what_pytorch_measures(dtype):
    matrix = (torch.randn(37, 70) * (torch.rand(37, 70) < 0.8)).to(dtype)
    permutation = torch.randperm(70).tolist()
    prune_(kept := matrix[:, permutation])
    _, loss, _ = packing.compress(matrix, "fc", prune="2:4", permutation=permutation)
    assert loss.share_removed == pytest.approx(1 - kept.count_nonzero().item() / matrix.count_nonzero().item())
    assert loss.error == pytest.approx(
        ((matrix[:, permutation] - kept).double().norm() / matrix.double().norm()).item()
    )
