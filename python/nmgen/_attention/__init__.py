"""Attention over graphs. Pickles of 0.1.0 look for these names here."""

from typing import TYPE_CHECKING

from .graph import Graph

if TYPE_CHECKING:
    from .transformer_conv import TransformerConv
else:

    def __getattr__(name: str) -> type:
        """TransformerConv imports PyTorch Geometric, which takes seconds, so only its users wait for that."""
        if name != "TransformerConv":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .transformer_conv import TransformerConv

        return TransformerConv


__all__ = ["Graph", "TransformerConv"]
