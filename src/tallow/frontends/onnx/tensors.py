"""Turns TensorProto messages into constants."""

from __future__ import annotations

import functools
import math

import numpy as np

from tallow.errors import ModelError
from tallow.formats import protobuf
from tallow.frontends.common.limits import check_shape
from tallow.frontends.onnx.dtypes import PACKED_BITS, dtype_of
from tallow.frontends.onnx.files import ExternalData
from tallow.ir.graph import Value
from tallow.ir.types import STRING, TensorType
from tallow.ops.builder import MAX_EAGER_ELEMENTS, constant

_DIMS, _TYPE, _FLOATS, _INT32S, _STRINGS, _INT64S, _NAME, _RAW, _DOUBLES, _UINT64S = 1, 2, *range(4, 12)
_EXTERNAL_ENTRIES, _LOCATION = 13, 14


def _damaged(name: str, cause: str) -> ModelError:
    return ModelError(f"the tensor {name!r} {cause}", remedy="download or export the model again")


def _read_shape(fields: protobuf.Fields, number: int, name: str) -> tuple[int, ...]:
    shape = protobuf.integers(fields, number)
    if min(shape, default=0) < 0:
        raise _damaged(name, f"has the negative shape {list(shape)}")
    check_shape(shape, f"the tensor {name!r}")
    return shape


def read_tensor(fields: protobuf.Fields, external: ExternalData) -> Value:
    name, code = protobuf.text(fields, _NAME), protobuf.integer(fields, _TYPE)
    dtype, shape = dtype_of(code), _read_shape(fields, _DIMS, name)
    count = math.prod(shape)
    if dtype == STRING:
        strings = protobuf.texts(fields, _STRINGS)
        if len(strings) != count:
            raise _damaged(name, f"has {len(strings)} strings for the shape {list(shape)}")
        return constant(np.array(strings, object).reshape(shape), name=name)
    bits = PACKED_BITS.get(code, 8 * dtype.itemsize)
    size = (count * bits + 7) // 8
    if protobuf.integer(fields, _LOCATION) == 1:
        entries = {
            protobuf.text(e, 1): protobuf.text(e, 2) for e in protobuf.messages(fields, _EXTERNAL_ENTRIES)
        }
        data = np.frombuffer(external.read(name, entries, size), np.uint8)
    elif (raw := protobuf.blobs(fields, _RAW)) and len(raw[-1]):
        data = np.frombuffer(raw[-1], np.uint8)
    else:
        data = _listed_numbers(fields, dtype).view(np.uint8)
        if bits == 6:  # Unlike the narrower types, these are listed one by one.
            bits, size = 8, count
    if len(data) != size:
        raise _damaged(name, f"has {len(data):,} bytes where {dtype.name}{list(shape)} takes {size:,}")
    if bits < 8:
        return Value(TensorType(dtype, shape), name, functools.partial(_unpack, data, bits, dtype, shape))
    array = (data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(shape)
    if count <= MAX_EAGER_ELEMENTS and not array.flags.aligned:
        array = array.copy()
    array.flags.writeable = False
    return constant(array, name=name)


def _listed_numbers(fields: protobuf.Fields, dtype: np.dtype) -> np.ndarray:
    if dtype == np.float32:
        return protobuf.float_array(fields, _FLOATS)
    if dtype == np.float64:
        return protobuf.float_array(fields, _DOUBLES, np.float64)
    number = _INT64S if dtype == np.int64 else _UINT64S if dtype in (np.uint32, np.uint64) else _INT32S
    return protobuf.integer_array(fields, number).astype(f"u{dtype.itemsize}")


def _unpack(data: np.ndarray, bits: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    count = math.prod(shape)
    if 8 % bits == 0:
        codes = (data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (1 << bits) - 1
    else:
        stream = np.unpackbits(data, count=count * bits, bitorder="little")
        codes = np.packbits(stream.reshape(count, bits), axis=1, bitorder="little")
    return codes.reshape(-1)[:count].view(dtype).reshape(shape)


def read_sparse_tensor(fields: protobuf.Fields, external: ExternalData) -> Value:
    values, indices = (read_tensor(protobuf.message(fields, number) or {}, external) for number in (1, 2))
    name = values.name
    shape = _read_shape(fields, 3, name)
    fitting = (values.shape, (*values.shape, len(shape)))
    if values.rank != 1 or indices.dtype.kind != "i" or indices.shape not in fitting:
        raise _damaged(name, f"has the indices {indices.type} for the values {values.type}")
    places = indices.data
    if ((places < 0) | (places >= (shape if indices.rank == 2 else math.prod(shape)))).any():
        raise _damaged(name, f"has indices outside its shape {list(shape)}")
    type_ = TensorType(values.dtype, shape)
    return Value(type_, name, functools.partial(_filled_in, values, places, shape))


def _filled_in(values: Value, places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    array = np.full(shape, "", object) if values.dtype == STRING else np.zeros(shape, values.dtype)
    (array if places.ndim == 2 else array.reshape(-1))[tuple(np.atleast_2d(places.T))] = values.data
    return array
