"""Attention in one pass over the keys, with a running maximum and sum, so that scores stay on the chip."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tallow.ir.memory import View
from tallow.ir.sizes import ceil_div, product
from tallow.ops.attention import Attention
from tallow.targets.gpu.codegen import elementary, formulas
from tallow.targets.gpu.codegen.builder import Builder, Kernel, SharedMemory, Val
from tallow.targets.gpu.codegen.tensors import LANES, Output, Vec4s, Writer
from tallow.targets.gpu.codegen.types import I32, U32, VEC4

KEYS = 32  # In one slice.
WIDE, HIGH = KEYS // 4, 16  # Threads that share a query, each with a vec4 of keys; and such teams.
THREADS = WIDE * HIGH


class QueryBlock(NamedTuple):
    """A workgroup's share. The head's sizes are in vec4s, and fix how much it keeps on the chip."""

    queries: int
    depth: int
    width: int

    @property
    def slice_vec4s(self) -> int:
        return max(self.depth * (KEYS + 1), KEYS * self.width)

    @property
    def shared_bytes(self) -> int:
        return 16 * (self.queries * (self.depth + 1 + 2 * (WIDE + 1)) + self.slice_vec4s)


def _sum_of_lanes(vec4: Val) -> Val:
    return (vec4[0] + vec4[1]) + (vec4[2] + vec4[3])


def _add_products(total: Val, query: Val, *keys: Val) -> Val:
    """Adds the dot product with each of four keys to its lane."""
    for lane in LANES:
        total = total.k.fma(query[lane], total.k.vec4([key[lane] for key in keys]), total)
    return total


def attention(op: Attention, block: QueryBlock, inputs: Sequence[View], output: Output) -> Kernel:
    """`inputs` are the op's, broadcast to the whole batch, and its operands to [queries, keys] as well."""
    k = Builder("attention", THREADS)
    *batch_shape, query_count, _ = inputs[0].shape
    grid = [product(batch_shape), ceil_div(query_count, block.queries)]
    k.groups = product(grid)
    per_slice = 2 * block.depth + block.width + 3 * WIDE + 8 * (1 + formulas.loop_iterations(op.scores))
    k.iterations = (ceil_div(inputs[1].shape[-2], KEYS) + 1) * per_slice
    batch, down = k.unravel(k.group, grid)
    at, top = k.unravel(batch, batch_shape), down * block.queries
    q, key, value, *operands = (Vec4s(k, view) for view in inputs)
    queries, keys = k.size(query_count), k.size(inputs[1].shape[-2])
    x, y = k.thread % WIDE, k.thread // WIDE
    own = [y + more for more in range(0, block.queries, HIGH)]

    # Odd pitches keep neighbouring threads in different banks.
    held = k.shared(VEC4, block.queries * (block.depth + 1))
    slice_ = k.shared(VEC4, block.slice_vec4s)  # Of keys, and then of values.
    scores, weights = (k.shared(VEC4, block.queries * (WIDE + 1)) for _ in range(2))

    def fetch(
        source: Vec4s,
        rows: tuple[Val, int, Val],
        vec4s: int,
        room: SharedMemory,
        cell: Callable[[Val, Val], Val],
    ) -> None:
        """`rows` are the first, how many, and the end of the source's."""
        first, count, end = rows
        with k.loop(count * vec4s, k.thread, THREADS) as item:
            row, vec4 = item // vec4s, item % vec4s
            room[cell(row, vec4)] = source.load_or_zero(
                source.address([*at, first + row]), vec4 * 4, first + row < end
            )

    def keys_seen_by(query: Val) -> Val:
        if op.diagonal is None:
            return keys
        seen = query.bits_as(I32) + k.size(op.diagonal).bits_as(I32) + 1
        return k.min(k.max(seen, 0).bits_as(U32), keys)

    fetch(
        q, (top, block.queries, queries), block.depth, held, lambda row, vec4: row * (block.depth + 1) + vec4
    )
    peaks, totals = [k.variable(-math.inf) for _ in own], [k.variable(0) for _ in own]
    own_vec4s = [x + more for more in range(0, block.width, WIDE)]
    sums = [[k.variable(0, VEC4) for _ in own_vec4s] for _ in own]

    with k.loop(keys_seen_by(top + (block.queries - 1)), step=KEYS) as first:
        rows = first, KEYS, keys
        fetch(key, rows, block.depth, slice_, lambda row, vec4: vec4 * (KEYS + 1) + row % 4 * WIDE + row // 4)
        k.barrier()
        dots = [k.variable(0, VEC4) for _ in own]
        with k.loop(block.depth) as vec4:
            four = [slice_[vec4 * (KEYS + 1) + x + lane * WIDE] for lane in LANES]
            for row, dot in zip(own, dots, strict=True):
                dot.value = k.call(_add_products, dot.value, held[row * (block.depth + 1) + vec4], *four)
        column = first + x * 4
        for row, dot in zip(own, dots, strict=True):
            query, inside = k.min(top + row, queries - 1), k.min(column, (keys - 1) & ~3)
            loaded = [each.load(each.address([*at, query]), inside) for each in operands]
            scored, seen = k.by_lane(formulas.as_function(op.scores), dot.value, *loaded), keys_seen_by(query)
            dot.value = k.vec4([k.select(column + lane < seen, scored[lane], -math.inf) for lane in LANES])
            scores[row * (WIDE + 1) + x] = dot.value
        k.barrier()  # The scores are there, and the keys are no longer needed.

        fetch(value, rows, block.width, slice_, lambda row, vec4: row * block.width + vec4)
        fades = []
        for row, dot, peak in zip(own, dots, peaks, strict=True):
            before = peak.value
            with k.loop(WIDE) as vec4:
                found = scores[row * (WIDE + 1) + vec4]
                peak.value = functools.reduce(elementary.maximum, (found[lane] for lane in LANES), peak.value)
            # Without a finite peak the weights are zero, and the sums only show what the values hide.
            has_peak = elementary.is_finite(peak.value)
            fades.append(k.select(has_peak, elementary.exp(before - peak.value), 0))
            weights[row * (WIDE + 1) + x] = k.select(
                has_peak, k.by_lane(elementary.exp, dot.value - peak.value), 0
            )
        k.barrier()

        # A slice is added up by itself first, which keeps the sums over many keys exact.
        new_totals, new_sums = (
            [k.variable(0) for _ in own],
            [[k.variable(0, VEC4) for _ in own_vec4s] for _ in own],
        )
        with k.loop(WIDE) as vec4:
            factors = [weights[row * (WIDE + 1) + vec4] for row in own]
            for total, factor in zip(new_totals, factors, strict=True):
                total.value += _sum_of_lanes(factor)
            for lane in LANES:
                for index, own_vec4 in enumerate(own_vec4s):
                    seen = slice_[(vec4 * 4 + lane) * block.width + k.min(own_vec4, block.width - 1)]
                    for factor, row_sums in zip(factors, new_sums, strict=True):
                        row_sums[index].value = k.fma(factor[lane], seen, row_sums[index].value)
        for index, fade in enumerate(fades):
            for old, new in zip(
                (totals[index], *sums[index]), (new_totals[index], *new_sums[index]), strict=True
            ):
                old.value = k.fma(old.value, fade, new.value)
        k.barrier()  # The values are no longer needed.

    writer = Writer(k, output)
    for row, peak, total, row_sums in zip(own, peaks, totals, sums, strict=True):
        is_zero = keys.equals(0) if op.zero_rows == "none" else elementary.is_minus_infinity(peak.value)
        for own_vec4, each in zip(own_vec4s, row_sums, strict=True):
            with k.when((top + row < queries) & (own_vec4 < block.width)):
                otherwise = (
                    each.value
                    if op.zero_rows == "undefined"
                    else k.select(is_zero, k.lift(0, VEC4), math.nan)
                )
                result = k.select(elementary.is_finite(peak.value), each.value / total.value, otherwise)
                writer.write(batch * queries + top + row, own_vec4 * 4, result)
    return k.finish()
