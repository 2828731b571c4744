"""Ops that cut tensors up, or pad them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext, NeedsValue, OnHost
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import Dim, ceil_div, minimum
from tallow.ir.types import INT64, is_half
from tallow.ops.builder import constant
from tallow.ops.compose import slicing
from tallow.ops.compose.slicing import PadMode


@importer("Gather")
def gather(g: ImportContext, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return slicing.take(g, x, indices, g.axis(axis, x.rank))


@importer("Slice", note="a view between two stages, if data decides where it starts")
def slice_(
    g: ImportContext,
    x: Value,
    from_: Value | None = None,
    to: Value | None = None,
    along: Value | None = None,
    steps: Value | None = None,
    *,
    starts: Ints = (),
    ends: Ints = (),
    axes: Ints | None = None,
) -> Value | OnHost:
    if g.opset >= 10 and (from_ is None or to is None):
        raise g.invalid("its starts or its ends are missing")
    try:
        lasts: Sequence[Dim] = ends if to is None else g.dims(to)
        firsts: Sequence[Dim] = starts if from_ is None else g.dims(from_)
    except NeedsValue:
        # Python would widen all of a 16-bit tensor for each slice.
        if not from_ or not to or g.folded(from_).is_constant or is_half(g.declared_dtype(x)):
            raise
        if len(counts := {g.facts.concrete(each.type.size) for each in (from_, to)}) > 1:
            raise g.facts.error(f"its starts are {from_.type}, but its ends {to.type}") from None
        return _view_between_stages(g, x, counts.pop(), along, steps)
    chosen = g.axes(g.ints(along) if along else axes or range(len(firsts)), x.rank)
    strides = g.ints(steps) if steps else [1] * len(firsts)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Unlike Python, ONNX starts a backward walk at the first element if told to start before it.
        if step < 0 and not g.facts.decide(at_least(first + x.shape[axis], 0)):
            first = 0
        x = slicing.python_slice(g, x, axis, first, last, step)
    return x


def _view_between_stages(
    g: ImportContext, x: Value, count: int, along: Value | None, steps: Value | None
) -> OnHost:
    """The next stage is then bound once for each length, and not for each start as well."""
    chosen = g.axes(g.ints(along) if along else range(count), x.rank)
    walks = list(enumerate(zip(chosen, g.ints(steps) if steps else [1] * count, strict=True)))
    whole: list[Any] = [*[slice(None)] * x.rank, ...]

    def view(x: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, *_: Any) -> np.ndarray:
        index = whole.copy()
        for at, (axis, step) in walks:
            index[axis] = slice(max(firsts.item(at), -x.shape[axis]), lasts.item(at), step)
        return x[tuple(index)]

    return OnHost(view, [tuple(None if axis in chosen else size for axis, size in enumerate(x.shape))])


@importer("Split")
def split_(
    g: ImportContext,
    x: Value,
    lengths: Value | None = None,
    *,
    axis: int = 0,
    split: Ints = (),
    num_outputs: int | None = None,
) -> tuple[Value, ...]:
    axis, count = g.axis(axis, x.rank), len(g.step.outputs)
    sizes: Sequence[Dim] = split if lengths is None else g.dims(lengths)
    if (len(sizes) or num_outputs or count) != count:
        raise g.invalid(f"it has {count} outputs for {len(sizes) or num_outputs} parts")
    if not sizes:
        whole = x.shape[axis]
        each = ceil_div(whole, count)
        if g.opset < 18:
            sizes = [whole // count] * count
        elif g.facts.decide(at_least(whole, each * (count - 1)), guess=True):
            sizes = [each] * (count - 1) + [whole - each * (count - 1)]
        else:
            sizes = [minimum(each * (i + 1), whole) - minimum(each * i, whole) for i in range(count)]
    return tuple(slicing.split(g, x, axis, sizes))


@importer("Pad")
def pad(
    g: ImportContext,
    x: Value,
    amounts: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: PadMode = "constant",
    pads: Ints = (),
    paddings: Ints = (),
    value: float | None = None,
) -> Value:
    given: Sequence[Dim] = pads or paddings if amounts is None else g.dims(amounts)
    chosen = g.axes(g.ints(axes), x.rank) if axes else range(x.rank)
    if len(given) != 2 * len(chosen):
        raise g.facts.error(f"{len(given)} amounts of padding don't fit {len(chosen)} axes")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for index, axis in enumerate(chosen):
        before[axis], after[axis] = given[index], given[index + len(chosen)]
    if fill is None or fill.type.size == 0:
        fill = None if value is None else constant(value, x.dtype)
    return slicing.pad(g, x, before, after, mode, fill)


@importer("CenterCropPad")
def center_crop_pad(g: ImportContext, x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, size in zip(g.axes(axes or range(x.rank), x.rank), g.dims(shape), strict=True):
        extra = size - x.shape[axis]
        before[axis] = extra // 2 if g.facts.decide(at_least(extra, 0)) else -(-extra // 2)
        after[axis] = extra - before[axis]
    return slicing.pad(g, x, before, after)


@importer("Trilu", domain=MICROSOFT)
@importer("Trilu")
def trilu(g: ImportContext, x: Value, diagonal: Value | None = None, *, upper: Flag = 1) -> Value:
    diagonal = constant(0, INT64) if diagonal is None else g.reshape(diagonal, ())
    return slicing.triangle(g, x, diagonal, upper=bool(upper))
