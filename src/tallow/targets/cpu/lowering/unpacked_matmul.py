"""Products without packing: of integers and float64, and of a few rows by what is not a weight."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.formula import identity
from tallow.ir.memory import View
from tallow.ir.types import FLOAT32
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.unpacked_matmul import UnpackedMatMul
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.elementwise import add_map
from tallow.targets.cpu.lowering.epilogues import with_dense_rows
from tallow.targets.cpu.lowering.reductions import NUMBERS
from tallow.targets.cpu.lowering.splits import ceil_div, grid, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.steps import is_packable

_ROW_RUN, _TILE_RUN = 16, 256
_ROW_PART, _TILE_PART = 1024, 128  # The most columns in a unit.


def suits(a: View, b: View) -> bool:
    is_flat = a.shape[-2] == 1 or (strides.is_short(a.shape[-2]) and not strides.is_short(b.shape[-1]))
    is_row = is_flat and b.strides[-1] == 1 and not is_packable(b)
    is_shared = all(size == 1 for size in b.shape[:-2]) and any(size != 1 for size in a.shape[:-2])
    return a.dtype != FLOAT32 or (is_row and not is_shared)


def _part(columns: int, most: int, units: int, threads: int) -> int:
    parts = max(ceil_div(columns, most), ceil_div(threads, max(units, 1)))
    return max(round_up(ceil_div(columns, parts), 4 * LINE), LINE)


def lower_unpacked_matmul(context: Context, task: Task) -> None:
    dtype, (*batch, rows, columns) = task.output.dtype, task.output.shape
    require_dtype(dtype, NUMBERS)
    a, b = (with_dense_rows(context, context.layout[value]) for value in task.inputs)
    final = context.layout.place(task.output, range(len(a.shape)), lambda view: strides.is_unit(view, -1))
    result = final if task.epilogue == identity(FLOAT32) else temporary(task.output.type)
    height, vectors = context.isa.blocks[0]
    if isinstance(rows, int) and 0 < rows < height:
        height, vectors = rows, 4 if rows == 1 else vectors
    tiles, depth = sizes.ceil_div(rows, height), a.shape[-1]
    most, run = (_ROW_PART, _ROW_RUN * height) if strides.is_short(rows) else (_TILE_PART, _TILE_RUN)
    part = sizes.call(_part, columns, most, sizes.product(batch) * tiles, context.threads)
    cycles = (depth + 4) * part * (height + 2) * dtype.itemsize // (4 * context.isa.lanes) + 1
    jobs, units = grid([*batch, sizes.ceil_div(columns, part), tiles], cycles, context.threads)
    arguments: Arguments = {"left": strided(a, -1), "right": strided(b, -1), "result": strided(result, -1)}
    arguments |= {"rows": rows, "depth": depth, "columns": columns, "run": run, "part": part, "grid": units}
    kernel = UnpackedMatMul(dtype, len(batch), height, vectors)
    context.step("unpacked matmul", kernel, arguments, jobs, scratch=8 * height * part)
    if result is not final:
        operands = [strides.broadcast(context.layout[value], final.shape) for value in task.operands]
        add_map(context, task.epilogue, [final, result, *operands], "pointwise", helper=True)
