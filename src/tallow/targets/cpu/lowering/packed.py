"""Products with, and rows of, weights that stay in their storage format."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ir.storage import Blocks, Format
from tallow.ir.types import TensorType
from tallow.ops.packed import PackedGather, PackedMatMul, Unpack
from tallow.ops.quantized import UINT8
from tallow.support import system
from tallow.targets.cpu.codegen.builder import F32
from tallow.targets.cpu.codegen.halves import HALVES
from tallow.targets.cpu.kernels.dots import best_dot
from tallow.targets.cpu.kernels.gemm import Gemm
from tallow.targets.cpu.kernels.packed_gather import SCRATCH_BYTES, TakePacked
from tallow.targets.cpu.kernels.packed_gemm import PackedGemm, panel_width
from tallow.targets.cpu.kernels.packed_panels import STEP, in_panels, pack_blocks
from tallow.targets.cpu.kernels.packed_products import exact_digits, products_for
from tallow.targets.cpu.kernels.packed_rows import QuantizeRows, RowLayout
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, core_of, strided
from tallow.targets.cpu.lowering.epilogues import Destination, arranged_input, dense_result, destination
from tallow.targets.cpu.lowering.matmul import best_block, float_product, gemm_arguments, uses_bfloat, variant
from tallow.targets.cpu.lowering.splits import (
    MEMORY_BYTES_PER_CYCLE,
    ceil_div,
    decide,
    grid,
    job_count,
    round_up,
)
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view, temporary
from tallow.targets.shared.lowering import dense
from tallow.targets.shared.steps import is_packable

MAX_BLOCK_ROWS = 64  # Whose sums stay in L1.
MAX_OWN_RECORDS = 256  # That every job makes for itself, rather than wait for a step that makes them once.
_RECORD_CYCLES = 25


def _width(context: Context, stored: Format, rows: Dim) -> int:
    if isinstance(stored, Blocks):
        return panel_width(context.isa)
    return best_block(context.isa.blocks, rows, context.isa.lanes)[1] * context.isa.lanes


def _panels(context: Context, weights: Value, stored: Format) -> Packed:
    return Packed(context.layout[weights], pack_blocks, (stored, _width(context, stored, weights.shape[0])))


def _as_rows(view: View) -> View | None:
    last = len(view.shape) - 1
    return strides.grouped(view, [range(last), [last]])


def _is_shared(rows: int, steps: int) -> int:
    return int(rows > 1 and rows * steps > MAX_OWN_RECORDS)


def _split(
    rows: int,
    panels: int,
    steps: int,
    width: int,
    step_bytes: int,
    layout: RowLayout,
    lanes: int,
    threads: int,
) -> tuple[int, int, int, int]:
    """Jobs, scratch bytes, row blocks and panel blocks."""
    if not rows * panels:
        return 0, 0, 1, 1
    row_bytes, is_shared = steps * layout.row_bytes, _is_shared(rows, steps)
    fitting = system.cache_sizes().l2 * 2 // (3 * row_bytes + 1)  # Every panel reads a job's rows again.
    row_blocks = ceil_div(rows, min(max(fitting, 16), MAX_BLOCK_ROWS))
    arithmetic = rows * layout.cost * 10 * width // lanes
    cycles = panels * (steps + 1) * max(arithmetic, step_bytes // MEMORY_BYTES_PER_CYCLE)
    jobs = job_count(cycles, threads)
    if not is_shared:  # More jobs would repeat more of the quantising than they could make up for.
        affordable = cycles // (32 * _RECORD_CYCLES * rows * layout.cost * max(steps, 1))
        jobs = min(jobs, max(affordable - affordable % threads, threads))
    panel_blocks = min(panels, ceil_div(jobs, row_blocks))
    if row_blocks * panel_blocks % threads and jobs > 1:
        panel_blocks = min(panels, round_up(panel_blocks, threads))
    row_blocks = max(row_blocks, min(jobs // panel_blocks, rows // 16))
    height = ceil_div(rows, row_blocks)
    scratch = height * (4 * width + row_bytes * (1 - is_shared))
    return row_blocks * panel_blocks, scratch, row_blocks, panel_blocks


def _records(context: Context, left: View, steps: int, layout: RowLayout) -> View:
    """Products that read the same rows in the same way share them."""
    rows, depth = left.shape
    if (left, steps, layout) not in context.quantized:
        shared_rows = rows * sizes.call(_is_shared, rows, steps)
        records = temporary(TensorType(UINT8, (shared_rows * steps * layout.row_bytes,)))
        jobs, units = grid([shared_rows], steps * layout.cost * _RECORD_CYCLES, context.threads)
        arguments: Arguments = {"rows": rows, "depth": depth, "steps": steps, "left": strided(left, 1)}
        arguments |= {"records": records, "grid": units}
        context.step("quantize rows", QuantizeRows(layout), arguments, jobs, touches=[left, records])
        context.quantized[left, steps, layout] = records
    return context.quantized[left, steps, layout]


def lower_packed_matmul(context: Context, task: Task, op: PackedMatMul) -> None:
    x, weights = task.inputs
    if not is_packable(context.layout[weights]):
        raise NoKernel("its weights are not fixed")
    left = arranged_input(context, context.layout[x], range(x.rank), _as_rows)
    output = destination(context, task, range(x.rank), _as_rows)
    if isinstance(op.format, Blocks):
        _by_blocks(context, left, weights, op.format, op.may_quantize, output)
    else:
        _by_floats(context, left, weights, op.format, output)


def _by_floats(context: Context, left: View, weights: Value, stored: Format, output: Destination) -> None:
    (rows, depth), columns = left.shape, weights.shape[0]
    if weights.is_constant and uses_bfloat(context, context.layout[weights])[0]:
        matrix = constant_view(
            Unpack(stored, sizes.static(weights.shape)[1] // stored.size).of_constant(weights)
        ).permuted((1, 0))
        kernel, panels = float_product(context, matrix, 1, output.epilogue, 0, True)
    else:
        tile = best_block(context.isa.blocks, columns, context.isa.lanes)
        kernel = Gemm(*tile, output.epilogue, weights=HALVES.get(stored.name, F32))
        panels = {"start": _panels(context, weights, stored), "strides": []}
    jobs, scratch, arguments = gemm_arguments(context, kernel, (), rows, columns, depth)
    arguments |= {"panels": panels, "left": strided(left, 1), "output": output.arguments}
    context.step(f"{stored.name} matmul{variant(kernel)}", kernel, arguments, jobs, scratch=scratch)


def _by_blocks(
    context: Context, left: View, weights: Value, stored: Blocks, may_quantize: bool, output: Destination
) -> None:
    isa = context.isa
    (rows, depth), (columns, row_bytes) = left.shape, sizes.static(weights.shape)
    dot, blocks = best_dot(isa), row_bytes // stored.size
    digits = 1 if may_quantize else exact_digits(stored, dot, isa)
    layout = products_for(stored, dot, digits, isa).layout
    steps, width = blocks * stored.length // STEP, panel_width(isa)
    records = _records(context, left, steps, layout)
    problem = rows, ceil_div(columns, width), steps, width, width * stored.size * STEP // stored.length
    jobs, scratch, row_blocks, panel_blocks = decide(_split, 4, *problem, layout, isa.lanes, context.threads)
    arguments: Arguments = {"rows": rows, "columns": columns, "depth": depth, "blocks": blocks}
    arguments |= {"row_blocks": row_blocks, "panel_blocks": panel_blocks, "output": output.arguments}
    arguments |= {"panels": _panels(context, weights, stored), "left": strided(left, 1), "records": records}
    arguments["has_records"] = sizes.call(_is_shared, rows, steps)
    activations = f"{8 * digits}-bit activations ({dot})" if digits else "float32 activations"
    kernel = PackedGemm(stored, dot, digits, output.epilogue)
    context.step(f"{stored.name} matmul, {activations}", kernel, arguments, jobs, scratch=scratch)


def _is_tied(context: Context, weights: Value, stored: Format) -> bool:
    """Whether a table is also multiplied by. It is then held once, in that form."""
    readers = [core_of(node.op) for node in context.readers.of[weights]]
    is_multiplied = any(isinstance(each, PackedMatMul) and each.format == stored for each in readers)
    return is_multiplied and is_packable(context.layout[weights])


def lower_packed_gather(context: Context, task: Task, op: PackedGather) -> None:
    (weights, wanted), stored = task.inputs, op.format
    table: View | Packed
    if _is_tied(context, weights, stored):
        table, width = _panels(context, weights, stored), _width(context, stored, weights.shape[0])
        stored = in_panels(stored) if isinstance(stored, Blocks) else stored
    else:
        table, width = dense(context, context.layout[weights], (0, 1)), 1
    indices = dense(context, context.layout[wanted], range(wanted.rank))
    result = dense_result(context, task.output, range(task.output.rank))
    jobs, units = grid([wanted.type.size], 2 * op.depth + 10, context.threads)
    arguments: Arguments = {"table": table, "indices": indices, "result": result, "grid": units}
    arguments |= {"size": weights.shape[0], "row_bytes": stored.row_bytes(op.depth), "depth": op.depth}
    kernel, touches = TakePacked(stored, width, wanted.dtype.itemsize), [indices, result, result]
    context.step(f"{stored.name} gather", kernel, arguments, jobs, scratch=SCRATCH_BYTES, touches=touches)
