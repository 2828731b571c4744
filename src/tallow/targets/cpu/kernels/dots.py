"""Integer dot products. A 32-bit word holds several steps of depth, which one instruction or a few sum."""

from __future__ import annotations

from typing import Literal

from tallow.targets.cpu.codegen.builder import I8, I16, I32, Val
from tallow.targets.cpu.isa import Isa, host_features

# "vnni" multiplies four unsigned bytes by four signed ones, and "sdot" takes both as signed. x86's older
# "pmaddubsw" saturates unless the weights are small; the others take pairs of 16 bits.
Dot = Literal["vnni", "sdot", "pmaddubsw", "pmaddwd", "portable"]
MAX_UNSATURATED_WEIGHT = 2**15 // (2 * 255)


def best_dot(isa: Isa) -> Dot:
    """For any weights."""
    if vnni := {"avx512": "avx512vnni", "avx2": "avxvnni"}.get(isa.name):
        return "vnni" if vnni in host_features() else "pmaddwd"
    return "sdot" if isa.name == "neon" and "dotprod" in host_features() else "portable"


def steps_per_word(dot: Dot) -> int:
    return 2 if dot in ("pmaddwd", "portable") else 4


def pair_sums(unsigned: Val, signed: Val) -> Val:
    """x86's saturating 16-bit sums of neighbouring products of bytes, from vectors of words."""
    lanes = unsigned.type.lanes
    name = "avx512.pmaddubs.w.512" if lanes == 16 else "avx2.pmadd.ub.sw"
    operands = (x.bits_as(I8.times(4 * lanes)) for x in (unsigned, signed))
    return unsigned.k.call(f"llvm.x86.{name}", I16.times(2 * lanes), *operands)


def add_products(dot: Dot, total: Val, a: Val, b: Val) -> Val:
    """Adds to each lane of `total` the products within that word of `a` and of `b`, the signed side."""
    k, lanes = total.k, total.type.lanes
    if dot == "vnni":
        return k.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, a, b)
    if dot == "sdot":
        a, b = (x.bits_as(I8.times(16)) for x in (a, b))
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)
    if dot == "pmaddubsw":
        a = pair_sums(a, b)
        b = k.lift(1, a.type)
    a, b = (x.bits_as(I16.times(2 * lanes)) for x in (a, b))
    if dot != "portable":
        name = "avx512.pmaddw.d.512" if lanes == 16 else "avx2.pmadd.wd"
        return total + k.call(f"llvm.x86.{name}", total.type, a, b)
    products = a.to(I32) * b.to(I32)
    even, odd = (k.shuffle(products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
    return total + (even + odd)
