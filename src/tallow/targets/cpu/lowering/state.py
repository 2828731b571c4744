"""Writes rows: in place into state, and into a copy of anything else."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ops.state import WriteRows
from tallow.targets.cpu.kernels.state import PART_BYTES, StoreRows
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task
from tallow.targets.cpu.lowering.elementwise import is_plain_data
from tallow.targets.cpu.lowering.epilogues import dense_result
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.shared.lowering import copy, dense


def lower_write_rows(context: Context, task: Task, op: WriteRows) -> None:
    x, dtype, is_in_place = task.inputs[0], task.output.dtype, task.node in context.writes
    if is_in_place:
        context.layout.overwrite(x, task.output)
    if not is_plain_data(dtype):
        raise NoKernel(f"there is no kernel for {dtype}")
    indices, rows = (dense(context, context.layout[value], range(value.rank)) for value in task.inputs[1:])
    result = dense_result(context, task.output, range(x.rank))
    if not is_in_place:
        copy(context, context.layout[x], result)
    store_rows(context, result, indices, rows, op.axis)


def store_rows(context: Context, result: View, indices: View, rows: View, axis: int) -> None:
    """All three are dense."""
    dtype, outer, inner = (
        result.dtype,
        sizes.product(result.shape[:axis]),
        sizes.product(result.shape[axis + 1 :]),
    )
    (count,), row_bytes = indices.shape, inner * dtype.itemsize
    vectors = sizes.ceil_div(sizes.minimum(row_bytes, PART_BYTES), 4 * context.isa.lanes)
    jobs, units = grid([outer, sizes.ceil_div(row_bytes, PART_BYTES)], 4 * count * vectors, context.threads)
    axes = {"size": result.shape[axis], "count": count, "inner": inner}
    arguments = {"state": result, "indices": indices, "rows": rows, **axes, "grid": units}
    context.step("write rows", StoreRows(dtype.itemsize), arguments, jobs, touches=[indices, rows, rows])
