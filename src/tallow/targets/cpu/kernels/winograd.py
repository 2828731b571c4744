"""Stride-1 convolution by Winograd's method, with both transforms and the products in one job."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tallow.targets.cpu.codegen.builder import PTR, U8, Operand, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.block import LINE, LINE_BYTES
from tallow.targets.cpu.kernels.operands import (
    Epilogue,
    Output,
    Strided,
    advance,
    share,
    unravel,
)
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.kernels.winograd_tilings import Tile
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

# A spare cache line after each plane keeps the planes out of each other's cache sets.
_SKEW = LINE
STEP = 4  # Channels in one pass of the innermost loop. Filters are padded to a multiple of it.
MIN_UNITS = 16  # Whole register blocks for each thread, with which one more hardly counts.


def tile_quantum(rows: int) -> int:
    """Register blocks come in every multiple of this up to `rows`."""
    return next(rows // parts for parts in (3, 2, rows) if rows % parts == 0)


def block_unit(tiles: int, rows: int, threads: int) -> int:
    """Low register blocks are slow, so they only serve to share out a few tiles evenly."""
    return rows if tiles >= MIN_UNITS * rows * threads else tile_quantum(rows)


def shared_bytes(points: int, tiles: int, room: int) -> int:
    return 4 * points * (tiles * room + _SKEW)


def scratch_bytes(points: int, tiles: int, depth: int, width: int, operands: int) -> int:
    planes = points * (tiles * (-(-depth // LINE) * LINE + width) + 2 * _SKEW)
    return 4 * (width + _SKEW + planes) + 8 * tiles * (operands + 2)


class Winograd(Kernel):
    """A job takes a block of tiles through a range of panels, so that what it transforms stays in L2.

    A tile's pixels are a dilation apart, so a dilated convolution is several interleaved plain ones.
    """

    tile: Tile
    rows: int
    vectors: int
    epilogue: Epilogue
    ragged_input: bool  # Whether the channels end in part of a vector.
    ragged_output: bool
    summation: Summation  # Over lines of channels.
    pooled: bool = False  # Keeps only the maximum of each 2x2 block of results.
    shares: bool = False  # Leaves its transformed input for later steps with the same blocks.

    @property
    def points(self) -> int:
        return self.tile[0].points * self.tile[1].points

    def parameters(self) -> Parameters:
        shared: Parameters = {
            "start": Address(),
            "room": SIZE,  # The channels that fit there, or 0 to use scratch after all.
            "ready": SIZE,  # Those that are there already.
        }
        return {
            "zeros": Address(),
            "image": Strided.parameters(3),  # Over [batch, y, x], like the output.
            **dict.fromkeys(("input_size", "output_size", "before", "dilations"), [SIZE] * 2),
            **named_sizes("depth", "columns"),  # A group's input and output channels.
            **named_sizes("tiles", "tile_blocks", "panel_blocks"),
            "unit": SIZE,  # Blocks begin at multiples of so many tiles: see `block_unit`.
            "is_far": SIZE,  # Whether the input is too large to be in cache.
            "groups": SIZE,
            "filters": Address(),
            "output": Output.parameters(self.epilogue, 3),
            "shared": shared if self.shares else None,
        }

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


def _on_both_axes(
    transforms: Sequence[Callable[[Sequence[Val]], list[Val]]],
    shape: Sequence[int],
    at: Callable[[int, int], Val],
) -> Iterator[list[Val]]:
    columns = [transforms[0]([at(i, j) for i in range(shape[0])]) for j in range(shape[1])]
    for row in zip(*columns, strict=True):
        yield transforms[1](row)


class _Place(NamedTuple):
    """What a register block multiplies: point (i, j) of the tiles from `slot` on, for one panel."""

    i: Val
    j: Val
    slot: Val
    column: Val


class _Emitter:
    def __init__(self, spec: Winograd, job: Job) -> None:
        self.spec, self.job, self.k, self.lanes = spec, job, job.k, job.isa.lanes
        self.tile, self.width, self.shrink = spec.tile, spec.vectors * job.isa.lanes, 2 if spec.pooled else 1
        self.written = [tiling.outputs // self.shrink for tiling in spec.tile]
        a = job.arguments
        self.zeros, self.image, self.image_size = a.zeros, Strided(a.image), a.input_size
        self.size, self.before, self.dilations = a.output_size, a.before, a.dilations
        self.depth, self.columns, tiles, tile_blocks = a.depth, a.columns, a.tiles, a.tile_blocks
        panel_blocks, self.is_far, groups, self.filters = a.panel_blocks, a.is_far, a.groups, a.filters
        self.output = Output(job, spec.epilogue)

        k, quantum, unit = job.k, tile_quantum(spec.rows), a.unit
        panel_block, tile_block, group = unravel(job.index, [panel_blocks, tile_blocks, groups])
        units = (tiles + unit - 1) // unit
        first, stop = share(job, units, tile_blocks, tile_block)
        self.tiles = k.min(stop * unit, tiles) - first * unit
        # Slots past the last tile hold rubbish that nobody reads.
        self.slots = (self.tiles + (quantum - 1)) // quantum * quantum
        # The slots of the largest block. All blocks are laid out alike, so that one can fetch the next.
        self.pitch = (units + tile_blocks - 1) // tile_blocks * unit
        self.grid = [tiles]  # A place in it is an image and then, along y and x, a cell and a phase.
        for size, tiling, dilation in zip(self.size, spec.tile, self.dilations, strict=True):
            self.grid += [(size + dilation * tiling.outputs - 1) // (dilation * tiling.outputs), dilation]
        self.first_tile = unravel(first * unit, self.grid)
        self.steps = (self.depth + (STEP - 1)) & -STEP
        panels = (self.columns + (self.width - 1)) // self.width
        self.panels = share(job, panels, panel_blocks, panel_block)
        self.image.start += group * self.depth
        self.filters += group * panels * self.steps * (self.width * spec.points)
        self.output.skip(group * self.columns)

        # Products are [point][tile][width]. Inputs are [point][line of channels][tile][channel], so
        # that a register block reads them at fixed offsets.
        self.product_plane = self.slots * self.width + _SKEW
        self.input_plane = self.pitch * ((self.depth + (LINE - 1)) & -LINE) + _SKEW
        self.discard = job.scratch
        self.products = job.scratch + -(-self.width // _SKEW) * _SKEW
        self.inputs = self.products + self.product_plane * spec.points
        self.sources = (self.inputs + self.input_plane * spec.points).pointing_to(PTR)
        self.targets = [self.sources + self.slots * (i + 1) for i in range(1 + len(spec.epilogue.modes))]
        self.ready = k.lift(0)
        if spec.shares:
            kept, room, self.ready = a.shared.start, a.shared.room, a.shared.ready
            self.is_kept = room > 0
            self.input_plane = k.select(self.is_kept, self.pitch * room + _SKEW, self.input_plane)
            kept += self.input_plane * spec.points * tile_block
            self.inputs = k.select(self.is_kept, kept, self.inputs)

    def emit(self) -> None:
        self._note_places()
        self._each_tile(self._transform_input)
        with self.k.loop(*self.panels) as panel:
            self._multiply(panel.index)
            self._each_tile(lambda slot, place: self._transform_output(slot, place, panel.index * self.width))

    def _each_tile(self, body: Callable[[Val, list[Val]], None]) -> None:
        with self.k.loop(0, self.tiles, 1, self.first_tile) as tile:
            body(tile.index, tile.carried)
            tile.carried = advance(self.k, tile.carried, self.grid)

    def _corner(self, place: list[Val], sides: Sequence[int]) -> list[Val]:
        cells = zip(place[1::2], place[2::2], self.dilations, sides, strict=True)
        return [cell * dilation * side + phase for cell, phase, dilation, side in cells]

    def _input_corner(self, place: list[Val]) -> list[Val]:
        corner = self._corner(place, [tiling.outputs // tiling.zoom for tiling in self.tile])
        return [at - before for at, before in zip(corner, self.before, strict=True)]

    def _transform_input(self, slot: Val, place: list[Val]) -> None:
        k, lanes, reads = self.k, self.lanes, [tiling.reads for tiling in self.tile]
        top, left = self._input_corner(place)
        xs = [left + self.dilations[1] * j for j in range(reads[1])]
        across = [(x * self.image.strides[2], x.below(self.image_size[1])) for x in xs]
        pixels = []
        for y in [top + self.dilations[0] * i for i in range(reads[0])]:
            line, down = self.image.at(place[0], y), y.below(self.image_size[0])
            pixels.append([k.select(down & inside, line + at, self.zeros) for at, inside in across])

        with k.loop(self.ready, self.depth, lanes) as group:
            mask = k.first_lanes(self.depth - group.index, lanes) if self.spec.ragged_input else None
            line, within = group.index & -LINE, group.index & (LINE - 1)
            target = self.inputs + (line * self.pitch + slot * LINE + within)
            for row in _on_both_axes(
                [tiling.transform_input for tiling in self.tile],
                reads,
                lambda i, j: (pixels[i][j] + group.index).load(lanes, mask),
            ):
                for value in row:
                    target.store(value)
                    target = target + self.input_plane

    def _note_places(self) -> None:
        """Lists where this job's tiles will go, and where the next job's are, for prefetching."""
        k = self.k
        with k.loop(0, self.slots, 1, self.first_tile) as tile:
            row = self.output.row(tile.carried[0], *self._corner(tile.carried, self.written))
            for table, pointer in zip(self.targets, row, strict=True):
                table[tile.index] = pointer
            tile.carried = advance(k, tile.carried, self.grid)
        with k.loop(0, self.slots, 1, tile.carried) as tile:
            self.sources[tile.index] = self.image.at(tile.carried[0], *self._input_corner(tile.carried))
            tile.carried = advance(k, tile.carried, self.grid)

    def _multiply(self, panel: Val) -> None:
        k, spec, width, (down, across) = self.k, self.spec, self.width, self.tile
        # All the register blocks of a point together fetch the next point's filters.
        blocks = (self.slots + (spec.rows - 1)) // spec.rows
        self.fetch_step = (blocks + (LINE_BYTES - 1)) // blocks
        self.is_first_panel = panel.equals(self.panels[0])
        self.looks_ahead = self.is_far.differs(0) & (panel + 1).equals(self.panels[1])
        with k.loop(0, down.points) as i, k.loop(0, across.points) as j:
            point = i.index * across.points + j.index
            filters = self.filters + (panel * spec.points + point) * self.steps * width
            following = (filters + self.steps * width).pointing_to(U8)
            with k.loop(0, self.slots, spec.rows, [following], nonempty=True) as first:
                place = _Place(i.index, j.index, first.index, panel * width)
                block.by_height(
                    k,
                    self.slots - first.index,
                    range(spec.rows, 0, -tile_quantum(spec.rows)),
                    lambda height: self._multiply_block(height, place, filters, first.carried[0]),
                )
                first.carried = [first.carried[0] + (self.steps * width // LINE) * self.fetch_step]

    def _multiply_block(self, height: int, place: _Place, filters: Val, cursor: Val) -> None:
        k, job, spec, width = self.k, self.job, self.spec, self.width
        point = place.i * self.tile[1].points + place.j
        plane = self.inputs + (point * self.input_plane + place.slot * LINE)
        is_last = place.slot + height >= self.slots
        next_block = k.select(is_last, self.inputs + (point + 1) * self.input_plane, plane + height * LINE)
        unroll = STEP if height == spec.rows else 1
        self._fetch_outputs(height, place)

        def add_channels(start: Operand, stop: Val, state: list[Val]) -> list[Val]:
            with k.loop(start, stop, LINE, state, nonempty=True) as group:
                self._fetch_inputs(height, place, group.index)
                tiles = plane + group.index * self.pitch
                if spec.shares:
                    self._fetch_kept(height, tiles, group.index)
                count, following = k.min(self.steps - group.index, LINE), tiles + self.pitch * LINE
                following = k.select(group.index + LINE < self.steps, following, next_block)
                with k.loop(0, count, unroll, group.carried, nonempty=True) as lane:
                    weights, cursor, *totals = lane.carried
                    tile_lines = -(-height * unroll // LINE)  # Of the next line of channels, drawn into L1.
                    for line in range(tile_lines):
                        (following + lane.index * (tile_lines * LINE // unroll) + line * LINE).prefetch()
                    for step in range(unroll):
                        scalars = [tiles + lane.index + (row * LINE + step) for row in range(height)]
                        vectors = block.side_by_side(job, weights + step * width, spec.vectors)
                        totals = block.accumulate(job, totals, scalars, vectors)
                        lines = -(-(step + 1) * width // LINE) - -(-step * width // LINE)
                        cursor = block.prefetch_ahead(cursor, self.fetch_step, lines)
                    lane.carried = [weights + unroll * width, cursor, *totals]
                group.carried = lane.carried
            return group.carried

        zeros = block.zeros(job, height * spec.vectors)
        _, _, *totals = spec.summation.add_up(self.steps, add_channels, zeros, [filters, cursor], LINE)
        block.spill(job, totals, self.products + (point * self.product_plane + place.slot * width))

    def _offset(self, tensor: Strided, place: _Place) -> Val:
        down, across = (
            stride * step for stride, step in zip(tensor.strides[1:], self.dilations, strict=True)
        )
        return place.i * down + place.j * across

    def _fetch_inputs(self, height: int, place: _Place, channel: Val) -> None:
        """While point (i, j) is multiplied, pixel (i, j) of the next job's tiles comes into L2."""
        own = self.tile[1].outputs // self.tile[1].zoom  # The other columns are the next tile's.
        with self.k.when(self.looks_ahead & (place.i < self.tile[0].reads) & (place.j < own)):
            offset = self._offset(self.image, place) + channel
            for row in range(height):
                (self.sources[place.slot + row] + offset).prefetch(level=2)

    def _fetch_kept(self, height: int, tiles: Val, channel: Val) -> None:
        """Draws into L2 a later point's kept channels, and the place where the next job adds its own."""
        with self.k.when(self.is_kept & self.is_first_panel):
            points = self.k.select(channel < self.ready, 2, self.spec.points)
            for row in range(height):
                (tiles + self.input_plane * points + row * LINE).prefetch(level=2)

    def _fetch_outputs(self, height: int, place: _Place) -> None:
        k, output = self.k, self.output
        tensors = zip(
            self.targets, [output.result, *output.operands], ["full", *output.epilogue.modes], strict=True
        )
        with k.when((place.i < self.written[0]) & (place.j < self.written[1])):
            for table, tensor, mode in tensors:
                if mode != "full":
                    continue
                offset = self._offset(tensor, place) + place.column
                with k.loop(place.slot, place.slot + height, nonempty=True) as tile:
                    for column in range(0, self.width, LINE):
                        (table[tile.index] + offset + column).prefetch(level=2)

    def _transform_output(self, slot: Val, place: list[Val], first_column: Val) -> None:
        k, lanes, output, points = self.k, self.lanes, self.output, [tiling.points for tiling in self.tile]
        (top, left), (height, width) = (
            self._corner(place, self.written),
            (n // self.shrink for n in self.size),
        )
        # A pixel outside the image reads the operands of the image's first, and writes to `discard`.
        corner, first = output.row(place[0], top, left), output.row(place[0])
        lost, pixels = [self.discard + -first_column, *first[1:]], []
        for y in [self.dilations[0] * i for i in range(self.written[0])]:
            line = output.moved(corner, y, 1)
            for x in [self.dilations[1] * j for j in range(self.written[1])]:
                inside, pointers = ((top + y) < height) & ((left + x) < width), output.moved(line, x)
                pixels.append([k.select(inside, *pair) for pair in zip(pointers, lost, strict=True)])

        with k.loop(0, k.min(self.columns - first_column, self.width), lanes, nonempty=True) as group:
            column = first_column + group.index
            mask = k.first_lanes(self.columns - column, lanes) if self.spec.ragged_output else None
            source = self.products + (slot * self.width + group.index)
            starts = [source]
            while len(starts) < points[1]:
                starts.append(starts[-1] + self.product_plane)
            down = self.product_plane * points[1]
            rows = _on_both_axes(
                [tiling.transform_output for tiling in self.tile],
                points,
                lambda i, j: (starts[j] + down * i).load(lanes),
            )
            shared = output.shared(column, mask)
            if not self.spec.pooled:
                for pixel, value in zip(pixels, (value for row in rows for value in row), strict=True):
                    output.write(value, pixel, column, mask, shared)
                return
            done = [[output.finish(value, first, column, mask, shared) for value in row] for row in rows]
            for index, pixel in enumerate(pixels):
                i, j = (2 * at for at in divmod(index, self.written[1]))
                pairs = [extreme("max", row[j], row[j + 1]) for row in done[i : i + 2]]
                (pixel[0] + column).store(extreme("max", *pairs), mask)
