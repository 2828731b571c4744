"""Depthwise convolution and pooling of bytes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tallow.ir import sizes
from tallow.ir.formula import identity
from tallow.ops.quantized import INT8, UINT8, IntegerConv, IntegerPool
from tallow.ops.windows import Pool
from tallow.targets.cpu.kernels.dots import steps_per_word
from tallow.targets.cpu.kernels.integer_channelwise import IntegerChannelwise, pack_integer_filters
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.lowering import channelwise
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task
from tallow.targets.cpu.lowering.epilogues import arranged_input, destination
from tallow.targets.cpu.lowering.quantized import dot_for, lookup_for
from tallow.targets.cpu.steps import Packed


def suits_depthwise(task: Task, op: IntegerConv) -> bool:
    _, weight, _, *zeros = task.inputs
    return channelwise.suits_depthwise(task, op.plain) and all(x.is_constant for x in (weight, *zeros))


def _step(
    context: Context,
    task: Task,
    op: IntegerConv | Pool,
    kernel_size: Sequence[int],
    filters: Packed | None,
    **fields: Any,
) -> None:
    x, kind = task.inputs[0], op.kind if isinstance(op, Pool) else "weighted"
    assert kind != "mean"
    order, arrange = channelwise.channels_last(x.rank)
    image, output = (
        arranged_input(context, context.layout[x], order, arrange),
        destination(context, task, order, arrange),
    )
    geometry, channels = channelwise.geometry_of(op, kernel_size), task.output.shape[1]
    width, (lookup, table) = fields.get("width", context.isa.lanes), lookup_for(context, task.table)
    fields |= {"ragged": not isinstance(channels, int) or channels < width, "summation": Summation()}
    fields |= {"lines": math.prod(geometry[0][:-1]), "lookup": lookup}
    image = image._replace(shape=(*image.shape[:-1], channels))
    size = channelwise.per_axis(task.output.shape[2:], 1)
    if draft := channelwise.add_step(context, kind, image, size, geometry, filters, output):
        draft.kernel = IntegerChannelwise(**vars(draft.kernel) | fields)
        zero = None if kind == "max" else context.layout[task.inputs[1 + (kind == "weighted")]]
        draft.arguments |= {"zero": zero, "table": table}
        draft.arguments["slab_channels"] *= 4
        draft.work.algorithm = f"integer {draft.work.algorithm}" + (f" ({fields['dot']})" if filters else "")


def lower_depthwise(context: Context, task: Task, op: IntegerConv) -> None:
    _, weight, _, *zero = task.inputs
    dot, zeros = dot_for(context.isa, weight), tuple(zero[0].data.tolist()) if zero else ()
    if zeros:  # The differences take nine bits.
        dot = "pmaddwd" if context.isa.name.startswith("avx") else "portable"
    filters = Packed(
        context.layout[weight], pack_integer_filters, (zeros, steps_per_word(dot), context.isa.lanes)
    )
    _step(context, task, op, sizes.static(weight.shape[2:]), filters, dot=dot)


def lower_pool(context: Context, task: Task, op: Pool) -> None:
    """Of any dtype."""
    dtype, channels = task.inputs[0].dtype, task.output.shape[1]
    if dtype not in (UINT8, INT8) or not (op.kind == "max" or isinstance(op, IntegerPool)):
        return channelwise.lower_pool(context, task, op)
    if len(op.kernel_size) > 3 or op.kernel_size[-1] > channelwise.WIDEST_FILTER:
        raise NoKernel(f"there is no kernel for so large a window of {dtype}")
    if op.kind != "max":
        return _step(context, task, op, op.kernel_size, None)
    width = 4 * context.isa.lanes
    while isinstance(channels, int) and width > max(channels, context.isa.lanes):
        width //= 2
    _step(context, dataclasses.replace(task, epilogue=identity(dtype)), op, op.kernel_size, None, width=width)
