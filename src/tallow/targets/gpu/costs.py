"""Estimates how long a matmul takes, and so chooses its tile and into how many parts its depth is cut."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tallow.targets.gpu.profiles import Profile
from tallow.targets.gpu.tiles import Tile

_PARTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
# Rounding adds up in a long sum, so a thread's is cut into short ones once it has this many terms.
_MAX_UNCUT_TERMS, _CUT_TERMS = 8192, 256
_TYPICAL_SIZES = (4, 64, 1024)  # For columns or a depth that vary.
_TOLERANCE = 1.1  # A kernel is only compiled if it saves this much at some size.


class Extents(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int


class MatMulMethod(NamedTuple):
    """One kernel."""

    tile: Tile
    is_cut: bool


class MatMulChoice(NamedTuple):
    seconds: float
    method: MatMulMethod
    parts: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def seconds(profile: Profile, tile: Tile, speed: float, extents: Extents, parts: int) -> float:
    batches, rows, columns, depth = extents
    groups = parts * batches * _ceil_div(rows, tile.rows) * _ceil_div(columns, tile.columns)
    bands = _ceil_div(_ceil_div(depth, parts), tile.depth)
    band = 2 * tile.rows * tile.columns * tile.depth * profile.cores / (speed * profile.flops)
    load = _ceil_div(groups, profile.cores)
    result = 4 * batches * rows * columns
    total = profile.launch_seconds + max(load * (bands + 1) * band, (bands + 2) * profile.latency)
    return total + profile.seconds(0, 2 * parts * result) * (parts > 1)


def _choices(profile: Profile, method: MatMulMethod, extents: Extents) -> list[MatMulChoice]:
    tile, (batches, rows, columns, depth) = method.tile, extents
    is_long = depth > _MAX_UNCUT_TERMS * tile.slices
    room = profile.limits.binding_bytes // max(4 * batches * rows * (columns + 3), 1)
    if not method.is_cut:
        counts = [1]
    elif is_long:
        # The partial sums may take as much memory as the two sides do.
        room = min(room, depth * (rows + columns) // max(rows * columns, 1))
        counts = [min(_ceil_div(depth, _CUT_TERMS * tile.slices), room)] * (room > 1)
    else:
        counts = [parts for parts in _PARTS if parts <= min(room, depth // tile.depth)]
    speed, penalty = dict(profile.tiles)[tile], 1e6 if is_long and not method.is_cut else 1
    return [
        MatMulChoice(seconds(profile, tile, speed, extents, parts) * penalty, method, parts)
        for parts in counts
    ]


@functools.lru_cache(4096)
def choose(profile: Profile, methods: tuple[MatMulMethod, ...], *extents: int) -> MatMulChoice:
    return min(choice for method in methods for choice in _choices(profile, method, Extents(*extents)))


@functools.lru_cache(1024)
def shortlist(profile: Profile, *known: int | None, min_rows: int = 1) -> tuple[MatMulMethod, ...]:
    """Few methods, with a good one for every size. `known` are `Extents`, with None for what varies."""
    tiles = [tile for tile, _ in profile.tiles if tile.shared_bytes <= profile.limits.shared_bytes]
    methods = [MatMulMethod(tile, is_cut) for is_cut in (False, True) for tile in tiles]
    batches, rows, columns, depth = known
    cases = [
        Extents(batches or 1, down, across, deep)
        for down in ([4**power for power in range(10) if 4**power >= min_rows] if rows is None else [rows])
        for across in (_TYPICAL_SIZES if columns is None else [columns])
        for deep in ((*_TYPICAL_SIZES, 1 << 20) if depth is None else [depth])
    ]
    times = {
        method: [
            min((one.seconds for one in _choices(profile, method, case)), default=math.inf) for case in cases
        ]
        for method in methods
    }
    best = [min(column) for column in zip(*times.values(), strict=True)]

    def regret(chosen: list[MatMulMethod]) -> float:
        reached = (min(column) for column in zip(*(times[method] for method in chosen), strict=True))
        return sum(
            math.log(max(time / least / _TOLERANCE, 1)) for time, least in zip(reached, best, strict=True)
        )

    # One that is not cut comes first, since it takes any size.
    chosen = [min(methods[: len(tiles)], key=lambda method: (regret([method]), sum(times[method])))]
    while regret(chosen) > 0:
        chosen.append(min(methods, key=lambda method: (regret([*chosen, method]), sum(times[method]))))
    return tuple(chosen)
