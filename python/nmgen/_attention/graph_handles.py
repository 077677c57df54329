"""An operator takes only tensors and numbers, so a graph reaches one as a handle: a number in a tensor on the CPU.

torch.compile does not look at a tensor's values, so a new graph compiles nothing.
"""

import itertools
import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from .._core import Error
from .edges import Edges

_numbers = itertools.count(secrets.randbits(62))  # So that a handle from another process names nothing here.
_edges_by_number: "weakref.WeakValueDictionary[int, Edges]" = weakref.WeakValueDictionary()

# The memory that a handle names is not among its operator's arguments, so PyTorch must not record a CUDA graph of one
# call and replay it for another. PyTorch 2.7 lacks the tag.
OPERATOR_OPTIONS: dict[str, Any] = {"mutates_args": ()}
if hasattr(torch.Tag, "cudagraph_unsafe"):
    OPERATOR_OPTIONS["tags"] = (torch.Tag.cudagraph_unsafe,)


def new_handle(edges: Edges) -> Tensor:
    """It keeps the edges alive, as does any view of it that autograd saves."""
    number = next(_numbers)
    _edges_by_number[number] = edges
    with torch.inference_mode(False):  # Autograd refuses to save a tensor made in that mode.
        handle = torch.full((1,), number, dtype=torch.int64, device="cpu")
    handle.untyped_storage().nmgen_edges = edges  # type: ignore[attr-defined]
    return handle


def edges_of(handle: Tensor) -> Edges:
    edges = _edges_by_number.get(int(handle))
    if edges is None:
        raise Error("the Graph of this call no longer exists; keep it for as long as the computation that uses it")
    return edges
