"""onnxruntime's ops on weights that are quantised in blocks."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Dim, Shape, ceil_div, product
from tallow.ir.types import FLOAT32, INT64, replaced
from tallow.ops.builder import constant
from tallow.ops.compose import quantized
from tallow.ops.compose.arithmetic import add, broadcast_to, elementwise, matmul, swap_last
from tallow.ops.compose.packed import AffineWeights, Matrix, PackedWeights
from tallow.ops.compose.slicing import full, take
from tallow.ops.conversions import Dequantize
from tallow.ops.packed import PackedGather, PackedMatMul
from tallow.ops.quantized import UINT8

_INT8_ACCURACY = 4


def _require_size(g: ImportContext, x: Value, what: str, shape: Shape) -> None:
    """Exporters flatten these tensors as they please."""
    if not g.facts.decide(equal(x.type.size, product(shape)), guess=True):
        raise g.invalid(f"its {what} are {x.type}, where its sizes and blocks need {list(shape)}")


def _unpacked(g: ImportContext, packed: Value, outer: Shape, count: Dim, bits: int) -> Value:
    """The first `count` numbers of each row, which fill its bytes from the low bits up."""
    size = packed.type.size // max(g.facts.concrete(product(outer)), 1)
    numbers = elementwise(g, "shr", g.reshape(packed, (*outer, size, 1)), constant(range(0, 8, bits), UINT8))
    numbers = elementwise(g, "and", numbers, constant(2**bits - 1, UINT8))
    return g.slice(g.reshape(numbers, (*outer, size * (8 // bits))), len(outer), 0, count)


def _packed(
    g: ImportContext,
    tensors: tuple[Value, Value, Value | None],
    rows: int,
    depth: int,
    bits: int,
    block_size: int,
    order: Value | None = None,
) -> PackedWeights | None:
    """From the codes, the scales and the zero points, if they are constants."""
    codes, scales, zeros = (x and g.folded(x) for x in tensors)
    if not codes or not scales or not all(x.is_constant for x in (codes, scales, zeros) if x):
        return None
    zero_points = Matrix.of(zeros, rows, bits=bits * (zeros.dtype == UINT8)) if zeros else 2 ** (bits - 1)
    matrices = Matrix.of(codes, rows, bits=bits), Matrix.of(scales, rows), zero_points
    weights = AffineWeights(*matrices, bits, depth, block_size, g.declared_dtype(tensors[1]), order)
    if weights not in g.shared:  # A table that is also multiplied by is then one constant.
        g.shared[weights] = weights.packed()
    return g.shared[weights]


def _order_by_block(g: ImportContext, owners: Value, blocks: int, block_size: int) -> np.ndarray | None:
    """The inputs sorted by the block that each names, if that fills the blocks in turn."""
    if not owners.is_constant:
        return None
    if owners.dtype.kind != "i" or not ((owners.data >= 0) & (owners.data < blocks)).all():
        raise g.invalid(f"g_idx must hold integers from 0 to {blocks - 1}")
    order = np.argsort(owners.data, kind="stable")
    return order if np.array_equal(owners.data[order], np.arange(len(order)) // block_size) else None


@importer("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    g: ImportContext,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    group_index: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    if block_size < 1 or block_size * bits % 8 or min(K, N) < 0:
        raise g.invalid(f"K is {K}, N is {N} and block_size is {block_size}")
    if not a.rank or a.dtype != FLOAT32 or b.dtype != UINT8 or scales.dtype != FLOAT32:
        raise g.invalid(f"it can't multiply {a.type} by {b.type} with the scales {scales.type}")
    g.facts.require(equal(a.shape[-1], K), "inner sizes differ: can't multiply {} by {}", a.shape, (K, N))
    a = g.reshape(a, (*a.shape[:-1], K))  # Shaders need a fixed depth.
    if bias:
        _require_size(g, bias, "biases", (N,))
        bias = g.reshape(bias, (N,))
    if b.type.size == 0:  # A projection that is left out.
        return add(g, full(g, (*a.shape[:-1], N), 0, FLOAT32), bias)
    blocks = -(-K // block_size)
    _require_size(g, b, "weights", (N, blocks, block_size * bits // 8))
    _require_size(g, scales, "scales", (N, blocks))
    if zeros and zeros.dtype not in (UINT8, FLOAT32):
        raise g.invalid(f"its zero points are {zeros.type}, and neither packed bytes nor floats")
    if zeros:
        _require_size(
            g, zeros, "zero points", (N, ceil_div(blocks * bits, 8) if zeros.dtype == UINT8 else blocks)
        )
    if group_index and group_index.shape not in ((K,), (blocks * block_size,)):
        raise g.invalid(f"g_idx is {group_index.type}, where K is {K}")
    owners = group_index and g.slice(group_index, 0, 0, K)
    order = _order_by_block(g, owners, blocks, block_size) if owners else None
    moved = constant(order, INT64) if order is not None and (np.diff(order) < 0).any() else None
    if (not owners or order is not None) and (
        packed := _packed(g, (b, scales, zeros), N, K, bits, block_size, moved)
    ):
        op = PackedMatMul(packed.format, accuracy_level == _INT8_ACCURACY)
        return add(g, g.apply(op, take(g, a, moved, a.rank - 1) if moved else a, packed.value), bias)

    zeros = zeros and (_unpacked(g, zeros, (N,), blocks, bits) if zeros.dtype == UINT8 else zeros)
    zeros = g.reshape(zeros, (N, blocks)) if zeros else constant([[2 ** (bits - 1)]], UINT8)
    weight, scales = _unpacked(g, b, (N,), K, bits), g.reshape(scales, (N, blocks))
    if owners:
        scales, zeros = (take(g, x, owners, 1) if x.shape == (N, blocks) else x for x in (scales, zeros))
    weight = quantized.convert(g, Dequantize(1, 0 if owners else block_size), weight, scales, zeros)
    return add(g, matmul(g, a, swap_last(g, weight)), bias)


@importer("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    g: ImportContext,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, along = g.axis(gather_axis, data.rank), g.axis(quantize_axis, data.rank)
    is_packed, is_float = data.dtype == UINT8, data.dtype.name.startswith(("float8", "float4"))
    if not (is_packed or is_float or data.dtype.name in ("int4", "uint4")) or scales.dtype != FLOAT32:
        raise g.invalid(f"it can't take the table {data.type} with the scales {scales.type}")
    if block_size < 1 - is_float or indices.dtype.kind != "i" or (zeros and zeros.dtype != data.dtype):
        raise g.invalid(f"block_size is {block_size}, or its indices or zero points are of the wrong type")
    per_byte = 8 // bits if is_packed else 1
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    block_size = block_size or max(g.facts.concrete(shape[along]), 1)
    by_block = replaced(shape, along, ceil_div(shape[along], block_size))
    scales = broadcast_to(g, scales, by_block) if is_float else scales
    _require_size(g, scales, "scales", by_block)
    if zeros:
        _require_size(g, zeros, "zero points", (*by_block[:-1], ceil_div(by_block[-1], per_byte)))

    # As in onnxruntime, an index that is out of range gives zeros.
    size = g.sizes(shape[axis])
    indices = g.cast(indices, INT64)
    is_inside = g.pointwise(lambda index, size: (index < size) & (-size <= index), indices, size)
    indices = g.pointwise(lambda is_inside, index: where(is_inside, index, 0), is_inside, indices)
    rows, depth = (g.facts.concrete(size) for size in (shape[0], shape[-1]))
    is_table = is_packed and (data.rank, axis, along) == (2, 0, 1)
    if is_table and (packed := _packed(g, (data, scales, zeros), rows, depth, bits, block_size)):
        y = g.apply(PackedGather(packed.format, depth), packed.value, indices)
    else:
        if is_packed:
            data = _unpacked(g, data, shape[:-1], shape[-1], bits)
            zeros = (
                _unpacked(g, zeros, by_block[:-1], by_block[-1], bits)
                if zeros
                else constant(2 ** (bits - 1), UINT8)
            )
        zeros = zeros and (g.reshape(zeros, by_block) if zeros.rank else zeros)
        y = take(
            g,
            quantized.convert(g, Dequantize(along, block_size), data, g.reshape(scales, by_block), zeros),
            indices,
            axis,
        )
    is_inside = g.reshape(is_inside, (*indices.shape, *[1] * (len(shape) - axis - 1)))
    return g.pointwise(lambda is_inside, y: where(is_inside, y, 0), is_inside, y)
