"""Puts nmgen's norm in the place of another, in a graph that Inductor is about to compile."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._core import NormKernel
from .._linear.kind import Kind, kind_named
from .call import has_kernel

# The places of x's scales and of the kind, in each product's arguments. x is the first.
SCALES, KIND = 4, 3


class FoundNorm(NamedTuple):
    y: fx.Node
    x: fx.Node
    weight: fx.Node | None
    eps: float
    residual: fx.Node | None = None
    sum: fx.Node | None = None  # Of x and the residual, if anything else reads it.
    bias: fx.Node | None = None
    centres: bool = False


def replace_norm(found: FoundNorm, before: fx.Node) -> None:
    """Only if nothing but nmgen's layers reads it: others gain more from what the compiler would fuse with it.

    Every operand comes ahead of `before`, and no reader does. The old nodes are left for the caller to remove.
    """
    if not (kinds := kinds_reading(found.y)):
        return
    codes, *others = {NormKernel.codes_for(kind.info) for kind in kinds}
    if others or not _suits_kernel(found, kinds[0].k, codes):
        return
    with before.graph.inserting_before(before):
        operands = (found.x, found.residual, found.weight, found.bias, found.eps, found.centres, codes, True)
        outputs = _call(before.graph, torch.ops.nmgen.norm.default, *operands)
        y, scales, total = (_call(before.graph, operator.getitem, outputs, index) for index in range(3))
    if found.sum is not None:
        found.sum.replace_all_uses_with(total)
    for layer in list(found.y.users):
        layer.args = (y, *layer.args[1:SCALES], None if codes == "none" else scales)
        _describe(layer)


def kinds_reading(x: fx.Node) -> list[Kind]:
    """Those of the products that read x, or none if anything else does."""
    is_theirs = all(_multiplies(user, x) for user in x.users)
    return [kind_named(str(layer.args[KIND])) for layer in x.users] if is_theirs else []


def _multiplies(node: fx.Node, x: fx.Node) -> bool:
    is_product = node.target in (torch.ops.nmgen.linear.default, torch.ops.nmgen.fused_linear.default)
    return is_product and node.args[0] is x and not any(node.args[SCALES:]) and not node.kwargs


def _suits_kernel(found: FoundNorm, features: int, codes: str) -> bool:
    x = found.x.meta["val"]
    shapes = ((found.y, x.shape), (found.residual, x.shape), (found.weight, (features,)), (found.bias, (features,)))
    is_alike = all(
        (node.meta["val"].dtype, node.meta["val"].device) == (x.dtype, x.device)
        and statically_known_true(sym_eq(node.meta["val"].shape, shape))
        for node, shape in shapes
        if node is not None
    )
    return is_alike and has_kernel(features, x.dtype, x.device, found.centres, codes)


def _call(graph: fx.Graph, target: Any, *arguments: Any) -> Any:
    return _describe(graph.call_function(target, arguments))


def _describe(node: Any) -> Any:
    """Inductor needs the shapes and strides of each node's operands and result."""
    operands = fx.map_arg(node.args, lambda operand: operand.meta["val"])
    node.meta.update(eager_input_vals=(operands, {}), val=node.target(*operands))
    return node
