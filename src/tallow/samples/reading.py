"""Files, pictures and arrays to a model's feeds."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.ir.program import TensorInfo
from tallow.samples import suffixes
from tallow.samples.files import check_readable
from tallow.samples.picture_input import picture_input
from tallow.samples.preprocessing import Preprocessing
from tallow.support import settings


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in suffixes.ARRAYS


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    check_readable(path)
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is not a NumPy file")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if sum(member.file_size for member in loaded.zip.infolist()) > settings.memory_limit():
                raise MemoryError("its arrays are larger than the memory")
            return {name: np.asarray(loaded[name]) for name in loaded}
    except Exception as error:  # From NumPy's header parser, zipfile and zlib.
        remedy = "save it again with numpy.save or numpy.savez, with no Python objects in it"
        raise InputError(f"{str(path)!r} can't be read: {error}", remedy=remedy) from error


def is_picture(item: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, getattr(pillow, "Image", ()))


def ignored_options(item: Any, inputs: Sequence[TensorInfo], preprocessing: Preprocessing) -> dict[str, str]:
    """`Preprocessing.ignored` for an item of `feeds_of`. It reads no file."""
    if not preprocessing.changed:
        return {}
    values = item if isinstance(item, Mapping) else {info.name: item for info in inputs}
    with contextlib.suppress(InputError):  # Reading the item will raise it.
        pictured = [info for info in inputs if _is_or_names_picture(values.get(info.name))]
        return preprocessing.ignored([picture_input(info, preprocessing.layout) for info in pictured])
    return {}


def _is_or_names_picture(value: Any) -> bool:
    return not is_array_file(Path(value)) if isinstance(value, str | os.PathLike) else is_picture(value)


def feeds_of(item: Any, inputs: Sequence[TensorInfo], preprocessing: Preprocessing) -> dict[str, Any]:
    """`item` is a path, a Pillow image, an array, or a dict of those. A picture gets no batch axis."""
    if isinstance(item, str | os.PathLike) and is_array_file(Path(item)):
        item = read_arrays(Path(item))
        if isinstance(item, dict) and len(item) == len(inputs) == 1:
            (item,) = item.values()
    if not isinstance(item, Mapping):
        if len(inputs) != 1:
            names = ", ".join(repr(info.name) for info in inputs)
            remedy = f"name them ({names}) in a .npz file or a dict"
            raise InputError(f"the model has {len(inputs)} inputs, and one value came", remedy=remedy)
        item = {inputs[0].name: item}
    declared = {info.name: info for info in inputs}
    return {name: value_of(value, declared.get(name), preprocessing) for name, value in item.items()}


def value_of(value: Any, info: TensorInfo | None, preprocessing: Preprocessing) -> Any:
    is_path = isinstance(value, str | os.PathLike)
    if info is None or not (is_path or is_picture(value)):
        return value
    if is_path and is_array_file(Path(value)):
        arrays = read_arrays(Path(value))
        if not isinstance(arrays, dict):
            return arrays
        if info.name not in arrays and len(arrays) != 1:
            cause = f"{str(value)!r} holds {list(arrays)}, and no {info.name!r}"
            raise InputError(cause, remedy="save the array under the input's name, or alone")
        return arrays.get(info.name, next(iter(arrays.values())))
    from tallow.samples.pictures.reading import from_image, read_picture

    picture = read_picture(Path(value)) if is_path else from_image(value)
    return preprocessing.array(picture, picture_input(info, preprocessing.layout))
