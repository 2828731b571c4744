"""Looks bytes up in a table of 256, a register at a time."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.targets.cpu.codegen.builder import I64, U8, Val
from tallow.targets.cpu.isa import Isa, host_features
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.dots import I8
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

# The instruction, which picks among 128, 64, 16 or 1 entries.
Lookup = Literal["vpermi2b", "tbx", "pshufb", "load"]


def best_lookup(isa: Isa) -> Lookup:
    if isa.name == "avx512" and "avx512vbmi" in host_features():
        return "vpermi2b"
    return "pshufb" if isa.name.startswith("avx") else "tbx" if isa.name == "neon" else "load"


def pack_table(table: np.ndarray, lookup: Lookup) -> np.ndarray:
    """For "pshufb", each sixteen entries of either half are XORed with the sixteen before them."""
    rows = table.reshape(2, 8, 16)
    return np.concatenate([rows[:, :1], rows[:, 1:] ^ rows[:, :-1]], 1) if lookup == "pshufb" else rows


def look_up(lookup: Lookup, table: Val, x: Val) -> Val:
    """For a register full of bytes."""
    k, count, x = x.k, x.type.lanes, x.to(I8)
    if lookup == "pshufb":
        # A negative index gives zero, so the differences up to an entry's own row add up to that entry.
        name = "llvm.x86.avx512.pshuf.b.512" if count == 64 else "llvm.x86.avx2.pshuf.b"
        index, halves = x & 127, [k.lift(0, x.type)] * 2
        for row in range(0, 128, 16):
            for half in range(2):
                entries = (table + (128 * half + row)).load(16, once=True)
                repeated = k.shuffle(entries, entries, [lane % 16 for lane in range(count)])
                halves[half] = halves[half] ^ k.call(name, x.type, repeated, index)
            index = k.intrinsic("ssub.sat", index, k.lift(16, x.type))
        return k.select(x < 0, halves[1], halves[0])
    if lookup == "vpermi2b":
        quarters = [(table + at).load(64) for at in range(0, 256, 64)]
        name = "llvm.x86.avx512.vpermi2var.qi.512"
        low, high = (k.call(name, x.type, quarters[at], x, quarters[at + 1]) for at in (0, 2))
        return k.select(x < 0, high, low)
    result = k.lift(0, x.type)
    if lookup == "tbx":
        for first in range(0, 256, 64):
            rows = [(table + (first + at)).load(16) for at in range(0, 64, 16)]
            result = k.call("llvm.aarch64.neon.tbx4.v16i8", x.type, result, *rows, x - first)
        return result
    for lane in range(count):
        result = k.insert(result, lane, table[x[lane].to(U8).to(I64)])
    return result


class LookUpBytes(Kernel):
    """Replaces each byte by its entry in a table, along rows that are dense."""

    lookup: Lookup
    outer: int

    def parameters(self) -> Parameters:
        rows = Strided.parameters(self.outer, U8)
        tensors: Parameters = {"source": rows, "result": rows, "table": Address(U8)}
        # The grid is the rows, and the spans of each.
        return {**named_sizes("length", "span"), **tensors, "grid": grid_parameters(self.outer + 1)}

    def emit(self, job: Job) -> None:
        k, count, a = job.k, 4 * job.isa.lanes, job.arguments
        length, span, source, result, table = a.length, a.span, Strided(a.source), Strided(a.result), a.table
        with each_unit(job) as (*outer, part):
            read, write, start = source.at(*outer), result.at(*outer), part * span
            stop = k.min(start + span, length)

            def move(at: Val, mask: Val | None) -> None:
                (write + at).store(look_up(self.lookup, table, (read + at).load(count, mask)), mask)

            def overlapping() -> None:  # Masks of bytes are slow without AVX-512.
                with k.loop(start, stop, count, nonempty=True) as each:
                    move(k.min(each.index, stop - count), None)

            k.either(
                stop - start < count, lambda: move(start, k.first_lanes(stop - start, count)), overlapping
            )
