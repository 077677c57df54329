"""Sparse and quantised linear layers. Pickles of 0.1.0 look for these two names here."""

from .._library import Plan
from .layer import SparseLinear

__all__ = ["Plan", "SparseLinear"]
