"""Views, joins and lookups."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir import sizes
from tallow.ir.graph import Op
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim
from tallow.ops.host import Table
from tallow.ops.linear import Resample
from tallow.ops.movement import Concat, Gather, Pad, Repeat
from tallow.passes import strides
from tallow.passes.layout import dense_view
from tallow.targets.cpu.kernels.lookup import RUN, Interpolate, Take
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, require_dtype
from tallow.targets.cpu.lowering.elementwise import copy, dense, is_plain_data
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.steps import Argument


def lower_table(context: Context, task: Task, op: Table) -> None:
    buffer = Buffer("constant", task.output.type.size * op.dtype.itemsize)
    context.schedule.tables[buffer] = op, next(iter(task.origins), None)
    context.layout[task.output] = dense_view(buffer, task.output.type)


def lower_view(context: Context, task: Task, op: Op) -> None:
    source = context.layout[task.inputs[0]]
    result = strides.viewed(op, source)
    if result is None:
        order = strides.order_after_reshape(source, task.output.shape)
        result = context.layout.place(
            task.output, order, lambda home: strides.reshaped(home, source.shape) is not None
        )
        unshaped = strides.reshaped(result, source.shape)
        assert unshaped is not None
        copy(context, source, unshaped)
    context.layout[task.output] = result


def lower_concat(context: Context, task: Task, op: Concat) -> None:
    parts = [context.layout[value] for value in task.inputs]
    whole = context.layout.place(task.output, strides.leading_order(parts))
    start: Dim = 0
    for value, part in zip(task.inputs, parts, strict=True):
        copy(context, part, strides.narrowed(whole, op.axis, start, value.shape[op.axis]))
        start = start + value.shape[op.axis]


def lower_pad(context: Context, task: Task, op: Pad) -> None:
    x, fill = (context.layout[value] for value in task.inputs)
    order = strides.memory_order(x)
    inside = context.layout.place(task.output, order)
    for axis in order:
        before, size, after = op.before[axis], task.inputs[0].shape[axis], op.after[axis]
        if (before, after) != (0, 0):
            copy(context, fill, strides.narrowed(inside, axis, 0, before))
            copy(context, fill, strides.narrowed(inside, axis, before + size, after))
            inside = strides.narrowed(inside, axis, before, size)
    copy(context, x, inside)


def lower_repeat(context: Context, task: Task, op: Repeat) -> None:
    x = context.layout[task.inputs[0]]
    result = context.layout.place(task.output, strides.memory_order(x))
    shape = [part for pair in zip(x.shape, op.factors, strict=True) for part in pair]
    reads = [part for stride in x.strides for part in (stride, 0)]
    writes = [
        part
        for step, factor in zip(result.strides, op.factors, strict=True)
        for part in (step * factor, step)
    ]
    copy(context, strides.with_axes(x, shape, reads), strides.with_axes(result, shape, writes))


def _around_axis(
    context: Context, task: Task, axis: int, count: Dim, cost: Dim
) -> tuple[View, View, Dim, Dim, list[Argument]]:
    """The input and the result, dense in one order; the elements inside `axis`; the jobs and their grid."""
    x, rank = context.layout[task.inputs[0]], task.output.rank
    order: Sequence[int] = strides.memory_order(x) if rank == len(x.shape) else range(len(x.shape))
    x, at = dense(context, x, order), order.index(axis)
    result_order = order if rank == len(x.shape) else range(rank)
    result = context.layout.place(
        task.output, result_order, lambda home: strides.is_dense(home, result_order)
    )
    outer, inner = (sizes.product(x.shape[a] for a in axes) for axes in (order[:at], order[at + 1 :]))
    if inner == 1:
        jobs, units = grid([outer, sizes.ceil_div(count, RUN)], cost * RUN, context.threads)
    else:
        jobs, units = grid([outer, count], cost * sizes.ceil_div(inner, context.isa.lanes), context.threads)
    return x, result, inner, jobs, units


def lower_gather(context: Context, task: Task, op: Gather) -> None:
    table, wanted = task.inputs
    if not is_plain_data(table.dtype):
        raise NoKernel(f"there is no kernel for {table.dtype}")
    indices, count = dense(context, context.layout[wanted], range(wanted.rank)), wanted.type.size
    x, result, inner, jobs, units = _around_axis(context, task, op.axis, count, 4)
    kernel = Take(x.dtype.itemsize, indices.dtype.itemsize, inner == 1)
    arguments = [x, indices, result, x.shape[op.axis], count, inner, *units]
    context.step("gather", kernel, arguments, jobs, touches=[indices, result, result])


def lower_resample(context: Context, task: Task, op: Resample) -> None:
    require_dtype(task.output.dtype)
    positions, weights = (dense(context, context.layout[value], (0, 1)) for value in task.inputs[1:])
    count, taps = weights.shape
    x, result, inner, jobs, units = _around_axis(context, task, op.axis, count, 3 * taps + 2)
    arguments = [x, positions, weights, result, x.shape[op.axis], count, taps, inner, *units]
    context.step("interpolate", Interpolate(inner == 1), arguments, jobs)
