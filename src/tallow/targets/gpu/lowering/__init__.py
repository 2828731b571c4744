"""Turns an optimised graph into dispatches, and says which nodes it can't."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tallow.ir.formula import Formula
from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.memory import Buffer
from tallow.ir.sizes import is_static, product, static
from tallow.ir.types import FLOAT16, FLOAT32, INT64
from tallow.ops.attention import Attention
from tallow.ops.kv_cache import CachedAttention, WriteCache
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Concat, Gather
from tallow.ops.packed import PackedGather, PackedMatMul
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.ops.state import WriteRows
from tallow.ops.windows import Conv, Pool
from tallow.passes.order_writes import order_writes
from tallow.targets.gpu.codegen import formulas
from tallow.targets.gpu.codegen.types import STORED
from tallow.targets.gpu.lowering import elementwise, halves, packed, products, reductions, state, windows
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
    PackedMatMul: packed.lower_packed_matmul,
    PackedGather: packed.lower_packed_gather,
    CachedAttention: state.lower_cached_attention,
}
RULES: Rules = {
    **MOVEMENT_RULES,
    **_FLOAT32_RULES,
    Pointwise: elementwise.lower_pointwise,
    Gather: elementwise.lower_gather,
    Reduce: reductions.lower_reduce,
    ArgReduce: reductions.lower_arg_reduce,
    WriteRows: state.lower_write_rows,
    WriteCache: state.lower_write_cache,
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
    if isinstance(op, PackedMatMul | PackedGather):
        weights = node.inputs[isinstance(op, PackedMatMul)]
        depth = op.depth if isinstance(op, PackedGather) else node.inputs[0].shape[-1]
        is_fixed = (weights.is_constant or weights.is_weight) and is_static((*weights.shape, depth))
        if not is_fixed or weights.type.size == 0:
            return "its packed weights are empty, or change from call to call"
    for position, value in enumerate(node.inputs):
        size = _bound_bytes(op, position, value)
        if size > limits.binding_bytes:
            return f"its weights take {size:,} bytes uncut, and one binding holds {limits.binding_bytes:,}"
    return state.attention_obstacle(node.inputs, limits) if isinstance(op, CachedAttention) else None


def _bound_bytes(op: Op, position: int, value: Value) -> int:
    """Of a constant, or of the least piece that it can be cut into."""
    if not value.is_constant:
        return 0
    cuts = {(MatMul, 1): -1, (PackedMatMul, 1): 0, (PackedGather, 0): 0, (Gather, 0): getattr(op, "axis", 0)}
    shape, axis = value.shape, cuts.get((type(op), position))
    size = product(shape) if axis is None or not shape[axis] else product(shape) // shape[axis] * 4
    return static([size])[0] * STORED[value.dtype].itemsize


def _takes_dtype(op: Op, node: Node) -> bool:
    if type(op) in _FLOAT32_RULES:
        return node.output.dtype == FLOAT32
    if isinstance(op, Reduce):
        dtype = node.output.dtype
        needs_more_bits = (dtype == FLOAT16 and op.kind not in ("max", "min")) or op.kind == "mean"
        return dtype == FLOAT32 or not needs_more_bits
    return not isinstance(op, ArgReduce) or node.inputs[0].dtype != INT64


def lower(graph: Graph, profile: Profile, *, winograd: bool = True, precision: str = "f32") -> Schedule:
    """No node of `graph` may have an `obstacle`."""
    order_writes(graph)
    rounds = precision == "f16" and profile.limits.has_halves
    # Winograd's transforms would magnify the rounding, and its filters are four times as large.
    context, rounded = Context(graph, profile, winograd=winograd and not rounds), set[Buffer]()
    for task in windows.absorb_upsampling(context, [Task.of(node) for node in graph.nodes]):
        context.task, op = task, core_of(task.node.op)
        RULES[type(op)](context, task, op)
        if rounds:
            rounded.update(context.layout[value].buffer for value in halves.rounded_by(task, op))
    fill_outputs(context, graph)
    if profile.limits.has_halves:
        halves.store_in_halves(context.schedule, rounded)
    return context.schedule
