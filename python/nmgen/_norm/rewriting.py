"""Takes the small kernels between products into nmgen's, in a graph that Inductor is about to compile."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._core import NormKernel
from .._linear.compute import FP8
from .._linear.kind import Kind, kind_named
from .call import has_kernel

# Places in each product's arguments. x is the first, and these scales are its own.
PACKED, KIND, SCALES = 1, 3, 4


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
    is_static = any(kind.is_static for kind in kinds)
    if is_static and not _has_static_reader(found.y, before):
        codes = "none"
    if others or not _suits_kernel(found, kinds[0].k, codes):
        return
    with before.graph.inserting_before(before):
        y_scale = _input_scale(*found.y.users) if is_static and codes != "none" else None
        operands = (found.x, found.residual, found.weight, found.bias, found.eps, found.centres, codes, True, y_scale)
        outputs = _call(before.graph, torch.ops.nmgen.norm.default, *operands)
        y, scales, total = (_call(before.graph, operator.getitem, outputs, index) for index in range(3))
    if found.sum is not None:
        found.sum.replace_all_uses_with(total)
    _feed(found.y, y, None if codes == "none" else y_scale or scales)


def pass_codes_between_products(graph: fx.Graph) -> None:
    """Has a layer with an activation write the codes of the static fp8 layer that alone reads it."""
    for y in list(graph.nodes):
        if (
            not _is_product(y)
            or not kind_named(str(y.args[KIND])).kernels.may_feed_codes
            or not _has_static_reader(y, y)
        ):
            continue
        x, packed, bias, kind, x_scales = (*y.args, None)[: SCALES + 1]
        biases = [bias] if isinstance(bias, fx.Node) else bias or []
        with graph.inserting_before(y):
            y_scale = _input_scale(*y.users)
            codes = _call(graph, torch.ops.nmgen.linear_codes.default, x, packed, biases, kind, x_scales, y_scale)
        _feed(y, codes, y_scale)
        graph.erase_node(y)


def kinds_reading(x: fx.Node) -> list[Kind]:
    """Those of the products that read x, or none if anything else does."""
    is_theirs = all(_multiplies(user, x) for user in x.users)
    return [kind_named(str(layer.args[KIND])) for layer in x.users] if is_theirs else []


def _is_product(node: fx.Node) -> bool:
    return node.target in (torch.ops.nmgen.linear.default, torch.ops.nmgen.fused_linear.default) and not node.kwargs


def _multiplies(node: fx.Node, x: fx.Node) -> bool:
    return _is_product(node) and node.args[0] is x and not any(node.args[SCALES:])


def _has_static_reader(x: fx.Node, before: fx.Node) -> bool:
    """Several may each have another scale. The one's weight, which holds it, must come ahead of `before`."""
    kinds = kinds_reading(x)
    if len(kinds) != 1 or not kinds[0].is_static or kinds[0].code_dtype is not FP8:
        return False
    packed: Any = next(iter(x.users)).args[PACKED]
    return not kinds[0].has_outliers and not kinds[0].permuted and (packed.op == "get_attr" or packed < before)


def _input_scale(layer: Any) -> Any:
    """A view of the layer's weight, so that it follows a reload."""
    packed, first = layer.args[PACKED], kind_named(layer.args[KIND]).info.input_scale_offset
    if packed.op == "get_attr":
        packed = layer.graph.node_copy(packed)
    own = _call(layer.graph, torch.ops.aten.slice.Tensor, packed, 0, first, first + torch.float32.itemsize)
    return _call(layer.graph, torch.ops.aten.view.dtype, own, torch.float32)


def _feed(old: fx.Node, x: fx.Node, scales: fx.Node | None) -> None:
    for layer in list(old.users):
        layer.args = (x, *layer.args[1:SCALES], scales)
        _describe(layer)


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
