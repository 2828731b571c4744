"""A decoded picture, and conversions of its colour."""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image, ImageCms

from tallow.errors import InputError

MODES = {1: "L", 3: "RGB", 4: "CMYK"}


@dataclass(frozen=True)
class Picture:
    colour: np.ndarray  # [height, width, 1 (grey), 3 (RGB) or 4 (CMYK)] of uint8 or uint16; upright.
    alpha: np.ndarray | None = None  # [height, width] of the same type; not premultiplied.
    profile: bytes | None = None  # ICC.
    exif: bytes = b""
    dpi: tuple[float, float] | None = None
    png_colour: dict[bytes, bytes] = field(default_factory=dict)  # PNG's own chunks in place of a profile.
    lossy: bool = False

    @property
    def mode(self) -> str:
        return MODES[self.colour.shape[2]]

    @property
    def is_deep(self) -> bool:
        return self.colour.dtype == np.uint16

    def rows(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Colour with alpha as its last channel."""
        if self.alpha is None:
            return self.colour[start:stop]
        return np.dstack([self.colour[start:stop], self.alpha[start:stop]])


def as_image(pixels: np.ndarray, mode: str) -> Image.Image:
    return Image.frombuffer(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels).data, "raw", mode, 0, 1)  # type: ignore[arg-type]


def eight_bit(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def in_srgb(picture: Picture) -> Picture:
    """RGB that needs no profile. A conversion of colour leaves 8 bits, which is all that Pillow converts."""
    transform = _to_srgb(picture.profile, picture.mode) if picture.profile else None
    if not transform and picture.mode != "CMYK":
        colour = picture.colour if picture.mode == "RGB" else picture.colour.repeat(3, axis=2)
        return replace(picture, colour=colour, profile=None)
    image = as_image(eight_bit(picture.colour), picture.mode)
    colour = np.asarray(transform.apply(image) if transform else image.convert("RGB"))
    alpha = None if picture.alpha is None else eight_bit(picture.alpha)
    return replace(picture, colour=colour, alpha=alpha, profile=None, png_colour={})


@functools.lru_cache(8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        fits = source.profile.xcolor_space.strip() == {"L": "GRAY"}.get(mode, mode)
        # Viewers too ignore a profile that was left over from another mode.
        if not fits or (source.profile.profile_description or "").startswith("sRGB"):
            return None
        shareable = ImageCms.Flags.NOCACHE  # Decoding threads use it at once.
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=shareable)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        remedy = "save the picture again with a sound profile, or with none"
        raise InputError(f"the picture's ICC profile is damaged: {error}", remedy=remedy) from error
