"""Keeps weights in their 16, 8, 4 or 2 bits where a matrix product or a gather reads them as float32."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from tallow.ir.graph import Graph, Node, Value
from tallow.ir.sizes import is_static, static
from tallow.ir.types import FLOAT32, is_half
from tallow.ops.conversions import Dequantize
from tallow.ops.halves import Widen, operands_of
from tallow.ops.linear import MatMul
from tallow.ops.movement import Gather
from tallow.ops.packed import PackedGather, PackedMatMul
from tallow.ops.pointwise import Pointwise
from tallow.ops.views import Reshape, Transpose
from tallow.passes.rewriting import decline, rewrite

if TYPE_CHECKING:
    from tallow.ops.compose.packed import PackedWeights

MIN_SIDE = 16  # A narrower matrix would leave most lanes idle, and is small.
_CODE_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}


class _Source(NamedTuple):
    """What a float32 matrix is a view of."""

    value: Value  # A constant of 16-bit floats, or the result of a `Dequantize` of constants.
    is_transposed: bool  # Whether it is [depth, rows].


def keep_packed(graph: Graph) -> None:
    known: dict[Hashable, PackedWeights | None] = {}
    for node in graph.nodes:
        is_product = isinstance(node.op, MatMul)
        if not is_product and node.op != Gather(0):
            continue
        weights = node.inputs[is_product]
        if weights.dtype != FLOAT32 or weights.rank < 2 or not is_static(weights.shape):
            continue
        if _long_axes(weights) != [weights.rank - 2, weights.rank - 1] or (
            not is_product and weights.rank > 2
        ):
            continue
        if min(static(weights.shape[-2:])) < MIN_SIDE or not (source := _source(weights, is_product)):
            continue
        if source not in known:
            known[source] = _packed(source)
        if (packed := known[source]) is None:
            decline(
                node, "its weights are widened to float32: their scales are not for runs of 16 or more inputs"
            )
        elif is_product:
            rewrite(node, PackedMatMul(packed.format), [node.inputs[0], packed.value])
        else:
            rewrite(
                node, PackedGather(packed.format, static(weights.shape)[1]), [packed.value, node.inputs[1]]
            )


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if size != 1]


def _source(value: Value, is_transposed: bool) -> _Source | None:
    while node := value.node:
        if isinstance(node.op, Dequantize):
            codes, *parameters = node.inputs
            is_fixed = codes.is_constant and all(map(_constant_under, parameters))
            return _Source(value, is_transposed) if is_fixed and codes.dtype.name in _CODE_BITS else None
        if not _keeps_elements(node):
            return None
        if isinstance(node.op, Transpose):
            first, second = (node.op.order[axis] for axis in _long_axes(value))
            is_transposed ^= first > second
        (value,) = operands_of(node)
    return _Source(value, is_transposed) if value.is_constant and is_half(value.dtype) else None


def _keeps_elements(node: Node) -> bool:
    if isinstance(node.op, Reshape):
        before, after = ([size for size in x.shape if size != 1] for x in (*node.inputs, node.output))
        return before == after
    if isinstance(node.op, Pointwise):  # A cast to float32 of what has been widened already.
        return node.op.formula.result == 0 and len(node.inputs) == 1
    return isinstance(node.op, Transpose | Widen)


def _constant_under(value: Value) -> Value | None:
    """One with the same elements in the same order, perhaps in 16 bits."""
    while value.node and isinstance(value.node.op, Reshape | Widen):
        (value,) = operands_of(value.node)
    return value if value.is_constant else None


def _packed(source: _Source) -> PackedWeights | None:
    from tallow.ops.compose.packed import AffineWeights, Matrix, plain_weights  # Most models need none of it.

    value, is_transposed = source
    row_axis, depth_axis = _long_axes(value)[:: -1 if is_transposed else 1]

    def matrix(operand: Value) -> Matrix:
        own = _constant_under(operand)
        assert own is not None
        return Matrix.of(own, static(operand.shape)[row_axis], is_transposed=is_transposed)

    if value.node is None:
        return plain_weights(matrix(value))
    op, (codes, *parameters), depth = value.node.op, value.node.inputs, static(value.shape)[depth_axis]
    assert isinstance(op, Dequantize)
    if op.block_size and op.axis == depth_axis and op.block_size < depth:
        block_size = op.block_size
    elif all(
        each.shape[depth_axis] == 1 and each.shape[row_axis] in (1, value.shape[row_axis])
        for each in parameters
    ):
        block_size = depth + -depth % 32
    else:
        return None
    if codes.shape != value.shape:
        return None
    scales, *zero_points = map(matrix, parameters)
    bits = _CODE_BITS[codes.dtype.name]
    weights = AffineWeights(
        matrix(codes), scales, next(iter(zero_points), 0), bits, depth, block_size, scales.value.dtype
    )
    return weights.packed()
