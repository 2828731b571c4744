"""Kernels whose reads are directed by another tensor.

Their views all have the result's shape: the table's has no stride on the axes that the indices move
along, and the indices' none on the others, which include the last.
"""

from __future__ import annotations

from typing import NamedTuple

from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim, product
from tallow.targets.gpu.codegen.builder import Builder, Kernel, Val
from tallow.targets.gpu.codegen.tensors import LANES, Elements, Vec4s, each_vec4
from tallow.targets.gpu.codegen.types import I64, U32, UINT32, VEC4
from tallow.targets.gpu.codegen.unpacking import PackedRows, unpack

# The first thread to meet a bad index fills these words: taken, the index's two, the axis's size, the step.
FAULT_WORDS = 5


class Faults(NamedTuple):
    """Where one step reports a bad index."""

    buffer: Buffer
    step: int

    def report(self, k: Builder, index: Val, size: Val) -> None:
        record = k.memory(self.buffer, UINT32)
        with k.when(record.claim()):
            for word, value in enumerate([*k.halves(index.to(I64)), size, k.size(self.step)], 1):
                record.store(word, value)

    def check(self, k: Builder, index: Val, size: Dim) -> Val:
        """Whether it is from 0 to below `size`."""
        (position, beyond), length = k.halves(index.to(I64)), k.size(size)
        is_inside = beyond.equals(0) & (position < length)
        with k.when(~is_inside):
            self.report(k, index, length)
        return is_inside


def _each_vec4_of(k: Builder, result: View) -> tuple[list[Val], Val]:
    row, column = each_vec4(k, product(result.shape[:-1]), result.shape[-1])
    return k.unravel(row, result.shape[:-1]), column


def _row_among(k: Builder, index: Val, size: Dim, first: Dim, count: Dim, faults: Faults) -> Val:
    """Its place among `count` rows from `first` on, which are a piece of `size`. Other threads exit."""
    index, length = index.to(I64), k.size(size)
    position, beyond = k.halves(k.select(index < 0, index + length.to(I64), index))
    with k.when(beyond.differs(0) | (position >= length)):
        faults.report(k, index, length)
        k.exit()
    with k.when((row := position - k.size(first)) >= k.size(count)):
        k.exit()
    return row


def gather(
    result: View, table: View, indices: View, size: Dim, stride: Dim, piece: tuple[Dim, Dim], faults: Faults
) -> Kernel:
    """`table` holds a `piece` of the `size` rows, given by its first and their number."""
    k = Builder("gather")
    at, column = _each_vec4_of(k, result)
    row = _row_among(k, Elements(k, indices).at(at), size, *piece, faults)
    source, target = _along(k, table, piece[1], stride), Vec4s(k, result)
    target.store(target.address(at), column, source.load(source.address([row, *at]), column))
    return k.finish()


def packed_gather(
    result: View, table: PackedRows, first: int, indices: View, size: Dim, faults: Faults
) -> Kernel:
    k = Builder(f"gather_{table.format.name}")
    at, column = _each_vec4_of(k, result)
    row = _row_among(k, Elements(k, indices).at(at), size, first, table.rows, faults)
    element, target = unpack(k, table, row, column, 4), Vec4s(k, result)
    target.store(target.address(at), column, k.vec4([element(lane) for lane in LANES]))
    return k.finish()


def resample(
    result: View, table: View, positions: View, weights: View, size: Dim, stride: Dim, taps: Dim
) -> Kernel:
    """An output's taps follow one another in `positions` and `weights`."""
    k = Builder("resample")
    k.iterations = taps
    at, column = _each_vec4_of(k, result)
    source, places, factors = _along(k, table, size, stride), Elements(k, positions), Elements(k, weights)
    total, length = k.variable(0, VEC4), k.size(size)
    with k.loop(k.select(length > 0, k.size(taps), 0)) as tap:
        position = k.min(k.max(places[places.address(at) + tap], 0), (length - 1).to(I64)).to(U32)
        seen = source.load(source.address([position, *at]), column)
        total.value += seen * factors[factors.address(at) + tap]
    target = Vec4s(k, result)
    target.store(target.address(at), column, total.value)
    return k.finish()


def _along(k: Builder, table: View, size: Dim, stride: Dim) -> Vec4s:
    """The table with the axis that is looked up as one more, in front."""
    return Vec4s(k, table._replace(shape=(size, *table.shape), strides=(stride, *table.strides)))
