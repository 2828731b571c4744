"""Reads GGUF, llama.cpp's model format, in place. Nothing in a file is believed before it is checked."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.formats.mapped_files import MAX_KEY_LENGTH, MAX_TENSORS, Malformed, shown
from tallow.support.forks import cached_property

MAGIC = b"GGUF"
# The largest vocabularies have 262,144 tokens and 515,000 merges, in 16 MiB.
MAX_METADATA_BYTES = 256 << 20
MAX_KEYS = 65_536
MAX_LISTED = 4_000_000  # Strings and lists, in all lists together.
MAX_AXES = 4
_MAX_NESTING = 4

# By its number in a file: a tensor type's name, and the elements and bytes of one block.
TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    20: ("IQ4_NL", 32, 18),
    23: ("IQ4_XS", 256, 136),
    30: ("BF16", 1, 2),
}
_OTHER_TYPES = {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
}  # fmt: skip

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_length_at = struct.Struct("<Q").unpack_from


class UnknownType(Malformed):
    """The file may be sound, but has a tensor of a type that is not in `TENSOR_TYPES`."""


class Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]  # Of its elements, with the outermost axis first, as in NumPy.
    data: np.ndarray  # Its bytes, in the same shape but for the last axis.


class Contents(NamedTuple):
    metadata: dict[str, Any]  # Lists of numbers are arrays, and lists of text are `Strings`.
    tensors: dict[str, Tensor]


class Strings(Sequence[str]):
    """A list in a file. It is decoded when it is first read, as a vocabulary's merges may never be."""

    def __init__(self, data: bytes, count: int) -> None:
        self._data, self._count = data, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._decoded[index]

    def __repr__(self) -> str:
        return f"<{self._count:,} strings>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded)

    @cached_property
    def _decoded(self) -> list[str]:
        data, end, texts = self._data, 0, []
        for _ in range(self._count):
            start = end + 8
            end = start + _length_at(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self.data, self.at = data[:MAX_METADATA_BYTES], 0
        self._listed = 0

    def _overrun(self) -> Malformed:
        if len(self.data) < MAX_METADATA_BYTES:
            return Malformed("it ends inside its metadata")
        return Malformed(f"its metadata is longer than the limit of {MAX_METADATA_BYTES:,} bytes")

    def take(self, size: int) -> memoryview:
        if size > len(self.data) - self.at:
            raise self._overrun()
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int) -> int:
        if (count := self.number("Q")) > limit:
            raise Malformed(f"it has {count:,} {what}, and the limit is {limit:,}")
        return count

    def name(self) -> str:
        return str(self.take(self.count("characters in a name", MAX_KEY_LENGTH)), errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return str(self.take(self.number("Q")), errors="replace")
        if kind != _LIST:
            raise Malformed(f"its metadata has a value of the unknown type {kind}")
        kind, count = self.number("I"), self.number("Q")
        if kind in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[kind])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).copy()
        # A list costs far more to read than a string does.
        self._listed += count if kind == _STRING else 64 * count
        if self._listed > MAX_LISTED or depth == _MAX_NESTING:
            raise Malformed(
                f"its metadata's lists are nested too deeply, or hold over {MAX_LISTED:,} entries"
            )
        if kind == _STRING:
            return self._strings(count)
        return [self.value(kind, depth + 1) for _ in range(count)]

    def _strings(self, count: int) -> Strings:
        data, end = self.data, self.at
        try:
            for _ in range(count):
                end += 8 + _length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise self._overrun() from None
        return Strings(bytes(self.take(end - self.at)), count)


def read(file: Any) -> Contents:
    """`file` is a buffer of its bytes, and the tensors are views of that. This raises `Malformed`."""
    data = memoryview(file)
    if data[:4] != MAGIC:
        raise Malformed("it does not start as a GGUF file does")
    cursor = _Cursor(data)
    cursor.take(len(MAGIC))
    if (version := cursor.number("I")) not in (2, 3):
        is_swapped = version in (2 << 24, 3 << 24)
        raise Malformed("it is big-endian" if is_swapped else f"it has the version {version}, not 2 or 3")
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        name = _new_name(cursor, metadata)
        metadata[name] = cursor.value(cursor.number("I"))
    places: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensor_count):
        name = _new_name(cursor, places)
        if not 1 <= (rank := cursor.number("I")) <= MAX_AXES:
            raise Malformed(f"{shown(name)} has {rank:,} axes")
        shape = tuple([cursor.number("Q") for _ in range(rank)])[::-1]
        places[name] = shape, cursor.number("I"), cursor.number("Q")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise Malformed("its alignment is not a power of two")
    weights = np.frombuffer(data, np.uint8)[cursor.at + -cursor.at % alignment :]
    tensors = {name: _tensor(weights, name, *place) for name, place in places.items()}
    # Tensors that overlap would let a small file ask for any amount of memory.
    if sum(tensor.data.size for tensor in tensors.values()) > weights.size:
        raise Malformed("its tensors overlap")
    return Contents(metadata, tensors)


def _new_name(cursor: _Cursor, earlier: dict[str, Any]) -> str:
    if (name := cursor.name()) in earlier:
        raise Malformed(f"it has {shown(name)} twice")
    return name


def _tensor(weights: np.ndarray, name: str, shape: tuple[int, ...], kind: int, offset: int) -> Tensor:
    if kind not in TENSOR_TYPES:
        raise UnknownType(f"{shown(name)} has the type {_OTHER_TYPES.get(kind, kind)}")
    type_, block_length, block_bytes = TENSOR_TYPES[kind]
    if 0 in shape or shape[-1] % block_length:
        raise Malformed(f"{shown(name)} has the shape {list(shape)}, which is not whole blocks of {type_}")
    stored = (*shape[:-1], shape[-1] // block_length * block_bytes)
    if (end := offset + math.prod(stored)) > weights.size:
        raise Malformed(f"it ends {end - weights.size:,} bytes before the data of {shown(name)} does")
    return Tensor(type_, shape, weights[offset:end].reshape(stored))
