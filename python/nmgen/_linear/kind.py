"""What layers that run the same kernels have in common."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._core import Error, Kernels, WeightInfo
from .._library import DTYPES, NUMBER_FORMATS, SAFETENSORS_DTYPES

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
    "silu": functional.silu,
}


class Kind:
    """All of a layer but its values and its device. There is one object for each kind, which `of` gives.

    Its fields are plain Python values, which are the quickest to read, and which torch.compile can follow.
    """

    def __init__(self, key: str) -> None:
        n, k, dtype, pattern, quant, activation, *flags = key.split()
        self.key = key
        self.permuted = "permuted" in flags
        self.exact_fp32 = "exact_fp32" in flags
        self.gated = "gated" in flags
        self.interleaved = self.gated or "interleaved" in flags  # In the layout, the rows of gate and up alternate.
        self.constant = "constant" in flags  # Nothing on the stream writes the weight, so a kernel may read it early.
        self.info = WeightInfo(int(n), int(k), dtype, pattern, quant, self.permuted)
        self._may_split = dtype == "fp32" and quant == "none" and not self.exact_fp32
        self._kernels, self._code_kernels = (
            [
                Kernels(self.info, activation, self.gated, self.exact_fp32, fast, self.constant, codes)
                for fast in (False, True)
            ]
            for codes in (False, True)
        )
        self.n = self.info.n
        self.k = self.info.k
        self.outputs = self.n // 2 if self.gated else self.n
        self.dtype = DTYPES[dtype]
        self.pattern = pattern
        self.quant = quant
        codes = NUMBER_FORMATS.get(self.info.activations)  # None unless x is quantised.
        self.code_dtype = None if codes is None else SAFETENSORS_DTYPES[codes.tensor_type]
        self.is_static = self.info.is_static
        self.has_outliers = self.info.outliers > 0
        self.most_unstaged_rows = self.info.most_unstaged_rows
        self.activation = activation
        self.layout_bytes = self.info.layout_bytes
        self.x_row_bytes = self.k * self.dtype.itemsize
        # The same product with no activation or gate. It has a column for each row of the layout.
        self.bare: Kind = self
        if activation != "none":
            self.bare = kind_named(Kind.of(self.info, "none", self.exact_fp32).key + " interleaved" * self.gated)
        # That of the bare product, for a weight that is written before each call.
        self.unfrozen_key: str = self.bare.key.removesuffix(" constant")

    @property
    def is_fast_fp32(self) -> bool:
        """Whether PyTorch's setting, as it now stands, allows three bfloat16 products in place of six."""
        return self._may_split and _allows_tf32()

    @property
    def kernels(self) -> Kernels:
        return self._kernels[self.is_fast_fp32]

    @property
    def code_kernels(self) -> Kernels:
        """Those that write fp8 codes in place of y."""
        return self._code_kernels[self.is_fast_fp32]

    def prepare(self, gpu: int, rows: int) -> None:
        """All that a model's inference can ask of it."""
        self.kernels.prepare(gpu, rows)
        if self.kernels.may_feed_codes:
            self.code_kernels.prepare(gpu, rows)

    @staticmethod
    def of(info: WeightInfo, activation: str, exact_fp32: bool, gated: bool = False, constant: bool = False) -> "Kind":
        if activation not in ACTIVATIONS:
            raise Error(f"the activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
        flags = " permuted" * info.permuted + " exact_fp32" * exact_fp32 + " gated" * gated + " constant" * constant
        return kind_named(f"{info.n} {info.k} {info.dtype} {info.pattern} {info.quant} {activation}{flags}")

    def holding(self, info: WeightInfo) -> "Kind":
        """The kind of the same layer with another weight."""
        return Kind.of(info, self.activation, self.exact_fp32, self.gated, self.constant)

    def __reduce__(self) -> tuple[Any, ...]:
        return kind_named, (self.key,)


def _allows_tf32() -> bool:
    """`fp32_precision` came with PyTorch 2.9. Once it has been set, the older settings refuse to be read."""
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32")


@functools.cache
def kind_named(key: str) -> Kind:
    return Kind(key)
