"""Lets Winograd steps that read the same channels transform them only once.

Each layer of a dense block reads all that the one before it read, and a little more. Transformed
data is over twice the size of the image, so this pays only while it stays in the last cache.
"""

from __future__ import annotations

from dataclasses import replace

from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim, call
from tallow.ir.types import FLOAT32
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.winograd import STEP, Winograd, block_unit, scratch_bytes, shared_bytes
from tallow.targets.cpu.lowering.context import Context, Draft
from tallow.targets.cpu.lowering.splits import ceil_div, decide, round_up

MAX_SHARED_BYTES = 12 << 20
# Blocks need not fit L2 here, so they are taller than usual, and read the weights less often.
MIN_TILES, BLOCK_TILES = 24, 36


def _split(tiles: int, points: int, rows: int, room: int, threads: int) -> tuple[int, ...]:
    """1 if sharing pays, and then the tile blocks, the slots of each, and the bytes to keep."""
    if tiles < MIN_TILES * threads:
        return 0, 0, 0, 0
    blocks, unit = round_up(ceil_div(tiles, BLOCK_TILES), threads), block_unit(tiles, rows, threads)
    slots = ceil_div(ceil_div(tiles, unit), blocks) * unit
    size = blocks * shared_bytes(points, slots, room)
    return (1, blocks, slots, size) if size <= MAX_SHARED_BYTES else (0, 0, 0, 0)


def _either(flag: Dim, yes: Dim, no: Dim) -> Dim:
    return flag * yes + (1 - flag) * no


def share_transforms(context: Context) -> None:
    for readers in context.transformed.values():
        if len(readers) > 1:
            _share(context, readers)


def _share(context: Context, readers: list[Draft]) -> None:
    first, tiles = readers[0].kernel, readers[0].arguments["tiles"]
    assert isinstance(first, Winograd)
    room = round_up(max(reader.arguments["depth"] for reader in readers), LINE)
    split = decide(_split, 4, tiles, first.points, first.rows, room, context.threads)
    shares, blocks, slots, size = split
    if shares == 0:
        return
    kept, ready = View(Buffer("temporary", size), FLOAT32, (size // 4,), (1,)), 0
    for draft in readers:
        arguments, kernel, depth = draft.arguments, draft.kernel, draft.arguments["depth"]
        assert isinstance(kernel, Winograd)
        if depth < ready and depth % STEP:
            continue  # Its zero weights would meet the next channels, where a NaN may be.
        for name, value in {"tile_blocks": blocks, "panel_blocks": 1, "is_far": 0}.items():
            arguments[name] = _either(shares, value, arguments[name])
        arguments["shared"] = {"start": kept, "room": shares * room, "ready": shares * ready}
        width, operands = kernel.vectors * context.isa.lanes, len(kernel.epilogue.modes)
        scratch = call(scratch_bytes, kernel.points, slots, depth, width, operands)
        draft.kernel, draft.jobs = replace(kernel, shares=True), _either(shares, blocks, draft.jobs)
        draft.scratch = _either(shares, scratch, draft.scratch)
        ready = max(ready, depth // LINE * LINE)
