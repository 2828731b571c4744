"""Convolutions with few input channels, which read the user's NCHW or NHWC as it is."""

from __future__ import annotations

import math

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ops.windows import Conv
from tallow.targets.cpu.kernels.few_inputs import SPILL_FLOATS, FewInputs, FewInputsPlanar
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.epilogues import destination, with_dense_rows
from tallow.targets.cpu.lowering.images import pair, picture
from tallow.targets.cpu.lowering.matmul import best_block, panels
from tallow.targets.cpu.lowering.splits import ceil_div, decide, job_count, round_up
from tallow.targets.cpu.lowering.winograd import MIN_INPUTS
from tallow.targets.shared import strides

BAND_BYTES = 24 << 10  # A staged band stays in L1.
MAX_STRIP_PIXELS = 512
MAX_REACH = 512  # Of a window or a stride. Beyond it a band would be mostly pixels that nobody reads.


def suits(task: Task, op: Conv) -> bool:
    _, depth, *kernel_size = sizes.static(task.inputs[1].shape)
    reaches = [size * dilation for size, dilation in zip(kernel_size, op.dilations, strict=True)] + list(
        op.strides
    )
    return op.groups == 1 and 0 < depth < MIN_INPUTS and len(kernel_size) <= 2 and max(reaches) <= MAX_REACH


def _split(
    images: int, height: int, width: int, shape: tuple[int, ...], geometry: tuple[int, ...], threads: int
) -> tuple[int, ...]:
    """Jobs, scratch bytes, a block's size, the blocks along y and x, the staged rows and their pitch."""
    planes, pixel, depth, pixel_cycles, lines, run = shape
    span_y, span_x, stride_y, stride_x = geometry
    if not images * height * width * pixel_cycles:
        return (0,) * 8
    wanted = ceil_div(job_count(images * height * width * pixel_cycles, threads), images)
    strips = max(ceil_div(width, MAX_STRIP_PIXELS), wanted // height)
    columns = round_up(ceil_div(width, strips), run)
    pitch = round_up(((columns - 1) * stride_x + span_x) * pixel, 16)
    fitting = (BAND_BYTES // (4 * planes * pitch) - span_y) // stride_y + 1
    rows = round_up(min(max(fitting, 4), ceil_div(height, wanted)), lines)
    down, across, staged_rows = (
        ceil_div(height, rows),
        ceil_div(width, columns),
        (rows - 1) * stride_y + span_y,
    )
    scratch = 4 * (SPILL_FLOATS + 2 * depth + planes * staged_rows * pitch + 48)
    return images * down * across, scratch, rows, columns, down, across, staged_rows, pitch


def _planes(context: Context, image: View, planar: bool) -> View:
    """[batch, plane, y, x, floats of a pixel], dense along the last two axes."""
    rank = len(image.shape)
    y, x = range(2, rank - 1), [rank - 1]
    if not planar and (interleaved := strides.grouped(image, [[*x, 1]])) and strides.is_unit(interleaved, 0):
        groups = [[0], [], y, x, [1]]
    else:
        image = with_dense_rows(context, image)
        groups = [[0], [1], y, x, []]
    result = strides.grouped(image, groups)
    assert result is not None
    return result


def lower_few_inputs(context: Context, task: Task, op: Conv) -> None:
    (x, weight), isa, rank = task.inputs, context.isa, task.output.rank
    outputs, channels, *kernel_size = sizes.static(weight.shape)
    planar = task.output in context.readers.outputs and op.strides[-1] == 1 and not task.pooled
    source = _planes(context, context.layout[x], planar)
    pixel = channels if source.shape[-1] != 1 else 1
    spatial = range(2, rank)
    matrix = context.layout[weight].permuted([*spatial, 1, 0] if pixel > 1 else [1, *spatial, 0])
    summation = Summation.of(channels * math.prod(kernel_size))
    kernel: FewInputs | FewInputsPlanar
    if planar:
        block_rows, vectors = (8, 3) if isa.registers > 16 and isa.lanes > 4 else (4, 2 + (isa.lanes > 4))
        groups = [[0], range(2, rank - 1), [1], [rank - 1]]
        output = destination(context, task, range(rank), lambda view: strides.grouped(view, groups))
        kernel = FewInputsPlanar(min(block_rows, max(outputs, 1)), vectors, output.epilogue, summation)
        panel, lines, run = kernel.rows, 1, vectors * isa.lanes
    else:
        lines, quantum = (2, 4) if task.pooled else (1, 1)
        blocks = [(rows - rows % quantum, wide) for rows, wide in isa.packed_blocks if rows >= quantum]
        block_rows, vectors = best_block(blocks, outputs, isa.lanes)
        output = destination(context, task, strides.channels_last(rank), picture)
        kernel = FewInputs(
            block_rows, vectors, op.strides[-1] * pixel, output.epilogue, summation, task.pooled
        )
        panel, run = vectors * isa.lanes, block_rows // lines

    size: tuple[Dim, Dim] = pair(task.output.shape[2:], 1)
    size = size[0] * lines, size[1] * lines
    taps, steps, dilations = pair(kernel_size, 1), pair(op.strides, 1), pair(op.dilations, 1)
    depth = channels * taps[0] * taps[1]
    shape = channels // pixel, pixel, depth, (depth + 4) * ceil_div(outputs, isa.lanes), lines, run
    geometry = (*((n - 1) * d + 1 for n, d in zip(taps, dilations, strict=True)), *steps)
    jobs, scratch, *split = decide(_split, 8, x.shape[0], *size, shape, geometry, context.threads)
    rows, columns, down, across, staged_rows, pitch = split
    band = {
        "source": strided(source, 3),
        "planes": channels // pixel,
        "pixel": pixel,
        "input_size": source.shape[2:4],
        "output_size": size,
        "kernel_size": taps,
        "strides": steps,
        "dilations": dilations,
        "before": pair(op.before, 0),
        "block_size": (rows, columns),
        "blocks": (down, across),
        "staged_rows": staged_rows,
        "pitch": pitch,
    }
    packed = panels(context, matrix, rank - 1, panel)["start"]
    arguments = {"band": band, "channels": outputs, "panels": packed, "output": output.arguments}
    algorithm = "few input channels" + (", planar" if planar else " + max pool" if task.pooled else "")
    context.step(algorithm, kernel, arguments, jobs, scratch=scratch)
