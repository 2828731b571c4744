"""What support vector machines need: distances, products summed in float64, and probabilities."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.types import FLOAT32
from tallow.ops.coupling import CouplePairs
from tallow.ops.pairwise import Pairwise
from tallow.targets.cpu.kernels.coupling import Couple
from tallow.targets.cpu.kernels.pairwise import COLUMNS, ROWS, PairSums
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype
from tallow.targets.cpu.lowering.epilogues import dense_result
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared.lowering import dense


def lower_coupling(context: Context, task: Task, op: CouplePairs) -> None:
    require_dtype(task.output.dtype)
    odds, result = (
        dense(context, context.layout[task.inputs[0]], (0, 1)),
        dense_result(context, task.output, (0, 1)),
    )
    jobs, units = grid(odds.shape[:1], 60 * op.classes**2, context.threads)
    arguments = {"odds": odds, "result": result, "classes": op.classes, "grid": units}
    context.step("coupling", Couple(), arguments, jobs, scratch=8 * op.classes * (op.classes + 2))


def lower_pairwise(context: Context, task: Task, op: Pairwise) -> None:
    a, b = (dense(context, context.layout[value], (0, 1)) for value in task.inputs)
    (rows, depth), columns = a.shape, b.shape[1]
    vectors = sizes.ceil_div(sizes.minimum(columns, COLUMNS), context.isa.lanes // 2)
    cycles = 2 * ROWS * vectors * (depth + 1)
    jobs, units = grid(
        [sizes.ceil_div(columns, COLUMNS), sizes.ceil_div(rows, ROWS)], cycles, context.threads
    )
    arguments: Arguments = {"left": a, "right": b, "result": dense_result(context, task.output, (0, 1))}
    arguments |= {"rows": rows, "depth": depth, "columns": columns, "grid": units}
    kernel = PairSums(a.dtype, op.measure, wide=op.wide or a.dtype != FLOAT32)
    context.step(f"pairwise {op.measure}", kernel, arguments, jobs)
