"""Turns an optimised graph into steps: chooses layouts, kernels, and how work is split into jobs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tallow.ir.graph import Graph, Node, Op
from tallow.ops.attention import Attention
from tallow.ops.host import Table
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Concat, Gather, Pad, Repeat
from tallow.ops.pointwise import Pointwise
from tallow.ops.quantized import DynamicQuantize, IntegerMatMul
from tallow.ops.recurrent import Recurrence
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.ops.scans import Accumulate, Scatter
from tallow.ops.views import Expand, Reshape, Slice, Transpose
from tallow.ops.windows import Conv, Pool
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.lowering import channelwise, convolution, elementwise, matmul, movement, reductions
from tallow.targets.cpu.lowering.attention import lower_attention
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, core_of
from tallow.targets.cpu.lowering.neighbours import absorb_neighbours
from tallow.targets.cpu.lowering.quantized import lower_dynamic_quantize, lower_integer_matmul
from tallow.targets.cpu.lowering.recurrent import lower_recurrence
from tallow.targets.cpu.lowering.scans import lower_accumulate, lower_scatter
from tallow.targets.cpu.steps import Schedule

RULES: dict[type[Op], Callable[[Context, Task, Any], None]] = {
    Table: movement.lower_table,
    Reshape: movement.lower_view,
    Transpose: movement.lower_view,
    Slice: movement.lower_view,
    Expand: movement.lower_view,
    Concat: movement.lower_concat,
    Pad: movement.lower_pad,
    Repeat: movement.lower_repeat,
    Gather: movement.lower_gather,
    Resample: movement.lower_resample,
    Pointwise: elementwise.lower_pointwise,
    MatMul: matmul.lower_matmul,
    Conv: convolution.lower_conv,
    Pool: channelwise.lower_pool,
    Reduce: reductions.lower_reduce,
    ArgReduce: reductions.lower_arg_reduce,
    Softmax: reductions.lower_softmax,
    Normalize: reductions.lower_normalize,
    Accumulate: lower_accumulate,
    Scatter: lower_scatter,
    Attention: lower_attention,
    Recurrence: lower_recurrence,
    IntegerMatMul: lower_integer_matmul,
    DynamicQuantize: lower_dynamic_quantize,
}


def lower(graph: Graph, isa: Isa, *, threads: int, winograd: bool = True, precision: str = "f32") -> Schedule:
    context = Context(graph, isa, threads, winograd, precision)
    for task in absorb_neighbours(context, [Task.of(node) for node in graph.nodes]):
        context.task = task
        _lower_task(context, task, task.node)
    for value, output in zip(graph.outputs, context.layout.outputs, strict=True):
        context.task = Task.of(value.node) if value.node else None
        elementwise.copy(context, context.layout[value], output)
    return context.schedule


def _lower_task(context: Context, task: Task, node: Node) -> None:
    op = core_of(node.op)
    try:
        if type(op) not in RULES:
            raise NoKernel(f"{op.name} has no kernel")
        RULES[type(op)](context, task, op)
    except NoKernel as reason:
        outputs = [context.layout.place(value, range(value.rank)) for value in node.outputs]
        context.host_step(node.op, [context.layout[value] for value in node.inputs], outputs, str(reason))
