"""The types of a kernel's values, and how each dtype is held on the device.

Narrower dtypes take a whole word per element, so that no two threads ever write to one word. float16 is the
exception, on adapters that can store it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallow.ir.types import FLOAT32, INT32, INT64

UINT32 = np.dtype(np.uint32)


class Type(NamedTuple):
    name: str
    lanes: int = 1  # 4 for a vec4. Only vec4s of floats have arithmetic.

    @property
    def vec4(self) -> Type:
        return Type(self.name, 4)

    @property
    def element(self) -> Type:
        return Type(self.name)

    @property
    def bytes(self) -> int:
        return self.lanes * (8 if self.name == "i64" else 4)


BIT, U32, I32, I64, F32 = map(Type, ("bool", "u32", "i32", "i64", "f32"))
VEC4 = F32.vec4

_HELD_AS: dict[np.dtype, str] = {
    FLOAT32: "float32 float16",
    INT32: "int32 int16 int8",
    UINT32: "uint32 uint16 uint8 bool",
    INT64: "int64",
}
STORED = {np.dtype(name): stored for stored, names in _HELD_AS.items() for name in names.split()}
_TYPES = {FLOAT32: F32, INT32: I32, UINT32: U32, INT64: I64}


def type_of(dtype: np.dtype) -> Type:
    return _TYPES[STORED[dtype]]


def words_of(value: object, dtype: np.dtype) -> list[int]:
    """The low word comes first."""
    return np.asarray(value, dtype).astype(STORED[dtype]).reshape(1).view(UINT32).tolist()
