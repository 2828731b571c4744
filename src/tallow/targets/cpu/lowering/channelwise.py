"""Depthwise convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tallow.driver import system
from tallow.ir import sizes
from tallow.ir.formula import Formula, Term, identity
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, TensorType, replaced
from tallow.ops.host import Table
from tallow.ops.windows import Conv, Pool
from tallow.passes import strides
from tallow.passes.layout import dense_view, temporary
from tallow.targets.cpu.kernels.channelwise import Channelwise
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.elementwise import dense
from tallow.targets.cpu.lowering.epilogues import (
    Destination,
    arranged_input,
    destination,
    destination_of,
    fits,
)
from tallow.targets.cpu.lowering.images import pair, picture
from tallow.targets.cpu.lowering.matmul import panels
from tallow.targets.cpu.lowering.splits import ceil_div, grid, round_up
from tallow.targets.cpu.steps import Argument

WIDEST_WINDOW = 31  # The kernel is unrolled along x.
RUN_PIXELS, BAND_ROWS = 7, 8


def suits_depthwise(task: Task, op: Conv) -> bool:
    outputs, depth, *window = sizes.static(task.inputs[1].shape)
    return op.groups == outputs > 1 and depth == 1 and len(window) <= 2 and window[-1] <= WIDEST_WINDOW


def run_pixels(width: Dim) -> int:
    return min(width, RUN_PIXELS) if isinstance(width, int) and width else RUN_PIXELS


def _bands(height: int, threads: int) -> int:
    return max(round_up(ceil_div(height, BAND_ROWS), threads), 1)


def slab_channels(kernel: Channelwise, window_height: int) -> int:
    """As many as keep a run's windows and weights in L1."""
    floats = window_height * (len(kernel.reach) + kernel.window) + kernel.pixels
    return max(system.cache_sizes().l1 * 3 // 4 // (4 * floats) // 32, 1) * 32


def _step(
    context: Context,
    kind: Literal["weighted", "max", "sum"],
    image: View,
    size: Sequence[Dim],
    geometry: Sequence[tuple],
    filters: list[Argument],
    output: Destination,
) -> None:
    """`geometry` is the (y, x) pairs of the window, stride, dilation and padding before."""
    window, stride, dilation, before = geometry
    images, height, width, channels = image.shape
    lanes = context.isa.lanes
    pixels = run_pixels(size[1])
    kernel = Channelwise(
        kind, window[1], stride[1], dilation[1], pixels, output.epilogue, channels % lanes != 0
    )
    bands = sizes.call(_bands, size[0], context.threads)
    band_rows = sizes.ceil_div(size[0], bands)
    cycles = sizes.ceil_div(channels, lanes) * band_rows * pixels * (window[0] * window[1] + 4)
    grid_sizes = [images, sizes.ceil_div(size[0], band_rows), sizes.ceil_div(size[1], pixels)]
    jobs, units = grid(grid_sizes, cycles, context.threads)
    arguments = [*strided(image, -1), height, width, channels, *size, window[0], stride[0], dilation[0]]
    arguments += [*before, band_rows, slab_channels(kernel, window[0])]
    scratch = 4 * (kernel.scratch_floats(window[0]) + channels + 16)
    algorithm = "depthwise" if kind == "weighted" else f"{kind} pooling"
    context.step(algorithm, kernel, [*arguments, *filters, *output.arguments, *units], jobs, scratch=scratch)


def _geometry(op: Conv | Pool, window: Sequence[int]) -> list[tuple]:
    return [pair(window, 1), pair(op.strides, 1), pair(op.dilations, 1), pair(op.before, 0)]


def lower_depthwise(context: Context, task: Task, op: Conv) -> None:
    x, weight = task.inputs
    order = strides.channels_last(x.rank)
    image = arranged_input(context, context.layout[x], order, picture)
    image = image._replace(shape=(*image.shape[:3], weight.shape[0]))
    filters = panels(
        context, context.layout[weight].permuted([*range(1, x.rank), 0]), x.rank - 1, context.isa.lanes
    )
    output = destination(context, task, order, picture)
    geometry = _geometry(op, sizes.static(weight.shape[2:]))
    _step(context, "weighted", image, pair(task.output.shape[2:], 1), geometry, filters, output)


def _shares(op_axes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """One over the number of cells that each output of a mean counts."""
    counts = np.ones(())
    for outputs, size, window, stride, dilation, before, low, high in op_axes:
        cells = np.arange(outputs)[:, None] * stride - before + np.arange(window) * dilation
        counts = np.multiply.outer(counts, np.maximum(((cells >= -low) & (cells < size + high)).sum(1), 1))
    return 1 / counts


def _mean_factor(context: Context, task: Task, op: Pool) -> View:
    space, counted = task.output.shape[2:], op.counted or ((0, 0),) * len(op.window)
    axes = zip(
        space, task.inputs[0].shape[2:], op.window, op.strides, op.dilations, op.before, counted, strict=True
    )
    type_ = TensorType(FLOAT32, (1, 1, *space))
    buffer = Buffer("constant", 4 * type_.size)
    table = Table(_shares, (tuple((*axis[:-1], *axis[-1]) for axis in axes),), *type_)
    context.schedule.tables[buffer] = table, next(iter(task.origins), None)
    return dense_view(buffer, type_)


def lower_pool(context: Context, task: Task, op: Pool) -> None:
    require_dtype(task.output.dtype)
    x, rank = context.layout[task.inputs[0]], task.output.rank
    order = strides.channels_last(rank)
    kind: Literal["max", "sum"] = "max" if op.kind == "max" else "sum"
    epilogue, operands = task.epilogue, [context.layout[value] for value in task.operands]
    if op.kind == "mean":

        def scaled(total: Term, share: Term, *others: Term) -> Term:
            return task.epilogue.inline(total * share, *others)

        epilogue = Formula.trace(scaled, [FLOAT32, *epilogue.inputs])
        operands.insert(0, _mean_factor(context, task, op))

    if rank <= 4 and op.window[-1] <= WIDEST_WINDOW:
        image = arranged_input(context, x, order, picture)
        result = context.layout.place(task.output, order, lambda home: fits(picture, home))
        output = destination_of(context, result, epilogue, operands, order, picture)
        _step(context, kind, image, pair(task.output.shape[2:], 1), _geometry(op, op.window), [], output)
        return

    # Maxima and sums separate: pool one axis at a time, as the height of a picture.
    x = dense(context, x, order)
    final = context.layout.place(task.output, order, lambda home: strides.is_dense(home, order))
    for index, axis in enumerate(range(2, rank)):

        def upright(view: View, axis: int = axis) -> View | None:
            return strides.grouped(view, [[0, *range(2, axis)], [axis], range(axis + 1, rank), [1]])

        if axis == rank - 1:
            result, output = final, destination_of(context, final, epilogue, operands, order, upright)
        else:
            result = temporary(TensorType(FLOAT32, replaced(x.shape, axis, task.output.shape[axis])), order)
            output = destination_of(context, result, identity(FLOAT32), [], order, upright)
        image = arranged_input(context, x, order, upright)
        geometry = [
            (op.window[index], 1),
            (op.strides[index], 1),
            (op.dilations[index], 1),
            (op.before[index], 0),
        ]
        _step(context, kind, image, (task.output.shape[axis], image.shape[2]), geometry, [], output)
        x = result
