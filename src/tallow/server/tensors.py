"""The Open Inference Protocol's tensors, in JSON and in its binary extension.

It has no sequences or maps. As in `tallow run`, those are NAME/0, NAME/1..., or NAME/keys and NAME/values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tallow.ir.program import TensorInfo
from tallow.server.http import HttpError, fields, invalid

MAX_AXES = 32
MAX_EMPTY_EXTENT = 1 << 20  # An empty tensor could otherwise claim any number of rows, for no bytes.
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}  # By a dtype's kind.


def described(infos: Sequence[TensorInfo]) -> Iterator[dict[str, Any]]:
    for info in infos:
        datatype = _DATATYPES.get(info.dtype, "FP32")  # type: ignore[arg-type]
        shape = [
            size if isinstance(size, int) else -1 for size in (info.shape if info.shape is not None else [-1])
        ]
        is_list = "sequence" in info.container
        if info.map_keys:
            key_type = "BYTES" if info.map_keys == "string" else "INT64"
            yield {"name": f"{info.name}/keys", "datatype": key_type, "shape": [-1]}
            yield {"name": f"{info.name}/values", "datatype": datatype, "shape": [-1] * (1 + is_list)}
        else:
            yield {"name": info.name + "/0" * is_list, "datatype": datatype, "shape": shape}


def read_feeds(entries: Any, binary: memoryview, infos: Sequence[TensorInfo]) -> dict[str, Any]:
    """`binary` is the part of the body that follows the JSON."""
    if not isinstance(entries, list):
        raise invalid("inputs", entries, "a list")
    feeds: dict[str, Any] = {}
    for at, entry in enumerate(entries):
        where = f"inputs[{at}]"
        given = fields(entry, where, ("name", "shape", "datatype", "parameters", "data"))
        if not isinstance(name := given.get("name"), str) or name in feeds:
            raise invalid(f"{where}.name", name, "a string that no other input has")
        size = fields(given.get("parameters", {}), f"{where}.parameters", ("binary_data_size",)).get(
            "binary_data_size"
        )
        if (size is None) == ("data" not in given):
            raise HttpError(400, f"the input {name!r:.100} must have either data or a binary_data_size")
        if size is not None and (type(size) is not int or not 0 <= size <= len(binary)):
            raise invalid(
                f"{where}.parameters.binary_data_size", size, f"at most the {len(binary)} bytes left"
            )
        feeds[name] = _tensor(where, given, None if size is None else binary[:size])
        binary = binary[size:]
    if binary:
        raise HttpError(400, f"the request has {len(binary):,} bytes of binary data that belong to no input")
    for info in infos:
        if info.name not in feeds:
            _gather(info, feeds)
    return feeds


def _tensor(where: str, given: dict[str, Any], data: memoryview | None) -> np.ndarray:
    shape, datatype = given.get("shape"), given.get("datatype")
    is_list = isinstance(shape, list) and len(shape) <= MAX_AXES
    if not is_list or not all(type(size) is int and size >= 0 for size in shape or ()):
        raise invalid(f"{where}.shape", shape, f"a list of up to {MAX_AXES} sizes")
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise invalid(f"{where}.datatype", datatype, f"one of {', '.join(DTYPES)}")
    dtype, count = DTYPES[datatype], math.prod(shape or ())
    if not count and math.prod(filter(None, shape or ())) > MAX_EMPTY_EXTENT:
        raise invalid(f"{where}.shape", shape, f"at most {MAX_EMPTY_EXTENT:,} elements but for its zeros")
    try:
        flat = _from_json(given["data"], dtype) if data is None else _from_binary(data, dtype, count)
        if flat.size != count:
            raise ValueError(f"it has {flat.size:,} elements")
        return flat.reshape(shape)
    except (ValueError, OverflowError, FloatingPointError) as error:
        message = f"the data of the input {given['name']!r:.100} is not {datatype}{shape!s:.200}: {error}"
        raise HttpError(400, message) from None


def _from_json(data: Any, dtype: np.dtype) -> np.ndarray:
    flat = np.array(data, object).ravel()
    if strays := set(map(type, flat)) - _JSON_TYPES.get(dtype.kind, {int, float}):
        raise ValueError(f"it has a {strays.pop().__name__} in it")
    with np.errstate(over="raise"):
        return np.array(flat.tolist(), dtype)


def _from_binary(data: memoryview, dtype: np.dtype, count: int) -> np.ndarray:
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8) != 0
    if not dtype.hasobject:
        return np.frombuffer(data, dtype).copy()  # It follows JSON of any length, and is not aligned.
    texts: list[str] = []
    end = 0
    while end < len(data) and len(texts) <= count:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("it ends inside a string")
        texts.append(str(data[start:end], "utf-8"))
    return np.array(texts, object)


def _gather(info: TensorInfo, feeds: dict[str, Any]) -> None:
    """Replaces the tensors that spell a map or a sequence with it."""
    is_list = "sequence" in info.container
    if info.map_keys and {f"{info.name}/keys", f"{info.name}/values"} <= feeds.keys():
        keys, values = feeds.pop(f"{info.name}/keys"), feeds.pop(f"{info.name}/values")
        if keys.ndim != 1 or values.shape[is_list:] != keys.shape:
            raise HttpError(
                400, f"the map {info.name!r} has keys of {keys.shape} and values of {values.shape}"
            )
        maps = [dict(zip(keys.tolist(), row, strict=True)) for row in np.atleast_2d(values).tolist()]
        feeds[info.name] = maps if is_list else maps[0]
    elif is_list and not info.map_keys:
        elements: list[np.ndarray] = []
        while (name := f"{info.name}/{len(elements)}") in feeds:
            elements.append(feeds.pop(name))
        if elements or "optional" not in info.container:
            feeds[info.name] = elements


def written(name: str, array: np.ndarray, is_binary: bool) -> tuple[dict[str, Any], bytes]:
    """An output's entry, and its bytes after the JSON."""
    if array.dtype not in _DATATYPES:
        if array.dtype.kind == "c":
            raise HttpError(400, f"the output {name!r} is complex, and the protocol has no such type")
        array = array.astype(object if array.dtype.kind == "U" else np.float32)
    entry = {"name": name, "datatype": _DATATYPES[array.dtype], "shape": array.shape}
    if not is_binary:
        return entry | {"data": array.ravel().tolist()}, b""
    if array.dtype.hasobject:
        texts = (text if isinstance(text, bytes) else text.encode(errors="replace") for text in array.flat)
        data = b"".join(len(text).to_bytes(4, "little") + text for text in texts)
    else:
        data = array.tobytes()
    return entry | {"parameters": {"binary_data_size": len(data)}}, data
