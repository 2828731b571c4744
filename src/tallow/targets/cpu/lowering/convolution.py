"""Chooses the algorithm for a convolution, and lowers the direct ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.windows import Conv
from tallow.targets.cpu.kernels.bfloat import ToBfloat16
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.few_outputs import pack_filters
from tallow.targets.cpu.lowering import channelwise, few_inputs, few_outputs, shifted, winograd
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import arranged_input, destination
from tallow.targets.cpu.lowering.images import pixel_rows, pixels_last
from tallow.targets.cpu.lowering.matmul import float_product, gemm_arguments, uses_bfloat, variant
from tallow.targets.cpu.lowering.splits import ceil_div, grid, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed, Zeros
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.steps import is_packable


def has_few_outputs(context: Context, task: Task, op: Conv) -> bool:
    weight = task.inputs[1]
    outputs, depth = sizes.static(weight.shape[:2])
    fixed = weight.is_constant or weight.is_weight
    return (
        op.groups == 1
        and 0 < outputs <= few_outputs.FEW_OUTPUTS
        and outputs < context.isa.lanes <= depth
        and fixed
    )


def is_matmul(task: Task, op: Conv) -> bool:
    return set(task.inputs[1].shape[2:] + op.strides) == {1} and set(op.before + op.after) == {0}


def lower_conv(context: Context, task: Task, op: Conv) -> None:
    require_dtype(task.output.dtype)
    obstacle = winograd.obstacle(context, task, op)
    is_usual = task.inputs[1].shape[2:] == (3, 3) or winograd.could_apply(task, op)
    declined = [f"not Winograd: {obstacle}"] if obstacle and is_usual else []
    if shifted.suits_conv(context, task, op):
        shifted.lower_conv(context, task, op)
    elif channelwise.suits_depthwise(task, op) or channelwise.suits_small_groups(task, op, context.isa.lanes):
        channelwise.lower_depthwise(context, task, op)
    elif has_few_outputs(context, task, op):
        _lower_few_outputs(context, task, op)
    elif few_inputs.suits(task, op):
        few_inputs.lower_few_inputs(context, task, op)
    elif obstacle:
        _lower_direct(context, task, op, 1, declined)
    elif (direct := winograd.lower_winograd(context, task, op)) != 0:
        _lower_direct(context, task, op, direct, ["not Winograd: at this size the direct sum costs less"])


def channels_last_image(context: Context, x: Value) -> View:
    return arranged_input(context, context.layout[x], strides.channels_last(x.rank), pixels_last)


def _paired_image(context: Context, x: Value, depth: int, chosen: Dim) -> View:
    image, pitch = channels_last_image(context, x), round_up(ceil_div(depth, 2), LINE)
    result = temporary(TensorType(FLOAT32, (*image.shape[:-1], pitch)))
    jobs, units = grid(image.shape[:-1], 4 * pitch // LINE + 4, context.threads)
    arguments = {
        "channels": depth,
        "source": strided(image, -1),
        "result": strided(result, -1),
        "grid": units,
    }
    context.step(
        "round to bfloat16", ToBfloat16(x.rank - 1), arguments, jobs * chosen, touches=[image, result]
    )
    return result


def tap_table(task: Task, op: Conv, image: View) -> Arguments:
    x, weight = task.inputs[:2]
    return {
        "zeros": Zeros(4 * sizes.static(weight.shape)[1]),
        "image": strided(image, -1),
        "input_size": x.shape[2:],
        "output_size": task.output.shape[2:],
        "kernel_size": weight.shape[2:],
        "strides": op.strides,
        "dilations": op.dilations,
        "before": op.before,
    }


def split_channels(view: View, axis: int, groups: int) -> View:
    """Makes a first axis of the groups, if there are several."""
    if groups == 1:
        return view
    each = view.shape[axis] // groups
    inner = strides.narrowed(view, axis, 0, each)
    return strides.with_axes(view, (groups, *inner.shape), (view.strides[axis] * each, *inner.strides))


def _lower_direct(context: Context, task: Task, op: Conv, chosen: Dim, declined: Sequence[str]) -> None:
    """`chosen` is 1 for the sizes that this step is to run at, and else 0."""
    x, weight = task.inputs
    outputs, depth, *kernel_size = sizes.static(weight.shape)
    order, taps, columns = strides.channels_last(x.rank), math.prod(kernel_size), outputs // op.groups
    batch = [op.groups] if op.groups > 1 else []

    def arrange(view: View) -> View | None:
        rows = pixel_rows(view)
        return rows and split_channels(rows, 1, op.groups)

    matrix = context.layout[weight].permuted([*range(2, x.rank), 1, 0])
    matrix = split_channels(matrix, x.rank - 1, op.groups)
    plain, (is_bfloat16, not_bfloat16) = is_matmul(task, op), uses_bfloat(context, matrix)
    if is_bfloat16 and not plain and op.groups > 1:
        is_bfloat16, not_bfloat16 = False, ["not bfloat16: it has groups"]
    if plain:
        left = strided(arranged_input(context, context.layout[x], order, arrange), -1)
    elif is_bfloat16:
        left, depth = tap_table(task, op, _paired_image(context, x, depth, chosen)), ceil_div(depth, 2)
    else:
        left = tap_table(task, op, channels_last_image(context, x))
    output = destination(context, task, order, arrange)
    space = 0 if plain else len(kernel_size)
    kernel, packed = float_product(context, matrix, x.rank - 1, output.epilogue, space, is_bfloat16)
    rows = task.output.shape[0] * sizes.product(task.output.shape[2:])
    jobs, scratch, arguments = gemm_arguments(context, kernel, batch, rows, columns, depth, taps)
    arguments |= {"panels": packed, "left": left, "output": output.arguments}
    algorithm = ("1x1 matmul" if plain else "implicit GEMM") + variant(kernel)
    context.step(
        algorithm, kernel, arguments, jobs * chosen, scratch=scratch, declined=[*declined, *not_bfloat16]
    )


def _lower_few_outputs(context: Context, task: Task, op: Conv) -> None:
    weight, rank, isa = context.layout[task.inputs[1]], task.output.rank, context.isa
    assert is_packable(weight)
    outputs, depth, *kernel_size = sizes.static(weight.shape)
    image = channels_last_image(context, task.inputs[0])
    flat = strides.grouped(image, [[0], range(1, rank - 1), [rank - 1]]) if is_matmul(task, op) else None
    source, kernel_size = (strided(flat, -1), []) if flat else (tap_table(task, op, image), kernel_size)
    output = destination(
        context, task, range(rank), lambda view: strides.grouped(view, [[0], [1], range(2, rank)])
    )
    shape = task.output.shape[0], outputs, sizes.product(task.output.shape[2:])
    filters: Arguments = {"start": Packed(weight, pack_filters, (isa.lanes,)), "strides": [0]}
    few_outputs.add_step(context, "few output channels", shape, depth, kernel_size, filters, source, output)
