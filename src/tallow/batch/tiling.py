"""Runs a network over a picture of any size, in overlapping tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tallow.batch.network import Network
from tallow.batch.tint import without_tint
from tallow.errors import InputError, ModelError

_ALWAYS_WHOLE = 64  # A picture this small is not worth measuring the network for.
_ROOMY_SIDE = 384  # Larger tiles leave the CPU's caches, which costs more than their overlap saves.


class TileSpan(NamedTuple):
    """A tile along one axis, in input pixels. It fades in over the tile before it from `start` to `solid`."""

    read: slice
    start: int
    solid: int
    stop: int


Layout = tuple[list[TileSpan], list[TileSpan]]  # Rows and columns.


def _pixels_read(layout: Layout) -> int:
    return math.prod(sum(span.read.stop - span.read.start for span in axis) for axis in layout)


def spans(length: int, side: int, overlap: int, multiple: int) -> list[TileSpan]:
    """Tiles of at most `side` that cover `length`, each with `overlap` of context beyond what it writes."""
    if length <= side:
        return [TileSpan(slice(0, length), 0, 0, length)]
    fade = overlap // 2
    shared = -(-(2 * overlap + fade) // multiple) * multiple
    longest = (side - shared) // multiple * multiple
    if longest < 1:
        raise InputError(
            f"tiles of {side} pixels are too small for an overlap of {overlap}",
            remedy="raise --memory or --tile, or lower --overlap",
        )
    count = -(-(length - shared) // longest)
    step = -(-(length - shared) // (count * multiple)) * multiple  # Even tiles: no sliver at the end.
    found = []
    for first in range(0, length - shared, step):
        last = min(length, first + step + shared)
        start, solid = (first + overlap, first + overlap + fade) if first else (0, 0)
        found.append(TileSpan(slice(first, last), start, solid, last - overlap if last < length else length))
    return found


class Tiler:
    def __init__(
        self, network: Network, memory: int, side: int | None = None, overlap: int | None = None
    ) -> None:
        """`memory` bounds the network's working memory, unless `side` is given; 0 is no tiling."""
        self.network, self._memory, self._side, self._overlap = network, memory, side, overlap

    def ignored_options(self) -> dict[str, str]:
        """Why the side or the overlap that was given can't be used."""
        fixed = [side for side in (self.network.takes.height, self.network.takes.width) if side]
        if (self._side and len(fixed) == 2) or (self._side == 0 and fixed):
            return {"tile": "the model takes pictures of a fixed size, which sets the tiles"}
        return {"overlap": "--tile 0 makes no tiles"} if self._side == 0 and self._overlap is not None else {}

    def _layout(self, height: int, width: int) -> Layout:
        network, takes = self.network, self.network.takes
        whole = spans(height, height, 0, 1), spans(width, width, 0, 1)
        if takes.height or takes.width or self._side:
            side = self._side or _ROOMY_SIDE
            tall, wide = takes.height or side, takes.width or side
            if height <= tall and width <= wide:
                return whole
            return self._grid(height, width, tall, wide, min(tall, wide))
        if self._side == 0 or height * width <= _ALWAYS_WHOLE**2:
            return whole
        side = max(_ALWAYS_WHOLE, math.isqrt(self._memory // network.bytes_per_pixel) // 16 * 16)
        if height * width > _ROOMY_SIDE**2:
            side = min(side, max(_ROOMY_SIDE, 24 * self._reach))
        if height * width <= side**2:
            return whole
        # Of the tiles that have this area, those that repeat the least work.
        heights = range(side * 3 // 4, side * 3 // 2, 8)
        shapes = [(tall, side**2 // min(tall, height)) for tall in heights]
        return min((self._grid(height, width, *shape, side) for shape in shapes), key=_pixels_read)

    @property
    def _reach(self) -> int:
        return self.network.reach if self._overlap is None else self._overlap

    def _grid(self, height: int, width: int, tall: int, wide: int, side: int) -> Layout:
        overlap = min(self._reach, side // 5) if self._overlap is None else self._overlap
        multiple = self.network.multiple
        return spans(height, tall, overlap, multiple), spans(width, wide, overlap, multiple)

    def enlarge(
        self, colour: np.ndarray, advance: Callable[[float], None] = lambda share: None
    ) -> np.ndarray:
        """`colour` is [height, width, channels] of uint8 or uint16, and so is the result."""
        height, width, channels = colour.shape
        scale, white = self.network.scale, np.iinfo(colour.dtype).max
        # Grey that was saved as RGB gives what a grey file does. A network of 1x may be there to colour it.
        if channels == 3 and scale > 1 and all((row == row[:, :1]).all() for row in colour):
            return self.enlarge(colour[..., :1], advance).repeat(3, axis=2)
        result = np.empty((height * scale, width * scale, channels), colour.dtype)
        rows, columns = self._layout(height, width)
        for row in rows:
            for column in columns:
                planes = colour[row.read, column.read].transpose(2, 0, 1).astype(np.float32, order="C")
                planes /= white
                tile = self._enlarge_planes(planes)[:, _within(row, scale), _within(column, scale)]
                place = result[
                    row.start * scale : row.stop * scale, column.start * scale : column.stop * scale
                ]
                fades = (row.solid - row.start) * scale, (column.solid - column.start) * scale
                for channel, plane in enumerate(tile):
                    _paste(plane * np.float32(white), place[..., channel], *fades)
                advance(1 / (len(rows) * len(columns)))
        return result

    def _enlarge_planes(self, planes: np.ndarray) -> np.ndarray:
        if len(planes) == 4:  # Inks darken, so their inverses look like the light that networks know.
            return 1 - np.concatenate([self._enlarge_planes(1 - inks) for inks in (planes[:3], planes[3:])])
        if len(planes) == self.network.takes.channels:
            large = self._run_padded(planes)
            return without_tint(large, planes) if self.network.tints_grey else large
        if len(planes) == 1:
            return self._run_padded(planes.repeat(3, axis=0)).mean(axis=0, keepdims=True)
        return np.concatenate([self._run_padded(plane[None]) for plane in planes])

    def _run_padded(self, planes: np.ndarray) -> np.ndarray:
        _, height, width = planes.shape
        tall, wide = self.network.accepts(height, width)
        if (tall, wide) != (height, width):
            planes = np.pad(planes, ((0, 0), (0, tall - height), (0, wide - width)), "reflect")
        result, scale = self.network(planes), self.network.scale
        if result.shape != (len(planes), tall * scale, wide * scale):
            cause = (
                f"the model turns {list(planes.shape)} into {list(result.shape)}, not {scale} times the size"
            )
            raise ModelError(cause, remedy="export it with dynamic height and width")
        return result


def _within(span: TileSpan, scale: int) -> slice:
    return slice((span.start - span.read.start) * scale, (span.stop - span.read.start) * scale)


def _paste(plane: np.ndarray, place: np.ndarray, fade_down: int, fade_across: int) -> None:
    if np.isnan(plane.max()):
        raise ModelError("the model's output holds NaN", remedy="use float32 weights, or another model")
    np.clip(plane, 0, np.iinfo(place.dtype).max, out=plane)
    for new, old, fade in ((plane, place, fade_down), (plane.T, place.T, fade_across)):
        old_share = np.linspace(1, 0, fade + 2, dtype=np.float32)[1:-1, None]
        new[:fade] += (old[:fade] - new[:fade]) * old_share
    place[...] = np.rint(plane, out=plane)
