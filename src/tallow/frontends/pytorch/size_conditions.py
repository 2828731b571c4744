"""What an export assumed of its inputs' sizes. PyTorch writes that as text, which is parsed and never run."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tallow.errors import Origin
from tallow.formats.mapped_files import Malformed, shown
from tallow.frontends.pytorch.aten import Node, Ref

MAX_LENGTH = 20_000
MAX_DEPTH = 100

# A number, a symbol's name, a `Size`, or a tuple of one of `_FUNCTIONS` and its operands.
Tree: TypeAlias = Any


class Size(NamedTuple):
    label: str  # The input's.
    axis: int | None  # None if the input is itself a number.


class Input(NamedTuple):
    name: str
    sizes: Sequence[int | str]  # The number itself, if it `is_number`.
    is_number: bool = False


def _power(base: Any, exponent: Any) -> Any:
    return (
        base**exponent
        if abs(base) < 2**64 and 0 <= exponent <= 64 and base >= 0
        else math.pow(base, exponent)
    )


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


# By how each is shown: the function, then its names in Python's syntax and in SymPy's.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "+": (_folding(operator.add), "Add"),
    "-": (operator.sub, "Sub"),
    "*": (_folding(operator.mul), "Mult Mul"),
    "/": (operator.truediv, "Div Rational IntTrueDiv FloatTrueDiv"),
    "//": (operator.floordiv, "FloorDiv CleanDiv"),
    "%": (operator.mod, "Mod PythonMod"),
    "**": (_power, "Pow PowByNatural FloatPow pow"),
    "==": (operator.eq, "Eq Equality"),
    "!=": (operator.ne, "NotEq Ne Unequality"),
    "<": (operator.lt, "Lt StrictLessThan"),
    "<=": (operator.le, "LtE LessThan"),
    ">": (operator.gt, "Gt StrictGreaterThan"),
    ">=": (operator.ge, "GtE GreaterThan"),
    " and ": (lambda *truths: all(truths), "And"),
    " or ": (lambda *truths: any(truths), "Or"),
    "not": (operator.not_, "Not sym_not"),
    "neg": (operator.neg, "USub"),
    "choose": (lambda test, yes, no: yes if test else no, "sym_ite"),
    "max": (max, "max Max sym_max"),
    "min": (min, "min Min sym_min"),
    "abs": (abs, "abs Abs"),
    "round": (round, "round RoundToInt"),
    "floor": (math.floor, "floor FloorToInt"),
    "ceil": (math.ceil, "ceil ceiling CeilToInt"),
    "int": (math.trunc, "int trunc sym_int TruncToInt"),
    "float": (float, "float sym_float ToFloat"),
    "sqrt": (math.sqrt, "sqrt _sym_sqrt OpaqueUnaryFn_sqrt"),
    "log2": (math.log2, "log2 _sym_log2 OpaqueUnaryFn_log2"),
}
_SPELLINGS = {name: key for key, (_, names) in _FUNCTIONS.items() for name in names.split()}


class _AboutMemory(Exception):
    """Strides are ours to choose, so a condition on them says nothing."""


def parse(text: str) -> Tree:
    try:
        if len(text) <= MAX_LENGTH:
            return _tree(ast.parse(text, mode="eval").body, 0)
    except (SyntaxError, ValueError, KeyError, IndexError, AttributeError, RecursionError, MemoryError):
        pass
    raise Malformed(f"it has a size expression that tallow does not read: {shown(text)}")


def _path(node: Any) -> str:
    """`L['masks'][0]` is the input masks_0."""
    key = node.attr if isinstance(node, ast.Attribute) else node.slice.value
    return str(key) if getattr(node.value, "id", None) == "L" else f"{_path(node.value)}_{key}"


def _tree(node: Any, depth: int) -> Tree:
    def applied(name: str, operands: Sequence[Any]) -> Tree:
        return _SPELLINGS[name], *(_tree(each, depth + 1) for each in operands)

    if depth > MAX_DEPTH:
        raise ValueError
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)]):
            return name
        case ast.Call(ast.Name("Integer"), [number]):
            return _tree(number, depth + 1)
        case ast.Call(ast.Name("Float"), [ast.Constant(str() as digits)]):
            return float(digits)
        case ast.Subscript(ast.Call(ast.Attribute(source, "size"), []), ast.Constant(int() as axis)):
            return Size(_path(source), axis)
        case ast.Subscript(ast.Call(ast.Attribute(_, "stride"))) | ast.Call(
            ast.Attribute(_, "storage_offset")
        ):
            raise _AboutMemory
        case ast.Subscript():
            return Size(_path(node), None)
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("torch" | "math"), name), operands):
            return applied(name, operands)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return applied(type(op).__name__, [left, right])
        case ast.UnaryOp(op, operand):
            return applied(type(op).__name__, [operand])
        case ast.BoolOp(op, operands):
            return applied(type(op).__name__, operands)
        case ast.IfExp(test, yes, no):
            return applied("sym_ite", [test, yes, no])
    raise ValueError


def _leaves(tree: Tree) -> Iterator[Any]:
    if type(tree) is tuple:
        for operand in tree[1:]:
            yield from _leaves(operand)
    elif isinstance(tree, str | Size):
        yield tree


def _replaced(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    if type(tree) is tuple:
        return tree[0], *(_replaced(operand, change) for operand in tree[1:])
    return change(tree) if isinstance(tree, str | Size) else tree


def _evaluate(tree: Tree) -> Any:
    return _FUNCTIONS[tree[0]][0](*map(_evaluate, tree[1:])) if type(tree) is tuple else tree


def holds(tree: Tree, *sizes: int) -> int:
    """`sizes` are the values of its leaves, in the order in which they first occur."""
    values = dict(zip(dict.fromkeys(_leaves(tree)), sizes, strict=True))
    try:
        return int(bool(_evaluate(_replaced(tree, values.__getitem__))))
    except (ArithmeticError, TypeError, ValueError):
        return 0


def show(tree: Tree, *, is_inner: bool = False) -> str:
    if isinstance(tree, Size):
        return tree.label if tree.axis is None else f"{tree.label}.shape[{tree.axis}]"
    if type(tree) is not tuple:
        return str(tree)
    if tree[0].isalnum():
        return f"{tree[0]}({', '.join(map(show, tree[1:]))})"
    text = f" {tree[0].strip()} ".join(show(operand, is_inner=True) for operand in tree[1:])
    return f"({text})" if is_inner else text


def _solved(size: Size, tree: Tree, symbol: str) -> Tree:
    """`symbol`, from a size that is a linear function of it."""
    offset, next_one = (_evaluate(_replaced(tree, {symbol: at}.__getitem__)) for at in (0, 1))
    return "//", ("-", size, offset), next_one - offset


def size_checks(
    inputs: Mapping[str, Input], ranges: Mapping[str, tuple[int | None, int | None]], guards: Sequence[str]
) -> list[Node]:
    """`inputs` are by their labels, and `ranges` by symbol. Bounds are inclusive."""
    declared = {
        Size(label, None if each.is_number else axis): parse(size)
        for label, each in inputs.items()
        for axis, size in enumerate(each.sizes)
        if isinstance(size, str)
    }
    symbols: dict[str, Tree] = {}
    for size, tree in sorted(declared.items(), key=lambda item: not isinstance(item[1], str)):
        if len(unknown := set(_leaves(tree))) == 1 and (symbol := unknown.pop()) not in symbols:
            symbols[symbol] = size if tree == symbol else _solved(size, tree, symbol)
    conditions: list[Tree] = [
        ("==", size, tree) for size, tree in declared.items() if symbols.get(tree) != size
    ]
    for symbol, (low, high) in ranges.items():
        bounds = [(op, symbol, bound) for op, bound in ((">=", low), ("<=", high)) if bound is not None]
        conditions += bounds if symbol in symbols else []
    for text in guards:
        try:
            conditions.append(parse(text))
        except _AboutMemory:
            continue

    def resolve(leaf: str | Size) -> Tree:
        if isinstance(leaf, str):
            return symbols[leaf]
        # Those in **kwargs go by their keys.
        return leaf if leaf.label in inputs else leaf._replace(label=leaf.label.partition("_")[2])

    nodes = []
    for tree in dict.fromkeys(_replaced(each, resolve) for each in conditions):
        sizes = list(dict.fromkeys(_leaves(tree)))
        args = [tree, [Ref(inputs[size.label].name) for size in sizes], [size.axis for size in sizes]]
        nodes.append(Node("tallow.require", args, {}, (), Origin(sizes[0].label if sizes else "", "input")))
    return nodes
