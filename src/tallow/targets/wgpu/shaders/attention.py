"""Attention in one pass over the keys, with a running maximum and sum, so that scores stay on the chip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tallow.ir.memory import View
from tallow.ir.sizes import ceil_div, product
from tallow.ops.attention import Attention
from tallow.targets.wgpu.wgsl.builder import Shader
from tallow.targets.wgpu.wgsl.formulas import loop_turns
from tallow.targets.wgpu.wgsl.tensors import LANES, Output, Quads, by_lane

KEYS = 32  # In one slice.
WIDE, HIGH = KEYS // 4, 16  # Threads that share a query, each with a quad of keys; and such teams.
THREADS = WIDE * HIGH


class Block(NamedTuple):
    """A workgroup's share. The head's sizes are in quads, and fix how much it keeps on the chip."""

    queries: int
    depth: int
    width: int

    @property
    def slice_quads(self) -> int:
        return max(self.depth * (KEYS + 1), KEYS * self.width)

    @property
    def shared_bytes(self) -> int:
        return 16 * (self.queries * (self.depth + 1 + 2 * (WIDE + 1)) + self.slice_quads)


def attention(op: Attention, block: Block, inputs: Sequence[View], output: Output) -> Shader:
    """`inputs` are the op's, broadcast to the whole batch, and its operands to [queries, keys] as well."""
    k = Shader("attention", THREADS)
    *batch_shape, query_count, _ = inputs[0].shape
    grid = [product(batch_shape), ceil_div(query_count, block.queries)]
    k.groups = product(grid)
    slice_turns = 2 * block.depth + block.width + 3 * WIDE + 8 * (1 + loop_turns(op.scores))
    k.turns = (ceil_div(inputs[1].shape[-2], KEYS) + 1) * slice_turns
    batch, down = k.unravel("group", grid)
    at, top = k.unravel(batch, batch_shape), k.let("top", f"{down} * {block.queries}u")
    q, key, value, *operands = (Quads(k, view) for view in inputs)
    queries, keys = k.size(query_count), k.size(inputs[1].shape[-2])
    x, y = k.let("x", f"thread % {WIDE}u"), k.let("y", f"thread / {WIDE}u")
    own = [k.let("own", f"{y} + {more}u") for more in range(0, block.queries, HIGH)]

    # Odd pitches keep neighbouring threads in different banks.
    held = k.shared("queries", "vec4<f32>", block.queries * (block.depth + 1))
    slice_ = k.shared("slice", "vec4<f32>", block.slice_quads)  # Of keys, and then of values.
    scores, weights = (
        k.shared(name, "vec4<f32>", block.queries * (WIDE + 1)) for name in ("scores", "weights")
    )

    def fetch(source: Quads, first: str, end: str, rows: int, quads: int, cell: str) -> None:
        with k.loop("item", f"{rows * quads}u", "thread", f"{THREADS}u") as item:
            row, quad = k.let("row", f"{item} / {quads}u"), k.let("quad", f"{item} % {quads}u")
            whole = k.let("whole", f"{first} + {row}")
            loaded = source.load_or_zero(source.address([*at, whole]), f"({quad} * 4u)", f"{whole} < {end}")
            k.line(f"{cell.format(row=row, quad=quad)} = {loaded};")

    fetch(q, top, queries, block.queries, block.depth, f"{held}[{{row}} * {block.depth + 1}u + {{quad}}]")
    peaks, totals = [k.var("peak", "minus_infinity()") for _ in own], [k.var("total", "0.0") for _ in own]
    own_quads = [k.let("quad", f"{x} + {more}u") for more in range(0, block.width, WIDE)]
    sums = [[k.var("sum", "vec4<f32>()") for _ in own_quads] for _ in own]
    formula = k.formula(op.scores)

    def keys_seen_by(query: str) -> str:
        if op.diagonal is None:
            return keys
        return k.let(
            "seen", f"u32(clamp(i32({query}) + bitcast<i32>({k.size(op.diagonal)}) + 1, 0, i32({keys})))"
        )

    with k.loop("first", keys_seen_by(f"{top} + {block.queries - 1}u"), step=f"{KEYS}u") as first:
        cell = f"{slice_}[{{quad}} * {KEYS + 1}u + {{row}} % 4u * {WIDE}u + {{row}} / 4u]"
        fetch(key, first, keys, KEYS, block.depth, cell)
        k.barrier()
        dots = [k.var("dots", "vec4<f32>()") for _ in own]
        with k.loop("quad", f"{block.depth}u") as quad:
            four = [k.let("key", f"{slice_}[{quad} * {KEYS + 1}u + {lane * WIDE}u + {x}]") for lane in LANES]
            for row, dot in zip(own, dots, strict=True):
                query = k.let("query", f"{held}[{row} * {block.depth + 1}u + {quad}]")
                k.line(f"{dot} += vec4({', '.join(f'dot({query}, {each})' for each in four)});")
        column = k.let("column", f"{first} + {x} * 4u")
        for row, dot in zip(own, dots, strict=True):
            query = k.let("query", f"min({top} + {row}, {queries} - 1u)")
            inside = k.let("inside", f"min({column}, ({keys} - 1u) & ~3u)")
            loaded = [k.let("operand", each.load(each.address([*at, query]), inside)) for each in operands]
            is_seen = f"{column} + vec4(0u, 1u, 2u, 3u) < vec4({keys_seen_by(query)})"
            scored = by_lane(formula, "vec4", [dot, *loaded])
            k.line(f"{dot} = select(vec4(minus_infinity()), {scored}, {is_seen});")
            k.line(f"{scores}[{row} * {WIDE + 1}u + {x}] = {dot};")
        k.barrier()  # The scores are there, and the keys are no longer needed.

        fetch(value, first, keys, KEYS, block.width, f"{slice_}[{{row}} * {block.width}u + {{quad}}]")
        for row, dot, peak, total, row_sums in zip(own, dots, peaks, totals, sums, strict=True):
            before = k.let("before", peak)
            with k.loop("quad", f"{WIDE}u") as quad:
                seen = k.let("seen", f"{scores}[{row} * {WIDE + 1}u + {quad}]")
                k.line(
                    f"{peak} = f_max(f_max({peak}, f_max({seen}.x, {seen}.y)), f_max({seen}.z, {seen}.w));"
                )
            shift = k.let("shift", f"select(0.0, {peak}, is_finite({peak}))")
            fade, shifted = k.let("fade", f"f_exp({before} - {shift})"), k.let("shifted", f"{dot} - {shift}")
            for faded in (total, *row_sums):
                k.line(f"{faded} *= {fade};")
            k.line(f"{weights}[{row} * {WIDE + 1}u + {x}] = {by_lane('f_exp', 'vec4', [shifted])};")
        k.barrier()

        with k.loop("quad", f"{WIDE}u") as quad:
            factors = [k.let("weight", f"{weights}[{row} * {WIDE + 1}u + {quad}]") for row in own]
            for total, factor in zip(totals, factors, strict=True):
                k.line(f"{total} += dot({factor}, vec4(1.0));")
            for lane in LANES:
                for index, own_quad in enumerate(own_quads):
                    place = f"({quad} * 4u + {lane}u) * {block.width}u + min({own_quad}, {block.width - 1}u)"
                    seen = k.let("value", f"{slice_}[{place}]")
                    for factor, row_sums in zip(factors, sums, strict=True):
                        k.line(f"{row_sums[index]} = fma(vec4({factor}[{lane}]), {seen}, {row_sums[index]});")
        k.barrier()  # The values are no longer needed.

    write = output.writer(k)
    for row, peak, total, row_sums in zip(own, peaks, totals, sums, strict=True):
        is_zero = {
            "none": f"{keys} == 0u",
            "masked": f"bitcast<u32>({peak}) == 0xff800000u",
            "undefined": "true",
        }
        otherwise = k.let("otherwise", f"vec4(select(not_a_number(), 0.0, {is_zero[op.zero_rows]}))")
        for own_quad, each in zip(own_quads, row_sums, strict=True):
            with k.block(f"if ({top} + {row} < {queries}) & ({own_quad} < {block.width}u)"):
                result = f"select({otherwise}, {each} / {total}, is_finite({peak}))"
                k.line(f"{write}({batch} * {queries} + {top} + {row}, {own_quad} * 4u, {result});")
    return k
