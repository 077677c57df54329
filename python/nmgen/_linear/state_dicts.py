"""A sparse weight's entries in a state dict. None depends on a GPU or on this version's layouts.

`weight.values`, `weight.positions` and those that a permutation or a quant adds are the tensors of the packed format.
`weight.pattern` is text as bytes, as are a quantised weight's `weight.quant` and `weight.dtype`.

`weight` itself is a `Label`. transformers, and a lenient `load_state_dict`, pass over keys that they do not know and
leave a dense layer at random, but they fail on a weight of the wrong shape.
"""

import ctypes
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Error, PackedWeight, WeightInfo
from .._library import dtype_name, host_bytes
from .packing import join_parts, parts_of

LABEL_BYTES = struct.Struct("<II?I")


class Label(NamedTuple):
    n: int
    k: int
    transposed: bool  # The dense model's weight is [k, n].
    checksum: int  # Of the integer entries, which arithmetic on a whole state dict damages, often into valid ones.

    def entry(self) -> Tensor:
        return _tensor(LABEL_BYTES.pack(*self))


def label_in(state: Mapping[str, Tensor], name: str) -> Label | None:
    """None if the weight is dense, or its state dict is from 0.1.0."""
    if name not in state or state[name].shape != (LABEL_BYTES.size,):
        return None
    return Label(*LABEL_BYTES.unpack(_bytes(state[name])))


def labels_in(state: Mapping[str, Tensor]) -> dict[str, Label]:
    names = (key.removesuffix(".pattern") for key in state if key.endswith("weight.pattern"))
    return {name: label for name in names if (label := label_in(state, name))}


def is_dense(state: Mapping[str, Tensor], name: str) -> bool:
    return name in state and label_in(state, name) is None


def texts_of(info: WeightInfo) -> dict[str, str]:
    """What a packed file keeps in its metadata. Plain values show their own dtype."""
    return {"pattern": info.pattern} | ({} if info.quant == "none" else {"quant": info.quant, "dtype": info.dtype})


def weight_entries(
    weight: PackedWeight | None, info: WeightInfo, name: str, transposed: bool = False
) -> dict[str, Tensor]:
    """They are on the CPU, or with no weight on the meta device.

    The pattern is first and the values last, so that a shard with both has every optional entry too.
    """
    parts = parts_of(info)
    if weight is None:
        tensors = [torch.empty(part.shape, dtype=part.state_dtype, device="meta") for part in parts]
    else:
        stored = zip(parts, weight.parts(), strict=True)
        tensors = [flat.view(part.state_dtype).view(part.shape) for part, flat in stored]
    entries = {f"{name}.{key}": _tensor(text.encode()) for key, text in texts_of(info).items()}
    checksum = 0 if weight is None else _checksum(info, tensors)
    entries[name] = Label(info.n, info.k, transposed, checksum).entry()
    entries |= {f"{name}.{part.name}": tensor for part, tensor in zip(parts, tensors, strict=True)}
    entries[f"{name}.values"] = entries.pop(f"{name}.values")
    return entries


def keys_of_weight(state: Mapping[str, Tensor], name: str) -> list[str]:
    """The keys that hold the weight, or ought to. An nn.Linear's one dense tensor will do."""
    if is_dense(state, name):
        return [name]
    # The keys follow from the quant and the permutation alone, and every quant suits bf16.
    info = WeightInfo(1, 1, "bf16", "dense", _stored_quant(state, name), f"{name}.permutation" in state)
    keys = [part.name for part in parts_of(info)] + list(texts_of(info))
    pattern = f"{name}.pattern"
    if pattern in state and _text(state[pattern]) == "dense" and f"{name}.positions" not in state:
        keys.remove("positions")  # They are empty, and accelerate saves just one of a model's empty tensors.
    return [name] * (name in state) + [f"{name}.{key}" for key in keys]


def stored_info(state: Mapping[str, Tensor], name: str, n: int, k: int) -> WeightInfo:
    quant = _stored_quant(state, name)
    dtype = dtype_name(state[f"{name}.values"].dtype) if quant == "none" else _text(state[f"{name}.dtype"])
    return WeightInfo(n, k, dtype, _text(state[f"{name}.pattern"]), quant, f"{name}.permutation" in state)


def read_weight(state: Mapping[str, Tensor], name: str, n: int, k: int) -> PackedWeight:
    info, label = stored_info(state, name, n, k), label_in(state, name)
    tensors = []
    for part in parts_of(info):
        key = f"{name}.{part.name}"
        tensor = state[key] if key in state or 0 not in part.shape else torch.empty(part.shape, dtype=part.dtype)
        if label and tensor.is_floating_point() and tensor.dtype != part.dtype:  # An average of equal state dicts.
            tensor = (tensor if part.state_dtype.is_floating_point else tensor.round()).to(part.state_dtype)
        tensors.append(tensor)
    weight = join_parts(tensors, info, name)
    if label and (label.n, label.k) != (n, k):
        raise Error(f"{name} is {[label.n, label.k]}, but the layer's weight is {[n, k]}")
    if label and label.checksum != _checksum(info, tensors):
        raise Error(
            f"the integer entries of {name} have changed since state_dict() gave them, as they do in an average; if "
            f"that is meant, remove the entry {name}"
        )
    return weight


def with_own_storage(tensor: Tensor) -> Tensor:
    """The same memory. accelerate and safetensors take tensors in one storage for tied, and save just one."""
    if type(tensor) is not Tensor or tensor.is_meta or not tensor.is_contiguous():
        return tensor
    storage = tensor.untyped_storage()
    if storage.nbytes() == tensor.nbytes:
        return tensor
    start = tensor.data_ptr() - storage.data_ptr()
    return tensor.new_empty(0).set_(storage[start : start + tensor.nbytes]).view(tensor.shape)


def _checksum(info: WeightInfo, tensors: Sequence[Tensor]) -> int:
    checksum = 0
    for part, tensor in zip(parts_of(info), tensors, strict=True):
        if not part.state_dtype.is_floating_point and tensor.numel():
            flat = host_bytes(tensor)
            checksum = zlib.crc32((ctypes.c_char * flat.numel()).from_address(flat.data_ptr()), checksum)
    return checksum


def _stored_quant(state: Mapping[str, Tensor], name: str) -> str:
    return _text(state[f"{name}.quant"]) if f"{name}.quant" in state else "none"


def _tensor(data: bytes) -> Tensor:
    return torch.tensor(list(data), dtype=torch.uint8, device="cpu")


def _bytes(tensor: Tensor) -> bytes:
    return bytes(round(value) % 256 for value in tensor.tolist())


def _text(tensor: Tensor) -> str:
    return _bytes(tensor).decode(errors="replace")
