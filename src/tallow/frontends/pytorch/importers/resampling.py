"""`interpolate` and `grid_sample`."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.registry import importer, unsupported
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim, product
from tallow.ops.compose import arithmetic, sampling
from tallow.ops.compose.interpolation import interpolate, method_of
from tallow.ops.compose.resize import Mode
from tallow.ops.host import Table

Factor = float | None
_MODES: tuple[Mode, ...] = ("linear", "nearest", "cubic")
_BORDERS: tuple[sampling.Border, ...] = ("zeros", "border", "reflection")


def _floats(factors: list[Factor] | None) -> list[Factor]:
    return [float(factor) if factor and factor > 0 else None for factor in factors or ()]


def _nearest(ops: str, mode: str) -> None:
    @importer(" ".join(f"{op}.vec" for op in ops.split()))
    def by_either(g: ImportContext, x: Value, size: list[Dim] | None, factors: list[Factor] | None) -> Value:
        return interpolate(g, x, method_of(mode), size or (), _floats(factors))

    @importer(ops)
    def by_size(
        g: ImportContext, x: Value, size: list[Dim], a: Factor = None, b: Factor = None, c: Factor = None
    ) -> Value:
        return by_either(g, x, size, [a, b, c])


def _filtered(ops: str, mode: str, *, antialias: bool = False) -> None:
    @importer(" ".join(f"{op}.vec" for op in ops.split()))
    def by_either(
        g: ImportContext, x: Value, size: list[Dim] | None, align_corners: bool, factors: list[Factor] | None
    ) -> Value:
        if x.dtype.kind != "f" or (antialias and align_corners):
            raise unsupported("interpolating integers, or antialiasing with align_corners,")
        method = method_of(mode, align_corners=align_corners, antialias=antialias)
        return interpolate(g, x, method, size or (), _floats(factors))

    @importer(ops)
    def by_size(
        g: ImportContext, x: Value, size: list[Dim], align_corners: bool, a: Factor = None, b: Factor = None,
        c: Factor = None,
    ) -> Value:  # fmt: skip
        return by_either(g, x, size, align_corners, [a, b, c])


_nearest("upsample_nearest1d upsample_nearest2d upsample_nearest3d", "nearest")
_nearest("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", "nearest-exact")
_filtered("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear")
_filtered("upsample_bicubic2d", "bicubic")
_filtered("_upsample_bilinear2d_aa", "linear", antialias=True)
_filtered("_upsample_bicubic2d_aa", "bicubic", antialias=True)


@importer("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(
    g: ImportContext,
    x: Value,
    grid: Value,
    mode: Literal[0, 1, 2],
    padding: Literal[0, 1, 2],
    align_corners: bool,
) -> Value:
    return sampling.grid_sample(g, x, grid, _MODES[mode], _BORDERS[padding], align_corners=align_corners)


def _unit_grid(align_corners: bool, *space: int) -> np.ndarray:
    """Each cell's coordinates, last axis first, and then a one."""
    lines = [np.linspace(-1, 1, n) * (n > 1 if align_corners else (n - 1) / max(n, 1)) for n in space]
    return np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(space)], -1)


@importer("affine_grid_generator")
def affine_grid(g: ImportContext, theta: Value, size: list[Dim], align_corners: bool) -> Value:
    space = size[2:]
    cells = Table(_unit_grid, (align_corners, *space), theta.dtype, (product(space), len(space) + 1))
    moved = arithmetic.matmul(g, g.apply(cells), arithmetic.swap_last(g, theta))
    return g.reshape(moved, (size[0], *space, len(space)))
