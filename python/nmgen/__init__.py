"""Makes pruned PyTorch models run faster than dense ones, with GPU kernels written for each layer."""

import sys
from typing import TYPE_CHECKING

from . import _attention, _linear, _models
from ._attention.call import sparse_attention
from ._attention.graph import Graph
from ._core import Error, __version__
from ._library import Plan
from ._linear.fusion import call_together
from ._linear.layer import SparseLinear
from ._linear.packing import mask
from ._models.loading import load
from ._models.report import ConvertedLayer, Pruning, Report
from ._models.saving import save
from ._models.sparsify import sparsify_
from ._models.tuning import tune, warm_up

# The modules that pickles of 0.1.0 name. A pickle names a class's file, so moving one needs an entry here.
_MOVED = {
    _linear: ("_kind", "_fusion"),
    _attention: ("_graph", "_transformer_conv"),
    _models: ("_epilogues", "_report"),
}
sys.modules.update({f"nmgen.{old}": new for new, names in _MOVED.items() for old in names})

if TYPE_CHECKING:
    from ._attention.transformer_conv import TransformerConv
else:

    def __getattr__(name: str) -> type:
        if name != "TransformerConv":
            raise AttributeError(f"module 'nmgen' has no attribute {name!r}")
        globals()[name] = _attention.TransformerConv  # It is imported on its first use.
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ConvertedLayer",
    "Error",
    "Graph",
    "Plan",
    "Pruning",
    "Report",
    "SparseLinear",
    "TransformerConv",
    "__version__",
    "call_together",
    "load",
    "mask",
    "save",
    "sparse_attention",
    "sparsify_",
    "tune",
    "warm_up",
]
