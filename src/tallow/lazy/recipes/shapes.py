"""Views, joins, lookups, and tensors made from nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, ceil_div, divide_exactly, is_static, product
from tallow.ir.types import INT64
from tallow.lazy.cells import fill, view
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import arithmetic, indexing, slicing


@fill
def full(g: GraphBuilder, number: Value, *shape: Dim) -> Value:
    return g.expand(number, shape)


@fill
def full_like(g: GraphBuilder, x: Value, number: Value) -> Value:
    return g.expand(number, x.shape)


def arange(g: GraphBuilder, dtype: np.dtype, start: Value, step: Value, count: Dim) -> Value:
    counting = slicing.arange(g, count)
    return g.pointwise(lambda i, a, b: (a + i.cast(a.dtype) * b).cast(dtype), counting, start, step)


@view
def reshape(g: GraphBuilder, x: Value, *wanted: Dim | None) -> Value:
    """None is the size that is left to work out.

    The new sizes are written in terms of the old ones where they can be, since only then can the
    strides of the result be proved to need no copy.
    """
    old, new = g.facts.hint(x.shape), list(g.facts.hint(wanted))
    given = math.prod(size for size in new if size is not None)
    if None in new and given:
        new[new.index(None)] = math.prod(old) // given
    if None in new or math.prod(new) != math.prod(old):
        shown = [-1 if size is None else size for size in g.facts.hint(wanted)]
        cause = f"can't reshape {list(old)} to {shown}"
        raise g.facts.error(cause, f"give sizes whose product is {math.prod(old)}")
    groups = [(range(len(old)), range(len(new)))] if 0 in old else _equal_runs(old, new, x.shape)
    shape: list[Dim] = []
    for before, after in groups:
        shape += _regrouped(g, [x.shape[axis] for axis in before], [wanted[axis] for axis in after])
    return g.reshape(x, shape)


def _equal_runs(
    old: Sequence[int], new: Sequence[int], symbolic: Sequence[Dim]
) -> Iterator[tuple[range, range]]:
    """Pairs the shortest runs of old and new axes that have as many elements."""
    i = j = 0
    while i < len(old) or j < len(new):
        first = i, j
        if i == len(old) or (j < len(new) and new[j] == 1 and old[i] != 1):
            j += 1
        elif j == len(new) or (symbolic[i] == 1 and new[j] != 1):
            i += 1
        else:
            i, j = i + 1, j + 1
            while (a := math.prod(old[first[0] : i])) != (b := math.prod(new[first[1] : j])):
                i, j = (i + 1, j) if a < b else (i, j + 1)
        yield range(first[0], i), range(first[1], j)


def _regrouped(g: GraphBuilder, old: list[Dim], new: list[Dim | None]) -> list[Dim]:
    total = product(old)
    known = [size for size in new if size is not None]
    if is_static(old):
        known = [g.facts.concrete(size) for size in known]
    if len(known) < len(new):
        g.facts.decide(at_least(product(known), 1))
        rest = divide_exactly(total, product(known))
        known.insert(new.index(None), total // product(known) if rest is None else rest)
    g.facts.decide(equal(total, product(known)))
    return [total] if len(known) == 1 else known


@view
def flatten(g: GraphBuilder, first: int, last: int, x: Value) -> Value:
    return g.reshape(x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@view
def unflatten(g: GraphBuilder, axis: int, x: Value, *sizes: Dim | None) -> Value:
    return reshape(g, x, *x.shape[:axis], *sizes, *x.shape[axis + 1 :])


@view
def squeeze(g: GraphBuilder, axes: tuple[int, ...], x: Value) -> Value:
    for axis in axes:
        cause, remedy = f"axis {axis} of {{}} is not of size 1", "squeeze only axes of size 1"
        g.facts.require(equal(x.shape[axis], 1), cause, x.shape, remedy=remedy)
    return arithmetic.drop_axes(g, x, axes)


@view
def unsqueeze(g: GraphBuilder, axis: int, x: Value) -> Value:
    return g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@view
def permute(g: GraphBuilder, order: tuple[int, ...], x: Value) -> Value:
    return g.transpose(x, order)


@view
def broadcast_to(g: GraphBuilder, x: Value, *wanted: Dim | None) -> Value:
    """None keeps the size that the axis has."""
    own = (None,) * (len(wanted) - x.rank) + x.shape
    shape = [new if new is not None else old for old, new in zip(own, wanted, strict=False)]
    if len(wanted) < x.rank or None in shape:
        shown = [-1 if size is None else size for size in g.facts.hint(wanted)]
        cause = f"can't broadcast {list(g.facts.hint(x.shape))} to {shown}"
        raise g.facts.error(cause, "give a size for each axis, and for each new one in front")
    return arithmetic.broadcast_to(g, x, shape)  # type: ignore[arg-type]


def _position(g: GraphBuilder, index: Dim, size: Dim, room: Dim, cause: str) -> Dim:
    """`index` counted from the front, with `room` elements from there on."""
    start = index if g.facts.decide(at_least(index, 0)) else index + size
    for inside in (at_least(start, 0), at_least(size, start + room)):
        g.facts.require(inside, cause, index, size, room, remedy="use a position inside the axis")
    return start


@view
def narrow(g: GraphBuilder, axis: int, x: Value, start: Dim, length: Dim) -> Value:
    cause = "an axis of size {1} has no {2} elements from position {0} on"
    return g.slice(x, axis, _position(g, start, x.shape[axis], length, cause), length)


@view
def chunk(g: GraphBuilder, axis: int, index: int, count: int, x: Value) -> Value:
    size = x.shape[axis]
    if g.facts.decide(equal(size % count, 0)):
        return g.slice(x, axis, size // count * index, size // count)
    each = ceil_div(size, count)
    return slicing.python_slice(g, x, axis, each * index, each * (index + 1))


@view
def index(g: GraphBuilder, pattern: tuple[Any, ...], x: Value, *positions: Dim | None) -> Value:
    """`pattern` has "new", "all", "one" (with a position), or the step of a slice (with two)."""
    given, axis = iter(positions), 0
    shape: list[Dim] = []
    for item in pattern:
        if item == "new":
            shape.append(1)
            continue
        if item == "one":
            cause = "index {} is out of range for an axis of size {}"
            x = g.slice(x, axis, _position(g, next(given), x.shape[axis], 1, cause), 1)  # type: ignore[arg-type]
        else:
            x = x if item == "all" else slicing.python_slice(g, x, axis, next(given), next(given), item)
            shape.append(x.shape[axis])
        axis += 1
    return g.reshape(x, shape)


def take(g: GraphBuilder, axes: tuple[int, ...], at: int, x: Value, *indices: Value) -> Value:
    """Looks each of `indices` up along its one of `axes`. Their common shape lands at axis `at`."""
    indices = tuple(each if each.dtype.kind == "i" else _signed(g, each) for each in indices)
    return indexing.take_axes(g, x, axes, indices, at)


def _signed(g: GraphBuilder, indices: Value) -> Value:
    """An index too large for int64 stays out of range."""
    if indices.dtype.itemsize == 8:
        indices = arithmetic.elementwise(g, "min", indices, constant(2**63 - 1, indices.dtype))
    return g.cast(indices, INT64)


def concat(g: GraphBuilder, axis: int, dtype: np.dtype, *parts: Value) -> Value:
    return g.concat([g.cast(part, dtype) for part in parts], axis)


def stack(g: GraphBuilder, axis: int, dtype: np.dtype, *parts: Value) -> Value:
    for part in parts:
        if part.rank != parts[0].rank:
            raise g.facts.error(f"can't stack {parts[0].type} with {part.type}", "give the parts one shape")
        for a, b in zip(parts[0].shape, part.shape, strict=True):
            cause = "can't stack {} with {}"
            g.facts.require(equal(a, b), cause, parts[0].shape, part.shape, remedy="give the parts one shape")
    return concat(g, axis, dtype, *(unsqueeze(g, axis, part) for part in parts))


def pad(g: GraphBuilder, name: str, mode: Any, x: Value, number: Value, *widths: Dim) -> Value:
    return slicing.pad_last_axes(g, x, widths, mode, number)


def triangle(g: GraphBuilder, name: str, x: Value, diagonal: Value) -> Value:
    if x.rank < 2:
        raise g.facts.error(f"{x.type} has no diagonal", "give at least two axes")
    return slicing.triangle(g, x, diagonal, upper=name == "triu")
