"""The table of storage formats: GGUF's by name, and those of ONNX's block-wise integers."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from tallow.ir.storage import Blocks, Floats, Format, Integers, Plain, Plane
from tallow.ir.types import FLOAT32

_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _signed_bytes(offset: int) -> Integers:
    return Integers((Plane(offset, 8, 4),), zero=128, flip=128)


def _integers(*planes: Plane, zero: int = 0) -> Integers:
    return Integers(planes, zero)


_SIX_BIT_GROUPS: dict[str, Any] = {
    "group_scales": Integers((Plane(4, 6, 4),), later=(Plane(12, 4, 4), Plane(4, 2, 4, 6))),
    "minimum": Floats(2),
    "group_minimums": Integers((Plane(8, 6, 4),), later=(Plane(12, 4, 4, 4), Plane(8, 2, 4, 6))),
}

_ROWS: tuple[Format, ...] = (
    Plain("float32", 1, 4),
    Plain("float16", 1, 2),
    Plain("bfloat16", 1, 2),
    Blocks("q8_0", 32, 34, _signed_bytes(2), 32, Floats(0)),
    Blocks("q4_0", 32, 18, _integers(Plane(2, 4, 16), zero=8), 32, Floats(0)),
    Blocks("q4_1", 32, 20, _integers(Plane(4, 4, 16)), 32, Floats(0), minimum=Floats(2)),
    Blocks("q5_0", 32, 22, _integers(Plane(6, 4, 16), Plane(2, 1), zero=16), 32, Floats(0)),
    Blocks("q5_1", 32, 24, _integers(Plane(8, 4, 16), Plane(4, 1)), 32, Floats(0), minimum=Floats(2)),
    Blocks(
        *("q2_k", 256, 84, _integers(Plane(16, 2, 32)), 16, Floats(80)),
        group_scales=_integers(Plane(0, 4, 16)),
        minimum=Floats(82),
        group_minimums=_integers(Plane(0, 4, 16, 4)),
    ),
    Blocks(
        *("q3_k", 256, 110, _integers(Plane(32, 2, 32), Plane(0, 1, 32), zero=4), 16, Floats(108)),
        group_scales=_integers(Plane(96, 4, 8), Plane(104, 2, 4), zero=32),
    ),
    Blocks("q4_k", 256, 144, _integers(Plane(16, 4, 32)), 32, Floats(0), **_SIX_BIT_GROUPS),
    Blocks("q5_k", 256, 176, _integers(Plane(48, 4, 32), Plane(16, 1, 32)), 32, Floats(0), **_SIX_BIT_GROUPS),
    Blocks(
        *("q6_k", 256, 210, _integers(Plane(0, 4, 64), Plane(128, 2, 32), zero=32), 16, Floats(208)),
        group_scales=_signed_bytes(192),
    ),
    Blocks("iq4_nl", 32, 18, _integers(Plane(2, 4, 16)), 32, Floats(0), levels=_LEVELS),
    Blocks(
        *("iq4_xs", 256, 136, _integers(Plane(8, 4, 16)), 32, Floats(0)),
        group_scales=_integers(Plane(4, 4), Plane(2, 2), zero=32),
        levels=_LEVELS,
    ),
)
FORMATS = {row.name: row for row in _ROWS}


def affine_format(
    bits: int, group: int, scale_size: Literal[2, 4], zero: int | None, zero_size: Literal[2, 4] = 2
) -> Blocks:
    """Unsigned codes of 2, 4 or 8 bits, from the low bits of each byte up, as `MatMulNBits` has them.

    A block has its scales, then its zero points unless all are `zero`, and then its codes. `group` is 16 or a
    multiple of 32.
    """
    length = max(group, 32)
    scale = Floats(0, scale_size, count := length // group)
    zero_point = Floats(scale_size * count, zero_size, count) if zero is None else None
    start = count * (scale_size + zero_size * (zero is None))
    codes = _integers(Plane(start, bits, 4 if bits == 8 else 1), zero=zero or 0)
    return Blocks(
        f"int{bits}", length, start + length * bits // 8, codes, group, scale, zero_point=zero_point
    )


def quantize(values: np.ndarray, name: str) -> np.ndarray:
    """Floats [..., elements] as uint8 [..., bytes] in "q8_0" or "q4_0". Rows must be whole blocks."""
    stored = FORMATS[name]
    assert name in ("q8_0", "q4_0") and values.shape[-1] % stored.length == 0
    blocks = values.reshape(-1, stored.length)
    result = np.empty((len(blocks), stored.size), np.uint8)
    for start in range(0, len(blocks), 4096):  # So many stay in the cache.
        part, target = blocks[start : start + 4096].astype(FLOAT32), result[start : start + 4096]
        extreme = np.take_along_axis(part, np.abs(part).argmax(1, keepdims=True), 1)
        scale = np.abs(extreme) / 127 if name == "q8_0" else extreme / -8
        with np.errstate(all="ignore"):
            part *= np.where(scale == 0, 0, 1 / scale)
            target[:, :2] = scale.astype("<f2").view(np.uint8)
            if name == "q8_0":  # Ties go away from zero.
                part += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), part)
                target[:, 2:] = part.astype(np.int8).view(np.uint8)
            else:
                codes = np.minimum((part + np.float32(8.5)).astype(np.uint8), 15)
                target[:, 2:] = codes[:, :16] | codes[:, 16:] << 4
    return result.reshape(*values.shape[:-1], stored.row_bytes(values.shape[-1]))
