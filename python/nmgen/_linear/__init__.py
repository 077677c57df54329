"""Sparse and quantised linear layers. Pickles of 0.1.0 look for these names here."""

from .._library import Plan
from .fusion import FusedLinear, Fusion
from .kind import kind_named
from .layer import SparseLinear

__all__ = ["FusedLinear", "Fusion", "Plan", "SparseLinear", "kind_named"]
