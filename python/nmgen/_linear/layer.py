"""The sparse layer."""

from typing import Any

import torch
from torch import Tensor, nn

from .._calls import is_traced
from .._core import Error, PackedWeight, WeightInfo
from .._library import Plan, dtype_name
from . import compute, dense_layers, kept, state_dicts
from .gpu_weights import Weight, compress_on_device
from .kind import Kind
from .packed_module import PackedModule, SavedModule
from .packing import best_permutation, compress, with_any_share
from .product import codes_operator, expand_operator, product
from .read_only import READ_ONLY, WeightView
from .unfrozen_product import UnfrozenProduct


class SparseLinear(SavedModule, nn.Linear):
    """An nn.Linear whose weight is sparse: y = activation(x Wᵀ + bias).

    Make one with `from_linear`. The constructor gives a layer of zeros, for `load_state_dict` to fill. Gradients reach
    the input and the bias. The weight is fixed, until `nmgen.unfreeze_` gives the layer its `kept_values`.
    """

    kept_values: nn.Parameter
    _has_changed = False  # It was pruned or quantised in memory, so the model's own checkpoint is another model.
    _is_hf_initialized = True  # Or a transformers model that is built around this layer would try to randomise it.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        pattern: str = "2:4",
        quant: str = "none",
        activation: str | None = None,
        exact_fp32: bool = False,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a dense weight.
        like = torch.empty(0, device=device, dtype=dtype)
        self.in_features = in_features
        self.out_features = out_features
        info = WeightInfo(out_features, in_features, dtype_name(like.dtype), pattern, quant)
        self._reserve(Kind.of(info, activation or "none", exact_fp32), like.device)
        self.register_parameter("bias", nn.Parameter(like.new_zeros(out_features)) if bias else None)
        if not like.is_meta:
            self._store_zeros()

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        pattern: str | None = None,
        prune: str | None = None,
        quant: str = "none",
        activation: str | None = None,
        *,
        input_scale: float | None = None,
        permute: bool = False,
        exact_fp32: bool = False,
    ) -> "SparseLinear":
        """The sparse form of an nn.Linear or a GPT-2 Conv1D, on the same device and sharing its bias.

        Args:
            linear: It is left as it is. A mask from torch.nn.utils.prune is applied. A SparseLinear passes on its
                permutation, activation and exactness.
            pattern: Stores the weight under this pattern, such as "2:4", "8:32/32x1" or "unstructured", and refuses one
                that breaks it. By default the pattern is read from the values.
            prune: First removes the smallest weights to reach this pattern, or this share of zeros, such as "60%".
                Nothing else removes a weight.
            quant: Rounds the weight, after pruning, to a preset with any options, such as "w4a16,group=64".
            activation: "relu", "gelu", "gelu_tanh" or "silu", applied in the same kernel.
            input_scale: For a static quant: the largest magnitude of the input, ÷ 127 for int8 or 448 for fp8.
            permute: Looks for an order of the inputs in which `prune` keeps more. Callers see no difference.
            exact_fp32: A float32 layer multiplies in true float32, and never on the tensor cores.
        """
        if not dense_layers.is_linear(linear):
            raise Error(f"from_linear takes an nn.Linear or a Conv1D, not {type(linear).__name__}")
        if not isinstance(linear, SparseLinear) and (obstacle := dense_layers.obstacle(linear)):
            raise Error(f"cannot convert the layer: {obstacle}")
        matrix = dense_layers.matrix_of(linear)
        permutation = []
        if isinstance(linear, SparseLinear):
            permutation = linear._permutation()
            activation = activation or linear.activation
            exact_fp32 = exact_fp32 or linear.exact_fp32
        if permute:
            if prune is None:
                raise Error("permute only guides pruning; add a pattern to prune to, as in prune='2:4'")
            permutation, _ = best_permutation({"the weight": matrix}, prune)
        options = {"prune": prune, "pattern": pattern, "quant": quant, "input_scale": input_scale}
        weight, _, _ = compress_on_device(matrix, "the weight", permutation=permutation, **options)
        layer = cls._holding(weight, dense_layers.bias_of(linear), matrix.device, activation, exact_fp32)
        layer._has_changed = prune is not None or quant != "none" or getattr(linear, "_has_changed", False)
        return layer._in_place_of(linear)

    @property
    def pattern(self) -> str:
        """As in "2:4"."""
        return self._kind.pattern

    @property
    def quant(self) -> str:
        """As in "w4a16,zero-points", or "none"."""
        return self._kind.quant

    @property
    def activation(self) -> str | None:
        return None if self._kind.activation == "none" else self._kind.activation

    @property
    def permuted(self) -> bool:
        """Whether the pattern holds for another order of the inputs than the one in which `weight` has them."""
        return self._kind.permuted

    @property
    def exact_fp32(self) -> bool:
        return self._kind.exact_fp32

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Read-only. Its shape, dtype and device cost no memory, and reading its values makes a temporary copy."""
        packed, kind, rows = self._packed, self._holder._kind.bare, self._rows
        layers, place = self._holder._kept, self._place_in_holder

        def read() -> Tensor:
            if layers is not None:
                values, places = layers.values(packed.device)[place], layers.places[place].to(packed.device)
                return kept.dense_of(values.detach(), places, kind)
            is_compiling = torch.compiler.is_compiling()
            own = expand_operator(packed, kind.key)[rows] if is_compiling else compute.expand(packed, kind, rows)
            return own.contiguous()

        if torch.compiler.is_compiling():  # The compiler drops this unless the values are used.
            return read()
        meta = torch.empty(self.out_features, kind.k, dtype=kind.dtype, device="meta")
        return WeightView(meta, packed.device, read)

    def forward(self, input: Tensor, scales: Tensor | None = None) -> Tensor:
        """With `scales`, the input is already quantised: it is int8 or float8_e4m3fn, and stands for code · scale.

        The scales are float32, one for each row, or with a static quant just one. Neither gets a gradient.
        """
        bias, (packed, kind) = self._bias(), self._operands()
        biases = () if bias is None else (bias,)
        if self._kept is None or scales is not None:  # Scales are refused there.
            return product(input, scales, packed, biases, kind)
        y = UnfrozenProduct(input, self._kept, packed, biases, kind).columns(0, slice(0, kind.n, 1))
        return compute.epilogue(y, kind)

    @torch.no_grad()
    def codes(self, input: Tensor, scales: Tensor | None = None, *, y_scale: Tensor) -> Tensor:
        """The result, as the fp8 codes that a static layer would make of it, for `following(codes, y_scale)`.

        `y_scale` is one float32. An infinity or a NaN gets the NaN code. It runs no hooks, and has no gradient.
        """
        # A fusion's kernel serves all its members, each of which may want another scale.
        if self._holder is not self or self._kept is not None:
            compute.check_static_scale(y_scale, input.device)
            return compute.static_codes(self.forward(input, scales), y_scale)
        bias, (packed, kind) = self._bias(), self._operands()
        if is_traced(input):
            return codes_operator(input, packed, [] if bias is None else [bias], kind.key, scales, y_scale)  # type: ignore[no-any-return]
        return compute.linear(input, packed, bias, kind, scales, y_scale)

    def slice_outputs(self, start: int, stop: int) -> "SparseLinear":
        """The layer that gives `y[..., start:stop]`. `start` is a multiple of the rows in a sparsity block."""
        weight = self._portable().sliced((start, stop), (0, self.in_features))
        return self._part(weight, None if self.bias is None else self.bias[start:stop])

    def slice_inputs(self, start: int, stop: int) -> "SparseLinear":
        """The layer that takes `x[..., start:stop]`. `start` is a multiple of the columns in the pattern's group.

        The slices' results sum to the whole, as only the one that starts at 0 has the bias.
        """
        if self.activation is not None:
            raise Error(f"slices of the inputs would not sum to the whole, as the layer applies {self.activation}")
        weight = self._portable().sliced((0, self.out_features), (start, stop))
        return self._part(weight, self.bias if start == 0 else None)

    def plan(self, batch: int) -> Plan:
        """What runs on the layer's GPU for an input of `batch` rows. It compiles that if it must."""
        if not self._packed.is_cuda:
            raise Error(f"only a layer on a GPU has plans, and this one is on {self._packed.device}")
        return Plan(*self._holder._kind.kernels.plan(self._packed.get_device(), batch))

    def reset_parameters(self) -> None:
        raise Error(READ_ONLY)

    def extra_repr(self) -> str:
        activation = "" if self.activation is None else f", activation={self.activation}"
        quant = "" if self.quant == "none" else f", quant={self.quant}"
        flags = "".join(f", {flag}=True" for flag in ("permuted", "exact_fp32") if getattr(self, flag))
        return f"{super().extra_repr()}, pattern={self.pattern}{quant}{activation}{flags}"

    @property
    def _holder(self) -> PackedModule:
        """The module whose weight includes this layer's, in the rows `_rows` of its layout."""
        return self

    @property
    def _rows(self) -> slice:
        return slice(None)

    @property
    def _place_in_holder(self) -> int:
        return 0

    def _bias(self) -> Tensor | None:
        """nn.Module's own look-up is slow. Only a parametrised bias is not in its table."""
        if "bias" in self._parameters:
            return self._parameters["bias"]
        return self.bias

    @classmethod
    def _holding(
        cls,
        weight: Weight,
        bias: nn.Parameter | None,
        device: torch.device,
        activation: str | None,
        exact_fp32: bool,
    ) -> "SparseLinear":
        layer = cls(
            weight.info.k, weight.info.n, bias=False, device="meta", activation=activation, exact_fp32=exact_fp32
        )
        layer.register_parameter("bias", bias)
        layer._store(weight, device)
        return layer

    def _in_place_of(self, dense: nn.Module) -> "SparseLinear":
        self._was_transposed = dense_layers.is_conv1d(dense) or getattr(dense, "_was_transposed", False)
        return self.train(dense.training)

    def _part(self, weight: PackedWeight, bias: Tensor | None) -> "SparseLinear":
        own_bias = None if bias is None else nn.Parameter(bias.detach().clone(), self.bias.requires_grad)
        part = SparseLinear._holding(weight, own_bias, self._packed.device, self.activation, self.exact_fp32)
        return part.train(self.training)

    def _permutation(self) -> list[int]:
        return self._portable().permutation if self.permuted and not self._packed.is_meta else []

    def _load_weight(self, entries: dict[str, Tensor], name: str, assigns: bool, bias: Tensor | None) -> None:
        is_dense = state_dicts.is_dense(entries, name)
        values = entries[name if is_dense else f"{name}.values"]
        if values.is_meta and self._packed.is_meta:
            return
        if is_dense:
            matrix = dense_layers.values_of(values)
            weight = self._packed_like_own(matrix.t() if self._was_transposed else matrix, name)
        else:
            weight = state_dicts.read_weight(entries, name, self.out_features, self.in_features)
        self._store_loaded(weight, name, values, assigns, bias)

    def _packed_like_own(self, matrix: Tensor, name: str) -> PackedWeight:
        """With the layer's pattern, quant and permutation."""
        kind = self._kind
        if matrix.shape != (kind.n, kind.k):
            raise Error(f"{name} is {list(matrix.shape)}, but the layer's weight is {[kind.n, kind.k]}")
        if kind.is_static:
            raise Error(f"{name} is dense, so it lacks the input scale of a static quant; use SparseLinear.from_linear")
        options = {} if kind.quant == "none" else {"quant": kind.quant, "dtype": kind.info.dtype}
        return compress(matrix, name, pattern=with_any_share(kind.pattern), permutation=self._permutation(), **options)[
            0
        ]

    # What follows overrides nn.Module.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise Error(f"{READ_ONLY}. Nor can it be tied, so resize or tie a model before you quantise its head")
        super().__setattr__(name, value)


def sparse_layers(model: nn.Module) -> list[SparseLinear]:
    return [module for module in model.modules() if isinstance(module, SparseLinear)]
