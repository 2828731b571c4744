"""Reads an attribute's long list in bulk.

ONNX gives each entry of such a list a tag of its own, and a forest has tens of millions of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.formats import protobuf

_NAME = 1 << 3 | protobuf.BYTES
_FLOAT, _INT, _STRING = 7 << 3 | protobuf.FIXED32, 8 << 3 | protobuf.VARINT, 9 << 3 | protobuf.BYTES


def split_list(attribute: memoryview) -> tuple[Any, memoryview] | None:
    """The entries that follow the attribute's name, as an array or a tuple of strings, and all else."""
    start = 2 + attribute[1]
    if attribute[0] != _NAME or attribute[1] > 127 or start >= len(attribute):
        return None
    if (read := _READERS.get(attribute[start])) is None:
        return None
    entries, size = read(attribute[start:])
    return entries, memoryview(b"".join([attribute[:start], attribute[start + size :]]))


def _leading(matches: np.ndarray) -> int:
    return len(matches) if matches.all() else int(matches.argmin())


def _floats(data: memoryview) -> tuple[np.ndarray, int]:
    entries = np.frombuffer(data, [("tag", "u1"), ("number", "<f4")], len(data) // 5)
    count = _leading(entries["tag"] == _FLOAT)
    return entries["number"][:count].copy(), 5 * count


def _ints(data: memoryview) -> tuple[np.ndarray, int]:
    """Tags are varints too, so every second one is a number."""
    stream = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(stream < 128)[1::2] + 1
    tags = np.concatenate([[0], ends])
    count = _leading(stream[tags[:-1]] == _INT)
    size = int(tags[count])
    packed = np.delete(stream[:size], tags[:count])
    return protobuf.unpack_varints(packed.data) if count else np.empty(0, np.int64), size


def _strings(data: memoryview) -> tuple[tuple[str, ...], int]:
    stream, at, end = bytes(data), 0, len(data) - 1
    decoded: dict[bytes, str] = {}  # The nodes of a forest share a few strings.
    entries = []
    while at < end and stream[at] == _STRING:
        stop = at + 2 + stream[at + 1]
        if stream[at + 1] > 127 or stop > len(stream):
            break
        blob, at = stream[at + 2 : stop], stop
        if blob not in decoded:
            decoded[blob] = str(blob, "utf-8", "backslashreplace")
        entries.append(decoded[blob])
    return tuple(entries), at


_READERS: dict[int, Callable[[memoryview], tuple[Any, int]]] = {
    _FLOAT: _floats,
    _INT: _ints,
    _STRING: _strings,
}
