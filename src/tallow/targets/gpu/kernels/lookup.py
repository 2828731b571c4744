"""Kernels whose reads are directed by another tensor.

Their views all have the result's shape: the table's has no stride on the axes that the indices move
along, and the indices' none on the others, which include the last.
"""

from __future__ import annotations

from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim, product
from tallow.targets.gpu.codegen.builder import Builder, Kernel, Val
from tallow.targets.gpu.codegen.tensors import Elements, Vec4s, each_vec4
from tallow.targets.gpu.codegen.types import I64, U32, UINT32, VEC4

# The first thread to meet a bad index fills these words: taken, the index's two, the axis's size, the step.
FAULT_WORDS = 5


def _each_vec4_of(k: Builder, result: View) -> tuple[list[Val], Val]:
    row, column = each_vec4(k, product(result.shape[:-1]), result.shape[-1])
    return k.unravel(row, result.shape[:-1]), column


def gather(
    result: View, table: View, indices: View, size: Dim, stride: Dim, faults: Buffer, step: int
) -> Kernel:
    k = Builder("gather")
    at, column = _each_vec4_of(k, result)
    index, length = Elements(k, indices).at(at).to(I64), k.size(size)
    position, beyond = k.halves(k.select(index < 0, index + length.to(I64), index))
    with k.when(beyond.differs(0) | (position >= length)):
        record = k.memory(faults, UINT32)
        with k.when(record.claim()):
            for word, value in enumerate([*k.halves(index), length, k.size(step)], 1):
                record.store(word, value)
        k.exit()
    source, target = _along(k, table, size, stride), Vec4s(k, result)
    target.store(target.address(at), column, source.load(source.address([position, *at]), column))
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
