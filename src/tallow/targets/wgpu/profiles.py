"""What lowering knows of an adapter: its limits, its tile shapes, and rough rates for choosing by cost."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    """A workgroup's block of a matrix product, and each thread's part of it, which stays in registers."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    slices: int = 1  # Sets of threads that share out the depth, and add up their sums at the end.

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns) * self.slices

    @property
    def shared_bytes(self) -> int:
        return 4 * self.depth * (self.rows + 2 + self.columns)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}/{self.thread_rows}x{self.thread_columns}"


class Limits(NamedTuple):
    """The defaults are the least that WebGPU promises."""

    binding_bytes: int = 128 << 20
    buffers: int = 8  # In one shader.
    shared_bytes: int = 16 << 10
    groups: int = 65535  # Along one dimension.
    uniform_alignment: int = 256
    loop_turns: int = 1 << 31  # Not WebGPU's: lavapipe silently leaves a loop after 65,535.


class Profile(NamedTuple):
    tiles: tuple[Tile, ...]  # One for each of WIDTHS.
    flops: float  # Each second.
    bandwidth: float
    busy_groups: int  # With fewer workgroups than this, part of the GPU idles and SMALL_TILE is better.
    batch_seconds: float = 0.025  # Estimated work in one command buffer. Watchdogs allow about 2 s.
    limits: Limits = Limits()

    def seconds(self, flops: float, traffic: float) -> float:
        return flops / self.flops + traffic / self.bandwidth + LAUNCH_SECONDS

    def tile_for(self, columns: int | None) -> Tile:
        """The tile that wastes least on so many columns. A narrow one loads more for each product."""
        if columns is None:
            return self.tiles[WIDTHS.index(64)]
        return min(self.tiles, key=lambda tile: (columns + -columns % tile.columns) * (1 + 12 / tile.columns))


LAUNCH_SECONDS = 4e-6
WIDTHS = (4, 16, 32, 64, 128)
SMALL_TILE = Tile(32, 32, 32, 4, 4, slices=4)

# What tuning tries for each width. All fit the least limits.
CANDIDATES: dict[int, tuple[Tile, ...]] = {
    4: (Tile(128, 4, 16, 1, 4), Tile(256, 4, 8, 4, 4)),
    16: (Tile(128, 16, 16, 4, 4), Tile(256, 16, 8, 8, 4), Tile(128, 16, 8, 8, 8)),
    32: (Tile(128, 32, 16, 8, 4), Tile(64, 32, 16, 4, 4), Tile(128, 32, 8, 8, 8)),
    64: (Tile(128, 64, 16, 8, 4), Tile(64, 64, 16, 4, 4), Tile(64, 64, 16, 8, 8)),
    128: (Tile(128, 128, 8, 8, 8), Tile(64, 128, 16, 8, 4), Tile(64, 64, 16, 4, 4)),
}


def _tiles(*choices: int) -> tuple[Tile, ...]:
    return tuple(CANDIDATES[width][choice] for width, choice in zip(WIDTHS, choices, strict=True))


# Integrated GPUs have fewer registers for each thread. The rates only need to be of the right order.
PROFILES = {
    "discrete": Profile(_tiles(0, 0, 0, 0, 0), flops=8e12, bandwidth=4e11, busy_groups=64),
    "apple": Profile(_tiles(0, 0, 0, 0, 1), flops=2e12, bandwidth=1e11, busy_groups=24),
    "integrated": Profile(_tiles(0, 0, 1, 1, 2), flops=5e11, bandwidth=3e10, busy_groups=12),
    "software": Profile(_tiles(1, 2, 2, 2, 0), flops=4e9, bandwidth=1e9, busy_groups=0, batch_seconds=0.25),
}
