"""The arithmetic of one step of depth, between packed weights and the records of some rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tallow.ir.storage import Blocks
from tallow.targets.cpu.codegen.builder import BIT, F32, I8, I16, I32, Type, Val
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernels.dots import Dot, add_products, pair_sums
from tallow.targets.cpu.kernels.packed_panels import STEP, U32, Numbers, PanelBlock
from tallow.targets.cpu.kernels.packed_rows import RowLayout

_TABLE_LOOKUPS = {
    "avx512": "x86.avx512.pshuf.b.512",
    "avx2": "x86.avx2.pshuf.b",
    "neon": "aarch64.neon.tbl1.v16i8",
}
_RUN = 8  # Products of floats that are added one after another, so that one row has several sums under way.


class Weights(NamedTuple):
    """One step of a vector's worth of columns."""

    codes: list[Val]  # Words of four bytes, or floats that need no scales.
    scales: list[Val]  # These two are by group.
    offsets: list[Val]


def exact_digits(stored: Blocks, dot: Dot, isa: Isa) -> int:
    """For activations that may not be rounded: three, unless floats are faster."""
    is_slow = dot == "portable" or (dot == "pmaddwd" and ByteProducts(stored, dot, 1, isa).is_signed)
    return 0 if is_slow else 3


def products_for(stored: Blocks, dot: Dot, digits: int, isa: Isa) -> ByteProducts:
    return (ByteProducts if digits else FloatProducts)(stored, dot, digits, isa)


class ByteProducts:
    """Integer dot products, which are scaled and added to float32 sums."""

    def __init__(self, stored: Blocks, dot: Dot, digits: int, isa: Isa) -> None:
        self.stored, self.dot, self.isa, self.lanes = stored, dot, isa, isa.lanes
        self.is_signed = dot != "vnni" and (stored.codes.bits == 8 or bool(stored.levels))
        # What the byte that is multiplied has to be lessened by.
        self.zero = (128 if stored.levels else stored.codes.zero) - 128 * self.is_signed
        has_offsets = stored.minimum or stored.zero_point
        self.layout = RowLayout(digits, min(stored.group, STEP), None if has_offsets else self.zero)

    @property
    def heights(self) -> tuple[int, ...]:
        """How many rows are taken together, so that enough sums are under way."""
        return (4, 1) if self.layout.digits == 1 else (1,)

    def unpacked(self, source: PanelBlock, floats: Sequence[Numbers]) -> Weights:
        """The first step of `source`, given its block's floats for each group."""
        words, scales, offsets = [source.codes(first) for first in range(0, STEP, 4)], [], []
        if levels := self.stored.levels:
            words = [_look_up([level + self.zero for level in levels], word, self.isa) for word in words]
        elif flip := self.stored.codes.flip ^ 128 * self.is_signed:
            words = [word ^ flip * 0x01010101 for word in words]
        for group, own in enumerate(floats):
            zero_point, scale, minimum = source.with_factors(own, group)
            offset = minimum if zero_point is None else (-self.zero - zero_point) * scale
            scales.append(scale)
            offsets += [] if offset is None else [offset]
        return Weights(words, scales, offsets)

    def added(self, weights: Sequence[Weights], records: Val, totals: Sequence[Val]) -> list[Val]:
        """`totals`, by row and vector, after one step. They may be given as pointers."""
        k, layout, digits = records.k, self.layout, self.layout.digits
        starts = [records + at * layout.record_bytes for at in range(len(totals) // len(weights) * digits)]
        first, *others = (self._sums(weights, starts, group) for group in range(STEP // layout.group))
        results = []
        for position, earlier in enumerate(totals):
            row, vector = divmod(position, len(weights))
            own, terms = weights[vector], []
            for at in reversed(range(row * digits, (row + 1) * digits)):
                part = first[at][vector].to(F32) * own.scales[0]
                for sums, scale in zip(others, own.scales[1:], strict=True):
                    part = k.fma(sums[at][vector].to(F32), scale, part)
                terms += [
                    (x, self._number(starts[at], 1 + group, F32)) for group, x in enumerate(own.offsets)
                ]
                terms.append((part, self._number(starts[at], 0, F32)))
            # Small digits meet each other first, and so the long sum is rounded once in a step.
            total = self._loaded(earlier) if digits == 1 else Val.__mul__(*terms.pop(0))
            for a, b in terms:
                total = k.fma(a, b, total)
            results.append(total if digits == 1 else total + self._loaded(earlier))
        return results

    def _loaded(self, total: Val) -> Val:
        return total.load(self.lanes) if total.type.kind == "p" else total

    def _number(self, record: Val, index: int, type_: Type) -> Val:
        return record.k.splat((record + (STEP + 4 * index)).pointing_to(type_).load(), self.lanes)

    def _sums(self, weights: Sequence[Weights], records: Sequence[Val], group: int) -> list[list[Val]]:
        """The integer sums of a group, by record and vector."""
        k, count, zeros = records[0].k, self.layout.group // 4, records[0].k.lift(0, I32.times(self.lanes))
        totals = [
            [self._number(at, 1 + group, I32) if self.layout.zero else zeros] * len(weights) for at in records
        ]
        has_dot, largest = (
            self.dot in ("vnni", "sdot"),
            128 if self.is_signed else 2**self.stored.codes.bits - 1,
        )
        # Otherwise so many words' sums of two products fit in 16 bits, and nothing saturates.
        run = 1 if has_dot else min((2**15 - 1) // (2 * 127 * largest), count)
        pairs: dict[tuple[int, int], Val] = {}
        for word in range(group * count, (group + 1) * count):
            for at, (own, record) in enumerate(zip(totals, records, strict=True)):
                x = self._activations(record, word)
                for vector, each in enumerate(weights):
                    if has_dot:
                        own[vector] = add_products(self.dot, own[vector], each.codes[word], x)
                        continue
                    more = self._pairs(each.codes[word], x)
                    pairs[at, vector] = more = pairs[at, vector] + more if word % run else more
                    if word % run == run - 1:
                        own[vector] = add_products(self.dot, own[vector], more, k.lift(1, more.type))
        return totals

    def _activations(self, record: Val, word: int) -> Val:
        k, words = record.k, record.pointing_to(I32)
        if self.dot != "sdot":
            return k.splat(words[word], self.lanes)
        four = (words + (word & -4)).load(4)  # The instruction picks a lane for itself.
        return k.shuffle(four, four, [word % 4] * 4)

    def _pairs(self, weights: Val, x: Val) -> Val:
        """The products of neighbouring bytes, added two by two."""
        k, count = x.k, 4 * self.lanes
        a, b = (each.bits_as(I8.times(count)) for each in (weights, x))
        if self.dot == "portable":
            products = a.to(I16) * b.to(I16)
            even, odd = (k.shuffle(products, products, range(first, count, 2)) for first in (0, 1))
            return even + odd
        if self.is_signed:  # x86 wants one side unsigned, so the signs move to the other.
            b = k.call("llvm.x86.avx2.psign.b", b.type, b, a) if count == 32 else k.select(a < 0, -b, b)
            weights, x = k.intrinsic("abs", a, k.lift(0, BIT)).bits_as(x.type), b.bits_as(x.type)
        return pair_sums(weights, x)


class FloatProducts(ByteProducts):
    """Weights are widened instead, where three digits would be slower than that."""

    @property
    def heights(self) -> tuple[int, ...]:
        return (6, 2, 1) if self.isa.registers > 16 else (3, 1)

    def unpacked(self, source: PanelBlock, floats: Sequence[Numbers]) -> Weights:
        words, scales, offsets = super().unpacked(source, floats)
        offsets, values = offsets or [scale * -self.zero for scale in scales if self.zero], []
        for index in range(STEP):
            word, group = words[index // 4] << 24 - index % 4 * 8, index // self.layout.group
            code = ((word if self.is_signed else word.to(U32)) >> 24).to(I32).to(F32)
            values.append(
                code.k.fma(code, scales[group], offsets[group]) if offsets else code * scales[group]
            )
        return Weights(values, [], [])

    def added(self, weights: Sequence[Weights], records: Val, totals: Sequence[Val]) -> list[Val]:
        k, left = records.k, records.pointing_to(F32)
        parts: list[Val] = []
        for first in range(0, STEP, _RUN):
            runs: list[Val] = []
            for index in range(first, first + _RUN):
                rows = [
                    k.splat(left[row * STEP + index], self.lanes)
                    for row in range(len(totals) // len(weights))
                ]
                pairs = [(x, own.codes[index]) for x in rows for own in weights]
                runs = [
                    k.fma(*pair, runs[at]) if runs else pair[0] * pair[1] for at, pair in enumerate(pairs)
                ]
            parts = list(map(Val.__add__, parts, runs)) if first else runs
        return [part + self._loaded(total) for part, total in zip(parts, totals, strict=True)]


def _look_up(table: Sequence[int], codes: Val, isa: Isa) -> Val:
    """Each byte, which is below 16, as the table's."""
    k, count = codes.k, 4 * codes.type.lanes
    index = codes.bits_as(I8.times(count))
    if name := _TABLE_LOOKUPS.get(isa.name):
        whole = k.vector([*table] * (count // 16), I8)
        return k.call(f"llvm.{name}", index.type, whole, index).bits_as(codes.type)
    choices = [k.lift(entry, index.type) for entry in table]
    for bit in (1, 2, 4, 8):
        is_set = (index & bit).differs(0)
        choices = [k.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0].bits_as(codes.type)
