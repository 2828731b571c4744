"""Finds arithmetic that a graph spells out over several nodes.

A pattern is a tuple of an operation and its operands. A string stands for any one value, a number
for a constant close to it, and a list for any of the patterns in it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tallow.ir.formula import Instruction
from tallow.ir.graph import Node, Value
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import Reduce

Pattern: TypeAlias = tuple[Any, ...] | list[Any] | str | float
_TOLERANCE = 2e-7  # Constants may differ from a pattern's by their rounding to float32, and no more.


class _Applied(NamedTuple):
    op: str
    operands: tuple[Any, ...]


class Match(NamedTuple):
    values: dict[str, Value]
    nodes: tuple[Node, ...]  # Those that the pattern covers.

    def __getattr__(self, name: str) -> Value:
        return self.values[name]


def number(value: Value) -> float | None:
    """The number that a constant of one element holds."""
    return float(value.data.item()) if value.is_constant and value.type.size == 1 else None


def find(pattern: Pattern, value: Value) -> Match | None:
    """The first way in which `value` is computed by `pattern`. A mean over any axes is ("mean", x)."""
    return next(_matches(pattern, value, Match({}, ())), None)


def _record(step: Instruction, operands: list[Any]) -> Any:
    return float(step.value) if step.op == "constant" else _Applied(step.op, tuple(operands))


def _matches(pattern: Pattern, subject: Any, found: Match) -> Iterator[Match]:
    if isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(choice, subject, found)
    elif isinstance(pattern, str):
        if isinstance(subject, Value) and found.values.get(pattern, subject) is subject:
            yield Match({**found.values, pattern: subject}, found.nodes)
    elif not isinstance(pattern, tuple):
        actual = number(subject) if isinstance(subject, Value) else subject
        if isinstance(actual, float) and math.isclose(actual, pattern, rel_tol=_TOLERANCE):
            yield found
    elif isinstance(subject, _Applied) and subject.op == pattern[0]:
        yield from _each_matches(pattern[1:], subject.operands, found)
        if subject.op in ("add", "mul"):
            yield from _each_matches(pattern[1:], subject.operands[::-1], found)
    elif isinstance(subject, Value) and (node := subject.node):
        found = Match(found.values, (*found.nodes, node))
        if isinstance(node.op, Pointwise) and node.op.formula.instructions:
            yield from _matches(pattern, node.op.formula.interpret(node.inputs, _record), found)
        elif isinstance(node.op, Reduce) and node.op.kind == "mean":
            yield from _matches(pattern, _Applied("mean", node.inputs), found)


def _each_matches(patterns: Sequence[Pattern], subjects: Sequence[Any], found: Match) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for further in _matches(patterns[0], subjects[0], found):
        yield from _each_matches(patterns[1:], subjects[1:], further)
