"""Windows as pointwise formulas over shifted views of the input, whatever its layout.

This suits what would leave vectors of channels mostly empty or need two transposes, and wide pools.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tallow.ir import sizes
from tallow.ir.formula import Formula, Term, identity, scalar
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import FLOAT32, TensorType, replaced
from tallow.ops.builder import constant
from tallow.ops.windows import Conv, Pool, WindowOp
from tallow.targets.cpu.kernels.planar_pool import PlanarPool
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.elementwise import access_of, add_map
from tallow.targets.cpu.lowering.splits import ceil_div, grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view, temporary
from tallow.targets.shared.lowering import copy, rearranged

MAX_PRODUCTS = 25  # For each output of a convolution.
_MAX_TERMS, _RADIX = 7, 4  # A longer window is first pooled in fours.
_MIN_ROW, _MIN_PICTURE = 24, 12
_MAX_UNROLLED = 16  # Cells along each axis of a window that is pooled in one pass.
_BAND_FLOATS = 2048


def _has_long_rows(x: View, width: Dim, least: int) -> bool:
    return x.strides[-1] == 1 and not (isinstance(width, int) and width < least)


def is_planar(x: View, result: TensorType) -> bool:
    """Whether a pool's last axis is the one that is dense, and is long enough for vectors."""
    if result.rank == 4:
        return _has_long_rows(x, x.shape[-1], _MIN_PICTURE)
    return _has_long_rows(x, result.shape[-1], _MIN_ROW)


def is_thin(x: View, lanes: int) -> bool:
    return isinstance(x.shape[1], int) and 4 * x.shape[1] <= lanes


def _cells(x: View, axis: int, start: Dim, count: Dim, step: int) -> View:
    shape, steps = replaced(x.shape, axis, count), replaced(x.strides, axis, x.strides[axis] * step)
    return strides.with_axes(x, shape, steps, start * x.strides[axis])


def _padded_room(context: Context, shape: Shape, order: Sequence[int], op: WindowOp) -> tuple[View, View]:
    """A new tensor whose padding is filled, and the part of it that is left for one of `shape`."""
    sides = list(zip((0, 0, *op.before), shape, (0, 0, *op.after), strict=True))
    inside = whole = temporary(TensorType(FLOAT32, tuple(map(sum, sides))), order)
    fill = -math.inf if isinstance(op, Pool) and op.kind == "max" else 0
    filler = constant_view(constant(np.full((1,) * len(sides), fill, FLOAT32)))
    for axis, (before, size, after) in enumerate(sides):
        for start, count in (0, before), (before + size, after):
            if count != 0:
                copy(context, filler, strides.narrowed(inside, axis, start, count))
        inside = strides.narrowed(inside, axis, before, size)
    return whole, inside


def _padded(context: Context, x: View, order: Sequence[int], op: WindowOp) -> View:
    if all(amount == 0 for amount in (*op.before, *op.after)):
        return x
    whole, inside = _padded_room(context, x.shape, order, op)
    copy(context, x, inside)
    return whole


def _terms(
    x: View, axis: int, count: Dim, geometry: Sequence[int], combined: Callable[[list[View]], View]
) -> list[View]:
    """A few views that together give `count` windows. A window of n cells costs about log n passes."""
    (size, stride, dilation), terms = geometry, []
    while size > _MAX_TERMS:
        common = math.gcd(size, size if count == 1 else stride) if dilation == 1 else 1
        if part := next((n for n in (4, 5, 3, 2) if common % n == 0), None):  # Blocks that no window cuts.
            size, stride = size // part, max(stride // part, 1)
            x = combined([_cells(x, axis, i, (count - 1) * stride + size, part) for i in range(part)])
            continue
        whole = size - size % _RADIX
        terms += [_cells(x, axis, i * dilation, count, stride) for i in range(whole, size)]
        length = (count - 1) * stride + (whole - _RADIX) * dilation + 1
        x = combined([_cells(x, axis, i * dilation, length, 1) for i in range(_RADIX)])
        size, dilation = whole // _RADIX, dilation * _RADIX
    return terms + [_cells(x, axis, i * dilation, count, stride) for i in range(size)]


def _band_rows(rows: int, pitch: int) -> int:
    """Equal bands, whose lines stay in L1."""
    return max(ceil_div(rows, ceil_div(rows * pitch, _BAND_FLOATS) or 1), 1)


def _pool_planes(
    context: Context, task: Task, op: Pool, x: View, epilogue: Formula, operands: list[View], name: str
) -> None:
    lanes, (batch, channels, height, width) = context.isa.lanes, task.output.shape
    result = context.layout.place(task.output, range(4), lambda view: strides.is_unit(view, -1))
    operands = [strides.broadcast(operand, result.shape) for operand in operands]
    kernel = PlanarPool(
        "max" if op.kind == "max" else "sum",
        (op.kernel_size[0], op.kernel_size[1]),
        access_of(_cells(x, 3, 0, width, op.strides[1]), lanes),
        op.dilations[1],
        epilogue,
        tuple(access_of(operand, lanes) for operand in operands),
    )
    pitch = (sizes.ceil_div(op.before[1] + x.shape[3] + op.after[1], lanes) + 1) * lanes
    band_rows = sizes.call(_band_rows, height, pitch)
    vectors = op.kernel_size[0] * (pitch // lanes) + op.kernel_size[1] * sizes.ceil_div(width, lanes)
    bands = sizes.ceil_div(height, band_rows)
    jobs, units = grid([batch, channels, bands], 2 * band_rows * vectors, context.threads)
    arguments: Arguments = {"image": strided(x, -1), "tensors": list(map(strided, (result, *operands)))}
    arguments |= {"height": x.shape[2], "width": x.shape[3], "output_height": height, "output_width": width}
    arguments |= {"above": op.before[0], "before": op.before[1], "band_rows": band_rows, "pitch": pitch}
    arguments |= {
        "row_stride": op.strides[0],
        "row_dilation": op.dilations[0],
        "column_stride": op.strides[1],
    }
    context.step(name, kernel, arguments | {"grid": units}, jobs, scratch=4 * (band_rows + 1) * pitch)


def lower_pool(
    context: Context,
    task: Task,
    op: Pool,
    epilogue: Formula,
    operands: list[View],
    pool_rows: Callable[[View, View], None],
) -> None:
    """One axis after another. `epilogue` takes the maximum or the sum, and then `operands`.

    `pool_rows` pools a planar picture down its columns into another, and needs no padded copy for that.
    """
    x, shape = context.layout[task.inputs[0]], task.output.shape
    order, name = strides.memory_order(x), "max pooling" if op.kind == "max" else "sum pooling"
    if is_thin(x, context.isa.lanes) and not strides.is_unit(x, -1):
        x = rearranged(context, x, order := tuple(range(len(shape))))
    if len(shape) == 4 and x.strides[-1] == 1 and max(op.kernel_size) <= _MAX_UNROLLED:
        return _pool_planes(context, task, op, x, epilogue, operands, name)
    join = functools.partial(scalar, "max" if op.kind == "max" else "add")

    def formula(count: int, last: Formula) -> Formula:
        def total(*terms: Term) -> Term:
            return last.inline(functools.reduce(join, terms[:count]), *terms[count:])

        return Formula.trace(total, [FLOAT32] * (count - 1) + list(last.inputs))

    def combined(terms: list[View]) -> View:
        if len(terms) == 1:
            return terms[0]
        result = temporary(TensorType(FLOAT32, terms[0].shape), order)
        add_map(context, formula(len(terms), identity(FLOAT32)), [result, *terms], name, helper=True)
        return result

    axes = list(enumerate(zip(op.kernel_size, op.strides, op.dilations, strict=True), 2))
    is_padded = any(amount != 0 for amount in (*op.before, *op.after))
    if is_padded and len(axes) == 2 and x.strides[-1] == 1 and op.kernel_size[0] <= _MAX_TERMS:
        across = dataclasses.replace(op, before=(0, op.before[1]), after=(0, op.after[1]))
        whole, inside = _padded_room(context, replaced(x.shape, 2, shape[2]), order := (0, 1, 2, 3), across)
        pool_rows(x, inside)
        terms, axes = [whole], axes[1:]
    else:
        terms = [_padded(context, x, order, op)]
    for axis, geometry in axes:
        terms = _terms(combined(terms), axis, shape[axis], geometry, combined)
    result = context.layout.place(task.output, order, lambda view: strides.is_unit(view, order[-1]))
    views = [result, *terms, *(strides.broadcast(operand, shape) for operand in operands)]
    add_map(context, formula(len(terms), epilogue), views, name)


def suits_conv(context: Context, task: Task, op: Conv) -> bool:
    x, (_, depth, *kernel_size) = context.layout[task.inputs[0]], sizes.static(task.inputs[1].shape)
    taps = math.prod(kernel_size)
    is_small = (
        op.groups > 1
        and 0 < depth * taps <= MAX_PRODUCTS
        and _has_long_rows(x, task.output.shape[-1], _MIN_ROW)
    )
    return is_small and (taps == 1 or op.groups * depth < context.isa.lanes)


def lower_conv(context: Context, task: Task, op: Conv) -> None:
    """Over [batch, group, output, *space]."""
    (x, weight), order = (context.layout[value] for value in task.inputs), range(task.output.rank)
    (outputs, depth, *kernel_size), (batch, _, *space) = sizes.static(weight.shape), task.output.shape
    shape = (batch, op.groups, outputs // op.groups, *space)

    def grouped(view: View, each: Dim, shift: Dim = 0, by_output: bool = True) -> View:
        first, channel, *rest = view.strides
        return strides.with_axes(view, shape, (first, channel * each, channel * by_output, *rest), shift)

    x, factors = _padded(context, x, order, op), []
    for channel, *tap in np.ndindex(depth, *kernel_size):
        seen = x
        for axis, (at, count) in enumerate(zip(tap, space, strict=True)):
            seen = _cells(seen, axis + 2, at * op.dilations[axis], count, op.strides[axis])
        place = sum(map(operator.mul, (channel, *tap), weight.strides[1:]))
        by_channel = weight._replace(strides=(0, weight.strides[0], *[0] * len(space)))
        factors += [grouped(seen, depth, channel * x.strides[1], False), grouped(by_channel, shape[2], place)]

    def total(*terms: Term) -> Term:
        products = map(operator.mul, terms[: len(factors) : 2], terms[1 : len(factors) : 2])
        return task.epilogue.inline(functools.reduce(operator.add, products), *terms[len(factors) :])

    result = context.layout.place(task.output, order, lambda view: strides.is_unit(view, -1))
    result, *operands = (
        grouped(view, shape[2]) for view in (result, *map(context.layout.__getitem__, task.operands))
    )
    formula = Formula.trace(total, [FLOAT32] * (len(factors) - 1) + list(task.epilogue.inputs))
    add_map(context, formula, [result, *factors, *operands], "planar convolution")
