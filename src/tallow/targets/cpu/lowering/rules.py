"""Turns an optimised graph into steps: chooses layouts, kernels, and how work is split into jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.memory import Buffer, View
from tallow.ir.types import TensorType
from tallow.ops.attention import Attention
from tallow.ops.compose.indexing import GatherElements
from tallow.ops.control import If, Loop
from tallow.ops.coupling import CouplePairs
from tallow.ops.kv_cache import CachedAttention, KeepSlots, WriteCache
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Gather
from tallow.ops.overlap_add import OverlapAdd
from tallow.ops.packed import PackedGather, PackedMatMul
from tallow.ops.pairwise import Pairwise
from tallow.ops.pointwise import Fused, Pointwise
from tallow.ops.quantized import DynamicQuantize, IntegerConv, IntegerMatMul, IntegerMean, IntegerPool, LookUp
from tallow.ops.recurrent import QuantizedRecurrence, Recurrence
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.ops.regions import RoiAlign
from tallow.ops.rotary import Rotate
from tallow.ops.scans import Accumulate, Scatter
from tallow.ops.selection import CountTrue, NonMaxSuppression, NonZero, TopK
from tallow.ops.state import WriteRows
from tallow.ops.trees import TreeEnsemble
from tallow.ops.windows import Conv, Pool
from tallow.passes.order_writes import order_writes
from tallow.passes.rewriting import rewrite
from tallow.targets.cpu.codegen.formulas import can_render
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.lowering import (
    control,
    convolution,
    elementwise,
    matmul,
    movement,
    reductions,
    selection,
)
from tallow.targets.cpu.lowering.attention import lower_attention
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, core_of
from tallow.targets.cpu.lowering.dense_blocks import share_transforms
from tallow.targets.cpu.lowering.integer_channelwise import lower_pool
from tallow.targets.cpu.lowering.integer_products import lower_integer_conv, lower_integer_matmul
from tallow.targets.cpu.lowering.kv_cache import lower_cached_attention, lower_keep_slots, lower_write_cache
from tallow.targets.cpu.lowering.neighbours import absorb_neighbours
from tallow.targets.cpu.lowering.packed import lower_packed_gather, lower_packed_matmul
from tallow.targets.cpu.lowering.pairwise import lower_coupling, lower_pairwise
from tallow.targets.cpu.lowering.quantized import absorb_tables, lower_dynamic_quantize, lower_look_up
from tallow.targets.cpu.lowering.recurrent import lower_recurrence
from tallow.targets.cpu.lowering.rotary import lower_rotate
from tallow.targets.cpu.lowering.scans import lower_accumulate, lower_overlap_add, lower_scatter
from tallow.targets.cpu.lowering.separable import find_chains, join
from tallow.targets.cpu.lowering.state import lower_write_rows
from tallow.targets.cpu.lowering.trees import lower_tree_ensemble
from tallow.targets.cpu.steps import Schedule
from tallow.targets.shared.layout import Layout
from tallow.targets.shared.lowering import fill_outputs
from tallow.targets.shared.movement import MOVEMENT_RULES

RULES: dict[type[Op], Callable[[Context, Task, Any], None]] = {
    **MOVEMENT_RULES,
    Gather: movement.lower_gather,
    GatherElements: movement.lower_gather_elements,
    Resample: movement.lower_resample,
    Pointwise: elementwise.lower_pointwise,
    MatMul: matmul.lower_matmul,
    Conv: convolution.lower_conv,
    Pool: lower_pool,
    Reduce: reductions.lower_reduce,
    ArgReduce: reductions.lower_arg_reduce,
    Softmax: reductions.lower_softmax,
    Normalize: reductions.lower_normalize,
    Accumulate: lower_accumulate,
    Scatter: lower_scatter,
    OverlapAdd: lower_overlap_add,
    WriteRows: lower_write_rows,
    KeepSlots: lower_keep_slots,
    Rotate: lower_rotate,
    WriteCache: lower_write_cache,
    CachedAttention: lower_cached_attention,
    Attention: lower_attention,
    Recurrence: lower_recurrence,
    QuantizedRecurrence: lower_recurrence,
    IntegerMatMul: lower_integer_matmul,
    IntegerConv: lower_integer_conv,
    IntegerPool: lower_pool,
    IntegerMean: reductions.lower_integer_mean,
    LookUp: lower_look_up,
    DynamicQuantize: lower_dynamic_quantize,
    PackedMatMul: lower_packed_matmul,
    PackedGather: lower_packed_gather,
    TreeEnsemble: lower_tree_ensemble,
    Pairwise: lower_pairwise,
    CouplePairs: lower_coupling,
    TopK: selection.lower_top_k,
    CountTrue: selection.lower_count_true,
    NonZero: selection.lower_non_zero,
    NonMaxSuppression: selection.lower_suppression,
    RoiAlign: selection.lower_roi_align,
    Loop: control.lower_loop,
    If: control.lower_if,
}


class _ContextWithCopies(Context):
    def add_copy(self, source: View, result: View) -> None:
        elementwise.add_copy(self, source, result)

    def lower_body(
        self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View], unchanging: Iterable[Buffer] = ()
    ) -> Context:
        _prepare(graph, self.isa)
        layout = Layout(graph, inputs, outputs)
        inner = _ContextWithCopies(graph, self.isa, self.threads, self.winograd, self.precision, layout)
        inner.tables, inner.unchanging = self.tables, dict.fromkeys(unchanging, self)
        _lower_graph(inner, graph)
        return inner


def lower(graph: Graph, isa: Isa, *, threads: int, winograd: bool = True, precision: str = "f32") -> Schedule:
    _prepare(graph, isa)
    context = _ContextWithCopies(graph, isa, threads, winograd, precision)
    _lower_graph(context, graph)
    return context.finish()


def _prepare(graph: Graph, isa: Isa) -> None:
    graph.nodes = [part for node in graph.nodes for part in _renderable_parts(node, isa)]
    order_writes(graph)


def _lower_graph(context: Context, graph: Graph) -> None:
    tasks = absorb_tables(context, absorb_neighbours(context, [Task.of(node) for node in graph.nodes]))
    chains, lowered = find_chains(context, tasks), {}
    for task in tasks:
        context.task, first = task, len(context.steps)
        _lower_task(context, task, task.node)
        lowered[task.node] = context.steps[first:]
        if task.node in chains:
            join(context, chains[task.node], lowered)
    share_transforms(context)
    fill_outputs(context, graph)


def _renderable_parts(node: Node, isa: Isa) -> list[Node]:
    """An epilogue that passes through a dtype with no kernel, such as float8, becomes a step of its own."""
    op = node.op
    if not isinstance(op, Fused) or can_render(op.epilogue, isa):
        return [node]
    result = Value(TensorType(op.epilogue.inputs[0], node.output.shape))
    core = Node(op.core, node.inputs[: op.arity], [result], node.origins)
    rewrite(node, Pointwise(op.epilogue), [result, *node.inputs[op.arity :]])
    return [core, node]


def _lower_task(context: Context, task: Task, node: Node) -> None:
    op = core_of(node.op)
    try:
        if type(op) not in RULES:
            raise NoKernel(f"{op.name} has no kernel")
        RULES[type(op)](context, task, op)
    except NoKernel as reason:
        if node in context.writes:
            context.layout.overwrite(node.inputs[0], node.output)
        outputs = [context.layout.place(value, range(value.rank)) for value in node.outputs]
        context.host_step(node.op, [context.layout[value] for value in node.inputs], outputs, str(reason))
