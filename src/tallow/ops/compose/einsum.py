"""Einstein summation as transposes and matrix products, from left to right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Dim, product
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.arithmetic import drop_axes, elementwise, matmul, reduce
from tallow.ops.compose.slicing import arange
from tallow.ops.movement import Gather

Label = str | int  # A letter, or an axis under the ellipsis, counted from its end.
_TERM = re.compile(r"([A-Za-z]*)(?:(\.\.\.)([A-Za-z]*))?")


class _Operand(NamedTuple):
    value: Value
    labels: list[Label]

    def sizes(self, labels: Sequence[Label]) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, g: GraphBuilder, labels: Sequence[Label]) -> Value:
        """With one axis for each of `labels`, which include all its own."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return g.reshape(g.transpose(self.value, order), self.sizes(labels))


def _labels(g: GraphBuilder, term: str, hidden: int) -> list[Label]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise g.facts.error(f"{term!r:.60} is not a term of an einsum", "use letters and at most one '...'")
    before, ellipsis, after = match.groups("")
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


def einsum(g: GraphBuilder, equation: str, values: Sequence[Value]) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    misfit = g.facts.error(
        f"the equation {equation!r:.80} does not fit {', '.join(str(value.type) for value in values[:8])}",
        "give one term for each operand, one letter for each axis, and no result letter twice or alone",
    )
    if len(terms) != len(values):
        raise misfit
    operands = []
    for term, value in zip(terms, values, strict=True):
        labels = _labels(g, term, max(value.rank - len(term) + 3, 0))
        if len(labels) != value.rank:
            raise misfit
        operands.append(_Operand(value, labels))
    counts = Counter(label for operand in operands for label in operand.labels)
    if not arrow:
        right = "..." + "".join(
            sorted(each for each in counts if isinstance(each, str) and counts[each] == 1)
        )
    wanted = _labels(g, right, sum(isinstance(label, int) for label in counts))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
        raise misfit
    operands = _broadcast(g, [_diagonals(g, operand) for operand in operands])
    last_use = {label: index for index, operand in enumerate(operands) for label in operand.labels}
    result = operands[0]
    for index, operand in enumerate(operands[1:], 1):
        result = _contract(
            g, result, operand, {*wanted, *(each for each in last_use if last_use[each] > index)}
        )
    return _summed(g, result, wanted).arranged(g, wanted)


def _diagonals(g: GraphBuilder, operand: _Operand) -> _Operand:
    x, labels = operand
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, each in enumerate(labels) if each == label][:2]
            others = [axis for axis in range(x.rank) if axis not in pair]
            x = g.transpose(x, others + pair)
            *outer, size, twin = x.shape
            g.facts.require(equal(size, twin), "axes with one letter have the sizes {} and {}", size, twin)
            x = g.apply(Gather(len(outer)), g.reshape(x, [*outer, size * size]), arange(g, size, 0, size + 1))
            labels = [labels[axis] for axis in others] + [label]
    return _Operand(x, labels)


def _broadcast(g: GraphBuilder, operands: Sequence[_Operand]) -> list[_Operand]:
    """Drops the axes of size 1, after which all axes of one label are equal."""
    every = list(dict.fromkeys(label for operand in operands for label in operand.labels))
    shapes = g.aligned([tuple(operand.sizes(every)) for operand in operands])
    for label, sizes in zip(every, zip(*shapes, strict=True), strict=True):
        real = [size for size in sizes if size != 1]
        for size in real[1:]:
            g.facts.require(
                equal(real[0], size), "the axes {} have the sizes {} and {}", label, real[0], size
            )
    result = []
    for (x, labels), shape in zip(operands, shapes, strict=True):
        units = [axis for axis, label in enumerate(labels) if shape[every.index(label)] == 1]
        kept = [label for axis, label in enumerate(labels) if axis not in units]
        result.append(_Operand(drop_axes(g, x, units), kept))
    return result


def _summed(g: GraphBuilder, operand: _Operand, kept: Collection[Label]) -> _Operand:
    axes = [axis for axis, label in enumerate(operand.labels) if label not in kept]
    total = reduce(g, "sum", operand.value, axes, keep=False)
    return _Operand(total, [label for label in operand.labels if label in kept])


def _contract(g: GraphBuilder, a: _Operand, b: _Operand, needed: set[Label]) -> _Operand:
    a, b = _summed(g, a, needed | set(b.labels)), _summed(g, b, needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if rows and not columns and a.labels[-1] in rows:  # A row by a matrix needs no transposition.
        a, b, rows, columns = b, a, columns, rows
    labels = batch + rows + columns
    if not inner:
        return _Operand(elementwise(g, "mul", a.arranged(g, labels), b.arranged(g, labels)), labels)

    def matrices(x: _Operand, down: list[Label], across: list[Label]) -> Value:
        shape = [*x.sizes(batch), product(x.sizes(down)), product(x.sizes(across))]
        return g.reshape(x.arranged(g, batch + down + across), shape)

    result = matmul(g, matrices(a, rows, inner), matrices(b, inner, columns))
    return _Operand(g.reshape(result, a.sizes(batch + rows) + b.sizes(columns)), labels)
