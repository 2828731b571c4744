"""Pointwise formulas and copies."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir.formula import Formula
from tallow.ir.memory import View
from tallow.ir.sizes import ceil_div, product
from tallow.targets.wgpu.wgsl.builder import THREADS, Shader
from tallow.targets.wgpu.wgsl.tensors import Elements, Quads, by_lane, each_quad
from tallow.targets.wgpu.wgsl.types import quad_type, scalar_type

SQUARE = 32


def pointwise(name: str, formula: Formula, result: View, inputs: Sequence[View]) -> Shader:
    """All views have one shape."""
    k = Shader(name)
    row, column = each_quad(k, product(result.shape[:-1]), result.shape[-1])
    at = k.unravel(row, result.shape[:-1])
    target, sources = Quads(k, result, written=True), [Quads(k, view) for view in inputs]
    loaded = [k.let("x", source.load(source.address(at), column)) for source in sources]
    target.store(target.address(at), column, by_lane(k.formula(formula), quad_type(formula.dtype), loaded))
    return k


def transposing_copy(result: View, source: View) -> Shader:
    """The source is dense along the last axis but one, and the result along the last.

    A square passes through workgroup memory, so that both sides move whole rows of it.
    """
    k = Shader("transposing_copy")
    *outer, rows, columns = result.shape
    grid = [*outer, ceil_div(rows, SQUARE), ceil_div(columns, SQUARE)]
    k.groups = product(grid)
    *at, down, across = k.unravel("group", grid)
    target, origin = Elements(k, result, written=True), Elements(k, source)
    pitch = SQUARE + 1  # Odd, so that a column lies in different banks.
    square = k.shared("square", scalar_type(result.dtype), SQUARE * pitch)
    fast = k.let("fast", f"thread % {SQUARE}u")
    for reading in (True, False):
        with k.loop("slow", f"{SQUARE}u", f"thread / {SQUARE}u", f"{THREADS // SQUARE}u") as slow:
            y, x = (fast, slow) if reading else (slow, fast)
            row, column = (
                k.let("row", f"{down} * {SQUARE}u + {y}"),
                k.let("column", f"{across} * {SQUARE}u + {x}"),
            )
            cell = f"{square}[{y} * {pitch}u + {x}]"
            with k.block(f"if {row} < {k.size(rows)} && {column} < {k.size(columns)}"):
                if reading:
                    k.line(f"{cell} = {origin[origin.address([*at, row, column])]};")
                else:
                    k.line(f"{target[target.address([*at, row, column])]} = {cell};")
        if reading:
            k.barrier()
    return k
