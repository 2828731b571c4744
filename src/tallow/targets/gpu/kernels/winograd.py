"""The transforms of Winograd's F(4x4, 3x3). Between them stands a batch of 36 matmuls.

Six threads share four channels of a tile. Each transforms one line of it, and after they have swapped
their results through workgroup memory, one line across.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallow.ir.memory import View
from tallow.ir.sizes import Dim, Shape, ceil_div
from tallow.targets.gpu.codegen.builder import Builder, Kernel, Val
from tallow.targets.gpu.codegen.tensors import Output, OutputVec4, Vec4s, Writer
from tallow.targets.gpu.codegen.types import VEC4
from tallow.targets.gpu.kernels.patches import Patches, PatchGeometry
from tallow.targets.shared.winograd import Tiling

_TILING = Tiling(points=6, kernel_size=3)
OUTPUTS, POINTS = _TILING.outputs, _TILING.points
_TEAMS = 16  # In a workgroup.


def transform_filters(weight: np.ndarray) -> np.ndarray:
    """[outputs, inputs, 3, 3], both counts whole vec4s, to [36, inputs, outputs]."""
    matrix = _TILING.filters()
    rows = np.einsum("pa,abio->pbio", matrix, np.ascontiguousarray(weight.transpose(2, 3, 1, 0)))
    return np.einsum("qb,pbio->pqio", matrix, rows).astype(np.float32).reshape(POINTS**2, *rows.shape[2:])


def tile_grid(batch: Shape, window: PatchGeometry) -> Shape:
    return (*batch, *(ceil_div(size, OUTPUTS) for size in window.space))


class _Team:
    """One without a tile repeats the last, so that it reaches the barrier."""

    def __init__(self, name: str, tiles: Dim, channels: Dim) -> None:
        self.k = k = Builder(name, POINTS * _TEAMS)
        count = tiles * (channels // 4)
        k.groups = ceil_div(count, _TEAMS)
        self._place, self.line = k.thread % _TEAMS, k.thread // _TEAMS
        item, items = k.group * _TEAMS + self._place, k.size(count)
        self.tile, vec4 = k.unravel(k.min(item, items - 1), [tiles, channels // 4])
        self.is_real, self.channel = item < items, vec4 * 4

    def swap(self, values: Sequence[Val]) -> list[Val]:
        """The value at this thread's line from each thread of the team. Threads without work exit."""
        k, room = self.k, self.k.shared(VEC4, len(values) * self.k.threads)
        for index, value in enumerate(values):
            room[k.thread + index * k.threads] = value
        k.barrier()
        with k.when(~self.is_real | (self.line >= len(values))):
            k.exit()
        start = self.line * k.threads + self._place
        return [room[start + other * _TEAMS] for other in range(POINTS)]


def transform_input(x: View, window: PatchGeometry, points: View) -> Kernel:
    """From [batch, height, width, channels] to [36, tiles, channels]."""
    team = _Team("winograd_input", *points.shape[1:])
    k, space = team.k, tile_grid((), window)
    patches = Patches(k, x, window._replace(sizes=(POINTS, POINTS), strides=(OUTPUTS, OUTPUTS), space=space))
    corner = patches.corner(team.tile)
    row = [corner.moved(patches.way([team.line, k.lift(across)])) for across in range(POINTS)]
    column = team.swap(_TILING.transform_input([patches.load(at, team.channel, team.is_real) for at in row]))
    target, step = Vec4s(k, points.permuted((1, 0, 2))), k.stride(points.strides[0])
    start = target.address([team.tile, team.line])
    for down, value in enumerate(_TILING.transform_input(column)):
        target.store(start + step * (down * POINTS), team.channel, value)
    return k.finish()


def transform_output(points: View, window: PatchGeometry, output: Output) -> Kernel:
    """From [36, tiles, channels] to the result, which is [batch, height, width, channels]."""
    team = _Team("winograd_output", *points.shape[1:])
    k = team.k
    source, step = Vec4s(k, points.permuted((1, 0, 2))), k.stride(points.strides[0])
    start = source.address([team.tile, team.line])
    column = [source.load(start + step * (down * POINTS), team.channel) for down in range(POINTS)]
    row = _TILING.transform_output(team.swap(_TILING.transform_output(column)))
    image, down, across = k.unravel(team.tile, tile_grid(output.views[0].shape[:1], window))
    (height, width), y = map(k.size, window.space), down * OUTPUTS + team.line
    first, cells = (image * height + k.min(y, height - 1)) * width, []
    for more, value in enumerate(row):
        x = across * OUTPUTS + more
        cells.append(OutputVec4(first + k.min(x, width - 1), team.channel, value, (y < height) & (x < width)))
    Writer(k, output).write_all(cells)
    return k.finish()
