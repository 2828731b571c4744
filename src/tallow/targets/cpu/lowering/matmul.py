"""Matrix products, and the packing and splitting that convolutions share with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tallow.ir import sizes
from tallow.ir.formula import identity
from tallow.ir.memory import View, dense_strides
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32
from tallow.ops.linear import MatMul
from tallow.targets.cpu.kernels import bfloat
from tallow.targets.cpu.kernels.gemm import Gemm, pack_paired_panels
from tallow.targets.cpu.kernels.operands import Epilogue
from tallow.targets.cpu.kernels.winograd_gemm import WinogradGemm
from tallow.targets.cpu.kernels.winograd_loops import PAIRINGS, VECTORS
from tallow.targets.cpu.lowering import tiny_products, unpacked_matmul, winograd_gemm
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.epilogues import arranged_input, destination
from tallow.targets.cpu.lowering.few_outputs import lower_matrix_by_vector, matrix_and_vector
from tallow.targets.cpu.lowering.gemm_split import BLOCK_ROWS, split
from tallow.targets.cpu.lowering.panels import panels
from tallow.targets.cpu.lowering.splits import ceil_div, decide, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.steps import is_packable

MIN_USES = 64  # With so many products for each element, a copy costs less than reading the weights again.


def best_block(blocks: Sequence[tuple[int, int]], columns: Dim, lanes: int) -> tuple[int, int]:
    """The register block that wastes least on `columns`. Narrow blocks pay for loading more per product."""
    if not isinstance(columns, int):
        return blocks[0]

    def cost(block: tuple[int, int]) -> float:
        return round_up(columns, block[1] * lanes) * (
            1.5 if block[1] == 1 else 1 + 0.03 * blocks.index(block)
        )

    return min(blocks, key=cost)


def uses_bfloat(context: Context, matrix: View) -> tuple[bool, list[str]]:
    """Whether a product with this right side is to be in bfloat16 and, if that was asked for, why not."""
    if context.precision != "bf16":
        return False, []
    if not bfloat.is_available(context.isa):
        return False, ["not bfloat16: this instruction set has no such dot product"]
    if not is_packable(matrix) or matrix.shape[-2] == 0:
        return False, ["not bfloat16: neither side is a fixed weight"]
    return True, []


def paired_panels(matrix: View, depth_axes: int, width: int) -> Arguments:
    """As `panels`, with the last depth axis in pairs of bfloat16."""
    batch, (*outer, depth, columns) = len(matrix.shape) - depth_axes - 1, sizes.static(matrix.shape)
    shape = (*outer[:batch], ceil_div(columns, width), *outer[batch:], ceil_div(depth, 2), width)
    packed = Packed(matrix, pack_paired_panels, (depth_axes, width))
    return {"start": packed, "strides": dense_strides(shape)[:batch]}


def float_product(
    context: Context, matrix: View, depth_axes: int, epilogue: Epilogue, space: int, is_bfloat16: bool
) -> tuple[Gemm, Arguments]:
    """The kernel for a right side of [*batch, *depth, columns], and its panels."""
    batch, lanes = len(matrix.shape) - depth_axes - 1, context.isa.lanes
    if not is_bfloat16 and winograd_gemm.pays(context, matrix, depth_axes):
        kernel = WinogradGemm(PAIRINGS[lanes].heights[0], VECTORS, epilogue, batch, space)
        return kernel, winograd_gemm.scaled_panels(matrix, depth_axes, VECTORS * lanes)
    block = best_block(context.isa.blocks, matrix.shape[-1], lanes)
    packing = matrix, depth_axes, block[1] * lanes
    packed = paired_panels(*packing) if is_bfloat16 else panels(context, *packing)
    return Gemm(*block, epilogue, batch, space, is_bfloat16), packed


def variant(kernel: Gemm) -> str:
    """The end of an algorithm's name."""
    return ", Winograd pairs" if isinstance(kernel, WinogradGemm) else ", bfloat16" * kernel.is_bfloat16


def gemm_arguments(
    context: Context, kernel: Gemm, batch: Sequence[Dim], rows: Dim, columns: Dim, depth: Dim, taps: int = 1
) -> tuple[Dim, Dim, Arguments]:
    """Jobs, scratch bytes, and the kernel's arguments other than its tensors."""
    shape = sizes.product(batch), rows, columns, depth, taps
    plain = replace(kernel, epilogue=Epilogue(identity(FLOAT32)))  # Equal splits are then worked out once.
    jobs, scratch, *grid = decide(split, 6, *shape, plain, context.isa.lanes, context.threads)
    row_blocks, panel_blocks, chunk_taps, chunk_depth = grid
    arguments = {"batch": batch, "rows": rows, "columns": columns, "depth": depth}
    arguments |= {"row_blocks": row_blocks, "panel_blocks": panel_blocks}
    return jobs, scratch, arguments | {"chunk_taps": chunk_taps, "chunk_depth": chunk_depth}


class ProductAxes(NamedTuple):
    """Batch axes that the right side lacks are just more `rows`, where strides allow or a copy pays."""

    batch: list[list[int]]
    rows: list[int]

    @staticmethod
    def of(context: Context, task: Task, left: View, right: View) -> ProductAxes:
        """`left` is broadcast to the result's batch."""
        shape, rows = task.output.shape, [task.output.rank - 2]
        operands = [strides.broadcast(context.layout[value], shape) for value in task.operands]
        depth, columns = (size if isinstance(size, int) else 0 for size in right.shape[-2:])
        dear_to_copy = [left] * (columns < MIN_USES) + operands * (depth < MIN_USES)
        while rows[0] and right.shape[rows[0] - 1] == 1:
            height = sizes.product(shape[rows[0] : -1])
            is_tall = isinstance(height, int) and height >= BLOCK_ROWS[0]
            in_place = [left, *operands] if is_tall else dear_to_copy
            if strides.regrouped(in_place, [[rows[0] - 1, *rows]]) is None:
                break
            rows.insert(0, rows[0] - 1)
        return ProductAxes([[axis] for axis in range(rows[0]) if shape[axis] != 1], rows)

    def as_left(self, view: View) -> View | None:
        return strides.grouped(view, [*self.batch, self.rows, [self.rows[-1] + 1]])

    def as_right(self, view: View) -> View | None:
        return strides.grouped(view, [*self.batch, self.rows[-1:], [self.rows[-1] + 1]])


def lower_matmul(context: Context, task: Task, op: MatMul) -> None:
    shape, rank = task.output.shape, task.output.rank
    a, b = (context.layout[value] for value in task.inputs)
    if tiny_products.suits(a, b):
        return tiny_products.lower_tiny_product(context, task)
    if unpacked_matmul.suits(a, b):
        return unpacked_matmul.lower_unpacked_matmul(context, task)
    if sides := matrix_and_vector(context, a, b):
        return lower_matrix_by_vector(context, task, *sides)
    a = strides.broadcast(a, (*shape[:-1], a.shape[-1]))
    axes = ProductAxes.of(context, task, a, b)
    left, right = arranged_input(context, a, range(rank), axes.as_left), axes.as_right(b)
    assert right is not None
    is_bfloat16, declined = uses_bfloat(context, right)
    output = destination(context, task, range(rank), axes.as_left)
    kernel, packed = float_product(context, right, 1, output.epilogue, 0, is_bfloat16)
    jobs, scratch, arguments = gemm_arguments(
        context, kernel, left.shape[:-2], left.shape[-2], shape[-1], left.shape[-1]
    )
    arguments |= {"panels": packed, "left": strided(left, -1), "output": output.arguments}
    algorithm = "packed matmul" + variant(kernel)
    context.step(algorithm, kernel, arguments, jobs, scratch=scratch, declined=declined)
