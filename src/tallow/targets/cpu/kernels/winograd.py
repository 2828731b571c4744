"""3x3 convolution by Winograd's method, with both transforms and the products in one job."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tallow.targets.cpu.codegen.builder import U8, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, advance, share, unravel
from tallow.targets.cpu.kernels.winograd_tilings import TILINGS, Transform

# A spare cache line after each plane keeps the planes out of each other's cache sets.
_SKEW = 16


def tile_quantum(rows: int) -> int:
    """Register blocks come in every multiple of this up to `rows`."""
    return next(rows // parts for parts in (3, 2, rows) if rows % parts == 0)


def scratch_bytes(tiling: str, tiles: int, depth: int, width: int, lanes: int) -> int:
    padded_depth = -(-depth // lanes) * lanes
    return 4 * (width + _SKEW + TILINGS[tiling].points ** 2 * (tiles * (padded_depth + width) + 2 * _SKEW))


@dataclass(frozen=True)
class Winograd(Kernel):
    """A job takes a block of tiles through a range of panels, so that what it transforms stays in L2.

    Arguments: the zeros; the input as a `Strided` over [batch, y, x], its height and width; the
    output's height and width; the padding above and to the left; input and output channels; tiles;
    tile blocks and panel blocks; the packed filters; an `Output` over [batch, y, x].
    """

    tiling: str
    rows: int
    vectors: int
    epilogue: Epilogue
    ragged_input: bool  # Whether the channels end in part of a vector.
    ragged_output: bool
    pooled: bool = False  # Keeps only the maximum of each 2x2 block of results.

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


def _on_both_axes(transform: Transform, side: int, at: Callable[[int, int], Val]) -> Iterator[list[Val]]:
    columns = [transform([at(i, j) for i in range(side)]) for j in range(side)]
    for row in zip(*columns, strict=True):
        yield transform(row)


class _Emitter:
    def __init__(self, spec: Winograd, job: Job) -> None:
        self.spec, self.job, self.k, self.lanes = spec, job, job.k, job.isa.lanes
        self.tiling, self.width = TILINGS[spec.tiling], spec.vectors * job.isa.lanes
        self.zeros, self.image = job.address(), Strided(job, 3)
        self.image_size, self.size, self.before = job.sizes(2), job.sizes(2), job.sizes(2)
        self.depth, self.columns, tiles, tile_blocks, panel_blocks = job.sizes(5)
        self.filters = job.address()
        self.output = Output(job, spec.epilogue, 3)

        k, quantum, side = job.k, tile_quantum(spec.rows), self.tiling.outputs
        panel_block, tile_block = unravel(job.index, [panel_blocks, tile_blocks])
        first, stop = share(job, (tiles + (quantum - 1)) // quantum, tile_blocks, tile_block)
        self.slots = (stop - first) * quantum  # Slots past the last tile hold rubbish that nobody reads.
        self.tiles = k.min(self.slots, tiles - first * quantum)
        self.grid = [tiles, *((size + (side - 1)) // side for size in self.size)]
        self.first_tile = unravel(first * quantum, self.grid)
        self.panels = share(job, (self.columns + (self.width - 1)) // self.width, panel_blocks, panel_block)

        # Products are [point][tile][width]. Inputs are [point][group of channels][tile][lane], so
        # that a register block reads them at fixed offsets.
        self.product_plane = self.slots * self.width + _SKEW
        self.input_plane = self.slots * ((self.depth + (self.lanes - 1)) & -self.lanes) + _SKEW
        self.discard = job.scratch
        self.products = job.scratch + -(-self.width // _SKEW) * _SKEW
        self.inputs = self.products + self.product_plane * self.tiling.points**2

    def emit(self) -> None:
        self._each_tile(self._transform_input)
        with self.k.loop(*self.panels) as panel:
            self._multiply(panel.index)
            self._each_tile(lambda slot, place: self._transform_output(slot, place, panel.index * self.width))

    def _each_tile(self, body: Callable[[Val, list[Val]], None]) -> None:
        with self.k.loop(0, self.tiles, 1, self.first_tile) as tile:
            body(tile.index, tile.carried)
            tile.carried = advance(self.k, tile.carried, self.grid)

    def _transform_input(self, slot: Val, place: list[Val]) -> None:
        k, tiling, lanes = self.k, self.tiling, self.lanes
        image, *cell = place
        top, left = (c * (tiling.outputs // tiling.zoom) - b for c, b in zip(cell, self.before, strict=True))
        offsets = [(left + j) * self.image.strides[2] for j in range(tiling.reads)]
        across = [(left + j).below(self.image_size[1]) for j in range(tiling.reads)]
        pixels = []
        for i in range(tiling.reads):
            line, down = self.image.at(image, top + i), (top + i).below(self.image_size[0])
            pixels.append(
                [k.select(down & ok, line + at, self.zeros) for at, ok in zip(offsets, across, strict=True)]
            )

        with k.loop(0, self.depth, lanes, nonempty=True) as group:
            mask = k.first_lanes(self.depth - group.index, lanes) if self.spec.ragged_input else None
            target = self.inputs + (group.index * self.slots + slot * lanes)
            for row in _on_both_axes(
                tiling.transform_input,
                tiling.reads,
                lambda i, j: (pixels[i][j] + group.index).load(lanes, mask),
            ):
                for value in row:
                    target.store(value)
                    target = target + self.input_plane

    def _multiply(self, panel: Val) -> None:
        k, job, spec, lanes, width = self.k, self.job, self.spec, self.lanes, self.width
        points, quantum = self.tiling.points**2, tile_quantum(spec.rows)
        # All the register blocks of a point together fetch the next point's filters.
        fetches = -(-width // 16)
        parts = ((self.slots + (spec.rows - 1)) // spec.rows) * fetches
        fetch_step = (parts + (4 * width - 1)) // parts

        def emit_block(height: int) -> None:
            plane = self.inputs + (point.index * self.input_plane + first.index * lanes)
            state = [filters, first.carried[0], *block.zeros(job, height * spec.vectors)]
            with k.loop(0, self.depth, lanes, state, nonempty=True) as group:
                tiles = plane + group.index * self.slots
                count = k.min(self.depth - group.index, lanes) if spec.ragged_input else lanes
                with k.loop(0, count, 1, group.carried, nonempty=True) as lane:
                    weights, cursor, *totals = lane.carried
                    scalars = block.side_by_side(job, tiles + lane.index, height)
                    totals = block.accumulate(
                        job, totals, scalars, block.side_by_side(job, weights, spec.vectors)
                    )
                    lane.carried = [
                        weights + width,
                        block.prefetch_ahead(cursor, fetch_step, fetches),
                        *totals,
                    ]
                group.carried = lane.carried
            block.spill(
                job,
                group.carried[2:],
                self.products + (point.index * self.product_plane + first.index * width),
            )

        with k.loop(0, points) as point:
            filters = self.filters + (panel * points + point.index) * self.depth * width
            following = (filters + self.depth * width).pointing_to(U8)
            with k.loop(0, self.slots, spec.rows, [following], nonempty=True) as first:
                block.by_height(k, self.slots - first.index, range(spec.rows, 0, -quantum), emit_block)
                first.carried = [first.carried[0] + self.depth * fetch_step * fetches]

    def _transform_output(self, slot: Val, place: list[Val], first_column: Val) -> None:
        k, tiling, lanes, output = self.k, self.tiling, self.lanes, self.output
        shrink = 2 if self.spec.pooled else 1
        side, (height, width) = tiling.outputs // shrink, (size // shrink for size in self.size)
        image, top, left = place[0], place[1] * side, place[2] * side
        # A pixel outside the image reads the operands of the tile's first, and writes to `discard`.
        corner, lost = output.row(image, top, left), self.discard + -first_column
        pixels = []
        for i in range(side):
            line = output.moved(corner, i, 1)
            for j in range(side):
                inside, pointers = ((top + i) < height) & ((left + j) < width), output.moved(line, j)
                pixels.append(
                    [k.select(inside, *pair) for pair in zip(pointers, [lost, *corner[1:]], strict=True)]
                )

        with k.loop(0, k.min(self.columns - first_column, self.width), lanes, nonempty=True) as group:
            column = first_column + group.index
            mask = k.first_lanes(self.columns - column, lanes) if self.spec.ragged_output else None
            source = self.products + (slot * self.width + group.index)
            starts = [source]
            while len(starts) < tiling.points:
                starts.append(starts[-1] + self.product_plane)
            down = self.product_plane * tiling.points
            rows = _on_both_axes(
                tiling.transform_output, tiling.points, lambda i, j: (starts[j] + down * i).load(lanes)
            )
            shared = output.shared(column, mask)
            if not self.spec.pooled:
                for pixel, value in zip(pixels, (value for row in rows for value in row), strict=True):
                    output.write(value, pixel, column, mask, shared)
                return
            done = [[output.finish(value, corner, column, mask, shared) for value in row] for row in rows]
            for index, pixel in enumerate(pixels):
                i, j = 2 * (index // side), 2 * (index % side)
                pairs = [extreme("max", row[j], row[j + 1]) for row in done[i : i + 2]]
                (pixel[0] + column).store(extreme("max", *pairs), mask)
