"""Has a module's own `forward` share a product among its fused children, where its source shows that it may.

The statements from the first member's call to the last must change nothing. They are then compiled again as

    sharing = Sharing([self.q_proj, self.q_norm, self.k_proj, self.v_proj])  # Every module that they call.
    q = self.q_norm(sharing.call(self.q_proj, x))                            # Was self.q_norm(self.q_proj(x)).
    k = sharing.call(self.k_proj, x)
    v = sharing.call(self.v_proj, x)

and the module gets a subclass with that `forward`. So a product serves only those calls, in one run of them.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._linear.fusion import Sharing, are_harmless

Group = tuple[str, ...]  # The names of a fusion's members in their parent.

# Syntax that only reads, computes, or gives a value a name.
PURE_SYNTAX = (
    *(ast.Expr, ast.Assign, ast.Return, ast.If, ast.IfExp, ast.BoolOp, ast.Compare, ast.BinOp, ast.UnaryOp),
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred, ast.keyword),
    *(ast.Load, ast.Store, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
PURE_METHODS = {"view", "reshape", "transpose", "permute", "flatten", "unflatten", "contiguous", "size"}
PURE_ACTIVATIONS = {"relu", "gelu", "silu", "sigmoid"}  # A second argument could be `inplace`.
BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Compare)


def can_share(parent: nn.Module, group: Group, is_known: bool) -> bool:
    """Whether one product would serve all the members, so that joining them gains.

    With `is_known`, the architecture's tests show that they are all called, and on one input.
    """
    if len(group) < 2 or "forward" in vars(parent) or is_parametrized(parent):
        return False
    original, _ = _origin_of(parent)
    stretch = _stretch_in(original.forward, group)
    if stretch is None or not are_harmless(map(parent._modules.get, stretch.others)):
        return False
    if is_known and original.forward.__module__.startswith("transformers."):
        return True
    # A member that another method called would form the whole product by itself.
    methods = inspect.getmembers(original, inspect.isfunction)
    codes = [method.__code__ for name, method in methods if name not in ("__init__", "forward")]
    return stretch.calls_all_on_one_input and not any(name in code.co_names for code in codes for name in group)


def sharing_class(parent: nn.Module, groups: Sequence[Group]) -> type[nn.Module]:
    """The class with which the parent shares products in these groups, and in any that it has already."""
    original, earlier = _origin_of(parent)
    return _subclass(original, original.forward, (*earlier, *groups))


def new_parent(original: Any, groups: tuple[Group, ...]) -> nn.Module:
    """For a pickle or a copy to fill. The source is read again, since it may have changed."""
    return object.__new__(_subclass(original, original.forward, groups))


def _origin_of(parent: nn.Module) -> tuple[Any, tuple[Group, ...]]:
    """Its own class, and the groups for which that has been replaced."""
    return vars(type(parent)).get("_origin", (type(parent), ()))  # type: ignore[no-any-return]


@functools.cache
def _subclass(original: type[nn.Module], read: Callable[..., Any], groups: tuple[Group, ...]) -> type[nn.Module]:
    """`read` is the original's `forward` as it is now.

    The subclass has the original's name, by which transformers and accelerate find their blocks.
    """
    rewritten = _rewritten(read, groups)

    @functools.wraps(read)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = original.forward  # It may have been patched since.
        return (rewritten if current is read else current)(self, *args, **kwargs)

    def sharing(self: nn.Module, *names: str) -> Sharing:
        return Sharing([self._modules.get(name) for name in names])

    def reduce(self: nn.Module, protocol: int) -> Any:
        if "_origin" not in vars(type(self)):  # Someone has given it a further subclass.
            return original.__reduce_ex__(self, protocol)
        return new_parent, (original, groups), self.__getstate__()

    attributes = {"forward": forward, "_sharing": sharing, "_origin": (original, groups), "__reduce_ex__": reduce}
    return type(original.__name__, (original,), attributes | {"__module__": original.__module__})


class _Stretch(NamedTuple):
    """The statements of a `forward` from the first member's call to the last."""

    block: list[ast.stmt]  # The innermost that holds them all.
    first: ast.stmt
    calls: list[ast.Call]  # The members'.
    others: list[str]  # The children that are called between them.
    calls_all_on_one_input: bool


@functools.cache
def _stretch_in(forward: Callable[..., Any], group: Group) -> _Stretch | None:
    if cell := _cell_of_decorated(forward):
        return _stretch_in(cell.cell_contents, group)
    source = _source_of(forward)
    return None if source is None else _find_stretch(source[1], group)


def _find_stretch(function: ast.FunctionDef, group: Group) -> _Stretch | None:
    """None unless each member is called at one place, with one argument, and nothing between can change anything."""
    calls = [node for node in _in_order(function) if isinstance(node, ast.Call) and _child(node, function) in group]
    if sorted(_child(call, function) for call in calls) != sorted(group):
        return None
    if any(call.keywords or len(call.args) != 1 or not isinstance(call.args[0], ast.Name) for call in calls):
        return None

    def calls_in(node: ast.AST) -> int:
        return sum(inner in calls for inner in ast.walk(node))

    blocks = [getattr(node, field, None) for node in _in_order(function) for field in ("body", "orelse")]
    block = next(block for block in blocks if isinstance(block, list) and sum(map(calls_in, block)) == len(calls))
    first = next(filter(calls_in, block))
    nodes = [node for statement in block[block.index(first) :] for node in _in_order(statement)]
    before_last = nodes[: nodes.index(calls[-1])]  # All that runs before the last member's call does.
    around = list(filter(calls_in, nodes))  # What encloses a member's call.
    if not all(_child(node, function) or _is_pure(node) for node in before_last):
        return None
    if not all(isinstance(node, (ast.Call, *PURE_SYNTAX)) for node in around):  # Such as a loop, or a `with`.
        return None

    others = [child for node in before_last if (child := _child(node, function)) and child not in group]
    inputs = {ast.unparse(call.args[0]) for call in calls}
    stored = {node.id for node in before_last if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    may_skip = any(isinstance(node, BRANCHES) for node in around) or ast.Return in map(type, before_last)
    return _Stretch(block, first, calls, others, len(inputs) == 1 and not inputs & stored and not may_skip)


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes in the order in which they end: a call after its arguments, and a value before it is named."""
    for child in (node.value, *node.targets) if isinstance(node, ast.Assign) else ast.iter_child_nodes(node):
        yield from _in_order(child)
    yield node


def _child(node: ast.AST, function: ast.FunctionDef) -> str:
    """The name in a call `self.name(...)`, or nothing."""
    match node, function.args.posonlyargs + function.args.args:
        case ast.Call(ast.Attribute(ast.Name(owner), name)), [ast.arg(self), *_] if owner == self:
            return name
    return ""


def _is_pure(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("isinstance") | ast.Attribute(ast.Attribute(_, "is_updated"), "get")):  # T5's cache.
            return True
        case ast.Call(ast.Attribute(_, name), arguments, keywords):
            return name in PURE_METHODS or (name in PURE_ACTIVATIONS and len(arguments) == 1 and not keywords)
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
    return isinstance(node, PURE_SYNTAX)


def _rewritten(forward: Callable[..., Any], groups: Sequence[Group]) -> Callable[..., Any]:
    if cell := _cell_of_decorated(forward):
        inner = CellType(_rewritten(cell.cell_contents, groups))
        cells = tuple(inner if own is cell else own for own in forward.__closure__ or ())
        return _remade(forward, forward.__code__, cells)
    source = _source_of(forward)
    if source is None:
        return forward
    tree, function = source
    stretches = [_find_stretch(function, group) for group in groups]
    for number, (group, stretch) in enumerate(zip(groups, stretches, strict=True)):
        if stretch is None:
            continue
        variable = f"_nmgen_sharing_{number}"
        owner = (function.args.posonlyargs + function.args.args)[0].arg
        (start,) = ast.parse(f"{variable} = {owner}._sharing{(*group, *stretch.others)}").body
        for node in ast.walk(start):
            ast.copy_location(node, stretch.first)
        stretch.block.insert(stretch.block.index(stretch.first), start)
        for call in stretch.calls:
            call.args.insert(0, call.func)
            call.func = ast.Attribute(ast.Name(variable, ast.Load()), "call", ast.Load())
    for node in ast.walk(function):
        match node:
            # A result is a slice of the product, which `view` cannot give every shape.
            case ast.Call(ast.Attribute(_, "view") as method, [_, _, *_] | [ast.Tuple() | ast.UnaryOp()]):
                method.attr = _child(node, function) or "reshape"  # The parent may have a `view` of its own.
    code = _compiled(ast.fix_missing_locations(tree), forward.__code__)
    assert code is not None
    return _remade(forward, code, forward.__closure__)


def _remade(function: Callable[..., Any], code: CodeType, closure: tuple[CellType, ...] | None) -> Callable[..., Any]:
    remade = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    remade.__kwdefaults__ = function.__kwdefaults__
    return remade


def _cell_of_decorated(forward: Any) -> CellType | None:
    """Where a decorator's wrapper keeps the function that it calls."""
    for cell in forward.__closure__ or () if isinstance(forward, FunctionType) else ():
        with suppress(ValueError, AttributeError):  # The cell is empty, or this is no wrapper.
            if cell.cell_contents is forward.__wrapped__:
                return cell
    return None


def _source_of(forward: Any) -> tuple[ast.Module, ast.FunctionDef] | None:
    """The function's file, and its place there. None unless that compiles to the very code that runs."""
    if not isinstance(forward, FunctionType):
        return None
    code = forward.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, forward.__globals__)))
        if _compiled(tree, code) != code:
            return None
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == code.co_firstlineno:
                return tree, node
    return None


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The code of the function that has the name and the line of `like`. Nothing is run."""
    codes = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None
