"""Runs a quantised network on its integers: what lies between a `Dequantize` and a `Quantize` reads bytes.

Each rule moves a `Dequantize` past one node, until it meets a `Quantize` and the two become a rescaling.
Every rounding of the file is kept. Signed activations move up by 128, as kernels read unsigned ones.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.ir import sizes
from tallow.ir.formula import Formula, Term
from tallow.ir.graph import Graph, Node, Value
from tallow.ir.types import FLOAT32, INT32
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.quantized import flip_sign_bit, integer_conv, integer_matmul, moved_to
from tallow.ops.conversions import Dequantize, Quantize
from tallow.ops.linear import MatMul
from tallow.ops.movement import Concat, Gather, Pad, Repeat
from tallow.ops.pointwise import Pointwise
from tallow.ops.quantized import INT8, UINT8, IntegerConv, IntegerMatMul, IntegerMean, IntegerPool, to_byte
from tallow.ops.reductions import Reduce
from tallow.ops.views import Expand, ViewOp
from tallow.ops.windows import Conv, Pool
from tallow.passes.byte_tables import ByteTables
from tallow.passes.fuse_epilogues import fuse_roundings
from tallow.passes.note_missed_work import RUNS_IN_FLOAT
from tallow.passes.quantized_forms import (
    Affine,
    Unsuitable,
    activation,
    dequantizer,
    numbers,
    parameters,
    weights,
)
from tallow.passes.rewriting import decline, rewrite

MAX_EXACT_DEPTH = 2**31 // 255**2  # Longer sums could overflow.
MAX_POOL_WIDTH = 31
_MAX_HOISTS = 8
_TO_SIGNED, _TO_UNSIGNED = (Pointwise(Formula.trace(flip_sign_bit, [dtype])) for dtype in (UINT8, INT8))
_ADD, _MULTIPLY = (Pointwise(Formula.trace(op, [FLOAT32] * 2)) for op in (Term.__add__, Term.__mul__))


def fuse_quantized(graph: Graph) -> None:
    if any(isinstance(node.op, Quantize | Dequantize) for node in graph.nodes):
        _Rewriter(graph).run()
        fuse_roundings(graph)


def _is_zero(value: Value) -> bool:
    array = numbers(value)
    return array is not None and not array.any()


class _Rewriter:
    """A rule returns what replaces a node's output, or None to keep the node."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.g = graph, GraphBuilder(graph.facts)
        self.tables = ByteTables(self.g)

    def run(self) -> None:
        graph, g, origin = self.graph, self.g, self.graph.facts.origin
        renamed: dict[Value, Value] = {}
        try:
            for node in graph.nodes:
                graph.facts.origin = next(iter(node.origins), None)
                node.inputs = tuple(renamed.get(value, value) for value in node.inputs)
                if (result := self._replacement(node)) is None:
                    g.nodes.append(node)
                else:
                    renamed[node.output] = result
        finally:
            graph.facts.origin = origin
        graph.nodes, graph.outputs = g.nodes, [renamed.get(value, value) for value in graph.outputs]
        graph.prune()
        self.tables.chain(graph)
        _read_bytes_in_place(graph)
        graph.prune()

    def _replacement(self, node: Node) -> Value | None:
        rules: list[tuple[Any, Callable[[Node, Any], Value | None]]] = [
            (Dequantize, self._dequantize),
            (Quantize, self._quantize),
            (Conv | MatMul, self._product),
            (Pointwise, self._pointwise),
            (ViewOp | Repeat | Gather | Pad | Concat, self._move),
            (Pool, self._pool),
            (Reduce, self._reduce),
        ]
        return next((rule(node, node.op) for kind, rule in rules if isinstance(node.op, kind)), None)

    def _unsigned(self, x: Value) -> Value:
        return x.node.inputs[0] if x.node and x.node.op == _TO_SIGNED else moved_to(self.g, x, UINT8)

    def _dequantize(self, node: Node, op: Dequantize) -> Value | None:
        form = Affine.of(node.output)
        if form is None or form.levels.dtype != INT8 or _is_weight(form.levels):
            return None
        return Affine(self._unsigned(form.levels), form.scale, form.zero + 128).build(self.g)

    def _quantize(self, node: Node, op: Quantize) -> Value | None:
        x, found = node.inputs[0], parameters(node)
        if found is None or op.dtype not in (UINT8, INT8) or op.precision or x.is_constant:
            return None
        scale, zero = found[0], found[1] + 128 * (op.dtype == INT8)
        if (
            not scale.size == zero.size == 1
            or zero.item() not in range(256)
            or not 1e-30 < scale.item() < 1e30
        ):
            return None
        return moved_to(self.g, self._levels(x, scale.ravel()[0], int(zero.item()), _MAX_HOISTS), op.dtype)

    def _levels(self, x: Value, scale: np.float32, zero: int, hoists: int) -> Value:
        """`x` as uint8."""
        g, node, zero_point = self.g, x.node, constant(zero, UINT8)
        if looked_up := self.tables.quantized(x, scale, zero):
            return looked_up
        if form := Affine.of(x):
            return self._rescaled(form, scale, zero_point)
        if (
            node
            and node.op == _ADD
            and (a := activation(node.inputs[0]))
            and (b := activation(node.inputs[1]))
        ):
            ratios = a.scale / scale, b.scale / scale
            offset = -(a.zero.astype(np.float64) * ratios[0] + b.zero.astype(np.float64) * ratios[1])
            return g.pointwise(
                lambda a, b, p, q, c, zero: to_byte(a.cast(FLOAT32) * p + (b.cast(FLOAT32) * q + c), zero),
                *(a.levels, b.levels, *(constant(each, FLOAT32) for each in (*ratios, offset)), zero_point),
            )
        if node and isinstance(node.op, ViewOp | Concat) and _reaches_integers(x, hoists):
            return g.apply(node.op, *(self._levels(part, scale, zero, hoists - 1) for part in node.inputs))
        if node and isinstance(node.op, Pointwise) and any(map(activation, node.inputs)):
            # As in every rescaling of integers, a tie may fall otherwise than it would by division.
            return g.pointwise(lambda x, by, zero: to_byte(x * by, zero), x, constant(1 / scale), zero_point)
        return g.pointwise(lambda x, scale, zero: to_byte(x / scale, zero), x, constant(scale), zero_point)

    def _rescaled(self, form: Affine, scale: np.float32, zero: Value) -> Value:
        """A bias that is whole, and can't overflow them, is added to the sums as an integer."""
        bias = -form.zero
        is_whole = (bias == bias.round()).all() and (abs(bias) < _headroom(form.levels.node)).all()
        operands = constant(bias, INT32 if is_whole else FLOAT32), constant(form.scale / scale, FLOAT32), zero
        return self.g.pointwise(
            lambda x, bias, factor, zero: to_byte((x.cast(bias.dtype) + bias).cast(FLOAT32) * factor, zero),
            form.levels,
            *operands,
        )

    def _product(self, node: Node, op: Conv | MatMul) -> Value | None:
        try:
            return self._integer_product(node, op)
        except Unsuitable as reason:
            if all(dequantizer(x)[0] for x in node.inputs):
                decline(node, f"{RUNS_IN_FLOAT}: {reason}")
            return None

    def _integer_product(self, node: Node, op: Conv | MatMul) -> Value:
        g, (x, right), is_conv = self.g, node.inputs, isinstance(op, Conv)
        if (left := activation(x)) is None:
            raise Unsuitable("its input is not 8 bits with one constant scale")
        depth_axes = tuple(range(1, right.rank)) if is_conv else (right.rank - 2,)
        depth = sizes.product(right.shape[axis] for axis in depth_axes)
        if not isinstance(depth, int) or depth > MAX_EXACT_DEPTH:
            raise Unsuitable(f"a sum of over {MAX_EXACT_DEPTH:,} products might overflow 32 bits")
        form = weights(g, right, depth_axes)
        zero, scale = constant(form.zero, form.levels.dtype), left.scale.item() * form.scale
        if isinstance(op, Conv):
            levels, integer = _without_padding(left, IntegerConv(**vars(op)))
            sums = integer_conv(g, integer, levels, form.levels, left.zero_point, zero)
            scale = scale.swapaxes(0, 1)
        else:
            sums = integer_matmul(g, left.levels, form.levels, left.zero_point, zero)
        return Affine(sums, scale, np.zeros((1,) * sums.rank, FLOAT32)).build(g)

    def _pointwise(self, node: Node, op: Pointwise) -> Value | None:
        if op == _TO_UNSIGNED and (earlier := node.inputs[0].node) and earlier.op == _TO_SIGNED:
            return earlier.inputs[0]
        self.tables.note(node)
        for x, other in (node.inputs, node.inputs[::-1]) if op in (_ADD, _MULTIPLY) else ():
            form, array = Affine.of(x), numbers(other)
            if form and form.levels.dtype == INT32 and array is not None and x.shape == node.output.shape:
                return self._shifted(form, array) if op == _ADD else self._scaled(form, array)
        return None

    def _shifted(self, form: Affine, bias: np.ndarray) -> Value | None:
        with np.errstate(all="ignore"):
            levels = bias.astype(np.float64) / form.scale
            # A bias that was stored in the scale of the sums is a whole number of them, less two roundings.
            levels = np.where(abs(levels - levels.round()) <= abs(levels) * 2**-22, levels.round(), levels)
        return form._replace(zero=form.zero - levels).build(self.g) if (abs(levels) < 1e30).all() else None

    def _scaled(self, form: Affine, factor: np.ndarray) -> Value | None:
        is_tame = (abs(factor) < 1e10).all() and (abs(form.scale) < 1e10).all()
        return form._replace(scale=form.scale * factor).build(self.g) if is_tame else None

    def _move(self, node: Node, op: Any) -> Value | None:
        g, count = self.g, len(node.inputs) if isinstance(op, Concat | Pad) else 1
        parts, rest = node.inputs[:count], node.inputs[count:]
        if parts[0].node and parts[0].node.op == _TO_SIGNED:
            return moved_to(g, g.apply(op, *map(self._unsigned, parts), *rest), INT8)
        form = activation(parts[0])
        if form is None or _is_weight(form.levels):
            return None
        if isinstance(op, Pad):
            return (
                form.moved(g.apply(op, form.levels, form.zero_point)).build(g) if _is_zero(parts[1]) else None
            )
        forms = [each for each in map(activation, parts) if each and each[1:] == form[1:]]
        if len(forms) < count:
            return None
        return form.moved(g.apply(op, *(each.levels for each in forms), *rest)).build(g)

    def _pool(self, node: Node, op: Pool) -> Value | None:
        g, (x,) = self.g, node.inputs
        if op.kind == "max" and x.dtype == INT8:
            return moved_to(g, g.apply(op, self._unsigned(x)), INT8)
        form, padding = activation(x), tuple(zip(op.before, op.after, strict=True))
        if form is None or len(op.kernel_size) > 3 or max(op.kernel_size) > MAX_POOL_WIDTH:
            return None
        if op.kind == "max":  # A window that is all padding has no byte for its result.
            amounts = [(n, size) for pair, size in zip(padding, op.kernel_size, strict=True) for n in pair]
            may_miss = max(op.dilations) > 1 or any(isinstance(n, int) and n >= size for n, size in amounts)
            return None if may_miss or form.scale <= 0 else form.moved(g.apply(op, form.levels)).build(g)
        if op.kind == "mean" and padding != (op.counted or ((0, 0),) * len(padding)):
            return None  # Windows count different numbers of cells.
        sums = g.apply(
            IntegerPool(op.strides, op.dilations, op.before, op.after, "sum", op.kernel_size),
            form.levels,
            form.zero_point,
        )
        cells = math.prod(op.kernel_size) if op.kind == "mean" else 1
        return Affine(sums, form.scale / cells, 0 * form.zero).build(g)

    def _reduce(self, node: Node, op: Reduce) -> Value | None:
        form = activation(node.inputs[0])
        if form is None or op.kind != "mean":
            return None
        mean = self.g.apply(IntegerMean(op.axes), form.levels)
        return self.g.pointwise(
            lambda x, zero, scale: (x - zero) * scale, mean, constant(form.zero), constant(form.scale)
        )


def _headroom(product: Node | None) -> int:
    """How far below the largest int32 the sums of an integer op are sure to stay."""
    if product is None or not isinstance(product.op, IntegerConv | IntegerMatMul):
        return 0
    shape = product.inputs[1].shape
    depth = sizes.product(shape[1:]) if isinstance(product.op, IntegerConv) else shape[-2]
    return 2**31 - 255**2 * depth if isinstance(depth, int) else 0


def _is_weight(levels: Value) -> bool:
    node = levels.node
    return levels.is_constant or (
        node is not None and isinstance(node.op, Quantize) and node.inputs[0].is_constant
    )


def _reaches_integers(x: Value, hoists: int) -> bool:
    """Whether `x` only rearranges or joins results of integer ops, so that they could be rounded first."""
    node = x.node
    if node is None or not hoists or isinstance(node.op, Expand):
        return False
    if isinstance(node.op, Concat):
        return any(map(Affine.of, node.inputs))
    return (
        _reaches_integers(node.inputs[0], hoists - 1) if isinstance(node.op, ViewOp) else bool(Affine.of(x))
    )


def _without_padding(x: Affine, op: IntegerConv) -> tuple[Value, IntegerConv]:
    """Moves a `Pad` with the zero point into the convolution."""
    node = x.levels.node
    if node is None or not isinstance(pad := node.op, Pad) or numbers(node.inputs[1]) != x.zero:
        return x.levels, op
    if any(amount != 0 for amount in pad.before[:2] + pad.after[:2]):
        return x.levels, op
    before, after = (
        tuple(map(operator.add, a, b[2:])) for a, b in ((op.before, pad.before), (op.after, pad.after))
    )
    return node.inputs[0], dataclasses.replace(op, before=before, after=after)


def _read_bytes_in_place(graph: Graph) -> None:
    """Each pointwise op dequantises its own inputs, so that no floats are stored for several to share."""
    for node in graph.nodes:
        if not isinstance(op := node.op, Pointwise):
            continue
        forms = [
            form if (form := activation(x)) and not _is_weight(form.levels) else None for x in node.inputs
        ]
        if not any(forms):
            continue
        inputs: list[Value] = []
        for x, form in zip(node.inputs, forms, strict=True):
            inputs += [form.levels, constant(form.zero), constant(form.scale)] if form else [x]

        def reading(*terms: Term, formula: Formula = op.formula, forms: list[Any] = forms) -> Term:
            each = iter(terms)
            return formula.inline(
                *(
                    (next(each).cast(FLOAT32) - next(each)) * next(each) if form else next(each)
                    for form in forms
                )
            )

        rewrite(node, Pointwise(Formula.trace(reading, [x.dtype for x in inputs])), inputs)
