"""The transforms of Winograd's F(4x4, 3x3). Between them stands a batch of 36 matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallow.ir.memory import View
from tallow.ir.sizes import Shape, ceil_div, product
from tallow.targets.wgpu.shaders.patches import Window
from tallow.targets.wgpu.wgsl.builder import Shader
from tallow.targets.wgpu.wgsl.tensors import Elements, Output, Quads, each_quad

OUTPUTS, POINTS = 4, 6

# For the points 0, 1, -1, 2, -2 and infinity.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTER = np.array([(6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)]) / 24
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def transform_filters(weight: np.ndarray) -> np.ndarray:
    """[outputs, inputs, 3, 3], both counts whole quads, to [36, inputs, outputs]."""
    rows = np.einsum("pa,abio->pbio", _FILTER, np.ascontiguousarray(weight.transpose(2, 3, 1, 0)))
    return np.einsum("qb,pbio->pqio", _FILTER, rows).astype(np.float32).reshape(POINTS**2, *rows.shape[2:])


def tile_grid(batch: Shape, window: Window) -> Shape:
    return (*batch, *(ceil_div(size, OUTPUTS) for size in window.space))


def _mixed(k: Shader, matrix: Sequence[Sequence[int]], values: Sequence[str]) -> list[str]:
    return [
        k.let(
            "mixed", " + ".join(f"{factor}.0 * {x}" for factor, x in zip(row, values, strict=True) if factor)
        )
        for row in matrix
    ]


def transform_input(x: View, window: Window, points: View) -> Shader:
    """From [batch, height, width, channels] to [36, tiles, channels], one thread for a tile's channel."""
    k = Shader("winograd_input")
    grid = tile_grid(x.shape[:1], window)
    tile, channel = k.unravel(k.each_item(product(points.shape[1:])), points.shape[1:])
    image, *cells = k.unravel(tile, grid)
    source, target = (
        Elements(k, x.permuted((0, 3, 1, 2))),
        Elements(k, points.permuted((1, 2, 0)), written=True),
    )
    start = k.let("start", source.address([image, channel]))
    axes = []  # For each, whether each of the six cells is inside the image, and how far away it is.
    for cell, before, size, stride in zip(cells, window.before, x.shape[1:3], x.strides[1:3], strict=True):
        first, end, step = f"{cell} * {OUTPUTS}u - {k.size(before)}", k.size(size), k.stride(stride)
        places = [k.let("place", f"({first} + {i}u) >> {int(window.upsampled)}u") for i in range(POINTS)]
        axes.append([(k.let("inside", f"{at} < {end}"), k.let("away", f"{at} * {step}")) for at in places])
    rows = []
    for row_inside, down in axes[0]:
        seen = [k.var("seen", "0.0") for _ in range(POINTS)]
        for name, (inside, across) in zip(seen, axes[1], strict=True):
            k.line(f"if {row_inside} & {inside} {{ {name} = {source[f'{start} + {down} + {across}']}; }}")
        rows.append(_mixed(k, _INPUT, seen))
    address, step = k.let("address", target.address([tile, channel])), k.stride(points.strides[0])
    for q, column in enumerate(zip(*rows, strict=True)):
        for p, value in enumerate(_mixed(k, _INPUT, column)):
            k.line(f"{target[f'{address} + {p * POINTS + q}u * {step}']} = {value};")
    return k


def transform_output(points: View, window: Window, output: Output) -> Shader:
    """From [36, tiles, channels] to the result, which is [batch, height, width, channels]."""
    k = Shader("winograd_output")
    tile, channel = each_quad(k, points.shape[1], output.columns)
    image, down, across = k.unravel(tile, tile_grid(output.views[0].shape[:1], window))
    source = Quads(k, points.permuted((1, 0, 2)))
    address, step = k.let("address", source.address([tile])), k.stride(points.strides[0])
    rows = [
        _mixed(
            k,
            _OUTPUT,
            [k.let("point", source.load(f"{address} + {p + q}u * {step}", channel)) for q in range(POINTS)],
        )
        for p in range(0, POINTS**2, POINTS)
    ]
    columns = [_mixed(k, _OUTPUT, column) for column in zip(*rows, strict=True)]
    write, (height, width) = output.writer(k), map(k.size, window.space)
    for i in range(OUTPUTS):
        for j, column in enumerate(columns):
            y, x = f"{down} * {OUTPUTS}u + {i}u", f"{across} * {OUTPUTS}u + {j}u"
            with k.block(f"if ({y} < {height}) & ({x} < {width})"):
                k.line(f"{write}(({image} * {height} + {y}) * {width} + {x}, {channel}, {column[i]});")
    return k
