"""Products with so few outputs that vectors run along the sums: last layers, and a matrix by a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.targets.cpu.kernels.few_outputs import FewOutputs
from tallow.targets.cpu.kernels.summation import MAX_RUN, Summation
from tallow.targets.cpu.kernels.taps import table_bytes
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.epilogues import Destination, destination, with_dense_rows
from tallow.targets.cpu.lowering.panels import panels
from tallow.targets.cpu.lowering.splits import ceil_div, decide, job_count
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.steps import is_packable

FEW_OUTPUTS = 4


def _split(images: int, area: int, pixel_cycles: int, taps: int, space: int, threads: int) -> tuple[int, ...]:
    """Blocks per image, and scratch bytes. A block's pointer table stays in L1."""
    if not images * area:
        return 0, 0
    wanted = ceil_div(job_count(images * area * pixel_cycles, threads), images)
    blocks = min(area, max(wanted, ceil_div(area, max(1152 // taps, 16))))
    pixels = ceil_div(area, blocks)
    return blocks, 4 * FEW_OUTPUTS * (pixels + 16) + table_bytes(pixels, taps, space)


def add_step(
    context: Context,
    algorithm: str,
    shape: tuple[Dim, int, Dim],
    depth: Dim,
    kernel_size: Sequence[int],
    filters: Arguments,
    source: Arguments,
    output: Destination,
) -> None:
    """`shape` is the result's images, channels and pixels. With a `kernel_size`, `source` is a `TapTable`."""
    (images, outputs, area), isa, taps = shape, context.isa, math.prod(kernel_size)
    pixels = next(n for n in (8, 4, 2) if n <= isa.lanes and (n + 1) * outputs < isa.registers)
    vectors, run = sizes.ceil_div(depth, isa.lanes), MAX_RUN // 2
    over_taps = Summation.of(taps, sizes.static([vectors])[0], run) if kernel_size else Summation()
    summations = over_taps, Summation.of(vectors, max_run=run)
    kernel = FewOutputs(
        outputs, pixels, len(kernel_size), output.epilogue, depth % isa.lanes != 0, *summations
    )
    cycles = taps * outputs * vectors
    blocks, scratch = decide(_split, 2, images, area, cycles, taps, len(kernel_size), context.threads)
    arguments = {
        "area": area,
        "blocks": blocks,
        "depth": depth,
        "filters": filters,
        "source": source,
        "output": output.arguments,
    }
    context.step(algorithm, kernel, arguments, images * blocks, scratch=scratch)


def matrix_and_vector(context: Context, a: View, b: View) -> tuple[View, View] | None:
    """If the product is best done on a matrix in place: [batch, rows, depth] and [batch, vectors, depth]."""
    rank, depth = len(a.shape), a.shape[-1]
    if isinstance(depth, int) and depth < context.isa.lanes:
        return None
    batch, turned = range(rank - 2), b.permuted([*range(rank - 2), rank - 1, rank - 2])
    # Fixed weights on the right cost nothing to pack.
    for matrix, vectors in [(a, turned), *([] if is_packable(b) else [(turned, a)])]:
        count, most = vectors.shape[-2], FEW_OUTPUTS if matrix is turned else 1
        if not isinstance(count, int) or not 1 <= count <= most:
            continue
        is_shared = count == 1 and all(size == 1 for size in vectors.shape[:-2])
        groups = [[], range(rank - 1), [rank - 1]] if is_shared else [batch, [rank - 2], [rank - 1]]
        found = strides.regrouped([matrix, vectors], groups)
        if found and found[0].strides[-1] == 1 and (is_shared or a.shape[:-2] == b.shape[:-2]):
            return found[0], found[1]
    return None


def lower_matrix_by_vector(context: Context, task: Task, matrix: View, vectors: View) -> None:
    rank, (batch, rows, depth), (count,) = task.output.rank, matrix.shape, sizes.static(vectors.shape[1:2])
    if count > 1:
        groups = [range(rank - 2), [rank - 2], [rank - 1]]
        filters = panels(context, vectors, 1, context.isa.lanes)  # The order of `pack_filters`.
    else:
        filters = strided(with_dense_rows(context, vectors), 1)
        groups = [[], [], range(rank)] if batch == 1 else [range(rank - 2), [], [rank - 2, rank - 1]]
    output = destination(context, task, range(rank), lambda view: strides.grouped(view, groups))
    add_step(
        context, "matrix by vector", (batch, count, rows), depth, (), filters, strided(matrix, -1), output
    )
