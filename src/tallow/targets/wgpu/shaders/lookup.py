"""Shaders whose reads are directed by another tensor.

Their views all have the result's shape: the table's has no stride on the axes that the indices move
along, and the indices' none on the others, which include the last.
"""

from __future__ import annotations

from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim, product
from tallow.ir.types import INT64
from tallow.targets.wgpu.wgsl.builder import Shader
from tallow.targets.wgpu.wgsl.tensors import Elements, Quads, each_quad
from tallow.targets.wgpu.wgsl.types import UINT32

# The first thread to meet a bad index fills these words: taken, the index's two, the axis's size, the step.
FAULT_WORDS = 5


def _each_quad_of(k: Shader, result: View) -> tuple[list[str], str]:
    row, column = each_quad(k, product(result.shape[:-1]), result.shape[-1])
    return k.unravel(row, result.shape[:-1]), column


def gather(
    result: View, table: View, indices: View, size: Dim, stride: Dim, faults: Buffer, step: int
) -> Shader:
    k = Shader("gather")
    at, column = _each_quad_of(k, result)
    wanted, length = Elements(k, indices), k.size(size)
    given = wanted[wanted.address(at)]
    index = k.let("index", given if indices.dtype == INT64 else f"l_from_i32({given})")
    position = k.let("position", f"select({index}, l_add({index}, vec2({length}, 0u)), {index}.y != 0u)")
    record = k.slot(faults, UINT32)
    record.written, record.element = True, "atomic<u32>"
    with k.block(f"if {position}.y != 0u || {position}.x >= {length}"):
        with k.block(f"if atomicExchange(&{record.name}[0], 1u) == 0u"):
            for word, value in enumerate([f"{index}.x", f"{index}.y", length, k.size(step)], 1):
                k.line(f"atomicStore(&{record.name}[{word}], {value});")
        k.line("return;")
    source, target = _along(k, table, size, stride), Quads(k, result, written=True)
    target.store(target.address(at), column, source.load(source.address([f"{position}.x", *at]), column))
    return k


def resample(
    result: View, table: View, positions: View, weights: View, size: Dim, stride: Dim, taps: Dim
) -> Shader:
    """An output's taps follow one another in `positions` and `weights`."""
    k = Shader("resample")
    k.turns = taps
    at, column = _each_quad_of(k, result)
    source, places, factors = _along(k, table, size, stride), Elements(k, positions), Elements(k, weights)
    total, last = k.var("sum", "vec4<f32>()"), k.size(size - 1)
    with k.loop("tap", k.size(taps)) as tap:
        given = k.let("given", places[f"{places.address(at)} + {tap}"])
        beyond = f"select({last}, 0u, {given}.y >= 0x80000000u)"
        position = k.let("position", f"select({beyond}, min({given}.x, {last}), {given}.y == 0u)")
        seen = source.load(source.address([position, *at]), column)
        k.line(f"{total} += {seen} * {factors[f'{factors.address(at)} + {tap}']};")
    target = Quads(k, result, written=True)
    target.store(target.address(at), column, total)
    return k


def _along(k: Shader, table: View, size: Dim, stride: Dim) -> Quads:
    """The table with the axis that is looked up as one more, in front."""
    return Quads(k, table._replace(shape=(size, *table.shape), strides=(stride, *table.strides)))
