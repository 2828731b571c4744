"""Views and joins, which need no kernel but a copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tallow.ir.graph import Op
from tallow.ir.memory import Buffer
from tallow.ir.sizes import Dim
from tallow.ops.host import Table
from tallow.ops.movement import Concat, Pad, Repeat
from tallow.ops.views import Expand, Reshape, Slice, Transpose
from tallow.targets.shared import strides
from tallow.targets.shared.layout import dense_view
from tallow.targets.shared.lowering import Lowering, Task, copy


def lower_table(context: Lowering, task: Task, op: Table) -> None:
    buffer = Buffer("constant", task.output.type.size * op.dtype.itemsize)
    context.tables[buffer] = op, next(iter(task.origins), None)
    context.layout[task.output] = dense_view(buffer, task.output.type)


def lower_view(context: Lowering, task: Task, op: Op) -> None:
    source = context.layout[task.inputs[0]]
    result = strides.viewed(op, source)
    if result is None:
        order = strides.order_after_reshape(source, task.output.shape)
        result = context.layout.place(
            task.output, order, lambda view: strides.reshaped(view, source.shape) is not None
        )
        unshaped = strides.reshaped(result, source.shape)
        assert unshaped is not None
        copy(context, source, unshaped)
    context.layout[task.output] = result


def lower_concat(context: Lowering, task: Task, op: Concat) -> None:
    parts = [context.layout[value] for value in task.inputs]
    whole = context.layout.place(task.output, strides.leading_order(parts))
    start: Dim = 0
    for value, part in zip(task.inputs, parts, strict=True):
        copy(context, part, strides.narrowed(whole, op.axis, start, value.shape[op.axis]))
        start = start + value.shape[op.axis]


def lower_pad(context: Lowering, task: Task, op: Pad) -> None:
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


def lower_repeat(context: Lowering, task: Task, op: Repeat) -> None:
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


MOVEMENT_RULES: dict[type[Op], Callable[[Lowering, Task, Any], None]] = {
    Table: lower_table,
    Reshape: lower_view,
    Transpose: lower_view,
    Slice: lower_view,
    Expand: lower_view,
    Concat: lower_concat,
    Pad: lower_pad,
    Repeat: lower_repeat,
}
