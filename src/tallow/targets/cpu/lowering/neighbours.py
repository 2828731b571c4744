"""Lets a convolution's kernel absorb the upsampling before it and the pooling after it."""

from __future__ import annotations

from tallow.ir.graph import Node
from tallow.ir.types import FLOAT32
from tallow.ops.movement import Repeat
from tallow.ops.windows import Conv, Pool
from tallow.targets.cpu.kernels.operands import Epilogue
from tallow.targets.cpu.lowering import channelwise, few_inputs, winograd
from tallow.targets.cpu.lowering.context import Context, Task, core_of
from tallow.targets.cpu.lowering.convolution import has_few_outputs
from tallow.targets.cpu.lowering.images import is_by_channel


def absorb_neighbours(context: Context, tasks: list[Task]) -> list[Task]:
    absorbed: set[Node] = set()
    for task in tasks:
        op = core_of(task.node.op)
        if not isinstance(op, Conv) or task.output.dtype != FLOAT32 or has_few_outputs(context, task, op):
            continue
        if channelwise.suits_depthwise(task, op):
            continue
        is_winograd = (
            not winograd.obstacle(context, task, op) and winograd.Layer.of(context, task, op).always_wins
        )
        if is_winograd and (before := _upsampling_before(context, task, op)):
            task.inputs, task.upsampled = (before.inputs[0], task.inputs[1]), True
            task.origins = before.origins + task.origins
            absorbed.add(before)
        if (is_winograd or few_inputs.suits(task, op)) and (after := _pooling_after(context, task)):
            task.output, task.pooled = after.output, True
            task.origins += after.origins
            absorbed.add(after)
    return [task for task in tasks if task.node not in absorbed]


def _upsampling_before(context: Context, task: Task, op: Conv) -> Node | None:
    x = task.inputs[0]
    if x.node is None or x.node.op != Repeat((1, 1, 2, 2)) or op.before != (1, 1) or x in task.operands:
        return None
    return x.node if context.readers.sole(x) else None


def _pooling_after(context: Context, task: Task) -> Node | None:
    node = context.readers.sole(task.output)
    if node is None or not isinstance(pool := node.op, Pool):
        return None
    plain = (
        pool.kernel_size == pool.strides == (2, 2)
        and pool.dilations == (1, 1)
        and set(pool.before + pool.after) == {0}
    )
    # The epilogue runs before the maximum, at places that the kernel keeps no operand pointers for.
    by_channel = plain and is_by_channel(task)
    return node if pool.kind == "max" and by_channel and Epilogue(task.epilogue).is_light else None
