"""float16 as the bits in memory. The baseline CPU has no instruction for it, and uses integer arithmetic."""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import F32, I32, Type, Val
from tallow.targets.cpu.isa import Isa

U16, _F16 = Type("u", 16), Type("f", 16)
HALVES = {"float16": _F16, "bfloat16": Type("bf", 16)}
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL = 2.0**-14


def widen(bits: Val, isa: Isa) -> Val:
    k, lanes = bits.k, bits.type.lanes
    if isa.name != "generic":
        return bits.bits_as(_F16.times(lanes)).to(F32)
    word = bits.to(I32)
    magnitude, floats = word & 0x7FFF, F32.times(lanes)
    normal = (magnitude << 13) + k.select(magnitude >= 0x7C00, 2 * _REBIAS, _REBIAS).to(I32)
    subnormal = (magnitude.to(F32) * 2.0**-24).bits_as(word.type)
    return (k.select(magnitude < 0x400, subnormal, normal) | ((word & 0x8000) << 16)).bits_as(floats)


def load_floats(pointer: Val, lanes: int, isa: Isa) -> Val:
    """As float32, from a pointer to that or to one of `HALVES`. Words of integers stay as they are."""
    if pointer.pointee.bits == 32:
        return pointer.load(lanes)
    bits = pointer.pointing_to(U16).load(lanes)
    return widen(bits, isa) if pointer.pointee == _F16 else (bits.to(I32) << 16).bits_as(F32.times(lanes))


def narrow(x: Val, isa: Isa) -> Val:
    """Rounds to nearest, and ties to even."""
    k, lanes = x.k, x.type.lanes
    if isa.name != "generic":
        return x.to(_F16).bits_as(U16.times(lanes))
    word = x.bits_as(I32.times(lanes))
    magnitude = word & 0x7FFFFFFF
    size = magnitude.bits_as(x.type)
    normal = k.min((magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00)
    # The last place of 0.5 is that of a subnormal float16, so adding it rounds.
    subnormal = (size + 0.5).bits_as(word.type) & 0x7FF
    rounded = k.select(x.differs(x), 0x7E00, k.select(size < _LEAST_NORMAL, subnormal, normal))
    return (rounded | ((word >> 16) & 0x8000)).to(U16)
