"""Reductions, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir import sizes
from tallow.ir.formula import Formula, Term, identity, scalar
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, ReduceKind, Softmax
from tallow.targets.gpu.kernels import lines
from tallow.targets.gpu.kernels.lines import Lines
from tallow.targets.gpu.lowering.context import Context, number
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import Task

_SQUARED_DEVIATION = Formula.trace(lambda x, mean: (x - mean) * (x - mean), [FLOAT32] * 2)


def _several(parts: int) -> int:
    return int(parts > 1)


def _source_and_result(context: Context, task: Task) -> tuple[View, View]:
    x = context.layout[task.inputs[0]]
    return x, context.layout.place(task.output, strides.memory_order(x))


def _reduce_in_parts(
    context: Context, kind: ReduceKind, axes: Sequence[int], term: Formula, views: list[View], *, helper: bool
) -> None:
    """The two steps for the sizes at which lines are cut. `views` are as for `lines.reduce`."""
    x, result, *operands = views
    whole = Lines.of(x, axes)
    parts = whole.best_parts(context.profile.cores)
    if (when := sizes.call(_several, parts)) == 0:
        return
    order = (0, *(axis + 1 for axis in strides.memory_order(result)))
    partial = temporary(TensorType(result.dtype, (parts, *result.shape)), order)
    first = Lines.of(x, axes, partial._replace(shape=result.shape, strides=partial.strides[1:]), *operands)
    kernel = lines.reduce("sum" if kind == "mean" else kind, first, term, 1, parts, partial.strides[0])
    context.step(f"reduce {kind} in parts", kernel, when=when, touches=[x, partial] if helper else None)
    second = Lines.of(partial, [0], result._replace(shape=(1, *result.shape), strides=(0, *result.strides)))
    kernel = lines.reduce(kind, second, identity(result.dtype), whole.length)
    context.step("combine parts", kernel, when=when, touches=[partial, result])


def _is_uncut(context: Context, whole: Lines) -> Dim:
    return 1 - sizes.call(_several, whole.best_parts(context.profile.cores))


def lower_reduce(context: Context, task: Task, op: Reduce) -> None:
    x, result = _source_and_result(context, task)
    whole, term = Lines.of(x, op.axes, result), identity(x.dtype)
    kernel = lines.reduce(op.kind, whole, term, whole.length)
    context.step(f"reduce {op.kind}", kernel, when=_is_uncut(context, whole))
    _reduce_in_parts(context, op.kind, op.axes, term, [x, result], helper=False)


def lower_arg_reduce(context: Context, task: Task, op: ArgReduce) -> None:
    x, result = _source_and_result(context, task)
    context.step(f"arg {op.kind}", lines.arg_reduce(op.kind, Lines.of(x, [op.axis], result), last=op.last))


def lower_softmax(context: Context, task: Task, op: Softmax) -> None:
    x, result = _source_and_result(context, task)
    context.step("softmax", lines.softmax(Lines.of(x, [op.axis], result), log=op.log))


def lower_normalize(context: Context, task: Task, op: Normalize) -> None:
    x, result = _source_and_result(context, task)
    operands = [context.layout[value] for value in task.operands]
    whole = Lines.of(x, op.axes, result, *operands)
    # Only the lines of an image, as in instance and group normalisation, are few and long.
    uncut = _is_uncut(context, whole) if len(op.axes) > 1 else 1
    context.step(
        "normalize", lines.normalize(whole, op.epsilon, task.epilogue, centered=op.centered), when=uncut
    )
    if uncut == 1:
        return
    reduced = TensorType(FLOAT32, tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape)))
    mean, variance = temporary(reduced), temporary(reduced)
    if op.centered:
        _reduce_in_parts(context, "mean", op.axes, identity(FLOAT32), [x, mean], helper=True)
    else:
        mean = number(0, reduced.rank)
    _reduce_in_parts(context, "mean", op.axes, _SQUARED_DEVIATION, [x, variance, mean], helper=True)

    def finish(x: Term, mean: Term, variance: Term, epsilon: Term, *others: Term) -> Term:
        return task.epilogue.inline((x - mean) / scalar("sqrt", variance + epsilon), *others)

    inputs = [x, mean, variance, number(op.epsilon, reduced.rank), *operands]
    kernel = context.pointwise("normalize", Formula.trace(finish, [FLOAT32] * len(inputs)), result, inputs)
    context.step("normalize", kernel, when=1 - uncut)
