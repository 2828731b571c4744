"""Running totals and scatters."""

from __future__ import annotations

import numpy as np

from tallow.ir import sizes
from tallow.ops.overlap_add import OverlapAdd
from tallow.ops.scans import Accumulate, Scatter, drifts
from tallow.targets.cpu.kernels.scans import COLUMNS, AddRuns, Carries, RunningTotals, UpdateRows
from tallow.targets.cpu.kernels.summation import MAX_RUN
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype
from tallow.targets.cpu.lowering.elementwise import is_plain_data
from tallow.targets.cpu.lowering.epilogues import dense_result
from tallow.targets.cpu.lowering.reductions import NUMBERS
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.lowering import copy, dense


def lower_accumulate(context: Context, task: Task, op: Accumulate) -> None:
    require_dtype(task.output.dtype, NUMBERS)
    order = strides.memory_order(context.layout[task.inputs[0]])
    x, at = dense(context, context.layout[task.inputs[0]], order), order.index(op.axis)
    outer, inner = (sizes.product(x.shape[axis] for axis in axes) for axes in (order[:at], order[at + 1 :]))
    length, vectors = x.shape[op.axis], sizes.ceil_div(sizes.minimum(inner, COLUMNS), context.isa.lanes)
    jobs, units = grid([outer, sizes.ceil_div(inner, COLUMNS)], 3 * length * vectors, context.threads)
    result = dense_result(context, task.output, order)
    arguments = {"source": x, "result": result, "length": length, "inner": inner, "grid": units}
    context.step("running totals", RunningTotals(x.dtype, op.combine, inner == 1), arguments, jobs)


def lower_overlap_add(context: Context, task: Task, op: OverlapAdd) -> None:
    require_dtype(task.output.dtype, NUMBERS)
    x, starts = (dense(context, context.layout[value], range(value.rank)) for value in task.inputs)
    (planes, runs, length), lanes = x.shape, context.isa.lanes
    jobs, units = grid([planes], runs * (3 * length // lanes + 8) + op.size // lanes + 1, context.threads)
    arguments: Arguments = {
        "source": x,
        "starts": starts,
        "result": dense_result(context, task.output, (0, 1)),
    }
    arguments |= {"runs": runs, "length": length, "size": op.size, "grid": units}
    context.step("overlap-add", AddRuns(x.dtype), arguments, jobs)


def _is_long(count: int) -> int:
    return int(count > MAX_RUN)


def lower_scatter(context: Context, task: Task, op: Scatter) -> None:
    dtype = task.output.dtype
    if op.combine is None and is_plain_data(dtype):
        dtype = np.dtype(f"u{dtype.itemsize}")
    require_dtype(dtype, NUMBERS)
    indices, updates = (dense(context, context.layout[value], range(value.rank)) for value in task.inputs[1:])
    result = dense_result(context, task.output, (0, 1))
    copy(context, context.layout[task.inputs[0]], result)
    (rows, width), (count,) = result.shape, indices.shape
    vectors = sizes.ceil_div(sizes.minimum(width, COLUMNS), context.isa.lanes)
    jobs, units = grid([sizes.ceil_div(width, COLUMNS)], 4 * count * vectors, context.threads)
    arguments: Arguments = {"result": result, "indices": indices, "updates": updates}
    arguments |= {"rows": rows, "count": count, "width": width, "grid": units}
    is_long = sizes.call(_is_long, count) if drifts(op.combine, dtype) else 0
    context.step("scatter", UpdateRows(dtype, op.combine, width == 1), arguments, jobs * (1 - is_long))
    kernel = UpdateRows(dtype, op.combine, width == 1, carries=True)
    context.step(
        "scatter", kernel, arguments, jobs * is_long, scratch=Carries.scratch_bytes(rows, count, width)
    )
