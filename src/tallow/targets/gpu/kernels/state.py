"""Writes into state, and attention over a KV cache that stays on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tallow.ir.memory import View
from tallow.ir.sizes import Dim, ceil_div, product
from tallow.ir.types import FLOAT16, FLOAT32
from tallow.ops.kv_cache import PADDING, CachedAttention
from tallow.targets.gpu.codegen import elementary
from tallow.targets.gpu.codegen.builder import Builder, Kernel, Val
from tallow.targets.gpu.codegen.tensors import LANES, Elements, Output, Vec4s, Writer, each_vec4
from tallow.targets.gpu.codegen.types import BIT, U32, VEC4
from tallow.targets.gpu.kernels.lookup import Faults

THREADS = 64  # Also the positions that attention takes at a time.


class Pages(NamedTuple):
    """Where the tokens of a step belong. `ops/kv_cache.py` says how."""

    table: View
    sequences: View
    pages: Dim
    slots: Dim

    def find(self, k: Builder, faults: Faults, token: Val, position: Val) -> tuple[Val, Val, Val]:
        """The page, the slot, and whether there is one. The token is no padding."""
        sequence, page = Elements(k, self.sequences).at([token]), k.variable(0, U32)
        found, slots = k.variable(0, BIT), k.size(self.slots)
        with k.when(faults.check(k, sequence, self.table.shape[0])):
            with k.when(faults.check(k, position, self.table.shape[1] * self.slots)):
                entry = Elements(k, self.table).at([sequence.bits_as(U32), position.bits_as(U32) // slots])
                found.value, page.value = faults.check(k, entry, self.pages), entry.bits_as(U32)
        return page.value, position.bits_as(U32) % k.max(slots, 1), found.value

    def is_real(self, k: Builder, token: Val) -> Val:
        return Elements(k, self.sequences).at([token]).differs(PADDING)


def _write_last(k: Builder, target: View, rows: View, place_of: Callable[[Val], tuple[Val, Val]]) -> None:
    """A workgroup copies its row to the offset that `place_of` finds for it, unless a later row goes there.

    `target` has the shape of `rows`, and no stride along their first axis.
    """
    count, size = rows.shape[0], product(rows.shape[1:])
    k.groups, k.iterations = count, ceil_div(count, THREADS) + ceil_div(size, THREADS) + 2
    offset, found = place_of(k.group)
    is_late, clashes = k.variable(0, U32), k.shared(U32, THREADS)
    with k.loop(k.size(count), k.group + 1 + k.thread, THREADS) as later:
        other, exists = place_of(later)
        is_late.value |= (exists & other.equals(offset)).to(U32)
    clashes[k.thread] = is_late.value
    k.barrier()
    k.iterations += THREADS
    with k.loop(k.min(k.size(count) - k.group - 1, THREADS)) as thread:
        is_late.value |= clashes[thread]
    with k.when(found & is_late.value.equals(0)), k.loop(k.size(size), k.thread, THREADS) as item:
        at, result = [k.group, *k.unravel(item, rows.shape[1:])], Elements(k, target)
        value = Elements(k, rows).at(at)
        is_rounded = (target.dtype, rows.dtype) == (FLOAT16, FLOAT32)
        result[result.address(at) + offset] = elementary.to_half(value) if is_rounded else value


def write_rows(target: View, rows: View, indices: View, size: Dim, stride: Dim, faults: Faults) -> Kernel:
    k = Builder("write_rows", THREADS)

    def place_of(row: Val) -> tuple[Val, Val]:
        index = Elements(k, indices).at([row])
        return index.to(U32) * k.stride(stride), faults.check(k, index, size)

    _write_last(k, target, rows, place_of)
    return k.finish()


def write_cache(cache: View, rows: View, pages: Pages, positions: View, faults: Faults) -> Kernel:
    """`cache` is [pages, heads, slots, size]."""
    k = Builder("write_cache", THREADS)
    of_page, of_head, of_slot, of_feature = cache.strides

    def place_of(token: Val) -> tuple[Val, Val]:
        offset, found = k.variable(0, U32), k.variable(0, BIT)
        with k.when(pages.is_real(k, token)):
            page, slot, found.value = pages.find(k, faults, token, Elements(k, positions).at([token]))
            offset.value = page * k.stride(of_page) + slot * k.stride(of_slot)
        return offset.value, found.value

    _write_last(k, cache._replace(shape=rows.shape, strides=(0, of_head, of_feature)), rows, place_of)
    return k.finish()


def shared_bytes(depth: int) -> int:
    return 16 * (depth + 2 * THREADS) + 4 * THREADS


def iterations_for_a_block(depth: int) -> int:
    return depth + 2 * THREADS + 3


def cached_attention(
    op: CachedAttention, inputs: Sequence[View], pages: Pages, sums: View, norms: View, faults: Faults
) -> Kernel:
    """A workgroup takes one token, four query heads that share their keys, and every n-th block of positions.

    `inputs` are q, keys and values as [pages, heads, slots, size], starts, stops and perhaps the bias.
    Each part leaves `sums` [tokens, heads, parts, width], and its peak and total weight in `norms`.
    """
    k = Builder("cached_attention", THREADS)
    q, keys, values, starts, stops, *bias = (Elements(k, view) for view in inputs)
    tokens, query_heads, depth = q.view.shape
    heads, (parts, width) = keys.view.shape[1], sums.shape[2:]
    assert isinstance(depth, int) and isinstance(width, int)
    grid = [tokens, heads, parts, ceil_div(query_heads // heads, 4)]
    blocks = ceil_div(pages.table.shape[1] * pages.slots, parts * THREADS)
    k.groups, k.iterations = product(grid), (blocks + 1) * iterations_for_a_block(depth)
    token, head, part, four = k.unravel(k.group, grid)
    sharing = k.size(query_heads // heads)
    own = [head * sharing + k.min(four * 4 + lane, sharing - 1) for lane in LANES]

    # A vec4 holds the four heads' numbers.
    queries, scores, weights = k.shared(VEC4, depth), k.shared(VEC4, THREADS), k.shared(VEC4, THREADS)
    rows = k.shared(U32, THREADS)  # Of values.
    with k.loop(depth, k.thread, THREADS) as feature:
        queries[feature] = k.vec4([q.at([token, each, feature]) for each in own])
    start, stop, end = starts.at([token]), stops.at([token]), k.variable(0, U32)
    with k.when(pages.is_real(k, token) & (start < stop)):
        is_inside = pages.find(k, faults, token, start)[2] & pages.find(k, faults, token, stop - 1)[2]
        for each in bias:
            is_inside &= faults.check(k, stop - 1, each.view.shape[2])
        end.value = k.select(is_inside, stop.bits_as(U32), 0)
    k.barrier()

    features = [k.min(k.thread + more, width - 1) for more in range(0, width, THREADS)]
    peak, total = k.variable(-math.inf, VEC4), k.variable(0, VEC4)
    weighted = [k.variable(0, VEC4) for _ in features]
    with k.loop(end.value, start.bits_as(U32) + part * THREADS, k.size(parts * THREADS)) as first:
        position, count = first + k.thread, k.min(end.value - first, THREADS)
        score = k.variable(0, VEC4)
        with k.when(k.thread < count):
            page, slot, found = pages.find(k, faults, token, position)
            at = [k.select(found, page, 0), head, slot]
            key, step = keys.address(at), k.stride(keys.view.strides[3])
            with k.loop(depth) as feature:
                score.value = k.fma(queries[feature], keys[key + feature * step], score.value)
            score.value *= k.number(op.scale, FLOAT32)
            if op.softcap:
                cap = k.number(op.softcap, FLOAT32)
                score.value = k.by_lane(elementary.tanh, score.value / cap) * cap
            for each in bias:
                score.value += k.vec4([each.at([token, query, position]) for query in own])
            scores[k.thread], rows[k.thread] = score.value, values.address(at)
        k.barrier()

        before = peak.value
        with k.loop(count) as other:
            peak.value = k.max(peak.value, scores[other])  # A NaN may be lost here, but not in its weight.
        weights[k.thread] = k.by_lane(_relative_weight, score.value, peak.value)
        k.barrier()

        # A block is added up by itself first, which keeps the sums over many positions exact.
        block = [k.variable(0, VEC4) for _ in (total, *weighted)]
        with k.loop(count) as other:
            weight, row = weights[other], rows[other]
            block[0].value += weight
            for feature, each_sum in zip(features, block[1:], strict=True):
                seen = values[row + feature * k.stride(values.view.strides[3])]
                each_sum.value = k.fma(weight, seen, each_sum.value)
        fade = k.by_lane(_relative_weight, before, peak.value)
        for old, new in zip((total, *weighted), block, strict=True):
            old.value = k.fma(old.value, fade, new.value)
        k.barrier()  # Everyone has read this block.

    to_sums, to_norms = Elements(k, sums), Elements(k, norms)
    for lane, query in enumerate(own):
        with k.when(four * 4 + lane < sharing):
            for index, each_sum in enumerate(weighted):
                with k.when((feature := k.thread + index * THREADS) < width):
                    to_sums[to_sums.address([token, query, part, feature])] = each_sum.value[lane]
            with k.when(k.thread < 2):
                norm = k.select(k.thread.equals(0), peak.value[lane], total.value[lane])
                to_norms[to_norms.address([token, query, part, k.thread])] = norm
    return k.finish()


def _relative_weight(score: Val, peak: Val) -> Val:
    return elementary.exp(score - score.k.select(elementary.is_minus_infinity(peak), 0, peak))


def merge_parts(sums: View, norms: View, output: Output) -> Kernel:
    k = Builder("merge_attention", THREADS)
    k.iterations = 2 * sums.shape[2]
    row, column = each_vec4(k, output.rows, output.columns)
    at, parts = k.unravel(row, sums.shape[:2]), k.size(sums.shape[2])
    source, norm = Vec4s(k, sums), Elements(k, norms)
    peak, total, whole = k.variable(-math.inf), k.variable(0), k.variable(0, VEC4)
    with k.loop(parts) as part:
        peak.value = k.max(peak.value, norm.at([*at, part]))
    with k.loop(parts) as part:
        weight = _relative_weight(norm.at([*at, part]), peak.value)
        total.value += weight * norm.at([*at, part, k.lift(1)])
        whole.value += weight * source.load(source.address([*at, part]), column)
    Writer(k, output).write(
        row, column, whole.value / k.select(elementary.is_zero(total.value), 1, total.value)
    )
    return k.finish()
