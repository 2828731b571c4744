"""When Winograd's inner product pays, with which register block, and how it is split."""

from __future__ import annotations

import math

from tallow.ir import sizes
from tallow.ir.memory import View, dense_strides
from tallow.support import system
from tallow.targets.cpu.isa import has_spare_adders
from tallow.targets.cpu.kernels.gemm import PARTIAL_FLOATS, Gemm
from tallow.targets.cpu.kernels.summation import MAX_FLOAT32_RUNS
from tallow.targets.cpu.kernels.taps import table_bytes
from tallow.targets.cpu.kernels.winograd_gemm import (
    TRIPLE,
    VECTORS,
    pack_scaled_panels,
    packed_floats,
    row_floats,
)
from tallow.targets.cpu.lowering.context import Context
from tallow.targets.cpu.lowering.splits import (
    MEMORY_BYTES_PER_CYCLE,
    ceil_div,
    expected_lag,
    job_count,
    round_up,
)
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared.steps import is_packable

CHUNK_TRIPLES = 128
MIN_DEPTH, MAX_DEPTH = 48, TRIPLE * CHUNK_TRIPLES * MAX_FLOAT32_RUNS
MIN_SAVING = 0.08
BLOCK_ROWS = 48, 256  # The range of a job's tallest block.
_LANES = 16
_WIDTH = VECTORS * _LANES


def _scaling_cycles(depth: int, taps: int) -> float:
    return 25 + taps * ceil_div(depth, _LANES) * (8 if taps == 1 else 11)


def _product_cycles(depth: int, columns: int) -> float:
    """For one row. Two thirds is the limit, but another thread on the same core takes some of that gain."""
    return (depth * 0.8 + 6) * round_up(columns, _WIDTH) / _LANES


def pays(context: Context, matrix: View, depth_axes: int) -> bool:
    """For [*batch, *taps, depth, columns]. Rows have no say, so a result is the same in any batch."""
    if not (context.winograd and has_spare_adders(context.isa) and is_packable(matrix)):
        return False
    *kernel_size, depth, columns = sizes.static(matrix.shape[-depth_axes - 1 :])
    taps = math.prod(kernel_size)
    cycles = _product_cycles(taps * depth, columns) + _scaling_cycles(depth, taps)
    plain = taps * depth * ceil_div(columns, _LANES)
    return MIN_DEPTH <= taps * depth <= MAX_DEPTH and columns > 0 and cycles < (1 - MIN_SAVING) * plain


def scaled_panels(matrix: View, depth_axes: int) -> Arguments:
    *outer, columns = sizes.static(matrix.shape)
    size = packed_floats(math.prod(outer[-depth_axes:]), columns, _WIDTH)
    strides = dense_strides((*outer[:-depth_axes], size))[:-1]
    return {"start": Packed(matrix, pack_scaled_panels, (depth_axes, _WIDTH)), "strides": strides}


def chunk_depth(depth: int) -> int:
    triples = ceil_div(depth, TRIPLE)
    return TRIPLE * ceil_div(triples, ceil_div(triples, CHUNK_TRIPLES))


def split(
    batch: int, rows: int, columns: int, depth: int, taps: int, kernel: Gemm, lanes: int, threads: int
) -> tuple[int, ...]:
    """As for `Gemm`, but here each block of panels scales its rows again."""
    if not batch * rows * columns:
        return 0, 0, 1, 1, 0, 1, TRIPLE
    width, pitch = kernel.vectors * lanes, row_floats(taps * depth)
    tiles, panels, weights = ceil_div(rows, kernel.rows), ceil_div(columns, width), 4 * taps * depth * columns
    products, scaling = (
        rows * _product_cycles(taps * depth, columns),
        rows * _scaling_cycles(depth, taps),
    )
    wanted = job_count(batch * int(products + weights / MEMORY_BYTES_PER_CYCLE), threads)
    tallest = min(max(system.cache_sizes().l2 // (10 * pitch), BLOCK_ROWS[0]), BLOCK_ROWS[1])
    fewest = ceil_div(rows, tallest)

    def cycles(row_blocks: int, panel_blocks: int) -> float:
        """Of the busiest thread, which has an uneven share of the tiles or panels."""
        jobs = batch * row_blocks * panel_blocks
        each = ceil_div(jobs, min(threads, wanted))
        job_tiles = max(tiles / row_blocks, ceil_div(tiles, row_blocks) / each)
        job_panels = max(panels / panel_blocks, ceil_div(panels, panel_blocks) / each)
        arithmetic = (products * job_panels / panels + scaling) * job_tiles / tiles
        memory = weights * job_panels / panels / MEMORY_BYTES_PER_CYCLE
        return (each + expected_lag(threads)) * (max(arithmetic, memory) + min(arithmetic, memory) / 8)

    counts = {ceil_div(min(wanted, threads * n), batch) for n in (1, 2, 4)} | {ceil_div(wanted, batch)}
    grids = {
        (min(tiles, round_up(fewest, ceil_div(count, across))), across)
        for count in counts
        for across in range(1, min(panels, count) + 1)
    }
    row_blocks, panel_blocks = min(sorted(grids), key=lambda grid: cycles(*grid))
    height = ceil_div(tiles, row_blocks) * kernel.rows
    scratch = 4 * height * (PARTIAL_FLOATS * width + pitch)
    scratch += table_bytes(height, taps, kernel.space) if kernel.space else 0
    by_panels = columns * taps * depth > rows * (depth + columns)
    return (
        batch * row_blocks * panel_blocks,
        scratch,
        row_blocks,
        panel_blocks,
        int(by_panels),
        1,
        chunk_depth(taps * depth),
    )
