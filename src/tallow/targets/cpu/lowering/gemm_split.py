"""How a matrix product is cut into jobs: blocks of rows, each of which goes through ranges of panels.

A thread prepares a block once, however many of its jobs it takes. So blocks are few, and jobs are small
enough to even out cores of unequal speed.
"""

from __future__ import annotations

import math

from tallow.support import system
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.gemm import PARTIAL_FLOATS, Gemm
from tallow.targets.cpu.kernels.summation import MAX_FLOAT32_RUNS, MAX_RUN
from tallow.targets.cpu.kernels.taps import table_bytes
from tallow.targets.cpu.kernels.winograd_gemm import WinogradGemm, row_floats
from tallow.targets.cpu.lowering import winograd_gemm
from tallow.targets.cpu.lowering.splits import MEMORY_BYTES_PER_CYCLE, MIN_JOB, ceil_div, job_count, round_up

BLOCK_ROWS = 48, 256  # The range of the tallest block.
MAX_JOBS_PER_THREAD = 16
SMALL_JOB = 3 * MIN_JOB  # The least that is worth it for balance alone.


def chunk_size(depth: int, taps: int = 1) -> tuple[int, int]:
    """The taps and the depth that `Gemm` sums in one run. So much of a panel, and the next, stay in L2."""
    depth = max(depth, 1)
    # Where float64 takes part, shorter runs leave room for the errors of what a model does with the sum.
    run = MAX_RUN if taps * depth <= MAX_RUN * MAX_FLOAT32_RUNS else MAX_RUN // 2
    return ceil_div(taps, ceil_div(taps, max(run // depth, 1))), ceil_div(depth, ceil_div(depth, run))


def split(
    batch: int, rows: int, columns: int, depth: int, taps: int, kernel: Gemm, lanes: int, threads: int
) -> tuple[int, ...]:
    """Jobs, scratch bytes, row blocks, panel blocks, and a chunk's taps and depth."""
    if not batch * rows * columns:
        return 0, 0, 1, 1, 1, 1
    width = kernel.vectors * lanes
    tiles, panels = ceil_div(rows, kernel.rows), ceil_div(columns, width)
    if isinstance(kernel, WinogradGemm):
        row_length = staged = row_floats(taps * depth, lanes)
        product, preparation = winograd_gemm.row_cycles(depth, taps, columns, lanes)
        chunk = 1, winograd_gemm.chunk_depth(taps * depth, lanes)
    else:
        pairs_rows = kernel.is_bfloat16 and not kernel.space
        row_length = depth = ceil_div(depth, 2) if pairs_rows else depth
        staged, chunk = pairs_rows * round_up(depth, LINE), chunk_size(depth, taps)
        product, preparation = panels * kernel.vectors * (taps * depth + 8), depth / 3 + 4 * taps
    reading = 4 * taps * depth * panels * width / MEMORY_BYTES_PER_CYCLE
    total = int(batch * (rows * product + reading))
    wanted = job_count(total, threads)
    sharers = min(threads, wanted)
    if sharers > 1:
        wanted = max(wanted, min(total // (SMALL_JOB * sharers), MAX_JOBS_PER_THREAD) * sharers)

    def panel_blocks(row_blocks: int) -> int:
        return min(panels, ceil_div(wanted, batch * row_blocks))

    def cycles(row_blocks: int) -> float:
        """Of a thread, which ends late by a part of a job and prepares every block that it has a share in."""
        blocks = batch * row_blocks
        jobs, arithmetic = blocks * panel_blocks(row_blocks), rows * product / row_blocks
        job = (max(arithmetic, reading) + min(arithmetic, reading) / 8) * blocks / jobs
        prepared = (blocks - math.gcd(blocks, sharers)) / sharers + 1
        turns = ceil_div(jobs, sharers) + (sharers > 1) / 2
        return turns * job + prepared * preparation * rows / row_blocks

    # Every panel reads a block's rows again, from L2.
    fitting = system.cache_sizes().l2 // (10 * row_length + 1)
    fewest = ceil_div(rows, min(max(fitting, BLOCK_ROWS[0]), BLOCK_ROWS[1]))
    most = ceil_div(wanted, batch)
    counts = {1, sharers, most} | {1 << n for n in range(most.bit_length())}
    row_blocks = min(sorted({min(tiles, round_up(fewest, count)) for count in counts}), key=cycles)
    height = ceil_div(tiles, row_blocks) * kernel.rows
    scratch = 4 * height * (PARTIAL_FLOATS * width + staged)
    scratch += table_bytes(height, taps, kernel.space) + 4 * kernel.rows * staged if kernel.space else 0
    across = panel_blocks(row_blocks)
    return batch * row_blocks * across, scratch, row_blocks, across, *chunk
