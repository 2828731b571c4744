"""Scalar formulas as WGSL, with the meanings that `ir.scalar_ops` gives their operations."""

from __future__ import annotations

import functools

import numpy as np

from tallow.ir.formula import Formula, Instruction
from tallow.ir.types import BOOL, FLOAT16, INT64
from tallow.targets.wgpu.wgsl.types import PAIR, STORED, from_words, scalar_type, words_of

_ARITHMETIC = {"add": "({0} + {1})", "sub": "({0} - {1})", "mul": "({0} * {1})"}
_BITWISE = {"and": "({0} & {1})", "or": "({0} | {1})", "xor": "({0} ^ {1})", "not": "(~{0})"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_UNARY = (
    "neg sqrt exp expm1 log log1p tanh sigmoid erf sin cos tan asin acos atan sinh cosh asinh acosh atanh"
)
_WORD = (
    _ARITHMETIC
    | _BITWISE
    | {name: f"u32({{0}} {sign} {{1}})" for name, sign in _COMPARISONS.items()}
    | {"min": "min({0}, {1})", "max": "max({0}, {1})"}
)

# By the WGSL type of the operands.
_OPERATIONS: dict[str, dict[str, str]] = {
    "f32": _ARITHMETIC
    | {name: f"{name}({{0}})" for name in ("abs", "floor", "ceil", "round")}
    | {name: f"f_{name}({{0}})" for name in _UNARY.split()}
    | {name: f"f_{name}({{0}}, {{1}})" for name in ("min", "max", "div", "fmod", "mod", "pow")}
    | {name: f"u32(ordered({{0}}, {{1}}) & ({{0}} {sign} {{1}}))" for name, sign in _COMPARISONS.items()},
    "i32": _WORD
    | {name: f"i_{name}({{0}}, {{1}})" for name in ("div", "fmod", "mod")}
    | {
        "neg": "(0 - {0})",
        "abs": "abs({0})",
        "shl": "select(0, {0} << u32({1}), u32({1}) < 32u)",
        "shr": "({0} >> min(u32({1}), 31u))",
    },
    "u32": _WORD
    | {
        "neg": "(0u - {0})",
        "abs": "{0}",
        "div": "u_div({0}, {1})",
        "fmod": "({0} % {1})",
        "mod": "({0} % {1})",
        "shl": "select(0u, {0} << {1}, {1} < 32u)",
        "shr": "select(0u, {0} >> {1}, {1} < 32u)",
    },
    PAIR: _BITWISE
    | {name: f"l_{name}({{0}}, {{1}})" for name in _ARITHMETIC}
    | {
        "neg": "l_neg({0})",
        "abs": "l_abs({0})",
        "min": "select({0}, {1}, l_less({1}, {0}))",
        "max": "select({0}, {1}, l_less({0}, {1}))",
        "lt": "u32(l_less({0}, {1}))",
        "le": "u32(!l_less({1}, {0}))",
        "eq": "u32(all({0} == {1}))",
    },
}
_ON_BOOLS = {name: _WORD[name] for name in ("and", "or", "xor", "min", "max", "mul", *_COMPARISONS)} | {
    "add": _WORD["or"],
    "not": "({0} ^ 1u)",
}
# From the first WGSL type to the second. Floats become integers by way of int64, which wraps as C does.
_CASTS = {
    ("i32", "f32"): "f32({0})",
    ("u32", "f32"): "f32({0})",
    (PAIR, "f32"): "l_to_f32({0})",
    ("f32", "i32"): "bitcast<i32>(l_from_f32({0}).x)",
    ("u32", "i32"): "bitcast<i32>({0})",
    (PAIR, "i32"): "bitcast<i32>({0}.x)",
    ("f32", "u32"): "l_from_f32({0}).x",
    ("i32", "u32"): "bitcast<u32>({0})",
    (PAIR, "u32"): "{0}.x",
    ("f32", PAIR): "l_from_f32({0})",
    ("i32", PAIR): "l_from_i32({0})",
    ("u32", PAIR): "vec2({0}, 0u)",
}


class Unrenderable(Exception):
    """Its text says which operation has no WGSL."""


def _narrowed(word: str, dtype: np.dtype) -> str:
    if dtype == FLOAT16:
        return f"to_half({word})"
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return f"extractBits({word}, 0u, {8 * dtype.itemsize}u)"
    return word


def operation(op: str, dtype: np.dtype, *operands: str) -> str:
    """The expression for one of `SCALAR_OPS` on named operands of `dtype`."""
    if op == "where":
        return "select({2}, {1}, {0} != 0u)".format(*operands)
    pattern = (_ON_BOOLS if dtype == BOOL else _OPERATIONS[scalar_type(dtype)]).get(op)
    if pattern is None:
        raise Unrenderable(f"{op} of {dtype}")
    result = pattern.format(*operands)
    return result if op in _COMPARISONS else _narrowed(result, dtype)


def _cast(name: str, source: np.dtype, target: np.dtype) -> str:
    if target != BOOL:
        return _narrowed(_CASTS.get((scalar_type(source), scalar_type(target)), "{0}").format(name), target)
    if source == INT64:
        return f"u32(any({name} != vec2(0u)))"
    return f"u32(magnitude_bits({name}) != 0u)" if source.kind == "f" else f"u32({name} != 0)"


def loop_turns(formula: Formula) -> int:
    """The most iterations that the library's functions make for one element."""
    return sum({"pow": 8, "fmod": 33, "mod": 33}.get(step.op, 0) for step in formula.instructions)


def literal(value: object, dtype: np.dtype) -> str:
    return from_words([f"{word:#x}u" for word in words_of(value, dtype)], dtype)


@functools.lru_cache(1024)
def function_source(formula: Formula) -> str:
    """All of a WGSL function after its name. It raises `Unrenderable`."""
    for dtype in (*formula.inputs, *(step.dtype for step in formula.instructions)):
        if dtype not in STORED:
            raise Unrenderable(f"arithmetic on {dtype}")
    lines: list[str] = []

    def write(step: Instruction, operands: list[tuple[str, np.dtype]]) -> tuple[str, np.dtype]:
        if step.op == "constant":
            # A variable, so that nothing made from it is a constant expression, which may not overflow.
            lines.append(f"  var t{len(lines)} = {literal(step.value, step.dtype)};")
        elif step.op == "cast":
            lines.append(f"  let t{len(lines)} = {_cast(*operands[0], step.dtype)};")
        else:
            names = [name for name, _ in operands]
            lines.append(f"  let t{len(lines)} = {operation(step.op, operands[-1][1], *names)};")
        return f"t{len(lines) - 1}", step.dtype

    inputs = [(f"x{position}", dtype) for position, dtype in enumerate(formula.inputs)]
    result, dtype = formula.interpret(inputs, write)
    parameters = ", ".join(f"{name}: {scalar_type(type_)}" for name, type_ in inputs)
    return "\n".join([f"({parameters}) -> {scalar_type(dtype)} {{", *lines, f"  return {result};", "}"])
