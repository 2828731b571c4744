"""Pictures to files."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

from tallow.errors import InputError
from tallow.samples.pictures.picture import Picture, as_image, in_srgb
from tallow.samples.pictures.png import write_png
from tallow.support.extras import needs

MAX_JPEG_EXIF = 65_533  # Bytes in a segment.


class _Format(NamedTuple):
    modes: tuple[str, ...]
    longest_side: int = 2**31 - 1
    alpha: bool = False
    deep: bool = False
    profile: bool = True


_FORMATS = {
    "PNG": _Format(("L", "RGB"), alpha=True, deep=True),
    "TIFF": _Format(("L", "RGB", "CMYK"), alpha=True, deep=True),
    "JPEG": _Format(("L", "RGB", "CMYK"), 65_500),
    "WEBP": _Format(("RGB",), 16_383, alpha=True),
    "BMP": _Format(("L", "RGB"), 32_767, profile=False),
}


def fitted(picture: Picture, kind: str, scale: int) -> Picture:
    """The picture in colours that a file of `kind` holds. Raises if its enlargement would lose anything."""
    holds, lost = _FORMATS[kind], ""
    if picture.alpha is not None and not holds.alpha:
        lost = "transparency" if (~picture.alpha).any() else ""
        picture = replace(picture, alpha=None)
    if picture.is_deep and not holds.deep:
        lost = "16 bits per channel"
    if (side := max(picture.colour.shape[:2]) * scale) > holds.longest_side:
        lost = f"side of {side:,} pixels"
    converts = picture.mode not in holds.modes or (picture.profile and not holds.profile)
    if picture.is_deep and converts:
        lost = "16-bit CMYK" if picture.mode == "CMYK" else lost
    if lost:
        remedy = f"write {'TIFF' if picture.mode == 'CMYK' else 'PNG'}, by --format or by the output's name"
        raise InputError(f"a {kind} file can't hold the picture's {lost}", remedy=remedy)
    return in_srgb(picture) if converts else picture


def write_picture(file: BinaryIO, picture: Picture, kind: str, quality: int) -> None:
    """`picture` has been `fitted` to `kind`."""
    if kind == "PNG":
        return write_png(file, picture)
    if kind == "TIFF":
        return _write_tiff(file, picture)
    options: dict[str, Any] = {"icc_profile": picture.profile, "exif": picture.exif, "dpi": picture.dpi}
    options = {name: value for name, value in options.items() if value}
    if kind == "JPEG":
        options |= {"quality": quality, "subsampling": 0}
    elif kind == "WEBP":
        options |= {"quality": quality} if picture.lossy else {"lossless": True, "quality": 25, "exact": True}
    image = as_image(picture.rows(), picture.mode + "A" * (picture.alpha is not None))
    image.save(_Checked(file), kind, **options)  # type: ignore[arg-type]


class _Checked:
    """Hides a file's descriptor: encoders that write to it directly take a short write for success."""

    def __init__(self, file: BinaryIO) -> None:
        self.write, self.flush, self.seek, self.tell = file.write, file.flush, file.seek, file.tell


def _write_tiff(file: BinaryIO, picture: Picture) -> None:
    with needs("images", "writing TIFF"):
        import tifffile

    pixels = picture.rows()
    tifffile.imwrite(
        file,
        pixels[..., 0] if pixels.shape[2] == 1 else pixels,
        photometric={"L": "minisblack", "RGB": "rgb", "CMYK": "separated"}[picture.mode],
        planarconfig="contig" if pixels.shape[2] > 1 else None,
        extrasamples=None if picture.alpha is None else ["unassalpha"],
        compression="zlib",
        predictor=True,
        bigtiff=pixels.nbytes > 4e9,
        iccprofile=picture.profile,
        resolution=picture.dpi,
        metadata=None,
        software="tallow",
    )
