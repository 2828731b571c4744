"""Reads safetensors files in place, and writes them.

The safetensors package copies what it reads, and can't give bfloat16 to NumPy.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.formats.mapped_files import (
    BFLOAT16,
    MAX_HEADER_BYTES,
    MAX_KEY_LENGTH,
    MAX_REPEATED_ELEMENTS,
    MAX_TENSORS,
    Contents,
    Malformed,
    naturals,
    shown,
    vector,
)
from tallow.support.atomic_files import replacing

_DTYPES = {"BOOL": np.dtype(bool), "BF16": BFLOAT16} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}


def read(file: mmap.mmap | memoryview) -> Contents:
    length = int.from_bytes(file[:8], "little")
    if length > min(MAX_HEADER_BYTES, len(file) - 8):
        raise Malformed(
            f"its header of {length:,} bytes is longer than the file, or than {MAX_HEADER_BYTES:,}"
        )
    try:
        header = json.loads(str(file[8 : 8 + length], "utf-8"))
    except (ValueError, RecursionError):
        raise Malformed("its header is not JSON") from None
    if not isinstance(header, dict):
        raise Malformed("its header is not a JSON object")
    header.pop("__metadata__", None)
    if len(header) > MAX_TENSORS:
        raise Malformed(f"it has {len(header):,} tensors, and the limit is {MAX_TENSORS:,}")
    return Contents({key: _array(file, 8 + length, key, entry) for key, entry in header.items()})


def _array(file: mmap.mmap | memoryview, base: int, key: str, entry: Any) -> np.ndarray:
    if not isinstance(entry, dict) or len(key) > MAX_KEY_LENGTH:
        raise Malformed(f"{shown(key)} does not describe a tensor")
    name = entry.get("dtype")
    if not isinstance(name, str) or name not in _DTYPES:
        raise Malformed(f"{shown(key)} has the dtype {shown(name)}, which tallow does not read")
    shape = naturals(entry.get("shape"), f"the shape of {shown(key)}")
    ends, count = naturals(entry.get("data_offsets"), f"the place of {shown(key)}"), math.prod(shape)
    is_possible = count or math.prod(filter(None, shape)) <= MAX_REPEATED_ELEMENTS
    if len(ends) != 2 or ends[1] - ends[0] != count * _DTYPES[name].itemsize or not is_possible:
        raise Malformed(f"the data of {shown(key)} does not have the size of its shape {list(shape)}")
    return vector(file, base + ends[0], count, _DTYPES[name]).reshape(shape)


def write(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """The file appears by a rename, so weights that were opened from an old one of that name stay whole."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    target = Path(path)
    if target.suffix in (".pth", ".pt"):
        cause = f"weights are saved as safetensors, which {target.name!r} would belie"
        raise InputError(cause, remedy=f"name the file {target.stem + '.safetensors'!r}")
    arrays = {key: np.asarray(value, order="C") for key, value in tensors.items()}
    with replacing(target) as partial:
        if not partial.is_file():  # The package would rename its own file over a device.
            raise OSError("it is not a regular file")
        try:
            save_file(arrays, partial, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(error) from None
