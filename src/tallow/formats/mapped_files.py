"""What the readers of weight files share. Nothing in a file is believed before it is checked."""

from __future__ import annotations

import math
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.errors import InputError, ModelError

# Far above what real checkpoints need.
MAX_HEADER_BYTES = 16 << 20
MAX_TENSORS = 100_000
MAX_AXES = 16
MAX_KEY_LENGTH = 1024
MAX_REPEATED_ELEMENTS = 1 << 20  # Of a tensor that is larger than its storage, as a broadcast one is.

# NumPy has no bfloat16, and the package that adds it takes most of a second to import.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class Malformed(Exception):
    """Says what is wrong with a file, as the end of a sentence that names it."""


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]  # Views of the file, by their dotted keys.
    groups: Sequence[str] = ()  # The outermost keys that hold nested dicts of tensors.


class MappedFile:
    """Another program may overwrite the file in place, as `torch.save` does.

    Its views would then change under us, or kill the process where the file has become shorter.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        if not os.path.isfile(path):
            raise InputError(f"there is no file {path!r}", remedy="give a .safetensors or .pth file")
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._status = os.fstat(self._descriptor)
            if self._status.st_size < 10:
                raise Malformed("it is too short to hold weights")
            self.pages = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            cause = f"can't read {path!r}: {error.strerror}"
            raise InputError(cause, remedy="check its permissions") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Views are pickled by value, and then need no file."""
        self._check_unchanged()
        return type(None), ()

    def _check_unchanged(self) -> None:
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            raise ModelError(
                f"{self._path!r} has been overwritten since it was opened", remedy="open it again"
            )

    def detached(
        self,
        view: np.ndarray,
        convert: Callable[[np.ndarray], np.ndarray],
        copy: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """`convert(view)` in memory of its own, unless nobody has the permission to write the file."""
        self._check_unchanged()
        array = convert(view)
        if self._status.st_mode & _WRITABLE and np.may_share_memory(array, view):
            array = copy(array)
        self._check_unchanged()
        return array


def naturals(given: Any, what: str) -> tuple[int, ...]:
    if not isinstance(given, list | tuple) or len(given) > MAX_AXES:
        raise Malformed(f"{what} is not a list of at most {MAX_AXES} numbers")
    if not all(type(each) is int and 0 <= each < 1 << 48 for each in given):
        raise Malformed(f"{what} has an entry that is not a size")
    return tuple(given)


def strided(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """A view of the vector `storage`. Offsets and strides count elements."""
    if len(shape) != len(strides):
        raise Malformed("a tensor has not as many strides as sizes")
    if math.prod(filter(None, shape)) > max(storage.size, MAX_REPEATED_ELEMENTS):
        raise Malformed(f"a tensor of shape {list(shape)} has only {storage.size:,} elements of data")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    if offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) >= storage.size:
        raise Malformed(f"a tensor of shape {list(shape)} reaches past the end of its data")
    steps = [step * storage.itemsize for step in strides]
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, steps)


def vector(file: mmap.mmap | memoryview, start: int, count: int, dtype: np.dtype) -> np.ndarray:
    if not 0 <= start <= len(file) - count * dtype.itemsize:
        raise Malformed("it ends before its data does")
    return np.frombuffer(file, dtype, count, start)


def shown(name: Any) -> str:
    """A name from a file, fit for a message."""
    return repr(name[:200]) if isinstance(name, str) else f"<{type(name).__name__}>"
