"""The innermost loops of Winograd's inner product, in assembly, and which products each takes in pairs.

LLVM would choose `vbroadcastss`, which on Zen 4 takes an adder's turn where `vpbroadcastd` is only a load.
It would also spill, as both loops use every register.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tallow.targets.cpu.codegen.builder import F32, Val

VECTORS = 2  # Of the register block.


class Pairing(NamedTuple):
    """Of each `period` steps of depth, two are a pair."""

    lanes: int
    heights: tuple[int, ...]  # Of the register blocks, descending.
    period: int
    starts: tuple[int, ...]  # The step where the pair begins, for each vector of a panel.
    steps: int  # In one pass of the loop. The depth is padded to a multiple of it.
    code: Callable[..., Iterator[str]]  # Takes a height and the names of the operands that `run` passes.

    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    @property
    def interleaves(self) -> bool:
        """Whether a tile's rows take turns in memory, a vector each: one stream is read faster than five."""
        return self.steps == self.lanes

    def run(self, totals: list[Val], changed: list[Val], given: list[Val], **options: int) -> list[Val]:
        """The totals are the first registers."""
        k, count = totals[0].k, len(totals)
        kind, registers = ("zmm", 32) if self.lanes == 16 else ("ymm", 16)
        constraints = [f"=&{{{kind}{n}}}" for n in range(count)] + ["=&r"] * len(changed)
        changed = totals + changed
        constraints += [*map(str, range(len(changed)))] + ["r"] * len(given)
        numbers = [*range(count, len(changed)), *range(2 * len(changed), len(constraints))]
        code = ";".join(self.code(count // VECTORS, *(f"${n}" for n in numbers), **options))
        constraints += [f"~{{{kind}{n}}}" for n in range(count, registers)]
        constraints += ["~{rax}", "~{memory}", "~{flags}"]
        results = "{" + ", ".join(str(x.type) for x in changed) + "}"
        operands = ", ".join(map(str, changed + given))
        call = k.emit(F32, f'call {results} asm sideeffect "{code}", "{",".join(constraints)}"({operands})')
        return [k.emit(x.type, f"extractvalue {results} {call.name}, {n}") for n, x in enumerate(totals)]


def _avx512(
    rows: int, weights: str, cursor: str, line: str, end: str, fetches: str, stride: str, *odd_pitches: str
) -> Iterator[str]:
    """Two steps in three are a pair, which fills two multipliers and two adders alike.

    Loads run a row ahead, which keeps all four pipes fed beside another thread. So it reads a pass too many.
    """
    registers = (f"%zmm{n}" for n in range(32))
    totals = [list(itertools.islice(registers, VECTORS)) for _ in range(rows)]
    w0, w1, w2, lefts, rights = (list(itertools.islice(registers, VECTORS)) for _ in range(5))
    xs = [list(itertools.islice(registers, 3)) for _ in range(2)]

    def load_row(i: int) -> Iterator[str]:
        power = i % rows & -(i % rows)  # An address may scale its index by a power of two.
        index = f",{odd_pitches[i // power // 2]},{power}" if power else ""
        for step, x in enumerate(xs[i % 2], 3 * (i // rows)):
            yield f"vpbroadcastd {4 * step}({line}{index}), {x}"

    def load_weights(step: int, targets: list[str]) -> Iterator[str]:
        return (f"vmovups {64 * n}({weights}), {w}" for n, w in enumerate(targets, step * VECTORS))

    def multiply_add(firsts: list[str], seconds: list[str], row: list[str]) -> Iterator[str]:
        return (f"vfmadd231ps {', '.join(operands)}" for operands in zip(firsts, seconds, row, strict=True))

    yield from (*load_row(0), *load_weights(0, w0 + w1 + w2), ".p2align 5", "1:")
    for i, row in enumerate(totals):
        (x0, x1, x2), is_last = xs[i % 2], i == rows - 1
        yield from load_row(i + 1)
        for j in range(VECTORS):
            yield from (f"vaddps {x0}, {w1[j]}, {lefts[j]}", f"vaddps {x1}, {w0[j]}, {rights[j]}")
        yield from load_weights(3, w0 + w1) if is_last else ()
        yield from multiply_add([x2] * VECTORS, w2, row)
        yield from load_weights(5, w2) if is_last else ()
        yield from multiply_add(lefts, rights, row)
    yield f"movq {fetches}, %rax"
    yield from ("2:", f"prefetcht1 ({cursor})", f"addq {stride}, {cursor}", "decq %rax", "jnz 2b")
    yield from (f"addq $${64 * 3 * VECTORS}, {weights}", f"addq $${4 * 3}, {line}")
    yield from (f"cmpq {end}, {weights}", "jb 1b")


def _avx2(
    rows: int, weights: str, cursor: str, line: str, end: str, stride: str, *, fetches: int
) -> Iterator[str]:
    """While one vector goes by a pair the other goes plainly, which needs only two spare registers.

    They take turns, as two plain steps in a row wait for each other. A pass has so many
    `fetches`, each `stride` further, and they take the turn of loads.
    """
    totals = [(f"%ymm{2 * i}", f"%ymm{2 * i + 1}") for i in range(rows)]
    ws, xs, steps = (("%ymm10", "%ymm11"), ("%ymm12", "%ymm13")), ("%ymm14", "%ymm15"), AVX2.steps
    yield from (".p2align 6", "1:")
    for step in range(0, steps, 2):
        paired = AVX2.starts.index(step % AVX2.period)
        for n, w in enumerate(itertools.chain(*ws), step * VECTORS):
            yield f"vmovups {32 * n}({weights}), {w}"
        due = sum(at % (steps // fetches) == 0 for at in (step, step + 1))
        yield from [f"prefetcht1 ({cursor})", f"addq {stride}, {cursor}"] * due
        for i, row in enumerate(totals):
            for n, x in enumerate(xs):
                yield f"vpbroadcastd {4 * (i * steps + step + n)}({line}), {x}"
                yield f"vfmadd231ps {x}, {ws[n][1 - paired]}, {row[1 - paired]}"
                yield f"vaddps {x}, {ws[1 - n][paired]}, {x}"
            yield f"vfmadd231ps {', '.join(xs)}, {row[paired]}"
    yield from (f"addq $${32 * steps * VECTORS}, {weights}", f"addq $${4 * steps * AVX2.heights[0]}, {line}")
    yield from (f"cmpq {end}, {weights}", "jb 1b")


AVX512 = Pairing(lanes=16, heights=(8, 6, 4, 2), period=3, starts=(0, 0), steps=3, code=_avx512)
AVX2 = Pairing(lanes=8, heights=(5, 3, 1), period=4, starts=(0, 2), steps=8, code=_avx2)
PAIRINGS = {each.lanes: each for each in (AVX512, AVX2)}
MAX_ROWS = max(each.heights[0] for each in PAIRINGS.values())
