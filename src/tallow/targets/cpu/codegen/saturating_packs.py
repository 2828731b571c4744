"""x86's instructions that narrow and saturate at once, which LLVM does not find by itself."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.targets.cpu.codegen.builder import I16, I32, U8, Val

PACKING_ISAS = "avx512", "avx2"


def rounded_bytes(vectors: Sequence[Val], zero: Val) -> Val:
    """`to_byte` of up to four vectors of floats, as one register. `zero` is a scalar byte."""
    k, lanes = zero.k, vectors[0].type.lanes
    convert, wide, narrow = {
        16: ("avx512.mask.cvtps2dq.512", "avx512.packssdw.512", "avx512.pack{}swb.512"),
        8: ("avx.cvt.ps2dq.256", "avx2.packssdw", "avx2.pack{}swb"),
    }[lanes]
    words = I32.times(lanes)
    options = [k.lift(0, words), k.lift(-1, I16), k.lift(4, I32)] if lanes == 16 else []
    # What is too large would convert to the lowest integer, as NaN does and should.
    whole = [k.call(f"llvm.x86.{convert}", words, k.min(1000.0, x), *options) for x in vectors]
    whole += whole[-1:] * (len(whole) % 2)
    halves = [
        k.call(f"llvm.x86.{wide}", I16.times(2 * lanes), *whole[at : at + 2])
        for at in range(0, len(whole), 2)
    ]
    halves = [k.intrinsic("sadd.sat", x, k.splat(zero.to(I16), 2 * lanes)) for x in halves]
    narrow = narrow.format("u" if zero.type.kind == "u" else "s")
    woven = k.call(f"llvm.x86.{narrow}", U8.times(4 * lanes), halves[0], halves[-1]).bits_as(words)
    order = [4 * part + vector for vector in range(4) for part in range(lanes // 4)]
    return k.shuffle(woven, woven, order).bits_as(U8.times(4 * lanes))
