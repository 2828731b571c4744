"""Files to pictures."""

from __future__ import annotations

import contextlib
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tallow.errors import InputError, TallowError
from tallow.samples import suffixes
from tallow.samples.files import check_readable
from tallow.samples.pictures.exif import without_geometry
from tallow.samples.pictures.picture import Picture

MAX_PIXELS = 175_000_000  # Just inside Pillow's own limit.
_FORMATS = tuple(dict.fromkeys(suffixes.PICTURES.values()))
_TAG = ExifTags.Base
_SAVE_AGAIN = "save it as PNG, or as plain TIFF with 8 or 16 bits"
_SIGNED = 2  # TIFF's SampleFormat.
_PNG_GREY_STEPS = {"L;2": 85, "L;4": 17}
_GREY_16 = ("I;16", "I;16B", "I;16L", "I;16N")
_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# By EXIF orientation: whether to swap the axes, and then the steps along the rows and the columns.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    check_readable(path)
    name = repr(str(path))
    too_large = InputError(f"{name} has over {MAX_PIXELS:,} pixels, tallow's limit", remedy="cut it in parts")
    try:
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        what = "is not a picture of a kind that tallow reads" if path.stat().st_size else "is empty"
        raise InputError(f"{name} {what}", remedy="give a JPEG, PNG, WebP, TIFF or BMP file") from None
    except TallowError:
        raise
    except Exception as error:  # Decoders raise all sorts on damaged data.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{name} can't be read: {reason}", remedy="replace it with a sound copy") from error


def decoded_size(path: Path) -> int:
    """An upper bound, from the header, on the bytes of a picture's pixels."""
    with _opened(path) as image:
        channels = len(image.getbands()) + ("transparency" in image.info) + 2 * image.mode.startswith("P")
        return image.width * image.height * channels * (2 if _bits(image) > 8 else 1)


def is_lossy(path: Path) -> bool:
    with _opened(path) as image:
        return _is_lossy(image, path)


def read_picture(path: Path) -> Picture:
    with _opened(path) as image:
        frames = getattr(image, "n_frames", 1)
        if frames > 1 and image.format != "MPO":  # A camera's MPO is a photo with its previews.
            raise InputError(f"{str(path)!r} has {frames} frames or pages", remedy="save each as a file")
        if image.format == "TIFF":
            _refuse_what_pillow_misreads(image, path)
        elif image.mode == "L" and "transparency" in image.info:
            # Pillow scales a PNG's pixels to 8 bits, and not its colour key.
            image.info["transparency"] *= _PNG_GREY_STEPS.get(_raw_mode(image), 1)
        pixels = _deep_pixels(image, path) if _bits(image) > 8 else None
        return from_image(image, pixels, lossy=_is_lossy(image, path))


def _refuse_what_pillow_misreads(tiff: Any, path: Path) -> None:
    if _SIGNED in tiff.tag_v2.get(_TAG.SampleFormat, ()):
        cause = f"{str(path)!r} has signed samples, which have no agreed black and white"
        raise InputError(cause, remedy="scale them to unsigned 8 or 16 bits")
    if tiff.mode in ("LA", "La") and tiff.tag_v2.get(_TAG.PlanarConfiguration) == 2:
        cause = f"{str(path)!r} has grey and alpha in separate planes, which tallow does not read"
        raise InputError(cause, remedy=_SAVE_AGAIN)


def from_image(image: Image.Image, pixels: np.ndarray | None = None, *, lossy: bool = False) -> Picture:
    """`pixels` stand in for the image's own, where Pillow would drop bits."""
    if pixels is None:
        pixels = _pixels(image)
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    orientation, exif = 1, b""
    with contextlib.suppress(Exception):  # Damaged metadata is no reason to refuse sound pixels.
        if image.format != "TIFF" and (tags := image.getexif()):  # Pillow turns a TIFF itself.
            orientation = tags.get(_TAG.Orientation, 1)
            exif = without_geometry(image.info.get("exif") or tags.tobytes())
    swap, down, across = _UPRIGHT.get(orientation, (False, 1, 1))
    pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
    has_alpha = pixels.shape[2] in (2, 4) and image.mode != "CMYK"
    dpi = image.info.get("dpi")
    return Picture(
        colour=pixels[..., :-1] if has_alpha else pixels,
        alpha=pixels[..., -1] if has_alpha else None,
        profile=image.info.get("icc_profile") or None,
        exif=exif,
        dpi=tuple(map(float, dpi[:: -1 if swap else 1]))
        if dpi and all(1 < each < 1e4 for each in dpi)
        else None,  # type: ignore[arg-type]
        png_colour=_png_colour(image.info),
        lossy=lossy,
    )


def _png_colour(info: dict[Any, Any]) -> dict[bytes, bytes]:
    chunks = {b"sRGB": bytes([info["srgb"]])} if type(info.get("srgb")) is int else {}
    for chunk, values in ((b"gAMA", [info.get("gamma", "")]), (b"cHRM", info.get("chromaticity", [""]))):
        if all(type(value) is float for value in values):
            chunks[chunk] = struct.pack(f">{len(values)}I", *(round(value * 1e5) for value in values))
    return chunks


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format != "WEBP":
        return image.format in ("JPEG", "MPO")
    with open(path, "rb") as file:
        file.seek(12)
        while len(header := file.read(8)) == 8 and not header.startswith((b"VP8 ", b"VP8L")):
            file.seek((int.from_bytes(header[4:], "little") + 1) & ~1, 1)
    return header.startswith(b"VP8 ")


def _raw_mode(image: Any) -> str:
    arguments = image.tile[0].args if image.tile else ""
    return arguments if isinstance(arguments, str) else arguments[0]


def _bits(image: Any) -> int:
    if image.format == "TIFF":
        return max(image.tag_v2.get(_TAG.BitsPerSample, (1,)))
    return 16 if image.format == "PNG" and ";16" in _raw_mode(image) else 8


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode in _GREY_16:
        return np.asarray(image).astype(np.uint16)
    if image.mode in ("I", "F", "LAB"):
        raise InputError(
            f"the picture is in Pillow's mode {image.mode!r}, not grey or RGB", remedy=_SAVE_AGAIN
        )
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode = "CMYK" if image.mode == "CMYK" else mode + "A" * image.has_transparency_data
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _deep_pixels(image: Any, path: Path) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour. Told the other byte order, it keeps the low ones."""
    raw, tags = _raw_mode(image), getattr(image, "tag_v2", {})
    layout, _, order = raw.partition(";16")
    is_planar = tags.get(_TAG.PlanarConfiguration) == 2
    if image.mode in _GREY_16 and _bits(image) == 16:
        pixels = _pixels(image)[..., None]
        pixels = ~pixels if tags.get(_TAG.PhotometricInterpretation) == 0 else pixels  # Zero is white.
    elif raw == "LA;16B":
        pixels = _decoded_as(path, "RGBA").view(">u2").astype(np.uint16)
    elif layout in ("RGB", "RGBA", "RGBX", "CMYK") and order in _BYTE_ORDERS and not is_planar:
        pixels = np.asarray(image).astype(np.uint16)
        pixels <<= 8
        pixels |= _decoded_as(path, f"{layout};16{_BYTE_ORDERS[order]}")
    else:
        kind = "planar" if is_planar else "floating-point" if image.mode == "F" else repr(raw)
        cause = f"{str(path)!r} has {_bits(image)}-bit {kind} samples, which tallow does not read"
        raise InputError(cause, remedy=_SAVE_AGAIN)
    if "transparency" in image.info:
        is_visible = (pixels != np.array(image.info["transparency"])).any(axis=2)
        pixels = np.dstack([pixels, is_visible * np.uint16(65535)])
    return pixels


def _decoded_as(path: Path, raw_mode: str) -> np.ndarray:
    image: Any
    with _opened(path) as image:
        image.tile = [
            tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))
            for tile in image.tile
        ]
        return np.asarray(image)
