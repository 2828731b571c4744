"""Dynamic quantisation and tables of bytes, and what the integer kernels' rules share."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.quantized import INTEGER_SUMS, DynamicQuantize, LookUp
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernels import byte_tables, dots, quantize
from tallow.targets.cpu.kernels.byte_tables import Lookup, LookUpBytes, pack_table
from tallow.targets.cpu.kernels.dots import Dot
from tallow.targets.cpu.lowering.context import Context, Task, core_of, strided
from tallow.targets.cpu.lowering.epilogues import dense_result
from tallow.targets.cpu.lowering.splits import grid, job_count
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import dense

LOOKUP_SPAN = 4096  # Bytes of a row that stay together in a job.


def _range_jobs(count: int, lanes: int, threads: int) -> int:
    return min(job_count(count // lanes * 4, threads), max(count // quantize.RUN, 1))


def lower_dynamic_quantize(context: Context, task: Task, op: DynamicQuantize) -> None:
    order = strides.memory_order(context.layout[task.inputs[0]])
    x, count = dense(context, context.layout[task.inputs[0]], order), task.output.type.size
    result, scale, zero_point = (dense_result(context, y, order) for y in task.node.outputs)
    jobs = sizes.call(_range_jobs, count, context.isa.lanes, context.threads)
    ranges = temporary(TensorType(FLOAT32, (jobs, quantize.RANGE_STRIDE)))
    arguments = {"count": count, "jobs": jobs, "source": x, "ranges": ranges}
    context.step("find range", quantize.FindRange(), arguments, jobs, touches=[x])
    results = {"result": result, "scale": scale, "zero_point": zero_point}
    context.step("quantize", quantize.QuantizeToRange(), arguments | results, jobs)


def dot_for(isa: Isa, weights: Value) -> Dot:
    """Quantisers offer 7-bit weights for the very CPUs whose product of bytes saturates."""
    dot, most = dots.best_dot(isa), dots.MAX_UNSATURATED_WEIGHT
    if dot == "pmaddwd" and weights.is_constant:
        data = weights.data
        return "pmaddubsw" if -most <= data.min(initial=0) and data.max(initial=0) <= most else dot
    return dot


def lookup_for(context: Context, table: Value | None) -> tuple[Lookup | None, Packed | None]:
    """A kernel's field and its argument."""
    lookup = byte_tables.best_lookup(context.isa)
    return (lookup, Packed(context.layout[table], pack_table, (lookup,))) if table else (None, None)


def absorb_tables(context: Context, tasks: list[Task]) -> list[Task]:
    """Lets an integer kernel look its results up before it stores them."""
    absorbed = set()
    for task in tasks:
        if not isinstance(core_of(task.node.op), INTEGER_SUMS):
            continue
        if (reader := context.readers.sole(task.output)) and isinstance(reader.op, LookUp):
            task.output, task.table = reader.output, reader.inputs[1]
            task.origins += reader.origins
            absorbed.add(reader)
    return [task for task in tasks if task.node not in absorbed]


def lower_look_up(context: Context, task: Task, op: LookUp) -> None:
    x = context.layout[task.inputs[0]]
    order = strides.memory_order(x)
    inner = [axis for axis in order if x.shape[axis] != 1][-1:]
    if any(x.strides[axis] != 1 for axis in inner):
        x = dense(context, x, order)
    result = context.layout.place(task.output, order, lambda view: all(view.strides[a] == 1 for a in inner))
    views = strides.regrouped([x, result], strides.joint_groups([x, result], order) or [[]])
    assert views is not None
    *outer, length = views[0].shape
    lookup, table = lookup_for(context, task.inputs[1])
    assert lookup is not None
    cycles = sizes.minimum(length, LOOKUP_SPAN) // context.isa.lanes + 10
    jobs, units = grid([*outer, sizes.ceil_div(length, LOOKUP_SPAN)], cycles, context.threads)
    arguments: Arguments = {"length": length, "span": LOOKUP_SPAN, "table": table}
    arguments |= {"source": strided(views[0], -1), "result": strided(views[1], -1), "grid": units}
    context.step("look up bytes", LookUpBytes(lookup, len(outer)), arguments, jobs)
