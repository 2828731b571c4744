"""Integer matrix products, and the convolutions that run as such."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import INT32, TensorType, replaced
from tallow.ops.builder import constant
from tallow.ops.quantized import INT8, UINT8, IntegerConv, IntegerMatMul
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernels import dots
from tallow.targets.cpu.kernels.dots import Dot, steps_per_word
from tallow.targets.cpu.kernels.integer_gemm import IntegerGemm, own_scratch_bytes
from tallow.targets.cpu.kernels.integer_packing import (
    PackIntegerPanels,
    PackIntegerRows,
    PackPatches,
    pack_integer_panels,
    panel_lines,
)
from tallow.targets.cpu.kernels.saturation import pack_unsaturated_panels, split_off
from tallow.targets.cpu.lowering import integer_channelwise
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.convolution import channels_last_image, is_matmul, split_channels, tap_table
from tallow.targets.cpu.lowering.epilogues import Destination, arranged_input, destination, with_dense_rows
from tallow.targets.cpu.lowering.images import pair, picture, pixel_rows
from tallow.targets.cpu.lowering.matmul import ProductAxes, best_block, gemm_arguments
from tallow.targets.cpu.lowering.quantized import lookup_for
from tallow.targets.cpu.lowering.splits import ceil_div, grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view, dense_view, temporary
from tallow.targets.shared.lowering import copy
from tallow.targets.shared.steps import is_packable

MAX_PATCH_CHANNELS, MAX_PATCH_RUN = 15, 256
# Of four steps of depth on Zen 4: widened to 16 bits, as bytes by the words in a sum, and as excess.
_WIDENED_COST, _BYTES_COSTS, _EXCESS_COST = 1.45, {1: 1.0, 2: 0.9}, 1.15
_SAMPLED_PANELS = 2


class _Right(NamedTuple):
    """The weights, as [*batch, *taps, *depth, columns], and their zero points as [*batch, columns]."""

    matrix: View
    batch_axes: int
    tap_axes: int
    zeros: View | None

    @property
    def taps(self) -> int:
        return math.prod(sizes.static(self.matrix.shape[self.batch_axes :][: self.tap_axes]))

    @property
    def depth(self) -> Dim:
        return sizes.product(self.matrix.shape[self.batch_axes + self.tap_axes : -1])

    def packed_shape(self, steps: int, width: int) -> Shape:
        words = self.taps * sizes.ceil_div(self.depth, steps)
        return (
            *self.matrix.shape[: self.batch_axes],
            sizes.ceil_div(self.matrix.shape[-1], width),
            words + 1,
            width,
        )


class _Arithmetic(NamedTuple):
    dot: Dot
    words_per_sum: int = 1
    has_excess: bool = False


def _arithmetic(isa: Isa, right: _Right) -> _Arithmetic:
    """Without VNNI, x86 multiplies bytes if a sample of the weights has little enough excess."""
    dot, value = dots.best_dot(isa), right.matrix.buffer.value
    if (
        dot != "pmaddwd"
        or not (value and value.is_constant and is_packable(right.matrix))
        or 0 in right.matrix.shape
    ):
        return _Arithmetic(dot)
    matrix, width = right.matrix.read_from(np.ascontiguousarray(value.data)), 2 * isa.lanes
    sample = matrix[(0,) * right.batch_axes][..., :: ceil_div(matrix.shape[-1], _SAMPLED_PANELS * width)]
    costs = {_Arithmetic(dot): _WIDENED_COST}
    for words, cost in _BYTES_COSTS.items():
        each = list(panel_lines(sample, 0, right.tap_axes, 4, width))
        excess = sum(len(split_off(lines, words)) for lines in each) / sum(
            lines[0].size // 4 for lines in each
        )
        costs[_Arithmetic("pmaddubsw", words, True)] = cost + _EXCESS_COST * excess
    return min(costs, key=costs.__getitem__)


def _as_one_matrix(context: Context, right: _Right, steps: int) -> View:
    """[*batch, depth, columns], in which each tap starts a new word."""
    matrix, depth_axis = right.matrix, right.batch_axes + right.tap_axes
    if len(matrix.shape) == right.batch_axes + 2:
        return with_dense_rows(context, matrix)
    pitch, columns = sizes.ceil_div(right.depth, steps) * steps, matrix.shape[-1]
    padded = temporary(TensorType(INT8, (*matrix.shape[:depth_axis], pitch, columns)))
    copy(context, constant_view(constant(np.zeros((1,) * (depth_axis + 2), INT8))), padded)
    inside = strides.reshaped(strides.narrowed(padded, depth_axis, 0, right.depth), matrix.shape)
    assert inside is not None
    copy(context, matrix, inside)
    return dense_view(
        padded.buffer, TensorType(INT8, (*matrix.shape[: right.batch_axes], right.taps * pitch, columns))
    )


def _panels(context: Context, right: _Right, arithmetic: _Arithmetic, vectors: int) -> Arguments:
    batch, columns, lanes = right.matrix.shape[: right.batch_axes], right.matrix.shape[-1], context.isa.lanes
    steps, width = steps_per_word(arithmetic.dot), vectors * lanes
    packed = temporary(TensorType(INT32, right.packed_shape(steps, width)))
    if is_packable(right.matrix):
        pack, grouping = (
            (pack_unsaturated_panels, arithmetic.words_per_sum)
            if arithmetic.has_excess
            else (pack_integer_panels, steps)
        )
        start = Packed(right.matrix, pack, (right.batch_axes, right.tap_axes, grouping, width))
        return {"start": start, "strides": packed.strides[:-3]}
    matrix = _as_one_matrix(context, right, steps)
    jobs, units = grid([*batch, sizes.ceil_div(columns, lanes)], 4 * matrix.shape[-2] + 10, context.threads)
    arguments = {"depth": matrix.shape[-2], "columns": columns, "grid": units}
    arguments |= {"matrix": strided(matrix, -1), "panels": strided(packed, -2)}
    kernel = PackIntegerPanels(steps, vectors, len(batch))
    context.step("pack integer panels", kernel, arguments, jobs, touches=[matrix, packed])
    return strided(packed, -3)


def integer_panels(context: Context, matrix: View, dot: Dot, vectors: int) -> Arguments:
    """Of [*batch, depth, columns]."""
    return _panels(context, _Right(matrix, len(matrix.shape) - 2, 0, None), _Arithmetic(dot), vectors)


def _in_words(context: Context, rows: View, dot: Dot) -> View:
    """Rows of bytes as rows of whole words, still seen as bytes."""
    (*outer, depth), steps = rows.shape, steps_per_word(dot)
    if steps == 4 and depth % 4 == 0:
        return rows
    type_ = TensorType(UINT8, (*outer, 4 * sizes.ceil_div(depth, steps)))
    key = rows, (-steps,)  # No order of axes is negative.
    if key not in context.rearrangements:
        packed = context.rearrangements[key] = temporary(type_)
        jobs, units = grid(outer, depth // 8 + 10, context.threads)
        arguments = {
            "depth": depth,
            "matrix": strided(rows, -1),
            "packed": strided(packed, -1),
            "grid": units,
        }
        kernel = PackIntegerRows(steps, len(outer))
        context.step("pack integer rows", kernel, arguments, jobs, touches=[rows, packed])
    return context.rearrangements[key]


def integer_block(isa: Isa, dot: Dot, columns: Dim, words_per_sum: int = 1) -> tuple[int, int]:
    blocks = isa.blocks
    if dot not in ("vnni", "sdot"):  # Products need registers of their own before they are added.
        room = [(rows, (isa.registers - 4) // wide - words_per_sum, wide) for rows, wide in blocks]
        blocks = tuple((min(rows, most), wide) for rows, most, wide in room if most >= 3)
    return best_block(blocks, columns, isa.lanes)


def _step(
    context: Context,
    task: Task,
    algorithm: str,
    arithmetic: _Arithmetic,
    left: Arguments,
    right: _Right,
    shape: Sequence[Dim],
    output: Destination,
) -> None:
    """`shape` is the result's: [*batch, rows, columns]."""
    (*batch, rows, columns), dot = shape, arithmetic.dot
    block_rows, vectors = integer_block(context.isa, dot, columns, arithmetic.words_per_sum)
    words, width = sizes.ceil_div(right.depth, steps_per_word(dot)), vectors * context.isa.lanes
    panels, (lookup, table) = _panels(context, right, arithmetic, vectors), lookup_for(context, task.table)
    kernel = IntegerGemm(
        *(block_rows, vectors, output.epilogue, len(batch), right.tap_axes),
        **arithmetic._asdict(),
        is_ragged=columns % width != 0,
        has_zero_points=right.zeros is not None,
        lookup=lookup,
    )
    jobs, scratch, arguments = gemm_arguments(context, kernel, batch, rows, columns, words, right.taps)
    arguments |= {"panels": panels, "left": left, "output": output.arguments, "steps": right.depth}
    arguments |= {"left_zero": context.layout[task.inputs[2]], "table": table}
    arguments["excess"] = sizes.product(right.packed_shape(4, width)) if arithmetic.has_excess else None
    arguments["right_zero"] = right.zeros and strided(right.zeros, len(batch))
    context.step(f"{algorithm} ({dot})", kernel, arguments, jobs, scratch=scratch + own_scratch_bytes(words))


def lower_integer_matmul(context: Context, task: Task, op: IntegerMatMul) -> None:
    shape, rank = task.output.shape, task.output.rank
    a, b, _, *b_zero = (context.layout[value] for value in task.inputs)
    a = strides.broadcast(a, (*shape[:-1], a.shape[-1]))
    axes, zeros = ProductAxes.of(context, task, a, b), None
    left, matrix = arranged_input(context, a, range(rank), axes.as_left), axes.as_right(b)
    assert matrix is not None
    for zero in b_zero:
        columns = strides.broadcast(zero, replaced(zero.shape, rank - 1, shape[-1]))
        zeros = arranged_input(context, columns, range(rank), axes.as_right)
    arithmetic = _arithmetic(context.isa, right := _Right(matrix, len(axes.batch), 0, zeros))
    words = strided(_in_words(context, left, arithmetic.dot), -1)
    output = destination(context, task, range(rank), axes.as_left)
    _step(context, task, "integer matmul", arithmetic, words, right, (*left.shape[:-1], shape[-1]), output)


def _suits_patches(task: Task, op: IntegerConv) -> bool:
    """With few channels a tap would fill few words, or only part of one."""
    _, depth, *kernel_size = sizes.static(task.inputs[1].shape)
    is_thin = 0 < depth <= MAX_PATCH_CHANNELS and depth * kernel_size[-1] <= MAX_PATCH_RUN
    return is_thin and op.groups == op.dilations[-1] == 1 and len(kernel_size) <= 2


def _patches(context: Context, task: Task, op: IntegerConv, dot: Dot) -> View:
    """[all pixels, the bytes of a window]."""
    image, zero = picture(context.layout[task.inputs[0]]), context.layout[task.inputs[2]]
    assert image is not None
    (images, height, width, channels), size = image.shape, pair(task.output.shape[2:], 1)
    (above, before), (below, after) = pair(op.before, 0), pair(op.after, 0)
    lines, taps = pair(sizes.static(task.inputs[1].shape[2:]), 1)
    kernel = PackPatches(steps_per_word(dot), lines, taps * sizes.static(task.inputs[1].shape)[1])
    type_ = TensorType(UINT8, (images, above + height + below, before + width + after, channels))
    whole = temporary(TensorType(UINT8, (type_.size + kernel.count,)))
    padded = dense_view(whole.buffer, type_)
    copy(context, strides.with_axes(zero, [1], [0]), whole)
    copy(context, image, strides.narrowed(strides.narrowed(padded, 1, above, height), 2, before, width))
    (down, across), (by_image, by_line, by_pixel, _) = pair(op.strides, 1), padded.strides
    steps = [by_image, by_line * down, by_pixel * across, by_line * pair(op.dilations, 1)[0]]
    rows = temporary(TensorType(UINT8, (images, *size, kernel.row_bytes)))
    jobs, units = grid([images, size[0]], size[1] * (kernel.row_bytes // 8 + 4), context.threads)
    arguments = {"width": size[1], "windows": {"start": padded, "strides": steps}, "rows": strided(rows, 2)}
    context.step("pack patches", kernel, arguments | {"grid": units}, jobs, touches=[padded, rows])
    return dense_view(rows.buffer, TensorType(UINT8, (images * size[0] * size[1], kernel.row_bytes)))


def _image_in_words(context: Context, x: Value, groups: int, dot: Dot) -> View:
    """[batch, *space, channels], where each group starts a new word."""
    image = channels_last_image(context, x)
    *outer, channels = image.shape
    by_group = strides.with_axes(
        image, (*outer, groups, channels // groups), (*image.strides[:-1], channels // groups, 1)
    )
    words = _in_words(context, by_group, dot)
    return strides.with_axes(words, (*outer, groups * words.shape[-1]), (*words.strides[:-2], 1))


def lower_integer_conv(context: Context, task: Task, op: IntegerConv) -> None:
    if integer_channelwise.suits_depthwise(task, op):
        return integer_channelwise.lower_depthwise(context, task, op)
    x, weight, _, *weight_zero = task.inputs
    order, batch = strides.channels_last(x.rank), [op.groups] * (op.groups > 1)

    def arrange(view: View) -> View | None:
        rows = pixel_rows(view)
        return rows and split_channels(rows, 1, op.groups)

    has_taps = not is_matmul(task, op.plain) and not _suits_patches(task, op)
    matrix = split_channels(context.layout[weight].permuted([*range(2, x.rank), 1, 0]), x.rank - 1, op.groups)
    zeros = [split_channels(with_dense_rows(context, context.layout[z]), 0, op.groups) for z in weight_zero]
    right = _Right(matrix, len(batch), (x.rank - 2) * has_taps, next(iter(zeros), None))
    arithmetic = _arithmetic(context.isa, right)
    if has_taps:
        algorithm = "integer implicit GEMM"
        left = tap_table(task, op.plain, _image_in_words(context, x, op.groups, arithmetic.dot))
    elif is_matmul(task, op.plain):
        rows = _in_words(context, arranged_input(context, context.layout[x], order, arrange), arithmetic.dot)
        algorithm, left = "integer 1x1 matmul", strided(rows, -1)
    else:
        algorithm, left = (
            "integer matmul of patches",
            strided(_patches(context, task, op, arithmetic.dot), -1),
        )
    shape = *batch, task.output.shape[0] * sizes.product(task.output.shape[2:]), matrix.shape[-1]
    _step(
        context, task, algorithm, arithmetic, left, right, shape, destination(context, task, order, arrange)
    )
