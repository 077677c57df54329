"""A pass for Inductor, which gives nmgen the norms of the residual stream in a converted model of transformers.

It reads arithmetic, and never a module's class, so a norm that computes anything else stays as it is. So does one that
a hook or a backward pass looks into.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from . import call, rewriting
from .rewriting import FoundNorm, kinds_reading, pass_codes_between_products, replace_norm

aten, CAST = torch.ops.aten, torch.ops.prims.convert_element_type.default
NAMES = {
    aten.add.Tensor: "+",
    aten.add.Scalar: "+",
    aten.sub.Tensor: "-",
    aten.mul.Tensor: "*",
    aten.pow.Tensor_Scalar: "pow",
    aten.rsqrt.default: "rsqrt",
    aten.mean.dim: "mean",
    aten.var_mean.correction: "var_mean",
    operator.getitem: "item",
}


def add_norm_pass() -> None:
    """Inductor has room for one such pass, and the user's own comes first."""
    if not config.post_grad_custom_post_pass:
        config.post_grad_custom_post_pass = NormPass()


class NormPass(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for y in list(graph.nodes):
            kinds = kinds_reading(y)
            if kinds and all(kind.constant for kind in kinds) and (found := _Formula(y).norm()):
                replace_norm(found, before=found.sum or y)
        pass_codes_between_products(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__, call.__file__, rewriting.__file__))


class _Formula:
    """The steps that give y, read from the last. Casts between its dtype and float32 only round, and are no steps."""

    def __init__(self, y: fx.Node) -> None:
        self._y = y
        self._inner: set[fx.Node] = set()

    def norm(self) -> FoundNorm | None:
        """For `(x - mean) * rsqrt(variance + eps) * weight + bias`, where x is a sum. Some terms may be absent."""
        scaled, bias = self._less_parameter(self._y, "+")
        normalised, weight = self._less_parameter(scaled, "*")
        centred, factor = self._operands(normalised, "*", 2)
        variance, eps = self._operands(self._operands(factor, "rsqrt", 1)[0], "+", 2)
        x, mean = self._operands(centred, "-", 2)
        total = self._uncast(centred if mean is None else x)
        is_norm = self._is_mean_square(variance, total) if mean is None else self._are_moments(variance, mean, total)
        if not is_norm or not isinstance(eps, float) or not _is_plain_sum(total):
            return None
        is_closed = all(self._inner.issuperset(node.users) for node in self._inner - {self._y})
        if not is_closed or any(node is not None and total < node for node in (weight, bias)):
            return None
        return FoundNorm(self._y, total.args[0], weight, eps, total.args[1], total, bias, centres=mean is not None)

    def _is_mean_square(self, variance: Any, x: Any) -> bool:
        square, dimensions, keeps = self._operands(variance, "mean", 3)
        base, exponent = self._operands(square, "pow", 2)
        return exponent == 2 and self._is_row_in_float32(base, dimensions, x) and keeps

    def _are_moments(self, variance: Any, mean: Any, x: Any) -> bool:
        both, index = self._operands(variance, "item", 2)
        source, dimensions = self._operands(both, "var_mean", 2, correction=0, keepdim=True)
        is_pair = index == 0 and self._operands(mean, "item", 2) == (both, 1)
        return is_pair and self._is_row_in_float32(source, dimensions, x)

    def _is_row_in_float32(self, node: Any, dimensions: Any, x: Any) -> bool:
        if node is None or self._uncast(node) is not x:
            return False
        return _dtype(node) is torch.float32 and dimensions in ([-1], [node.meta["val"].dim() - 1])

    def _less_parameter(self, node: Any, name: str) -> tuple[Any, Any]:
        """The other operand and the vector, if this step has one."""
        operands = self._operands(node, name, 2)
        for other, vector in (operands, operands[::-1]):
            if isinstance(vector, fx.Node) and getattr(vector.meta.get("val"), "ndim", 0) == 1:
                return other, vector.args[0] if self._is_cast(vector) else vector
        return node, None

    def _operands(self, node: Any, name: str, count: int, **options: Any) -> tuple[Any, ...]:
        """Each is None unless the node is that step."""
        node = self._uncast(node)
        found = isinstance(node, fx.Node) and (NAMES.get(node.target), len(node.args), node.kwargs)
        if found != (name, count, options):
            return (None,) * count
        self._inner.add(node)
        return tuple(node.args)

    def _uncast(self, node: Any) -> Any:
        while self._is_cast(node):
            self._inner.add(node)
            node = node.args[0]
        return node

    def _is_cast(self, node: Any) -> bool:
        is_cast = isinstance(node, fx.Node) and node.target is CAST
        return is_cast and {_dtype(node), _dtype(node.args[0])} <= {_dtype(self._y), torch.float32}


def _is_plain_sum(node: Any) -> bool:
    is_sum = node.target is aten.add.Tensor and len(node.args) == 2 and not node.kwargs
    return is_sum and all(isinstance(term, fx.Node) for term in node.args) and node.meta["val"].is_contiguous()


def _dtype(node: Any) -> torch.dtype:
    return node.meta["val"].dtype  # type: ignore[no-any-return]
