"""Makes pruned PyTorch models run faster than dense ones, with GPU kernels written for each layer."""

from typing import TYPE_CHECKING

from . import _graph_cache  # noqa: F401  A saved program may call its operator.
from ._attention import sparse_attention
from ._core import Error, __version__
from ._fusion import call_together
from ._graph import Graph
from ._linear import Plan, SparseLinear
from ._loading import load
from ._pruning import mask
from ._report import ConvertedLayer, Pruning, Report
from ._saving import save
from ._sparsify import sparsify_
from ._tuning import tune, warm_up

if TYPE_CHECKING:
    from ._transformer_conv import TransformerConv
else:

    def __getattr__(name: str) -> type:
        """TransformerConv imports PyTorch Geometric, which takes seconds, so only its users wait for that."""
        if name != "TransformerConv":
            raise AttributeError(f"module 'nmgen' has no attribute {name!r}")
        from ._transformer_conv import TransformerConv

        globals()[name] = TransformerConv
        return TransformerConv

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
