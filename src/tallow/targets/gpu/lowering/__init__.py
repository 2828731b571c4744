"""Turns an optimised graph into dispatches, and says which nodes it can't."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tallow.ir.formula import Formula
from tallow.ir.graph import Graph, Node, Op
from tallow.ir.sizes import static
from tallow.ir.types import FLOAT16, FLOAT32, INT64
from tallow.ops.attention import Attention
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Concat, Gather
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.ops.windows import Conv, Pool
from tallow.targets.gpu.codegen import formulas
from tallow.targets.gpu.codegen.types import STORED
from tallow.targets.gpu.lowering import elementwise, products, reductions, windows
from tallow.targets.gpu.lowering.context import Context, Schedule
from tallow.targets.gpu.profiles import Limits, Profile
from tallow.targets.shared.lowering import Task, core_of, fill_outputs
from tallow.targets.shared.movement import MOVEMENT_RULES

Rules = dict[type[Op], Callable[[Context, Task, Any], None]]

_FLOAT32_RULES: Rules = {
    MatMul: products.lower_matmul,
    Attention: products.lower_attention,
    Conv: windows.lower_conv,
    Pool: windows.lower_pool,
    Resample: elementwise.lower_resample,
    Softmax: reductions.lower_softmax,
    Normalize: reductions.lower_normalize,
}
RULES: Rules = {
    **MOVEMENT_RULES,
    **_FLOAT32_RULES,
    Pointwise: elementwise.lower_pointwise,
    Gather: elementwise.lower_gather,
    Reduce: reductions.lower_reduce,
    ArgReduce: reductions.lower_arg_reduce,
}
_OWN_BUFFERS = 2  # The result, and a record of faults or one more temporary.


def obstacle(node: Node, limits: Limits) -> str | None:
    """Why the GPU can't run a node, if it can't."""
    op, values = core_of(node.op), (*node.inputs, *node.outputs)
    if type(op) not in RULES:
        return f"{op.name} has no shader"
    if odd := [value.dtype for value in values if value.dtype not in STORED]:
        return f"shaders have no {odd[0]}"
    if not _takes_dtype(op, node):
        return f"{op.name} has no shader for {node.inputs[0].dtype}"
    for part in (*vars(node.op).values(), *vars(op).values()):
        if isinstance(part, Formula) and (missing := formulas.missing(part)):
            return f"shaders have no {missing}"
    if not isinstance(op, Concat) and len(set(node.inputs)) + _OWN_BUFFERS > limits.buffers:
        return f"it has {len(set(node.inputs))} inputs, and a shader may bind {limits.buffers} buffers in all"
    for value in node.inputs:
        size = static([value.type.size])[0] * STORED[value.dtype].itemsize if value.is_constant else 0
        if size > limits.binding_bytes:
            return f"its weights take {size:,} bytes, and one binding holds {limits.binding_bytes:,}"
    return None


def _takes_dtype(op: Op, node: Node) -> bool:
    if type(op) in _FLOAT32_RULES:
        return node.output.dtype == FLOAT32
    if isinstance(op, Reduce):
        dtype = node.output.dtype
        needs_more_bits = (dtype == FLOAT16 and op.kind not in ("max", "min")) or op.kind == "mean"
        return dtype == FLOAT32 or not needs_more_bits
    return not isinstance(op, ArgReduce) or node.inputs[0].dtype != INT64


def lower(graph: Graph, profile: Profile, *, winograd: bool = True) -> Schedule:
    """No node of `graph` may have an `obstacle`."""
    context = Context(graph, profile, winograd=winograd)
    for task in windows.absorb_upsampling(context, [Task.of(node) for node in graph.nodes]):
        context.task, op = task, core_of(task.node.op)
        RULES[type(op)](context, task, op)
    fill_outputs(context, graph)
    return context.schedule
