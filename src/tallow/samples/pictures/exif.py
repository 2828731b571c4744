"""Edits EXIF where it lies. Written anew, it would break the offsets inside many cameras' MakerNote."""

from __future__ import annotations

import struct

from PIL.ExifTags import IFD, Base

_PREFIX = b"Exif\0\0"
_GEOMETRY = {Base.Orientation, Base.ImageWidth, Base.ImageLength, Base.ExifImageWidth, Base.ExifImageHeight}
_Entry = tuple[int, bytes, int]  # A tag; its type and count; its value, or that value's offset.


def without_geometry(exif: bytes) -> bytes:
    """Drops what turning and enlarging make untrue: orientation, size, thumbnail. Raises if damaged."""
    data = bytearray(exif.removeprefix(_PREFIX))
    order = {b"II": "<", b"MM": ">"}[bytes(data[:2])]
    entry = struct.Struct(f"{order}H6sI")

    def directory(at: int) -> tuple[list[_Entry], int]:
        """Its entries, and where the offset of the next directory is."""
        (count,) = struct.unpack_from(f"{order}H", data, at)
        end = at + 2 + count * entry.size
        return list(entry.iter_unpack(data[at + 2 : end])), end

    def erase(start: int, stop: int) -> None:
        data[start:stop] = bytes(len(data[start:stop]))

    def prune(at: int) -> None:
        entries, end = directory(at)
        kept = [each for each in entries if each[0] not in _GEOMETRY]
        erase(at, end + 4)
        packed = struct.pack(f"{order}H", len(kept)) + b"".join(entry.pack(*each) for each in kept)
        data[at : at + len(packed)] = packed

    def values(at: int) -> dict[int, int]:
        """A directory that lies outside the data has none."""
        try:
            return {tag: value for tag, _, value in directory(at)[0]} if at else {}
        except struct.error:
            return {}

    (first,) = struct.unpack_from(f"{order}I", data, 4)
    end = directory(first)[1]
    thumbnail = values(int.from_bytes(data[end : end + 4], "little" if order == "<" else "big"))
    if start := thumbnail.get(Base.JpegIFOffset):
        erase(start, start + thumbnail.get(Base.JpegIFByteCount, 0))
    if values(photo := values(first).get(IFD.Exif, 0)):
        prune(photo)
    prune(first)
    return _PREFIX + bytes(data) if values(first) else b""
