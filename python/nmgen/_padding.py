"""Calibration batches, and which of their tokens are padding, by the names that transformers gives its arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ._core import Error

# A batch may have several streams of tokens. Their arguments begin with these.
MAIN, DECODER, ENCODER = "", "decoder_", "encoder_"
IGNORED_LABEL = -100


class Batch:
    """A tensor, a tuple of arguments, or a mapping of keyword arguments."""

    def __init__(self, model: nn.Module, given: Any) -> None:
        self.arguments, self.run = _named(model, given)
        self._has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False) or any(
            name.startswith(DECODER) for name in self.arguments
        )
        self._masks: dict[str, Tensor] = {}  # By stream: true for a token, and false for padding.
        for stream in (MAIN, DECODER, ENCODER):
            if isinstance(mask := self.arguments.get(f"{stream}attention_mask"), Tensor):
                self._masks[stream] = _visible(mask)
        labels = self.arguments.get("labels")
        if self._has_decoder and DECODER not in self._masks and isinstance(labels, Tensor) and labels.dim() == 2:
            # transformers' collators mark a decoder's padding only so.
            self._masks[DECODER] = (labels != IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
        self.is_padded = not all(mask.all() for mask in self._masks.values())

    def sequences(self) -> list[dict[str, Any]] | None:
        """The arguments of each sequence alone, with no padding. None if any, such as images, cannot be divided."""
        count = len(next(iter(self._masks.values())))
        if any(mask.dim() != 2 or len(mask) != count for mask in self._masks.values()):
            return None
        if not all(self._is_divisible(name, count) for name in self.arguments):
            return None
        rows = [row for row in range(count) if all(mask[row].any() for mask in self._masks.values())]
        return [{name: self._part(name, row) for name in self.arguments} for row in rows]

    def tokens_of(self, x: Tensor, layer: str) -> Tensor:
        """The rows of a layer's input in a run of the whole batch, less those of a mask that has its shape."""
        rows = x.reshape(-1, x.shape[-1])
        masks = list(self._masks.values())
        if self._has_decoder and DECODER not in self._masks and "decoder_input_ids" in self.arguments:
            masks.append(self.arguments["decoder_input_ids"] >= 0)
        fitting = [mask.flatten() for mask in masks if mask.numel() == len(rows) and x.shape[-2] % mask.shape[-1] == 0]
        if not all(mask.equal(fitting[0]) for mask in fitting):
            raise Error(f"calibration cannot tell which mask is for {layer}; pad encoder and decoder to other lengths")
        return rows[fitting[0].to(rows.device)] if fitting else rows

    def _mask_for(self, name: str) -> Tensor | None:
        if name == "labels" and self._has_decoder:
            return self._masks.get(DECODER)
        return self._masks.get(DECODER if name.startswith(DECODER) else ENCODER if name.startswith(ENCODER) else MAIN)

    def _is_divisible(self, name: str, count: int) -> bool:
        value, mask = self.arguments[name], self._mask_for(name)
        if not isinstance(value, Tensor):
            return isinstance(value, int | float | str | None)
        if value.dim() == 0 or len(value) not in (1, count):
            return False
        if name.endswith("attention_mask") and (value.dim() != 2 or (value < 0).any()):
            return False
        return value.dim() == 1 or mask is None or value.shape[1] == mask.shape[1]

    def _part(self, name: str, row: int) -> Any:
        value, mask = self.arguments[name], self._mask_for(name)
        if not isinstance(value, Tensor):
            return value
        own = value if len(value) == 1 else value[row : row + 1]
        return own if mask is None or own.dim() == 1 else own[:, mask[row].to(own.device)]


def _named(model: nn.Module, batch: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """A batch's arguments by name, and how to call the model on ones like them."""
    if isinstance(batch, Mapping):
        return dict(batch), lambda arguments: model(**arguments)
    values = batch if isinstance(batch, tuple | list) else [batch]
    if len(values) == 1 and isinstance(values[0], Mapping) and "attention_mask" in values[0]:
        # As sentence-transformers takes them.
        return dict(values[0]), lambda arguments: model(type(values[0])(arguments))
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    names = [*parameters, *map(str, range(len(values)))]
    return dict(zip(names, values, strict=False)), lambda arguments: model(*arguments.values())


def _visible(mask: Tensor) -> Tensor:
    """One that is added to the scores, as a float one of [batch, heads, queries, keys] is, has zero for a token."""
    is_added = mask.is_floating_point() and (mask.dim() == 4 or bool((mask < 0).any()))
    visible = mask == 0 if is_added else mask != 0
    return visible.any(1).any(1) if mask.dim() == 4 else visible
