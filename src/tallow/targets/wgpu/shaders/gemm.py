"""Matrix products, and convolutions as products whose left side is gathered on the way in."""

from __future__ import annotations

from typing import NamedTuple

from tallow.ir.memory import View
from tallow.ir.sizes import Dim, ceil_div, product, round_up
from tallow.passes import strides
from tallow.targets.wgpu.profiles import Tile
from tallow.targets.wgpu.shaders.patches import Corner, Patches, Window
from tallow.targets.wgpu.wgsl.builder import THREADS, Shader
from tallow.targets.wgpu.wgsl.tensors import LANES, Output, Quads

THIN_QUADS = 8  # Columns of one workgroup of `thin_product`, in quads: 128 bytes of each row.


class Product(NamedTuple):
    """For each batch entry, `rows` rows of the left side times one matrix on the right.

    `left` is [*batch, *rows, *space, channels] and `right` is [*batch, depth, columns]. The depth runs
    over the window's taps and, within each, over the channels, rounded up to whole quads.
    """

    left: View
    window: Window
    right: View
    output: Output
    rows: Dim

    @property
    def batches(self) -> Dim:
        return product(self.right.shape[:-2])

    @property
    def depth(self) -> Dim:
        return self.right.shape[-2]

    def tiles(self, tile: Tile) -> list[Dim]:
        return [self.batches, ceil_div(self.rows, tile.rows), ceil_div(self.output.columns, tile.columns)]


class _Sides:
    """Loads from the two sides of one batch entry, with zeros past their ends."""

    def __init__(self, k: Shader, work: Product, batch: str) -> None:
        self._k, self._work, self._batch = k, work, batch
        self._left, self._right = Patches(k, work.left, work.window), Quads(k, work.right)
        self._right_start = k.let("right", self._right.address(k.unravel(batch, work.right.shape[:-2])))
        self._right_step = k.stride(work.right.strides[-2])
        self.rows, self.depth = k.size(work.rows), k.size(work.depth)

    def whole_row(self, row: str) -> str:
        return f"{self._batch} * {self.rows} + {row}"

    def corner(self, row: str) -> Corner:
        """Rows past the end repeat the last one; their sums are never stored."""
        return self._left.corner(self._k.let("row", self.whole_row(f"min({row}, {self.rows} - 1u)")))

    def left_quads(self, corners: list[Corner], at: str) -> list[str]:
        k, left, channel, reach = self._k, self._left, at, []
        if self._work.window.sizes:
            channels = k.size(round_up(self._work.left.shape[-1], 4))
            tap = k.let("tap", f"{at} / {channels}")
            channel, reach = k.let("channel", f"{at} - {tap} * {channels}"), left.reach(tap)
        return [left.load(one, left.place(one, reach), channel, f"{at} < {self.depth}") for one in corners]

    def right_quad(self, at: str, column: str) -> str:
        row = f"{self._right_start} + {at} * {self._right_step}"
        return self._right.load_or_zero(row, column, f"{at} < {self.depth}")


def _spread(k: Shader, index: str, first: int, second: int, *, first_is_fast: bool) -> tuple[str, str]:
    """A position in a grid. Neighbouring threads should read neighbouring memory."""
    if first_is_fast:
        return k.let("at", f"({index}) % {first}u"), k.let("at", f"({index}) / {first}u")
    return k.let("at", f"({index}) / {second}u"), k.let("at", f"({index}) % {second}u")


def _is_crosswise(view: View) -> bool:
    return not strides.is_unit(view, -1) and 1 in view.strides


def tiled_product(name: str, work: Product, tile: Tile) -> Shader:
    """Both sides pass through workgroup memory, in bands that are fetched while the last is multiplied."""
    k = Shader(name, tile.threads)
    k.groups = product(work.tiles(tile))
    depth_quads, column_quads = tile.depth // 4, tile.columns // 4
    k.turns = (ceil_div(work.depth, tile.depth) + 1) * (depth_quads + 2)
    batch, down, across = k.unravel("group", work.tiles(tile))
    top, first_column = k.let("top", f"{down} * {tile.rows}u"), k.let("first", f"{across} * {tile.columns}u")
    sides = _Sides(k, work, batch)
    pitch = tile.rows + 2  # Puts the quads of one row in different banks.
    lefts = k.shared("lefts", "vec4<f32>", depth_quads * pitch)
    rights = k.shared("rights", "vec4<f32>", tile.depth * column_quads)

    # What this thread fetches: one quad of depth from several rows, and some quads of the right side.
    rows_at_once = tile.threads // depth_quads
    assert tile.rows % rows_at_once == 0
    row, quad = _spread(k, "thread", rows_at_once, depth_quads, first_is_fast=_is_crosswise(work.left))
    fetched_rows = [f"{row} + {more}u" for more in range(0, tile.rows, rows_at_once)]
    corners = [sides.corner(f"{top} + {each}") for each in fetched_rows]
    right_count = tile.depth * column_quads
    assert right_count % tile.threads == 0 or right_count < tile.threads
    fetched_cells = [
        _spread(
            k,
            f"thread % {right_count}u + {more}u",
            tile.depth,
            column_quads,
            first_is_fast=_is_crosswise(work.right),
        )
        for more in range(0, right_count, tile.threads)
    ]

    # What it sums. Its rows and quads are spread out, so that neighbouring threads read neighbours.
    high, wide = tile.rows // tile.thread_rows, tile.columns // tile.thread_columns
    part, member = _spread(k, "thread", tile.slices, high * wide, first_is_fast=False)
    if tile.slices == 1:
        part = "0u"
    y, x = _spread(k, member, high, wide, first_is_fast=False)
    own_rows = [f"{y} + {more}u" for more in range(0, tile.rows, high)]
    own_quads = [f"{x} + {more}u" for more in range(0, column_quads, wide)]
    sums = [[k.var("sum", "vec4<f32>()") for _ in own_quads] for _ in own_rows]

    with k.loop("done", f"{sides.depth} + {tile.depth}u", step=f"{tile.depth}u") as done:
        next_lefts = sides.left_quads(corners, k.let("at", f"{done} + {quad} * 4u"))
        next_rights = [
            sides.right_quad(
                k.let("at", f"{done} + {at}"), k.let("column", f"{first_column} + {column} * 4u")
            )
            for at, column in fetched_cells
        ]
        with k.loop("step", f"select({depth_quads}u, 0u, {done} == 0u)", part, f"{tile.slices}u") as step:
            a = [k.let("a", f"{lefts}[{step} * {pitch}u + {each}]") for each in own_rows]
            for lane in LANES:
                start = f"({step} * 4u + {lane}u) * {column_quads}u"
                b = [k.let("b", f"{rights}[{start} + {each}]") for each in own_quads]
                for factor, row_sums in zip(a, sums, strict=True):
                    for other, total in zip(b, row_sums, strict=True):
                        k.line(f"{total} = fma(vec4({factor}[{lane}]), {other}, {total});")
        k.barrier()  # Everyone has read the last band.
        for each, value in zip(fetched_rows, next_lefts, strict=True):
            k.line(f"{lefts}[{quad} * {pitch}u + {each}] = {value};")
        with k.block(f"if thread < {right_count}u"):
            for (at, column), value in zip(fetched_cells, next_rights, strict=True):
                k.line(f"{rights}[{at} * {column_quads}u + {column}] = {value};")
        k.barrier()  # Everyone has written this one.

    if tile.slices > 1:
        assert tile.threads <= depth_quads * pitch
        _add_slices(k, lefts, [total for row_sums in sums for total in row_sums], tile.slices)
    write, columns = work.output.writer(k), k.size(work.output.columns)
    for each, row_sums in zip(own_rows, sums, strict=True):
        row = k.let("row", f"{top} + {each}")
        for quad, total in zip(own_quads, row_sums, strict=True):
            column = k.let("column", f"{first_column} + ({quad}) * 4u")
            with k.block(f"if ({row} < {sides.rows}) & ({column} < {columns})"):
                k.line(f"{write}({sides.whole_row(row)}, {column}, {total});")
    return k


def _add_slices(k: Shader, room: str, sums: list[str], slices: int) -> None:
    """Leaves the whole sums with the first slice of the threads. The others return."""
    each = k.threads // slices
    for index, total in enumerate(sums):
        if index:
            k.barrier()
        k.line(f"{room}[thread] = {total};")
        k.barrier()
        others = " + ".join(f"{room}[thread + {more}u]" for more in range(each, k.threads, each))
        k.line(f"if thread < {each}u {{ {total} += {others}; }}")
    k.line(f"if thread >= {each}u {{ return; }}")


def thin_product(name: str, work: Product) -> Shader:
    """For a few rows, where reading the right side is all the cost: threads share out the depth."""
    k, slices = Shader(name), THREADS // THIN_QUADS
    grid = [work.batches, ceil_div(work.output.columns, 4 * THIN_QUADS), work.rows]
    k.groups, k.turns = product(grid), ceil_div(work.depth, 4 * slices) + slices
    batch, across, row = k.unravel("group", grid)
    sides = _Sides(k, work, batch)
    part, quad = _spread(k, "thread", slices, THIN_QUADS, first_is_fast=False)
    column = k.let("column", f"({across} * {THIN_QUADS}u + {quad}) * 4u")
    corner, total = sides.corner(row), k.var("sum", "vec4<f32>()")
    with k.loop("at", sides.depth, f"{part} * 4u", f"{4 * slices}u") as at:
        (a,) = sides.left_quads([corner], at)
        for lane in LANES:
            b = sides.right_quad(f"({at} + {lane}u)", column)
            k.line(f"{total} = fma(vec4({a}[{lane}]), {b}, {total});")
    parts = k.shared("parts", "vec4<f32>", THREADS)
    k.line(f"{parts}[thread] = {total};")
    k.barrier()
    with k.block(f"if ({part} == 0u) & ({column} < {k.size(work.output.columns)})"):
        with k.loop("other", f"{THREADS}u", f"thread + {THIN_QUADS}u", f"{THIN_QUADS}u") as other:
            k.line(f"{total} += {parts}[{other}];")
        k.line(f"{work.output.writer(k)}({sides.whole_row(row)}, {column}, {total});")
    return k
