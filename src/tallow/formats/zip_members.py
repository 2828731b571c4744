"""The parts of an uncompressed zip archive, as views of it."""

from __future__ import annotations

import os
import struct
import zipfile
from typing import Any

import numpy as np

from tallow.formats import mapped_files
from tallow.formats.mapped_files import MAX_HEADER_BYTES, Malformed, shown


class _BoundedFile:
    """What `zipfile` reads the archive's directory through."""

    def __init__(self, data: Any) -> None:
        self._data, self._position = data, 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = os.SEEK_SET) -> None:
        position += (0, self._position, len(self._data))[whence]
        if not 0 <= position <= len(self._data):
            raise OSError("seek out of range")
        self._position = position

    def read(self, size: int = -1) -> bytes:
        if size > MAX_HEADER_BYTES:
            raise Malformed(f"its zip directory is over {MAX_HEADER_BYTES:,} bytes")
        content = bytes(self._data[self._position : None if size < 0 else self._position + size])
        self._position += len(content)
        return content


class ZipMembers:
    """Those in the folder that holds `marker`, by their names within it."""

    def __init__(self, data: Any, marker: str, writer: str) -> None:
        try:
            listed = zipfile.ZipFile(_BoundedFile(data)).infolist()  # type: ignore[call-overload]
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error):
            raise Malformed("its zip directory is damaged or cut off") from None
        names = (info.filename for info in listed)
        folder = next((name.removesuffix(marker) for name in names if name.endswith(f"/{marker}")), None)
        if folder is None:
            raise Malformed(f"it is a zip archive, but not one that {writer} wrote")
        self._data = data
        self.members = {
            each.filename[len(folder) :]: each for each in listed if each.filename.startswith(folder)
        }
        if "byteorder" in self.members and self.read("byteorder")[:7].tobytes() != b"little":
            raise Malformed("it is big-endian")

    def read(self, name: str, dtype: Any = np.uint8) -> np.ndarray:
        info, dtype = self.members.get(name), np.dtype(dtype)
        if info is None or info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
            raise Malformed(f"its part {shown(name)} is missing, compressed or encrypted")
        header = mapped_files.vector(self._data, info.header_offset, 30, np.dtype(np.uint8)).tobytes()
        if not header.startswith(b"PK\3\4"):
            raise Malformed(f"its part {shown(name)} is not where the zip directory says")
        start = info.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
        return mapped_files.vector(self._data, start, info.file_size // dtype.itemsize, dtype)
