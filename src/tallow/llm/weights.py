"""A checkpoint's tensors, as layers ask for them. Matrices stay in their storage format."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import snapshots
from tallow.errors import InputError, ModelError
from tallow.formats.mapped_files import shown
from tallow.ir.graph import Value
from tallow.ir.storage_formats import FORMATS, quantize
from tallow.ir.types import FLOAT32, TensorType
from tallow.llm.checkpoints import Checkpoint, StoredTensor

QUANTIZED_FORMATS = ("q8_0", "q4_0")
_FLOATS = ("float32", "float16", "bfloat16")
_ELEMENTS_AT_ONCE = 1 << 18


def format_for(key: str, tensor: StoredTensor, wanted: str | None) -> str:
    """The format in which a tensor is kept, when the model is to be quantised to `wanted`."""
    if wanted is None or len(tensor.shape) != 2 or tensor.shape[1] % FORMATS[wanted].length:
        return tensor.format
    if key.startswith(("embed_tokens.", "lm_head.")):  # At four bits these cost the most accuracy.
        return "q8_0" if tensor.format in _FLOATS else tensor.format
    if tensor.format not in (*_FLOATS, wanted):
        cause = f"{shown(tensor.name)} is {tensor.format} already, and would lose accuracy twice"
        raise InputError(cause, remedy="leave quantize out, or start from 16-bit weights")
    return wanted


def resident_bytes(checkpoint: Checkpoint, wanted: str | None) -> int:
    return sum(
        math.prod(tensor.shape[:-1]) * FORMATS[format_for(key, tensor, wanted)].row_bytes(tensor.shape[-1])
        for key, tensor in checkpoint.tensors.items()
    )


class Part(NamedTuple):
    """A matrix in a file."""

    data: np.ndarray
    format: str
    paired_heads: int = 0  # See `Weights.matrix`.


def _unpaired(rows: np.ndarray, heads: int) -> np.ndarray:
    return rows.reshape(heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape) if heads else rows


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The source of a constant: matrices one above another, in `format`. It is never a view of the file."""

    parts: tuple[Part, ...]
    format: str
    depth: int

    @property
    def rows(self) -> int:
        return sum(len(part.data) for part in self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, FORMATS[self.format].row_bytes(self.depth)

    def value(self) -> Value:
        return Value(TensorType(np.dtype(np.uint8), self.shape), source=self)

    def __call__(self) -> np.ndarray:
        result, end = np.empty(self.shape, np.uint8), 0
        step = max(_ELEMENTS_AT_ONCE // self.depth, 1)
        for part in self.parts:
            with snapshots.reading(part.data):
                data = _unpaired(part.data, part.paired_heads)
                for start in range(0, len(data), step):
                    rows = data[start : start + step]
                    if part.format != self.format:
                        rows = quantize(FORMATS[part.format].dequantize(rows), self.format)
                    result[end : (end := end + len(rows))] = rows
        return result


def _are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    with snapshots.reading(a.data[:1]), snapshots.reading(b.data[:1]):
        return (a.format, a.shape) == (b.format, b.shape) and all(map(np.array_equal, a.data, b.data))


class Weights:
    """Seen from under a prefix: `weights / "layers.0"` is a view further in."""

    def __init__(self, checkpoint: Checkpoint, quantize: str | None) -> None:
        self._checkpoint, self._quantize, self._prefix = checkpoint, quantize, ""
        self._taken: set[str] = set()

    def __truediv__(self, name: str) -> Weights:
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{name}."
        return inner

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._checkpoint.tensors

    def _error(self, cause: str) -> ModelError:
        remedy = "check that the files are whole, and belong to one model"
        return ModelError(f"in {self._checkpoint.name!r}, {cause}", remedy=remedy)

    def _take(self, name: str, *shape: int | None) -> StoredTensor:
        """A size that is None may be any."""
        key = self._prefix + name
        if (tensor := self._checkpoint.tensors.get(key)) is None:
            raise self._error(f"there is no tensor for {key!r}")
        wanted = tuple(size or max(found, 1) for size, found in zip(shape, tensor.shape * 2, strict=False))
        if tensor.shape != wanted:
            cause = f"{shown(tensor.name)} has the shape {list(tensor.shape)}"
            raise self._error(f"{cause}, where the model's sizes ask for {list(wanted)}")
        self._taken.add(key)
        return tensor

    def vector(self, name: str, size: int, paired_heads: int = 0) -> np.ndarray:
        tensor = self._take(name, size)
        with snapshots.reading(tensor.data):
            return np.array(_unpaired(FORMATS[tensor.format].dequantize(tensor.data), paired_heads), FLOAT32)

    def matrix(self, name: str, rows: int | None, depth: int, paired_heads: int = 0) -> Rows:
        """With `paired_heads`, that many heads have their rotary pairs side by side, as in GGUF's Llama.

        They are put back in halves, so that there is only one rotation.
        """
        tensor = self._take(name, rows, depth)
        part = Part(tensor.data, tensor.format, paired_heads)
        return Rows((part,), format_for(self._prefix + name, tensor, self._quantize), depth)

    def merge(self, key: str, other: str) -> bool:
        """Tied weights are saved under either key, or both. Leaves just `key`, unless the two differ."""
        tensors = self._checkpoint.tensors
        if key in tensors and other in tensors and not _are_equal(tensors[key], tensors[other]):
            return False
        if other in tensors:
            tensors.setdefault(key, tensors.pop(other))
        return True

    def refuse_unused(self) -> None:
        """They would have changed the result."""
        tensors = self._checkpoint.tensors
        if unused := [shown(tensor.name) for key, tensor in tensors.items() if key not in self._taken]:
            raise self._error(f"the architecture has no place for {len(unused)} tensors, such as {unused[0]}")


def stacked(matrices: Sequence[Rows]) -> list[Rows]:
    """Neighbours of one format become one matrix."""
    result = [matrices[0]]
    for each in matrices[1:]:
        if each.format == result[-1].format:
            result[-1] = Rows(result[-1].parts + each.parts, each.format, each.depth)
        else:
            result.append(each)
    return result


@contextlib.contextmanager
def reporting(checkpoint: Checkpoint, progress: Callable[[str, int, int], Any] | None) -> Iterator[None]:
    """Tells `progress` how many of the files' bytes have been read, if any are."""
    total, sizes = sum(tensor.data.size for tensor in checkpoint.tensors.values()), []

    def count(size: int) -> None:
        sizes.append(size)
        if progress:
            progress("packing", min(sum(sizes), total - 1), total)

    for file in checkpoint.files:
        file.on_read = count
    try:
        yield
    finally:
        for file in checkpoint.files:
            file.on_read = None
    if progress and sizes:
        progress("packing", total, total)
