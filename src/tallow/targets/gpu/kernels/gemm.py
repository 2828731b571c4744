"""Matmuls, and convolutions as matmuls whose left side is gathered on the way in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, ceil_div, product, round_up
from tallow.targets.gpu.codegen.builder import Builder, Kernel, SharedMemory, Val, Variable
from tallow.targets.gpu.codegen.tensors import LANES, Output, OutputVec4, Vec4s, Writer, each_vec4
from tallow.targets.gpu.codegen.types import VEC4
from tallow.targets.gpu.codegen.unpacking import PackedRows, unpack
from tallow.targets.gpu.kernels.patches import Patches, PatchGeometry
from tallow.targets.gpu.tiles import Tile
from tallow.targets.shared import strides

_CELLS_AT_ONCE = 4  # Whose epilogues' operands are held in registers together.
_PARTS_AT_ONCE, _PARTS_IN_A_RUN = 4, 128


class Product(NamedTuple):
    """For each batch entry, `rows` rows of the left side times one matrix on the right.

    `left` is [*batch, *rows, *space, channels] and `right` is [*batch, depth, columns]. The depth runs
    over the window's taps and, within each, over the channels, rounded up to whole vec4s.
    """

    left: View
    window: PatchGeometry
    right: View | PackedRows
    output: Output
    rows: Dim

    @property
    def batches(self) -> Dim:
        return product(self.right.shape[:-2])

    @property
    def depth(self) -> Dim:
        return self.right.shape[-2]


def _spread(index: Val, first: int, second: int, *, first_is_fast: bool) -> tuple[Val, Val]:
    """A position in a grid. Neighbouring threads should read neighbouring memory."""
    return (index % first, index // first) if first_is_fast else (index // second, index % second)


def _is_crosswise(view: View) -> bool:
    return not strides.is_unit(view, -1) and 1 in view.strides


class _RightSide:
    """This thread's part of each band. With `threads` at work, it fills `cells` of workgroup memory."""

    def __init__(
        self, k: Builder, right: View | PackedRows, tile: Tile, batch: Val, first_column: Val
    ) -> None:
        # Packed weights run along the depth, so a thread takes a square of them, and turns it.
        self._k, self._right, self._high = k, right, 4 if isinstance(right, PackedRows) else 1
        down, across = tile.depth // self._high, tile.columns // 4
        self.threads = min(down * across, tile.threads)
        assert down * across % self.threads == 0
        is_crosswise = isinstance(right, PackedRows) or _is_crosswise(right)
        spots = [
            _spread(k.thread + more, down, across, first_is_fast=is_crosswise)
            for more in range(0, down * across, tile.threads)
        ]
        self._places = [(y * self._high, first_column + x * 4) for y, x in spots]
        self.cells = [
            tile.left_vec4s + (y * self._high + more) * across + x
            for y, x in spots
            for more in range(self._high)
        ]
        if isinstance(right, View):
            self._source = Vec4s(k, right)
            self._start = self._source.address(k.unravel(batch, right.shape[:-2]))

    def load(self, done: Val, is_wanted: Callable[[Val], Val]) -> list[Val]:
        """Zeros at each depth that is not wanted."""
        k, right, vec4s = self._k, self._right, []
        for at, column in self._places:
            if isinstance(right, View):
                row = self._start + (done + at) * k.stride(right.strides[-2])
                vec4s.append(self._source.load_or_zero(row, column, is_wanted(done + at)))
                continue
            square = [k.variable(0, VEC4) for _ in LANES]
            with k.when(is_wanted(done + at)):
                last = k.size(right.rows - 1)
                fours = [unpack(k, right, k.min(column + lane, last), done + at, 4) for lane in LANES]
                for deeper, vec4 in enumerate(square):
                    vec4.value = k.vec4([four(deeper) for four in fours])
            vec4s += [vec4.value for vec4 in square]
        return vec4s


class _Fetcher:
    """Brings one band of depth after another from device memory to registers, and on to workgroup memory.

    There the left side is [vec4 of depth, row] and the right side [depth, vec4 of columns].
    """

    def __init__(
        self,
        k: Builder,
        work: Product,
        tile: Tile,
        batch: Val,
        corner: tuple[Val, Val],
        depths: tuple[Val, Val],
    ) -> None:
        self._k, self._tile, (top, first_column), (begin, self._end) = k, tile, corner, depths
        self._left, depth_vec4s = Patches(k, work.left, work.window), tile.depth // 4

        # A thread takes one vec4 of depth from several rows. Rows past the end repeat the last.
        at_once = min(tile.threads // depth_vec4s, tile.rows)
        assert tile.rows % at_once == 0
        self._left_threads, rows = at_once * depth_vec4s, k.size(work.rows)
        row, vec4 = _spread(k.thread, at_once, depth_vec4s, first_is_fast=_is_crosswise(work.left))
        own_rows = [row + more for more in range(0, tile.rows, at_once)]
        self._corners = [self._left.corner(batch * rows + k.min(top + each, rows - 1)) for each in own_rows]
        self._left_cells = [vec4 * tile.pitch + each for each in own_rows]
        self._at = k.variable(begin + vec4 * 4)
        self._channels = None
        if work.window.sizes:  # The tap and the channel advance without a division.
            channels = sizes.maximum(round_up(work.left.shape[-1], 4), 4)
            self._channels = k.size(channels)
            self._leaps = k.size(tile.depth // channels), k.size(tile.depth % channels)
            self._tap = k.variable(self._at.value // self._channels)
            self._channel = k.variable(self._at.value - self._tap.value * self._channels)

        self._right = _RightSide(k, work.right, tile, batch, first_column)
        self._held = [k.variable(0, VEC4) for _ in (*self._left_cells, *self._right.cells)]

    def _among(self, threads: int, condition: Val) -> Val:
        return condition if threads == self._k.threads else condition & (self._k.thread < threads)

    def fetch(self, done: Val) -> None:
        """The band that starts at the depth `done`, with zeros past the ends. Bands come in order."""
        k, channel, points = self._k, self._at.value, self._corners
        wanted = self._among(self._left_threads, channel < self._end)
        self._at.value += self._tile.depth
        if self._channels is not None:
            channel, reach = self._channel.value, self._left.reach(self._tap.value)
            points = [corner.moved(reach) for corner in points]
            following = channel + self._leaps[1]
            wraps = following >= self._channels
            self._channel.value = k.select(wraps, following - self._channels, following)
            self._tap.value += self._leaps[0] + k.select(wraps, 1, 0)
        vec4s = [self._left.load(point, channel, wanted) for point in points]
        vec4s += self._right.load(done, lambda at: self._among(self._right.threads, at < self._end))
        for held, vec4 in zip(self._held, vec4s, strict=True):
            held.value = vec4

    def deposit(self, room: SharedMemory) -> None:
        k, held = self._k, iter(self._held)
        for threads, cells in (
            (self._left_threads, self._left_cells),
            (self._right.threads, self._right.cells),
        ):
            with k.when(k.thread < threads):
                for cell in cells:
                    room[cell] = next(held).value


def _seat(member: Val, tile: Tile) -> tuple[Val, Val]:
    """The first row and vec4 of a thread of a slice; its others are spread out from there.

    Threads sit in squares of four, since workgroup memory is faster where neighbours read the same vec4.
    """
    if tile.high % 2:
        return member // tile.wide, member % tile.wide
    return member // (2 * tile.wide) * 2 + (member & 1), (member >> 1) % tile.wide


def matmul(name: str, work: Product, tile: Tile, parts: Dim = 1) -> Kernel:
    """Both sides pass through workgroup memory, in bands that are fetched while the last is multiplied.

    With several `parts`, each sums a stretch of the depth into rows of its own, as if it were a batch entry.
    """
    k = Builder(name, tile.threads)
    grid = [parts, work.batches, ceil_div(work.rows, tile.rows), ceil_div(work.output.columns, tile.columns)]
    span = round_up(ceil_div(work.depth, parts), tile.depth)
    k.groups, k.iterations = product(grid), span // tile.depth
    part, batch, down, across = k.unravel(k.group, grid)
    top, first_column, begin = down * tile.rows, across * tile.columns, part * k.size(span)
    end = k.min(begin + k.size(span), k.size(work.depth))
    fetcher, room = (
        _Fetcher(k, work, tile, batch, (top, first_column), (begin, end)),
        k.shared(VEC4, tile.room),
    )

    members, column_vec4s = tile.high * tile.wide, tile.columns // 4
    slice_, (y, x) = k.thread // members, _seat(k.thread % members, tile)
    sums = [[k.variable(0, VEC4) for _ in range(tile.thread_columns // 4)] for _ in range(tile.thread_rows)]
    left, right = slice_ * tile.pitch + y, slice_ * (4 * column_vec4s) + x + tile.left_vec4s
    fetcher.fetch(begin)
    with k.loop(end, begin, tile.depth) as done:
        fetcher.deposit(room)
        # Were these loads after the barrier, a compiler would put them off to save registers.
        fetcher.fetch(done + tile.depth)
        k.barrier()  # Everyone has written this band.
        for step in range(0, tile.depth // 4, tile.slices):
            a = [room[left + (step * tile.pitch + more)] for more in range(0, tile.rows, tile.high)]
            for lane in LANES:
                start = (4 * step + lane) * column_vec4s
                b = [room[right + (start + more)] for more in range(0, column_vec4s, tile.wide)]
                for factors, row_sums in zip(a, sums, strict=True):
                    factor = k.lift(factors[lane], VEC4)
                    for other, total in zip(b, row_sums, strict=True):
                        total.value = k.fma(factor, other, total.value)
        k.barrier()  # Everyone has read this band.

    writer, rows, columns = Writer(k, work.output), k.size(work.rows), k.size(work.output.columns)
    first_row = (part * k.size(work.batches) + batch) * rows

    def cell(y: Val, x: Val, index: Val | int, vec4: Val) -> OutputVec4:
        """The sum at `index` of the thread that sits at `y` and `x`."""
        row = top + y + index // len(sums[0]) * tile.high
        column = first_column + (x + index % len(sums[0]) * tile.wide) * 4
        inside = k.min(row, rows - 1), k.min(column, (columns - 1) & ~3)
        return OutputVec4(first_row + inside[0], inside[1], vec4, (row < rows) & (column < columns))

    totals = [total for row_sums in sums for total in row_sums]
    if tile.slices == 1:
        cells = [cell(y, x, index, total.value) for index, total in enumerate(totals)]
    else:
        cells = []
        for index, member, vec4, wanted in _add_slices(k, tile, room, totals):
            found = cell(*_seat(member, tile), index, vec4)
            cells.append(found._replace(wanted=found.wanted & wanted))
    for first in range(0, len(cells), _CELLS_AT_ONCE):
        writer.write_all(cells[first : first + _CELLS_AT_ONCE])
    return k.finish()


def _add_slices(
    k: Builder, tile: Tile, room: SharedMemory, totals: Sequence[Variable]
) -> list[tuple[Val, Val, Val, Val]]:
    """Shares out the whole sums. This thread gets (index, member, sum, whether it exists) for each."""
    members, found = tile.threads // tile.slices, []
    at_once = min(len(totals), 1 << (tile.room // tile.threads).bit_length() - 1)
    for first in range(0, len(totals), at_once):
        if first:
            k.barrier()  # Everyone has read what was there.
        for place, total in enumerate(totals[first : first + at_once]):
            room[k.thread + place * tile.threads] = total.value
        k.barrier()
        for more in range(0, at_once * members, tile.threads):
            item, whole = k.thread + more, k.variable(0, VEC4)
            index, member, wanted = item // members, item % members, item < at_once * members
            with k.when(wanted):
                start = index * tile.threads + member
                whole.value = _pairwise([room[start + other] for other in range(0, tile.threads, members)])
            found.append((index + first, member, whole.value, wanted))
    return found


def _pairwise(terms: Sequence[Val]) -> Val:
    half = len(terms) // 2
    return _pairwise(terms[:half]) + _pairwise(terms[half:]) if half else terms[0]


def add_parts(partial: View, output: Output) -> Kernel:
    """Finishes a matmul in parts. `partial` is [parts, the output's rows, its columns in whole vec4s]."""
    k = Builder("add_parts", 128)
    k.iterations = ceil_div(partial.shape[0], _PARTS_AT_ONCE) + ceil_div(partial.shape[0], _PARTS_IN_A_RUN)
    row, column = each_vec4(k, output.rows, output.columns)
    source, parts, total = (
        Vec4s(k, partial.permuted((1, 0, 2))),
        k.size(partial.shape[0]),
        k.variable(0, VEC4),
    )
    start, step = source.address([row]), k.stride(partial.strides[0])
    with k.loop(parts, step=_PARTS_IN_A_RUN) as first:  # Short runs keep a sum of many parts exact.
        run = k.variable(0, VEC4)
        with k.loop(k.min(first + _PARTS_IN_A_RUN, parts), first, _PARTS_AT_ONCE) as part:
            each = [part + more for more in range(_PARTS_AT_ONCE)]
            run.value += _pairwise(
                [source.load_or_zero(start + at * step, column, at < parts) for at in each]
            )
        total.value += run.value
    Writer(k, output).write(row, column, total.value)
    return k.finish()
