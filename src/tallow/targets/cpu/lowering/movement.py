"""Lookups."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir import sizes
from tallow.ir.sizes import Dim
from tallow.ops.compose.indexing import GatherElements
from tallow.ops.linear import Resample
from tallow.ops.movement import Gather
from tallow.targets.cpu.kernels.lookup import ROWS, RUN, Interpolate, Take, TakeElements
from tallow.targets.cpu.kernels.summation import MAX_RUN, Summation
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, require_dtype, strided
from tallow.targets.cpu.lowering.elementwise import is_plain_data
from tallow.targets.cpu.lowering.epilogues import dense_result
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.lowering import dense


def _around_axis(context: Context, task: Task, axis: int, count: Dim, cost: Dim) -> tuple[Arguments, Dim]:
    """Most of `Take`'s arguments, and the jobs. Source and result are dense in one order."""
    x, rank = context.layout[task.inputs[0]], task.output.rank
    order: Sequence[int] = strides.memory_order(x) if rank == len(x.shape) else range(len(x.shape))
    x, at = dense(context, x, order), order.index(axis)
    result_order = order if rank == len(x.shape) else range(rank)
    result = dense_result(context, task.output, result_order)
    outer, inner = (sizes.product(x.shape[a] for a in axes) for axes in (order[:at], order[at + 1 :]))
    if strides.is_short(inner) and inner != 0:
        jobs, units = grid([outer, sizes.ceil_div(count, RUN)], cost * RUN, context.threads)
    else:
        jobs, units = grid([outer, count], cost * sizes.ceil_div(inner, context.isa.lanes), context.threads)
    axes = {"size": x.shape[axis], "count": count, "inner": inner}
    return {"source": x, "result": result, **axes, "grid": units}, jobs


def lower_gather(context: Context, task: Task, op: Gather) -> None:
    table, wanted = task.inputs
    if not is_plain_data(table.dtype):
        raise NoKernel(f"there is no kernel for {table.dtype}")
    indices, count = dense(context, context.layout[wanted], range(wanted.rank)), wanted.type.size
    arguments, jobs = _around_axis(context, task, op.axis, count, 4)
    kernel = Take(
        table.dtype.itemsize,
        indices.dtype.itemsize,
        inner if strides.is_short(inner := arguments["inner"]) else 0,
    )
    touches = [indices, arguments["result"], arguments["result"]]
    context.step("gather", kernel, arguments | {"indices": indices}, jobs, touches=touches)


def lower_gather_elements(context: Context, task: Task, op: GatherElements) -> None:
    if not is_plain_data(task.output.dtype):
        raise NoKernel(f"there is no kernel for {task.output.dtype}")
    order = strides.memory_order(context.layout[task.inputs[0]])
    x, indices = (dense(context, context.layout[value], order) for value in task.inputs)
    at, count = order.index(op.axis), indices.shape[op.axis]
    outer, inner = (sizes.product(x.shape[axis] for axis in axes) for axes in (order[:at], order[at + 1 :]))
    run = RUN if inner == 1 else 1
    jobs, units = grid([outer, sizes.ceil_div(count, run)], 3 * run * inner, context.threads)
    arguments: Arguments = {
        "source": x,
        "indices": indices,
        "result": dense_result(context, task.output, order),
    }
    arguments |= {"size": x.shape[op.axis], "count": count, "inner": inner, "grid": units}
    context.step(
        "gather", TakeElements(x.dtype.itemsize, indices.dtype.itemsize, inner == 1), arguments, jobs
    )


def lower_resample(context: Context, task: Task, op: Resample) -> None:
    require_dtype(task.output.dtype)
    positions, weights = (dense(context, context.layout[value], (0, 1)) for value in task.inputs[1:])
    count, taps = weights.shape
    x = context.layout[task.inputs[0]]
    order = strides.memory_order(x)
    last = [axis for axis in order if axis == op.axis or x.shape[axis] != 1][-1]
    x = x if strides.is_unit(x, last) else dense(context, x, order)
    result = context.layout.place(task.output, order, lambda view: strides.is_unit(view, last))
    at = order.index(op.axis)
    before, after = (strides.joint_groups([x, result], axes) for axes in (order[:at], order[at + 1 :]))
    single, groups = not after, [*before, [op.axis], *(after or [[]])]
    views = strides.regrouped([x, result], groups)
    assert views is not None
    *units, inner = views[1].shape
    units[len(before)] = sizes.ceil_div(count, RUN) if single else count
    rows = units[-2] if single and before else 1
    if single and before:
        units[-2] = sizes.ceil_div(rows, ROWS)
    cycles = (3 * taps + 2) * (2 * RUN if single else sizes.ceil_div(inner, context.isa.lanes))
    jobs, unit_grid = grid(units, cycles, context.threads)
    arguments: Arguments = {
        "source": strided(views[0], -1),
        "result": strided(views[1], -1),
        "grid": unit_grid,
    }
    arguments |= {"positions": positions, "weights": weights}
    arguments |= {"size": x.shape[op.axis], "count": count, "taps": taps, "inner": inner, "rows": rows}
    summation = Summation.of(taps, max_run=MAX_RUN // 4)  # The errors of several axes add up.
    context.step("interpolate", Interpolate(len(units), len(before), single, summation), arguments, jobs)
