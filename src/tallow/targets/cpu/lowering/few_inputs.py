"""Convolutions with few input channels, which read the user's NCHW or NHWC as it is."""

from __future__ import annotations

import math

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ops.windows import Conv
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernels.bands import DIRECT, scratch_floats
from tallow.targets.cpu.kernels.few_inputs import FewInputs, FewInputsPlanar, pack_tiled_panels
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.epilogues import destination, with_dense_rows
from tallow.targets.cpu.lowering.images import pair, picture
from tallow.targets.cpu.lowering.matmul import best_block
from tallow.targets.cpu.lowering.panels import panels
from tallow.targets.cpu.lowering.splits import ceil_div, decide, job_count, round_up
from tallow.targets.cpu.lowering.winograd import MIN_INPUTS, WIDEST_WINDOW
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.steps import is_packable
from tallow.targets.shared.winograd import Tiling

BAND_BYTES = 24 << 10  # A staged band stays in L1.
MAX_STRIP_PIXELS = 512
MAX_REACH = 512  # Of a window or a stride. Beyond it a band would be mostly pixels that nobody reads.
MIN_TILED_OUTPUTS = 16  # Fewer channels don't repay the input's transform.
MAX_TILED_TOTALS = 16  # The stores of a larger block are too many to finish under the next one's sums.


def suits(task: Task, op: Conv) -> bool:
    _, depth, *kernel_size = sizes.static(task.inputs[1].shape)
    reaches = [size * dilation for size, dilation in zip(kernel_size, op.dilations, strict=True)] + list(
        op.strides
    )
    return op.groups == 1 and 0 < depth < MIN_INPUTS and len(kernel_size) <= 2 and max(reaches) <= MAX_REACH


def _tiling(context: Context, task: Task, op: Conv) -> Tiling:
    """Winograd's method along y, where it saves a fifth. A stride makes several shorter windows of one."""
    outputs, channels, *kernel_size = sizes.static(task.inputs[1].shape)
    (height, width), stride = pair(kernel_size, 1), pair(op.strides, 1)[0]
    is_allowed = context.winograd and is_packable(context.layout[task.inputs[1]]) and op.dilations[0] == 1
    size = ceil_div(height, stride)
    if not is_allowed or outputs < MIN_TILED_OUTPUTS or not 1 < size <= WIDEST_WINDOW:
        return DIRECT
    tiling = Tiling(6 if size < 4 else 8, size)
    cycles = tiling.points * (stride * channels * (width + 4 / outputs) + 2) / tiling.outputs
    fits_pooling = not task.pooled or tiling.outputs % 2 == 0
    return tiling if fits_pooling and cycles < 0.8 * height * width * channels else DIRECT


def _planar_block(isa: Isa, tiling: Tiling) -> tuple[int, int, int]:
    """Lines or points, channels, and vectors of pixels."""
    if isa.registers > 16 and isa.lanes > 4:
        return (1, 8, 3) if tiling == DIRECT else (2, 8, 1)
    return 1, 4, 3 if isa.lanes > 4 and tiling == DIRECT else 2


def _block(isa: Isa, tiling: Tiling, outputs: int, pooled: bool) -> tuple[int, int, int]:
    """Lines or points, pixels, and vectors of channels."""
    together = 2 if pooled or tiling != DIRECT else 1
    quantum = together * (1 + pooled)
    rows, vectors = best_block(
        [block for block in isa.packed_blocks if block[0] >= quantum], outputs, isa.lanes
    )
    if tiling != DIRECT:
        rows = min(rows, MAX_TILED_TOTALS // min(vectors, 2))
    return together, rows // quantum * quantum // together, vectors


def _split(
    images: int,
    height: int,
    width: int,
    shape: tuple[int, ...],
    geometry: tuple[int, ...],
    tiling: Tiling,
    threads: int,
) -> tuple[int, ...]:
    """Jobs, scratch bytes, a block's size, the blocks along y and x, the staged rows and their pitch."""
    planes, pixel, depth, pixel_cycles, lines, run = shape
    span_y, span_x, stride_y, stride_x = geometry
    if not images * height * width * pixel_cycles:
        return (0,) * 8
    wanted = ceil_div(job_count(images * height * width * pixel_cycles, threads), images)
    strips = max(ceil_div(width, MAX_STRIP_PIXELS), wanted // ceil_div(height, lines))
    columns = round_up(ceil_div(width, strips), run)
    pitch = round_up(((columns - 1) * stride_x + span_x) * pixel, 16)
    fitting = (
        ((BAND_BYTES // (4 * planes * pitch) - span_y) // stride_y + 1) // tiling.points * tiling.outputs
    )
    rows = round_up(min(max(fitting, 4), ceil_div(height, wanted)), lines)
    down, across = ceil_div(height, rows), ceil_div(width, columns)
    staged_rows = (rows // tiling.outputs * tiling.points - 1) * stride_y + span_y
    scratch = 4 * scratch_floats(depth, planes * staged_rows, pitch)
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
    tiling, steps, dilations = _tiling(context, task, op), pair(op.strides, 1), pair(op.dilations, 1)
    taps = pair(kernel_size, 1) if tiling == DIRECT else (steps[0], kernel_size[-1])
    depth = channels * math.prod(taps)
    summation = Summation.of(depth)
    kernel: FewInputs | FewInputsPlanar
    if planar:
        together, block_rows, vectors = _planar_block(isa, tiling)
        groups = [[0], range(2, rank - 1), [1], [rank - 1]]
        output = destination(context, task, range(rank), lambda view: strides.grouped(view, groups))
        block_rows = min(block_rows, max(outputs, 1))
        kernel = FewInputsPlanar(together, block_rows, vectors, tiling, output.epilogue, summation)
        panel, block_pixels = block_rows, vectors * isa.lanes
    else:
        together, block_rows, vectors = block = _block(isa, tiling, outputs, task.pooled)
        output = destination(context, task, strides.channels_last(rank), picture)
        kernel = FewInputs(*block, tiling, output.epilogue, summation, steps[1] * pixel, task.pooled)
        panel, block_pixels = vectors * isa.lanes, block_rows

    size: tuple[Dim, Dim] = pair(task.output.shape[2:], 1)
    size = size[0] * (1 + task.pooled), size[1] * (1 + task.pooled)
    cycles = (depth * tiling.points // tiling.outputs + 4) * ceil_div(outputs, isa.lanes)
    shape = channels // pixel, pixel, depth, cycles, kernel.lines, block_pixels
    geometry = (*((n - 1) * d + 1 for n, d in zip(taps, dilations, strict=True)), *steps)
    jobs, scratch, *split = decide(_split, 8, x.shape[0], *size, shape, geometry, tiling, context.threads)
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
    along_y, along_x = range(2, rank - 1), [rank - 1]
    matrix = strides.grouped(
        context.layout[weight],
        [[], along_y, along_x, [1], [0]] if pixel > 1 else [[1], along_y, along_x, [], [0]],
    )
    assert matrix is not None
    if tiling == DIRECT:
        packed = panels(context, matrix, 4, panel)["start"]
    else:
        packed = Packed(matrix, pack_tiled_panels, (tiling, steps[0], together, panel))
    arguments = {"band": band, "channels": outputs, "panels": packed, "output": output.arguments}
    algorithm = "few input channels" + f", winograd {tiling.outputs}x1" * (tiling != DIRECT)
    algorithm += ", planar" if planar else " + max pool" * task.pooled
    context.step(algorithm, kernel, arguments, jobs, scratch=scratch)
