"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT64
from tallow.ops.compose.arithmetic import drop_axes, elementwise, log_sum_exp, reduce
from tallow.ops.reductions import ArgReduce, ReduceKind

_PLAIN: dict[str, ReduceKind] = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "prod",
}


def _reduced(g: ImportContext, op: str, x: Value, axes: Sequence[int]) -> Value:
    if op in _PLAIN:
        return reduce(g, _PLAIN[op], x, axes)
    if op == "ReduceL1":
        return reduce(g, "sum", elementwise(g, "abs", x), axes)
    if op == "ReduceSumSquare":
        return reduce(g, "sum", g.pointwise(lambda x: x * x, x), axes)
    real = x if x.dtype.kind == "f" else g.cast(x, FLOAT64)
    if op == "ReduceL2":
        result = elementwise(g, "sqrt", _reduced(g, "ReduceSumSquare", real, axes))
    elif op == "ReduceLogSum":
        result = elementwise(g, "log", reduce(g, "sum", real, axes))
    else:
        result = log_sum_exp(g, real, axes)
    return g.cast(result, x.dtype)


@importer(*_PLAIN, "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduction(
    g: ImportContext,
    x: Value,
    along: Value | None = None,
    *,
    axes: Ints = (),
    keepdims: Flag = 1,
    noop_with_empty_axes: Flag = 0,
) -> Value:
    chosen = sorted({g.axis(axis, x.rank) for axis in (axes if along is None else g.ints(along))})
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    result = _reduced(g, g.step.origin.kind, x, chosen)
    return result if keepdims else drop_axes(g, result, chosen)


@importer("ArgMax", "ArgMin")
def arg_extreme(
    g: ImportContext, x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Value:
    axis = g.axis(axis, x.rank)
    op = ArgReduce("max" if g.step.origin.kind == "ArgMax" else "min", axis, bool(select_last_index))
    return g.apply(op, x) if keepdims else drop_axes(g, g.apply(op, x), [axis])
