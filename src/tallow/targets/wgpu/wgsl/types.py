"""How each dtype is held on the device. WGSL has only 32-bit scalars.

Narrower types take a whole word per element, so that no two threads ever write to one word.
An int64 is a pair of words, low first.
"""

from __future__ import annotations

import numpy as np

from tallow.ir.types import FLOAT32, INT32, INT64

UINT32 = np.dtype(np.uint32)
PAIR = "vec2<u32>"

_HELD_AS: dict[np.dtype, str] = {
    FLOAT32: "float32 float16",
    INT32: "int32 int16 int8",
    UINT32: "uint32 uint16 uint8 bool",
    INT64: "int64",
}
STORED = {np.dtype(name): stored for stored, names in _HELD_AS.items() for name in names.split()}
_NAMES = {FLOAT32: "f32", INT32: "i32", UINT32: "u32", INT64: PAIR}


def scalar_type(dtype: np.dtype) -> str:
    return _NAMES[STORED[dtype]]


def quad_type(dtype: np.dtype) -> str:
    """Four elements, which `[lane]` selects from."""
    return f"array<{PAIR}, 4>" if dtype == INT64 else f"vec4<{scalar_type(dtype)}>"


def words_of(value: object, dtype: np.dtype) -> list[int]:
    return np.asarray(value, dtype).astype(STORED[dtype]).reshape(1).view(UINT32).tolist()


def from_words(words: list[str], dtype: np.dtype) -> str:
    """The element that has these bits. A float goes through a function, as no constant may be infinite."""
    convert = {"f32": "from_bits", "i32": "bitcast<i32>", "u32": "u32", PAIR: PAIR}[scalar_type(dtype)]
    return f"{convert}({', '.join(words)})"
