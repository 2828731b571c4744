"""Depthwise convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tallow.ir import sizes
from tallow.ir.formula import Formula, Term, identity
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.host import Table
from tallow.ops.windows import Conv, Pool, WindowOp
from tallow.support import system
from tallow.targets.cpu.kernels.channelwise import Channelwise
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.lowering import shifted
from tallow.targets.cpu.lowering.context import Context, Draft, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import (
    Arrange,
    Destination,
    arranged_input,
    destination,
    destination_of,
    fits,
)
from tallow.targets.cpu.lowering.images import pair, picture, pixels_last
from tallow.targets.cpu.lowering.panels import panels
from tallow.targets.cpu.lowering.splits import ceil_div, grid, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.layout import dense_view, temporary
from tallow.targets.shared.lowering import copy

WIDEST_FILTER, WIDEST_POOL = 128, 31  # The kernel is unrolled along x.
RUN_PIXELS, BAND_ROWS = 7, 8
MAX_MULTIPLIER = 8


def suits_depthwise(task: Task, op: Conv) -> bool:
    outputs, depth, *kernel_size = sizes.static(task.inputs[1].shape)
    return (
        op.groups == outputs > 1 and depth == 1 and len(kernel_size) <= 3 and kernel_size[-1] <= WIDEST_FILTER
    )


def suits_small_groups(task: Task, op: Conv, lanes: int) -> bool:
    """Whether a group has one input and a few outputs, or equally few of both."""
    outputs, depth, *kernel_size = sizes.static(task.inputs[1].shape)
    if op.groups == 1 or not depth or len(kernel_size) > 3 or kernel_size[-1] * depth > WIDEST_FILTER:
        return False
    if depth == 1:
        return 0 < outputs <= MAX_MULTIPLIER * op.groups
    return lanes % (2 * depth) == 0 and outputs == op.groups * depth


def _repeated_channels(context: Context, image: View, groups: int, times: int) -> View:
    result = temporary(TensorType(image.dtype, (*image.shape[:-1], groups * times)))
    shape = (*image.shape[:-1], groups, times)
    target = strides.with_axes(result, shape, (*result.strides[:-1], times, 1))
    copy(context, strides.with_axes(image, shape, (*image.strides, 0)), target)
    return result


def run_pixels(width: Dim) -> int:
    return min(width, RUN_PIXELS) if isinstance(width, int) and width else RUN_PIXELS


def _bands(height: int, threads: int) -> int:
    return max(round_up(ceil_div(height, BAND_ROWS), threads), 1)


def slab_channels(kernel: Channelwise, window_lines: int) -> int:
    """As many as keep a run's windows and weights in L1."""
    floats = window_lines * (len(kernel.reach) + kernel.kernel_size * kernel.group) + kernel.pixels
    return max(system.cache_sizes().l1 * 3 // 4 // (4 * floats) // 32, 1) * 32


def add_step(
    context: Context,
    kind: Literal["weighted", "max", "sum"],
    image: View,
    size: Sequence[Dim],
    geometry: Sequence[tuple],
    filters: View | Packed | None,
    output: Destination,
    group: int = 1,
    touches: Sequence[View] | None = None,
) -> Draft | None:
    """`geometry` is the window, stride, dilation and padding before, each along (y, x) or (z, y, x)."""
    *along_z, along_y, (kernel_size, stride, dilation, before) = zip(*geometry, strict=True)
    images, *layers, height, width, channels = image.shape
    lanes, window_lines, pixels = context.isa.lanes, math.prod(geometry[0][:-1]), run_pixels(size[-1])
    ragged = channels % lanes != 0
    summation = Summation() if kind == "max" else Summation.of(window_lines, kernel_size * group)
    kernel = Channelwise(
        kind,
        kernel_size,
        stride,
        dilation,
        pixels,
        output.epilogue,
        ragged,
        summation,
        volume=bool(layers),
        group=group,
    )
    band_rows = sizes.ceil_div(size[-2], sizes.call(_bands, size[-2], context.threads))
    cycles = sizes.ceil_div(channels, lanes) * band_rows * pixels * (window_lines * kernel_size * group + 4)
    grid_sizes = [images, *size[:-2], sizes.ceil_div(size[-2], band_rows), sizes.ceil_div(size[-1], pixels)]
    jobs, units = grid(grid_sizes, cycles, context.threads)
    arguments: Arguments = {"image": strided(image, -1), "height": height, "width": width}
    arguments |= {"channels": channels, "output_height": size[-2], "output_width": size[-1], "before": before}
    arguments["kernel_height"], arguments["stride"], arguments["dilation"], arguments["above"] = along_y
    arguments |= {"band_rows": band_rows, "slab_channels": slab_channels(kernel, window_lines)}
    arguments |= {"layers": None, "filters": filters, "output": output.arguments, "grid": units}
    if layers:
        z = arguments["layers"] = {"size": layers[0]}
        z["kernel_size"], z["stride"], z["dilation"], z["before"] = along_z[0]
    scratch = 4 * (kernel.scratch_floats(window_lines) + channels + 16)
    algorithm = f"{kind} pooling" if kind != "weighted" else "depthwise" if group == 1 else "small groups"
    return context.step(algorithm, kernel, arguments, jobs, scratch=scratch, touches=touches)


def per_axis(values: Sequence[Dim], default: int) -> tuple[Dim, ...]:
    """A signal is a picture one pixel high."""
    return pair(values, default) if len(values) == 1 else tuple(values)


def geometry_of(op: WindowOp, kernel_size: Sequence[int]) -> list[tuple]:
    return [
        *(per_axis(part, 1) for part in (kernel_size, op.strides, op.dilations)),
        per_axis(op.before, 0),
    ]


def channels_last(rank: int) -> tuple[tuple[int, ...], Arrange]:
    return strides.channels_last(rank), picture if rank <= 4 else pixels_last


def lower_depthwise(context: Context, task: Task, op: Conv) -> None:
    x, weight = task.inputs
    order, arrange = channels_last(x.rank)
    image = arranged_input(context, context.layout[x], order, arrange)
    outputs, group = sizes.static(weight.shape[:2])
    if outputs > op.groups * group:
        image = _repeated_channels(context, image, op.groups, outputs // op.groups)
    image = image._replace(shape=(*image.shape[:-1], outputs))
    filters = panels(
        context, context.layout[weight].permuted([*range(2, x.rank), 1, 0]), x.rank - 1, context.isa.lanes
    )["start"]
    output = destination(context, task, order, arrange)
    geometry = geometry_of(op, sizes.static(weight.shape[2:]))
    size = per_axis(task.output.shape[2:], 1)
    add_step(context, "weighted", image, size, geometry, filters, output, group)


def _shares(op_axes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """One over the number of cells that each output of a mean counts."""
    counts = np.ones(())
    for outputs, size, kernel_size, stride, dilation, before, low, high in op_axes:
        cells = np.arange(outputs)[:, None] * stride - before + np.arange(kernel_size) * dilation
        counts = np.multiply.outer(counts, np.maximum(((cells >= -low) & (cells < size + high)).sum(1), 1))
    return 1 / counts


def _mean_factor(context: Context, task: Task, op: Pool) -> View:
    space, counted = task.output.shape[2:], op.counted or ((0, 0),) * len(op.kernel_size)
    axes = zip(
        space,
        task.inputs[0].shape[2:],
        op.kernel_size,
        op.strides,
        op.dilations,
        op.before,
        counted,
        strict=True,
    )
    type_ = TensorType(FLOAT32, (1, 1, *space))
    buffer = Buffer("constant", 4 * type_.size)
    table = Table(_shares, (tuple((*axis[:-1], *axis[-1]) for axis in axes),), *type_)
    context.tables[buffer] = table, next(iter(task.origins), None)
    return dense_view(buffer, type_)


def _suits_channels(x: View, task: Task, op: Pool, lanes: int) -> bool:
    """Whether to pool whole windows at once, with vectors along the channels."""
    is_wide = (op.kernel_size[-1] if len(x.shape) <= 4 else math.prod(op.kernel_size)) > WIDEST_POOL
    is_long = len(x.shape) > 5 or max(op.kernel_size) > 4 * WIDEST_POOL
    is_thin = shifted.is_thin(x, lanes) and min(op.kernel_size) > max(op.strides)
    return not (is_wide or is_long or is_thin or shifted.is_planar(x, task.output.type))


def lower_pool(context: Context, task: Task, op: Pool) -> None:
    require_dtype(task.output.dtype)
    x, shape = context.layout[task.inputs[0]], task.output.shape
    kind: Literal["max", "sum"] = "max" if op.kind == "max" else "sum"
    epilogue, operands = task.epilogue, [context.layout[value] for value in task.operands]
    if op.kind == "mean":

        def scaled(total: Term, share: Term, *others: Term) -> Term:
            return task.epilogue.inline(total * share, *others)

        epilogue = Formula.trace(scaled, [FLOAT32, *epilogue.inputs])
        operands.insert(0, _mean_factor(context, task, op))

    def pool_rows(image: View, result: View) -> None:
        """Vectors run along x, and the channels stand in for it."""
        image, result = (view.permuted((0, 2, 1, 3)) for view in (image, result))
        geometry = [(op.kernel_size[0], 1), (op.strides[0], 1), (op.dilations[0], 1), (op.before[0], 0)]
        output = destination_of(context, result, identity(FLOAT32), [], range(4), lambda view: view)
        add_step(context, kind, image, result.shape[1:3], geometry, None, output, touches=[image, result])

    if not _suits_channels(x, task, op, context.isa.lanes):
        return shifted.lower_pool(context, task, op, epilogue, operands, pool_rows)
    order, arrange = channels_last(len(shape))
    result = context.layout.place(task.output, order, lambda view: fits(arrange, view))
    output = destination_of(context, result, epilogue, operands, order, arrange)
    image = arranged_input(context, x, order, arrange)
    add_step(context, kind, image, per_axis(shape[2:], 1), geometry_of(op, op.kernel_size), None, output)
