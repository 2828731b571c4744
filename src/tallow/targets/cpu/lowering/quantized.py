"""Integer matrix products and dynamic quantisation."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, INT32, TensorType, replaced
from tallow.ops.quantized import DynamicQuantize, IntegerMatMul
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernels import integer_gemm, quantize
from tallow.targets.cpu.kernels.integer_gemm import Dot, IntegerGemm, steps_per_word
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.epilogues import arranged_input, dense_result, destination, with_dense_rows
from tallow.targets.cpu.lowering.matmul import ProductAxes, best_block
from tallow.targets.cpu.lowering.splits import MEMORY_BYTES_PER_CYCLE, ceil_div, decide, grid, job_count
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import dense
from tallow.targets.shared.steps import is_packable

MAX_BLOCK_BYTES = 256 << 10  # Of the rows that a job takes through its panels, which stay in L2.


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


def _dot(isa: Isa, weights: Value) -> Dot:
    """Quantisers offer 7-bit weights for the very CPUs whose product of bytes saturates."""
    dot, most = integer_gemm.best_dot(isa), integer_gemm.MAX_UNSATURATED_WEIGHT
    if dot == "pmaddwd" and weights.is_constant:
        data = weights.data
        return "pmaddubsw" if -most <= data.min(initial=0) and data.max(initial=0) <= most else dot
    return dot


def _panels(context: Context, matrix: View, steps: int, vectors: int) -> Arguments:
    *batch, depth, columns = matrix.shape
    lanes = context.isa.lanes
    shape = (
        *batch,
        sizes.ceil_div(columns, vectors * lanes),
        sizes.ceil_div(depth, steps) + 1,
        vectors * lanes,
    )
    packed = temporary(TensorType(INT32, shape))
    if is_packable(matrix):
        start = Packed(matrix, integer_gemm.pack_integer_panels, (steps, vectors * lanes))
        return {"start": start, "strides": packed.strides[:-3]}
    matrix = with_dense_rows(context, matrix)
    jobs, units = grid([*batch, sizes.ceil_div(columns, lanes)], 4 * depth + 10, context.threads)
    arguments = {
        "depth": depth,
        "columns": columns,
        "matrix": strided(matrix, -1),
        "panels": strided(packed, -2),
        "grid": units,
    }
    kernel = integer_gemm.PackIntegerPanels(steps, vectors, len(batch))
    context.step("pack integer panels", kernel, arguments, jobs, touches=[matrix, packed])
    return strided(packed, -3)


def _packed_rows(context: Context, matrix: View, dot: Dot) -> View:
    """Seen as bytes, like the matrix itself."""
    *outer, depth = matrix.shape
    packed = temporary(TensorType(INT32, (*outer, sizes.ceil_div(depth, steps_per_word(dot)) + 1)))
    jobs, units = grid(outer, depth // 4 + 30, context.threads)
    arguments = {"depth": depth, "matrix": strided(matrix, -1), "packed": strided(packed, -1), "grid": units}
    kernel = integer_gemm.PackIntegerRows(dot, len(outer) - 1)
    context.step("pack integer rows", kernel, arguments, jobs, touches=[matrix, packed])
    in_bytes = (*(4 * stride for stride in packed.strides[:-1]), 1)
    return View(packed.buffer, matrix.dtype, (*outer, 4 * packed.shape[-1]), in_bytes)


def _split(
    batch: int, rows: int, columns: int, words: int, tile_rows: int, width: int, lanes: int, threads: int
) -> tuple[int, int, int]:
    """Jobs, and the blocks of rows and of panels in each matrix of the batch."""
    if not batch * rows * columns:
        return 0, 1, 1
    tiles, panels = ceil_div(rows, tile_rows), ceil_div(columns, width)
    cycles = batch * panels * width * (words + 16) * (rows + 4 * lanes // MEMORY_BYTES_PER_CYCLE) // lanes
    jobs = job_count(cycles, threads)
    wanted, fewest = ceil_div(jobs, batch), max(ceil_div(4 * rows * words, MAX_BLOCK_BYTES), 1)
    # A thread that keeps to its own rows finds them in its cache, but has to fetch every panel.
    row_blocks = threads * ceil_div(fewest, threads) if tiles >= 4 * threads and wanted > 1 else fewest
    panel_blocks = min(panels, ceil_div(wanted, row_blocks))
    row_blocks = min(tiles, max(row_blocks, wanted // panel_blocks))
    return min(jobs, batch * row_blocks * panel_blocks), row_blocks, panel_blocks


def lower_integer_matmul(context: Context, task: Task, op: IntegerMatMul) -> None:
    shape, rank, isa = task.output.shape, task.output.rank, context.isa
    a, b, a_zero, *b_zero = (context.layout[value] for value in task.inputs)
    depth = a.shape[-1]
    a, a_zero = strides.broadcast(a, (*shape[:-1], depth)), strides.broadcast(a_zero, (*shape[:-1], 1))
    axes = ProductAxes.of(context, task, b, a, a_zero)
    left = arranged_input(context, a, range(rank), axes.as_left)
    left_zero, right = axes.as_left(a_zero), axes.as_right(b)
    assert left_zero is not None and right is not None
    dot = _dot(isa, task.inputs[1])
    tile_rows, vectors = best_block(isa.blocks, shape[-1], isa.lanes)
    if dot not in ("vnni", "sdot"):  # Products need registers of their own before they are added.
        tile_rows = min(tile_rows, (isa.registers - 4 - vectors) // vectors)
    arguments: Arguments = {"rows": left.shape[-2], "columns": shape[-1], "depth": depth, "right_zero": None}
    arguments["panels"] = _panels(context, right, steps_per_word(dot), vectors)
    is_ready = dot in ("vnni", "pmaddubsw") and depth % 4 == 0 and not b_zero
    arguments["left"] = strided(left if is_ready else _packed_rows(context, left, dot), -1)
    arguments["left_zero"] = strided(left_zero, -1)
    for zero in b_zero:
        columns = strides.broadcast(zero, replaced(zero.shape, rank - 1, shape[-1]))
        arguments["right_zero"] = strided(arranged_input(context, columns, range(rank), axes.as_right), -2)
    output = destination(context, task, range(rank), axes.as_left)
    kernel = IntegerGemm(
        dot, tile_rows, vectors, len(axes.batch), bool(b_zero), op.dtype == FLOAT32, output.epilogue
    )
    outer, width = left.shape[:-2], vectors * isa.lanes
    words: Dim = sizes.ceil_div(depth, steps_per_word(dot))
    problem = sizes.product(outer), left.shape[-2], shape[-1], words
    jobs, row_blocks, panel_blocks = decide(_split, 3, *problem, tile_rows, width, isa.lanes, context.threads)
    arguments |= {"output": output.arguments, "row_blocks": row_blocks, "panel_blocks": panel_blocks}
    arguments["grid"] = {"jobs": jobs, "sizes": [*outer, row_blocks * panel_blocks]}
    context.step(f"integer matmul ({dot})", kernel, arguments, jobs, scratch=4 * tile_rows * width)
