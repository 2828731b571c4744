"""Rotary position embeddings."""

from __future__ import annotations

from tallow.ops.rotary import Rotate
from tallow.targets.cpu.kernels.rotary import RotatePairs
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import with_dense_rows
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides


def lower_rotate(context: Context, task: Task, op: Rotate) -> None:
    require_dtype(task.output.dtype)
    x, cos, sin = (with_dense_rows(context, context.layout[value]) for value in task.inputs)
    *outer, size = x.shape
    order = [axis for axis in strides.memory_order(x) if axis != len(outer)]
    result = context.layout.place(task.output, [*order, len(outer)], lambda home: strides.is_unit(home, -1))
    jobs, units = grid([outer[axis] for axis in order], 10 + 2 * size // context.isa.lanes, context.threads)
    views = {"x": x, "cos": cos, "sin": sin, "result": result}
    arguments: Arguments = {name: strided(view.permuted(order)) for name, view in views.items()}
    arguments |= {"pairs": cos.shape[-1], "size": size, "grid": units}
    context.step("rotary embedding", RotatePairs(len(outer), op.interleaved), arguments, jobs)
