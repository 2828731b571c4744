"""Lets Winograd steps that read the same channels transform them only once.

Each layer of a dense block reads all that the one before it read, and a little more. Transformed
data is over twice the size of the image, so this pays only while it stays in the last cache.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim, call
from tallow.ir.types import FLOAT32
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.winograd import STEP, scratch_bytes, shared_bytes, tile_quantum
from tallow.targets.cpu.lowering.context import Context
from tallow.targets.cpu.lowering.splits import ceil_div, decide, round_up

MOST_SHARED_BYTES = 12 << 20
# Blocks need not fit L2 here, so they are taller than usual, and read the weights less often.
FEWEST_TILES, BLOCK_TILES = 24, 36


class Reader(NamedTuple):
    step: Any
    depth: int
    tiles: Dim
    split_at: int  # Where its arguments have the tile blocks, the panel blocks, and whether to fetch ahead.


def _split(tiles: int, points: int, quantum: int, room: int, threads: int) -> tuple[int, ...]:
    """1 if sharing pays, and then the tile blocks, the slots of each, and the bytes to keep."""
    if tiles < FEWEST_TILES * threads:
        return 0, 0, 0, 0
    blocks = round_up(ceil_div(tiles, BLOCK_TILES), threads)
    slots = ceil_div(ceil_div(tiles, quantum), blocks) * quantum
    size = blocks * shared_bytes(points, slots, room)
    return (1, blocks, slots, size) if size <= MOST_SHARED_BYTES else (0, 0, 0, 0)


def _either(flag: Dim, yes: Dim, no: Dim) -> Dim:
    return flag * yes + (1 - flag) * no


def share_transforms(context: Context) -> None:
    for readers in context.transformed.values():
        if len(readers) > 1:
            _share(context, readers)


def _share(context: Context, readers: list[Reader]) -> None:
    first, tiles = readers[0].step.kernel, readers[0].tiles
    room = round_up(max(reader.depth for reader in readers), LINE)
    split = decide(_split, 4, tiles, first.points, tile_quantum(first.rows), room, context.threads)
    shares, blocks, slots, size = split
    if shares == 0:
        return
    kept, ready = View(Buffer("temporary", size), FLOAT32, (size // 4,), (1,)), 0
    for step, depth, _, split_at in readers:
        if depth < ready and depth % STEP:
            continue  # Its zero weights would meet the next channels, where a NaN may be.
        arguments, kernel = step.arguments, step.kernel
        for at, value in enumerate((blocks, 1, 0), split_at):
            arguments[at] = _either(shares, value, arguments[at])
        arguments += [kept, shares * room, shares * ready]
        width, operands = kernel.vectors * context.isa.lanes, len(kernel.epilogue.modes)
        scratch = call(scratch_bytes, kernel.points, slots, depth, width, operands)
        step.kernel = replace(kernel, shares=True)
        step.jobs, step.scratch = _either(shares, blocks, step.jobs), _either(shares, scratch, step.scratch)
        ready = max(ready, depth // LINE * LINE)
