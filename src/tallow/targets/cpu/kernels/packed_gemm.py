"""Products with weights in blocks of small integers, for any number of rows.

A step of 32 weights of a panel is unpacked into registers, and then meets every row of the job. So one row
streams the weights, many rows unpack them once, and a row's arithmetic is the same in either case.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tallow.ir.storage import Blocks
from tallow.targets.cpu.codegen.builder import BIT, F32, I32, U8, Type, Val
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import free_registers
from tallow.targets.cpu.kernels.dots import I8, I16, Dot, add_products, pair_sums
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, share
from tallow.targets.cpu.kernels.packed_panels import STEP, PanelBlock, first_step, in_panels
from tallow.targets.cpu.kernels.packed_rows import RowLayout
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

# How far ahead weights are asked for. One row reads them fast enough for the CPU's own prefetcher, which has
# more lines under way than software can, and which distant requests switch off. More rows need those.
_NEAR_BYTES, _FAR_BYTES = 2048, 6144


def panel_width(isa: Isa) -> int:
    """A step's weights take half of the registers."""
    return isa.lanes * isa.registers // 16


def _is_signed(stored: Blocks, dot: Dot) -> bool:
    """Whether weights that fill a byte are multiplied as signed ones."""
    return dot != "vnni" and (stored.codes.bits == 8 or bool(stored.levels))


def _code_zero(stored: Blocks, dot: Dot) -> int:
    """What the byte that is multiplied has to be lessened by."""
    return (128 if stored.levels else stored.codes.zero) - 128 * _is_signed(stored, dot)


def row_layout(stored: Blocks, dot: Dot, digits: int) -> RowLayout:
    has_offsets = stored.minimum or stored.zero_point
    return RowLayout(digits, min(stored.group, STEP), None if has_offsets else _code_zero(stored, dot))


class PackedGemm(Kernel):
    """A job takes a block of rows through a range of panels, and keeps a panel's sums in scratch."""

    format: Blocks
    dot: Dot
    digits: int
    epilogue: Epilogue

    def parameters(self) -> Parameters:
        return {
            **named_sizes("rows", "columns", "depth", "blocks", "row_blocks", "panel_blocks"),
            "panels": Address(U8),
            "left": Strided.parameters(1),
            "is_quantized": SIZE,  # Whether `records` are ready. If not, each job makes them from `left`.
            "records": Address(U8),
            "output": Output.parameters(self.epilogue, 1),
        }

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


class _Weights(NamedTuple):
    """One step of a vector's worth of columns."""

    words: list[Val]
    scales: list[Val]  # These two are by group.
    offsets: list[Val]


class _Emitter:
    def __init__(self, spec: PackedGemm, job: Job) -> None:
        self.spec, self.job, self.k, self.lanes = spec, job, job.k, job.isa.lanes
        self.stored, self.width = in_panels(spec.format), panel_width(job.isa)
        self.layout = row_layout(spec.format, spec.dot, spec.digits)
        self.is_signed = _is_signed(spec.format, spec.dot)

    def emit(self) -> None:
        k, job, a, width = self.k, self.job, self.job.arguments, self.width
        panel_blocks, columns, block_bytes = a.panel_blocks, a.columns, self.stored.size * width
        top, bottom = share(job, a.rows, a.row_blocks, job.index // panel_blocks)
        self.height = bottom - top
        panels = share(job, (columns + (width - 1)) // width, panel_blocks, job.index % panel_blocks)
        output, self.panel_bytes = Output(job, self.spec.epilogue), a.blocks * block_bytes
        for line in range(0, _NEAR_BYTES, block.LINE_BYTES):
            (a.panels + (panels[0] * self.panel_bytes + line)).prefetch(level=2)
        records, pitch = self._records(top)

        def one_row(panel: Val) -> None:
            zeros = block.zeros(job, width // self.lanes)
            block.spill(
                job,
                self._steps(panel, records, pitch, zeros, self._added, k.lift(_NEAR_BYTES), 2),
                job.scratch,
            )

        def several_rows(panel: Val) -> None:
            self._steps(
                panel,
                records,
                pitch,
                [],
                self._for_rows,
                k.select(self.height > 2, _FAR_BYTES, _NEAR_BYTES // 2),
                1,
            )

        with k.loop(*panels) as panel:
            column, start = panel.index * width, a.panels + panel.index * self.panel_bytes
            with k.loop(0, self.height, nonempty=True) as row:
                (job.scratch + row.index * width).store(k.lift(0, F32.times(width)))
                block.prefetch_block(job, output, output.row(top + row.index), 1, column, width)
            free_registers(job)
            k.either(self.height.equals(1), lambda: one_row(start), lambda: several_rows(start))
            count = k.min(columns - column, width)
            block.write_spilled(job, output, job.scratch, width, self.height, output.row(top), column, count)

    def _records(self, top: Val) -> list[Val]:
        """Those of the job's first row, and the bytes from one step to the next."""
        k, a, size = self.k, self.job.arguments, self.layout.row_bytes

        def make() -> list[Val]:
            records, pitch = (self.job.scratch + self.height * self.width).pointing_to(U8), self.height * size
            left, steps = Strided(a.left), a.blocks * (self.stored.length // STEP)
            with k.loop(0, self.height, nonempty=True) as row:
                self.layout.write_row(
                    left.at(top + row.index), a.depth, steps, records + row.index * size, pitch
                )
            return [records, pitch]

        return k.either(a.is_quantized.differs(0), lambda: [a.records + top * size, a.rows * size], make)

    def _steps(
        self,
        panel: Val,
        records: Val,
        pitch: Val,
        totals: list[Val],
        use: Callable[..., list[Val]],
        ahead: Val,
        every: int,
    ) -> list[Val]:
        """Goes through a panel's depth. `use(weights, records, totals)` gives the new totals.

        It prefetches one in `every` lines, so many bytes `ahead`.
        """
        k, stored, width = self.k, self.stored, self.width
        groups, step_bytes = STEP // self.layout.group, stored.codes.planes[0].pitch * width
        steps = stored.length // STEP
        lines = range(0, stored.size * width // steps, every * block.LINE_BYTES)
        with k.loop(0, self.panel_bytes, stored.size * width, [records, *totals]) as each:
            start = panel + each.index
            sources = [
                PanelBlock(stored, self.job.isa, start, width, first, self.lanes)
                for first in range(0, width, self.lanes)
            ]
            floats = [
                [source.floats(group if steps == 1 else 0) for group in range(groups)] for source in sources
            ]

            def step(offset: Val | int, records: Val, *totals: Val) -> list[Val]:
                following = start + offset + ahead
                for line in lines[: max(len(lines) + 1 - every, 1)]:
                    (following + line).prefetch(level=2)
                moved = [replace(source, start=start + offset) for source in sources]
                for unit, source in itertools.product(first_step(stored), moved):
                    source.load(*unit)
                weights = list(map(self._unpacked, moved, floats))
                return [records + pitch, *use(weights, records, totals)]

            if steps == 1:
                each.carried = step(0, *each.carried)
            else:
                with k.loop(0, steps * step_bytes, step_bytes, each.carried) as inner:
                    inner.carried = step(inner.index, *inner.carried)
                each.carried = inner.carried
        return each.carried[1:]

    def _for_rows(self, weights: Sequence[_Weights], records: Val, totals: Sequence[Val]) -> list[Val]:
        k = self.k
        # These instructions are slow to give their result, so they need several rows under way.
        together = 4 if self.spec.dot in ("vnni", "sdot") and self.spec.digits == 1 else 1
        first: Val | int = 0
        for count in sorted({together, 1}, reverse=True):
            stop = self.height & -count
            with k.loop(first, stop, count, nonempty=together == 1) as row:
                sums = self.job.scratch + row.index * self.width
                targets = block.side_by_side(self.job, sums, count * len(weights))
                own = records + row.index * self.layout.row_bytes
                block.spill(self.job, self._added(weights, own, targets), sums)
            first = stop
        return []

    def _unpacked(self, source: PanelBlock, floats: list[list[Val | None]]) -> _Weights:
        """The first step of `source`, given its block's floats for each group."""
        stored, zero = self.stored, _code_zero(self.stored, self.spec.dot)
        words = [source.codes(first) for first in range(0, STEP, 4)]
        if stored.levels:
            words = [
                _look_up([level + zero for level in stored.levels], word, self.job.isa) for word in words
            ]
        elif flip := stored.codes.flip ^ 128 * self.is_signed:
            words = [word ^ flip * 0x01010101 for word in words]
        scales, offsets = [], []
        for group, own in enumerate(floats):
            zero_point, scale, minimum = source.with_factors(own, group)
            assert scale is not None
            scales.append(scale)
            offset = minimum if zero_point is None else (-zero - zero_point) * scale
            offsets += [] if offset is None else [offset]
        return _Weights(words, scales, offsets)

    def _added(self, weights: Sequence[_Weights], records: Val, totals: Sequence[Val]) -> list[Val]:
        """`totals`, by row and vector, after one step. They may be given as pointers."""
        k, lanes, layout, count = self.k, self.lanes, self.layout, len(totals) // len(weights)
        starts = [records + index * layout.record_bytes for index in range(count * layout.digits)]
        groups = range(STEP // layout.group)

        def number(record: Val, index: int, type_: Type) -> Val:
            return k.splat((record + (STEP + 4 * index)).pointing_to(type_).load(), lanes)

        # By group, record and vector.
        products = [
            self._products(
                weights, starts, group, [number(at, 1 + group, I32) for at in starts] if layout.zero else []
            )
            for group in groups
        ]
        results: list[Val] = []
        for row in range(count):
            for vector, own in enumerate(weights):
                terms = []
                for index in reversed(range(row * layout.digits, (row + 1) * layout.digits)):
                    part = products[0][index][vector].to(F32) * own.scales[0]
                    for group in groups[1:]:
                        part = k.fma(products[group][index][vector].to(F32), own.scales[group], part)
                    terms += [
                        (x, number(starts[index], 1 + group, F32)) for group, x in enumerate(own.offsets)
                    ]
                    terms.append((part, number(starts[index], 0, F32)))
                earlier = totals[len(results)]
                earlier = earlier.load(lanes) if earlier.type.kind == "p" else earlier
                # Small digits meet each other first, and so the long sum is rounded once in a step.
                total = earlier if layout.digits == 1 else Val.__mul__(*terms.pop(0))
                for a, b in terms:
                    total = k.fma(a, b, total)
                results.append(total if layout.digits == 1 else total + earlier)
        return results

    def _products(
        self, weights: Sequence[_Weights], records: Sequence[Val], group: int, initial: Sequence[Val]
    ) -> list[list[Val]]:
        """The integer sums of a group, by record and vector."""
        k, dot, per_group = self.k, self.spec.dot, self.layout.group // 4
        initial = initial or [k.lift(0, I32.times(self.lanes))] * len(records)
        totals, words = (
            [[each] * len(weights) for each in initial],
            range(group * per_group, (group + 1) * per_group),
        )
        if dot in ("vnni", "sdot"):
            for word in words:
                for own, record in zip(totals, records, strict=True):
                    x = self._activations(record, word)
                    own[:] = [
                        add_products(dot, total, w.words[word], x)
                        for total, w in zip(own, weights, strict=True)
                    ]
            return totals
        # So many words' sums of two products fit in 16 bits, so nothing saturates.
        largest = 128 if self.is_signed else 2**self.stored.codes.bits - 1
        run = min((2**15 - 1) // (2 * 127 * largest), per_group)
        for own, record in zip(totals, records, strict=True):
            for first in words[::run]:
                left = {word: self._activations(record, word) for word in range(first, first + run)}
                for vector, w in enumerate(weights):
                    pairs = functools.reduce(
                        Val.__add__, (self._pairs(w.words[i], x) for i, x in left.items())
                    )
                    own[vector] = add_products(dot, own[vector], pairs, k.lift(1, pairs.type))
        return totals

    def _activations(self, record: Val, word: int) -> Val:
        words = record.pointing_to(I32)
        if self.spec.dot != "sdot":
            return self.k.splat(words[word], self.lanes)
        four = (words + (word & -4)).load(4)  # The instruction picks a lane for itself.
        return self.k.shuffle(four, four, [word % 4] * 4)

    def _pairs(self, weights: Val, x: Val) -> Val:
        """The products of neighbouring bytes, added two by two."""
        k, lanes = self.k, self.lanes
        a, b = (each.bits_as(I8.times(4 * lanes)) for each in (weights, x))
        if self.spec.dot == "portable":
            products = a.to(I16) * b.to(I16)
            even, odd = (k.shuffle(products, products, range(first, 4 * lanes, 2)) for first in (0, 1))
            return even + odd
        if self.is_signed:  # x86 wants one side unsigned, so the signs move to the other.
            b = k.call("llvm.x86.avx2.psign.b", b.type, b, a) if lanes == 8 else k.select(a < 0, -b, b)
            weights, x = k.intrinsic("abs", a, k.lift(0, BIT)).bits_as(x.type), b.bits_as(x.type)
        return pair_sums(weights, x)


def _look_up(table: Sequence[int], codes: Val, isa: Isa) -> Val:
    """Each byte, which is below 16, as the table's."""
    k, count = codes.k, 4 * codes.type.lanes
    index = codes.bits_as(I8.times(count))
    names = {
        "avx512": "x86.avx512.pshuf.b.512",
        "avx2": "x86.avx2.pshuf.b",
        "neon": "aarch64.neon.tbl1.v16i8",
    }
    if isa.name in names:
        whole = k.vector([*table] * (count // 16), I8)
        return k.call(f"llvm.{names[isa.name]}", index.type, whole, index).bits_as(codes.type)
    choices = [k.lift(entry, index.type) for entry in table]
    for bit in (1, 2, 4, 8):
        is_set = (index & bit).differs(0)
        choices = [k.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0].bits_as(codes.type)
