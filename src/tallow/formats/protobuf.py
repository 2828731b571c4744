"""The protobuf wire format. Reading it ourselves spares the long import of the `onnx` package."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallow.errors import over_limit

# A field's tag is `number << 3 | wire type`.
VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
Fields = dict[int, list[Any]]
MAX_REPEATS = 1_000_000  # Entries in one list of the file, such as strings. Packed numbers are one entry.
_MAX_TAGS = 64


class WireError(Exception):
    """The bytes are not a protobuf message."""


class Truncated(WireError):
    """A field runs past the end of its message."""


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            value &= (1 << 64) - 1
            return (value - (1 << 64) if value >> 63 else value), at
    raise WireError("a number is longer than ten bytes")


def read_fields(data: memoryview) -> Fields:
    """A message's values by tag: a signed int for a varint, and otherwise a view of `data`."""
    fields: Fields = {}
    at, end = 0, len(data)
    value: Any
    try:
        while at < end:
            tag = data[at]
            at += 1
            if tag > 127:
                tag, at = _varint(data, at - 1)
            kind = tag & 7
            if tag < 8:
                raise WireError("a field has no number")
            if kind in (BYTES, VARINT):
                value = data[at]
                at += 1
                if value > 127:
                    value, at = _varint(data, at - 1)
            elif kind in (FIXED32, FIXED64):
                value = 4 if kind == FIXED32 else 8
            else:
                raise WireError(f"a field has the unknown type {kind}")
            if kind != VARINT:
                if not 0 <= value <= end - at:
                    raise Truncated(f"a field needs {value:,} bytes where {end - at:,} are left")
                value, at = data[at : at + value], at + value
            if tag in fields:
                fields[tag].append(value)
                if len(fields[tag]) > MAX_REPEATS:
                    raise over_limit("a field of the model repeats too often", MAX_REPEATS)
            elif len(fields) < _MAX_TAGS:
                fields[tag] = [value]
            else:
                raise WireError("a message has too many kinds of field")
    except IndexError:
        raise Truncated("it ends in the middle of a field") from None
    return fields


def integer(fields: Fields, number: int, default: int = 0) -> int:
    values = fields.get(number << 3)
    return values[-1] if values else default


def blobs(fields: Fields, number: int) -> list[memoryview]:
    return fields.get(number << 3 | BYTES, [])


def text(fields: Fields, number: int) -> str:
    values = fields.get(number << 3 | BYTES)
    return str(values[-1], "utf-8", "backslashreplace") if values else ""


def texts(fields: Fields, number: int) -> tuple[str, ...]:
    return tuple([str(blob, "utf-8", "backslashreplace") for blob in blobs(fields, number)])


def message(fields: Fields, number: int) -> Fields | None:
    parts = blobs(fields, number)
    if not parts:
        return None
    # Protobuf merges a message that is given in several parts.
    return read_fields(parts[0] if len(parts) == 1 else memoryview(b"".join(parts)))


def messages(fields: Fields, number: int) -> list[Fields]:
    return [read_fields(blob) for blob in blobs(fields, number)]


def integers(fields: Fields, number: int) -> tuple[int, ...]:
    """A repeated integer field, packed or not."""
    if number << 3 | BYTES in fields:
        return tuple(integer_array(fields, number).tolist())
    return tuple(fields.get(number << 3, ()))


def integer_array(fields: Fields, number: int) -> np.ndarray:
    parts = [unpack_varints(blob) for blob in blobs(fields, number) if len(blob)]
    return np.concatenate([np.array(fields.get(number << 3, ()), np.int64), *parts])


def unpack_varints(blob: memoryview) -> np.ndarray:
    data = np.frombuffer(blob, np.uint8)
    if data[-1] > 127:
        raise WireError("a list of numbers ends in the middle of one")
    ends = np.flatnonzero(data < 128)
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > 10:
        raise WireError("a number is longer than ten bytes")
    values = data[ends].astype(np.uint64)
    for back in range(1, lengths.max()):
        longer = lengths > back
        values[longer] = values[longer] << 7 | data[ends[longer] - back] & 127
    return values.view(np.int64)


def float_array(fields: Fields, number: int, dtype: type = np.float32) -> np.ndarray:
    """A repeated float or double field, packed or not."""
    single = FIXED32 if dtype is np.float32 else FIXED64
    parts = fields.get(number << 3 | single, []) + blobs(fields, number)
    data = parts[0] if len(parts) == 1 else b"".join(parts)
    if len(data) % np.dtype(dtype).itemsize:
        raise WireError("a list of floats ends in the middle of one")
    return np.frombuffer(data, dtype)
