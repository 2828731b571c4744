"""Products of bfloat16 pairs, summed in float32. A pair is handled as one 4-byte element."""

from __future__ import annotations

import numpy as np

from tallow.targets.cpu.codegen.builder import F32, Type, Val
from tallow.targets.cpu.isa import Isa, host_features
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import SIZE, Parameters

_HALVES = Type("bf", 16, 32)


def is_available(isa: Isa) -> bool:
    return isa.name == "avx512" and "avx512bf16" in host_features()


def dot(a: Val, b: Val, total: Val) -> Val:
    halves = (pairs.bits_as(_HALVES) for pairs in (a, b))
    return total.k.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *halves)


def pair_rows(matrix: np.ndarray) -> np.ndarray:
    """[..., depth, columns] to [..., pair, columns], rounded to nearest even as the CPU does."""
    padding = [(0, 0)] * (matrix.ndim - 2) + [(0, matrix.shape[-2] % 2), (0, 0)]
    bits = np.pad(matrix, padding).view(np.uint32)
    halves = np.where(np.isnan(bits.view(np.float32)), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return (halves[..., 0::2, :] | halves[..., 1::2, :] << 16).astype(np.uint32).view(np.float32)


def narrow(source: Val, target: Val, count: Val) -> None:
    """Turns `count` floats into pairs. It fills the last vector with zeros."""
    k = source.k
    with k.loop(0, count, 32) as at:
        low, high = (
            (source + at.index + i).load(16, k.first_lanes(count - at.index - i, 16)) for i in (0, 16)
        )
        pairs = k.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, high, low)
        (target + (at.index >> 1)).store(pairs.bits_as(F32.times(16)))


class ToBfloat16(Kernel):
    """Rounds each pixel's channels to pairs."""

    rank: int

    def parameters(self) -> Parameters:
        pixels = Strided.parameters(self.rank)
        return {"channels": SIZE, "source": pixels, "result": pixels, "grid": grid_parameters(self.rank)}

    def emit(self, job: Job) -> None:
        a = job.arguments
        channels, source, result = a.channels, Strided(a.source), Strided(a.result)
        with each_unit(job) as pixel:
            narrow(source.at(*pixel), result.at(*pixel), channels)
