"""Pointwise formulas and copies."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir.formula import Formula
from tallow.ir.memory import View
from tallow.ir.sizes import ceil_div, product
from tallow.targets.gpu.codegen import formulas
from tallow.targets.gpu.codegen.builder import THREADS, Builder, Kernel
from tallow.targets.gpu.codegen.tensors import Elements, Vec4s, each_vec4
from tallow.targets.gpu.codegen.types import type_of

SQUARE = 32


def pointwise(name: str, formula: Formula, result: View, inputs: Sequence[View]) -> Kernel:
    """All views have one shape."""
    k = Builder(name)
    row, column = each_vec4(k, product(result.shape[:-1]), result.shape[-1])
    at = k.unravel(row, result.shape[:-1])
    target, sources = Vec4s(k, result), [Vec4s(k, view) for view in inputs]
    loaded = [source.load(source.address(at), column) for source in sources]
    target.store(target.address(at), column, k.by_lane(formulas.as_function(formula), *loaded))
    return k.finish()


def transposing_copy(result: View, source: View) -> Kernel:
    """The source is dense along the last axis but one, and the result along the last.

    A square passes through workgroup memory, so that both sides move whole rows of it.
    """
    k = Builder("transposing_copy")
    *outer, rows, columns = result.shape
    grid = [*outer, ceil_div(rows, SQUARE), ceil_div(columns, SQUARE)]
    k.groups = product(grid)
    *at, down, across = k.unravel(k.group, grid)
    target, origin = Elements(k, result), Elements(k, source)
    pitch = SQUARE + 1  # Odd, so that a column lies in different banks.
    square, fast = k.shared(type_of(result.dtype), SQUARE * pitch), k.thread % SQUARE
    for reading in (True, False):
        with k.loop(SQUARE, k.thread // SQUARE, THREADS // SQUARE) as slow:
            y, x = (fast, slow) if reading else (slow, fast)
            row, column = down * SQUARE + y, across * SQUARE + x
            with k.when((row < k.size(rows)) & (column < k.size(columns))):
                if reading:
                    square[y * pitch + x] = origin.at([*at, row, column])
                else:
                    target[target.address([*at, row, column])] = square[y * pitch + x]
        if reading:
            k.barrier()
    return k.finish()
