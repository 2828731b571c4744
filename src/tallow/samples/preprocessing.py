"""Pictures to the arrays that a model takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from tallow.errors import InputError
from tallow.samples.picture_input import PictureInput
from tallow.support.forks import cached_property

if TYPE_CHECKING:
    from tallow.samples.pictures.picture import Picture

FILTERS = ("bilinear", "bicubic", "lanczos", "nearest")
LAYOUTS = ("nchw", "nhwc")
Size = int | tuple[int, int]


@dataclass(frozen=True)
class Preprocessing:
    resize: Size | None = None  # The shorter side, or (width, height).
    crop: Size | None = None  # From the centre, after resizing.
    mean: float | Sequence[float] = 0.0  # Of values in 0..1.
    std: float | Sequence[float] = 1.0
    layout: str | None = None
    filter: str = "bilinear"
    bgr: bool = False

    def __post_init__(self) -> None:
        valid = {
            "resize": (_is_size(self.resize), "a number of pixels, or a width and a height"),
            "crop": (_is_size(self.crop), "a number of pixels, or a width and a height"),
            "mean": (_is_per_channel(self.mean), "one number, or three"),
            "std": (_is_per_channel(self.std) and np.all(self.std), "one number or three, and no zero"),
            "layout": (self.layout in (None, *LAYOUTS), " or ".join(LAYOUTS)),
            "filter": (self.filter in FILTERS, " or ".join(FILTERS)),
        }
        for name, (is_valid, wanted) in valid.items():
            if not is_valid:
                raise InputError(f"{name} is {getattr(self, name)!r}", remedy=f"give {wanted}")

    def ignored(self, takes: Sequence[PictureInput]) -> dict[str, str]:
        """Why each option that is set can't affect a sample whose pictures go to `takes`."""
        if not takes:
            reason = "only pictures are prepared, and arrays are fed as they are"
            reasons = dict.fromkeys(self.changed, reason)
        else:
            reasons = {}
            if not self.resize and (self.crop or not any(each.height or each.width for each in takes)):
                reasons["filter"] = "nothing is resized"
            if all(each.channels == 1 for each in takes):
                reasons["bgr"] = "the model takes grey pictures"
        return {name: reason for name, reason in reasons.items() if name in self.changed}

    @cached_property
    def changed(self) -> list[str]:
        """The options that differ from their defaults."""
        return [
            each.name for each in fields(self) if np.any(np.array(getattr(self, each.name)) != each.default)
        ]

    def array(self, picture: Picture, takes: PictureInput) -> np.ndarray:
        """One sample, with no batch axis."""
        from tallow.samples.pictures.picture import in_srgb

        picture = in_srgb(picture)
        pixels, white = picture.colour, np.iinfo(picture.colour.dtype).max
        if picture.alpha is not None:
            pixels = white - (white - pixels) * (picture.alpha[..., None] / np.float32(white))
        pixels = self._cropped(self._resized(pixels, takes, white))
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        if takes.channels == 1:
            planes = (0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2])[None]
        planes = planes[::-1] if self.bgr else planes
        mean, std = (np.array(each, np.float32).reshape(-1, 1, 1) for each in (self.mean, self.std))
        if max(len(mean), len(std)) > len(planes):
            raise InputError("the model takes grey pictures", remedy="give one mean and one std")
        if takes.dtype.kind == "f":
            planes *= 1 / (white * std)
            planes -= mean / std
        elif mean.any() or (std != 1).any():
            raise InputError("the model takes pixels as they are, in uint8", remedy="leave out mean and std")
        else:
            planes = np.rint(planes * (255 / white))
        return np.ascontiguousarray(
            planes if takes.channels_first else planes.transpose(1, 2, 0), takes.dtype
        )

    def _resized(self, pixels: np.ndarray, takes: PictureInput, white: int) -> np.ndarray:
        from PIL import Image

        from tallow.samples.pictures.reading import MAX_PIXELS

        height, width, _ = pixels.shape
        if isinstance(self.resize, int):
            shorter = min(width, height)
            size = width * self.resize // shorter, height * self.resize // shorter
        elif self.resize or self.crop:
            size = _pair(self.resize or (width, height))
        else:
            size = takes.width or width, takes.height or height
        if size == (width, height):
            return pixels
        if size[0] * size[1] > MAX_PIXELS:
            cause = f"resizing {width}x{height} gives {size[0]}x{size[1]}, over {MAX_PIXELS:,} pixels"
            raise InputError(cause, remedy="resize to a width and a height")
        method = Image.Resampling[self.filter.upper()]
        if pixels.dtype == np.uint8:
            return np.asarray(Image.fromarray(pixels).resize(size, method))
        planes = [Image.fromarray(pixels[..., channel].astype(np.float32)) for channel in range(3)]
        return np.dstack([np.asarray(plane.resize(size, method)) for plane in planes]).clip(0, white)

    def _cropped(self, pixels: np.ndarray) -> np.ndarray:
        if self.crop is None:
            return pixels
        (height, width, _), (wide, tall) = pixels.shape, _pair(self.crop)
        if wide > width or tall > height:
            cause = f"the picture is {width}x{height}, smaller than the crop of {wide}x{tall}"
            raise InputError(cause, remedy=f"resize it to {max(wide, tall)} or more")
        top, left = round((height - tall) / 2), round((width - wide) / 2)
        return pixels[top : top + tall, left : left + wide]


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _is_size(size: Any) -> bool:
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else [size]
    return size is None or all(isinstance(side, int) and side > 0 for side in sides)


def _is_per_channel(values: Any) -> bool:
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError):
        return False
    return array.shape in ((), (1,), (3,)) and bool(np.isfinite(array).all())
