"""A PNG writer. Pillow's has no 16-bit colour, and needs a second copy of the whole picture."""

from __future__ import annotations

import struct
import zlib
from typing import BinaryIO

import numpy as np

from tallow.samples.pictures.picture import Picture

_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By channels, alpha included.
_PAETH = 4
_BAND_SAMPLES = 1 << 17


def write_png(file: BinaryIO, picture: Picture) -> None:
    def chunk(kind: bytes, data: bytes) -> None:
        file.write(struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)))

    height, width, channels = picture.colour.shape
    channels += picture.alpha is not None
    stored = picture.colour.dtype.newbyteorder(">")
    file.write(b"\x89PNG\r\n\x1a\n")
    chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, 8 * stored.itemsize, _COLOUR_TYPES[channels]))
    if picture.profile:
        chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.profile))
    for kind, data in picture.png_colour.items():
        chunk(kind, data)
    if picture.dpi:
        chunk(b"pHYs", struct.pack(">IIB", *(round(dots / 0.0254) for dots in picture.dpi), 1))
    if picture.exif:
        chunk(b"eXIf", picture.exif.removeprefix(b"Exif\0\0"))
    # What is left of a photo after filtering is noise, in which a search for matches only takes time.
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    band = max(1, _BAND_SAMPLES // (width * channels))
    for top in range(0, height, band):
        rows = np.ascontiguousarray(picture.rows(max(0, top - 1), top + band), stored).view(np.uint8)
        padded = np.pad(rows, ((int(top == 0), 0), (1, 0), (0, 0)))
        if data := compressor.compress(_filtered(padded).data):
            chunk(b"IDAT", data)
    chunk(b"IDAT", compressor.flush())
    chunk(b"IEND", b"")


def _filtered(padded: np.ndarray) -> np.ndarray:
    """Scanlines for [rows, pixels, bytes], whose first row and column are only neighbours."""
    step = padded.shape[2]
    data = padded.reshape(len(padded), -1).astype(np.int16)
    here, left, above, corner = data[1:, step:], data[1:, :-step], data[:-1, step:], data[:-1, :-step]
    down, across = left - corner, above - corner
    to_left, to_above, to_corner = np.abs(across), np.abs(down), np.abs(down + across)
    takes_left = (to_left <= to_above) & (to_left <= to_corner)
    takes_above = ~takes_left & (to_above <= to_corner)
    lines = np.full((len(here), 1 + here.shape[1]), _PAETH, np.uint8)
    lines[:, 1:] = here - corner - down * takes_left - across * takes_above
    return lines
