"""The instruction sets that kernels are generated for, and which of them this CPU runs."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from tallow.errors import DeviceError
from tallow.support import system
from tallow.targets.cpu.host import host


class Isa(NamedTuple):
    name: str
    lanes: int  # float32 values in a vector.
    registers: int
    cheap_masks: bool  # Whether a masked load or store costs what a plain one does.
    # Register blocks of a matrix product as (rows, vectors), best first. Rows have a pointer each.
    blocks: tuple[tuple[int, int], ...]
    # The same where rows lie at fixed offsets from one pointer, which allows more of them.
    packed_blocks: tuple[tuple[int, int], ...]
    needs: tuple[str, ...]  # LLVM's names for the CPU features.


_WIDE_BLOCKS = ((6, 4), (8, 3), (8, 2), (8, 1)), ((12, 2), (8, 3), (12, 1))
_NARROW_BLOCKS = ((6, 2), (4, 3), (8, 1)), ((6, 2), (4, 3), (12, 1))
_AVX2 = ("avx2", "fma", "f16c", "bmi2")

ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", 16, 32, True, *_WIDE_BLOCKS, (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")),
        Isa("avx2", 8, 16, False, *_NARROW_BLOCKS, _AVX2),
        # NEON has no broadcast operand, so each row's element takes a register beside the block.
        Isa("neon", 4, 32, False, ((5, 4), (6, 3), (8, 2), (8, 1)), ((5, 4), (8, 2), (12, 1)), ("neon",)),
        Isa("generic", 4, 16, False, ((4, 2), (3, 3), (8, 1)), ((4, 2), (3, 3), (8, 1)), ()),
    )
}


@functools.cache
def host_features() -> frozenset[str]:
    features = dict(host().features)
    if host().triple.startswith(("aarch64", "arm64")):
        # Every 64-bit Arm CPU has NEON. LLVM lists few features on Linux, and none on Apple silicon.
        features |= {"neon": True, "dotprod": system.arm_has_dot_product()}
    return frozenset(name for name, present in features.items() if present)


def has_spare_adders(isa: Isa) -> bool:
    """Whether the CPU can add two vectors while it multiplies two. Before Zen 3 they share ports."""
    cpu = host().cpu
    return isa.name in ("avx2", "avx512") and cpu.startswith("znver") and cpu not in ("znver1", "znver2")


def available_isas() -> list[Isa]:
    """Best first."""
    return [isa for isa in ISAS.values() if host_features().issuperset(isa.needs)]


def chosen_isa() -> Isa:
    """The one that TALLOW_ISA names, or else the best."""
    available, name = available_isas(), os.environ.get("TALLOW_ISA", "").strip().lower()
    if not name:
        return available[0]
    if name not in ISAS or ISAS[name] not in available:
        problem = (
            "which this CPU lacks" if name in ISAS else "which is not an instruction set that tallow knows"
        )
        remedy = f"unset it, or set it to one of {', '.join(isa.name for isa in available)}"
        raise DeviceError(f"TALLOW_ISA is {name!r}, {problem}", remedy=remedy)
    return ISAS[name]
