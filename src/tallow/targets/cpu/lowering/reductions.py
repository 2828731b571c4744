"""Reductions, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ir.types import BOOL, FLOAT32, FLOAT64
from tallow.ops.builder import constant
from tallow.ops.quantized import UINT8, IntegerMean
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.targets.cpu.kernels.reductions import (
    ArgReduceLines,
    AverageBytes,
    NormalizeLines,
    ReduceLines,
    SoftmaxLines,
)
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import destination, fits
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view
from tallow.targets.shared.lowering import rearranged

FLOATS: tuple[np.dtype, ...] = (FLOAT32, FLOAT64)
NUMBERS = (*FLOATS, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)))


class Lines(NamedTuple):
    """An input seen as [*outer, the axis] or, if `across`, as [*outer, the axis, columns]."""

    source: View
    order: tuple[int, ...]  # Of the input's own axes in memory. The result follows it.
    groups: list[list[int]]
    across: bool

    @property
    def outer(self) -> int:
        return len(self.groups) - 1 - self.across

    def arrange(self, view: View) -> View | None:
        return strides.grouped(view, self.groups)

    def place(self, context: Context, task: Task) -> Arguments:
        result = self.arrange(
            context.layout.place(task.output, self.order, lambda view: fits(self.arrange, view))
        )
        assert result is not None
        return strided(result, -1)

    def work(self, context: Context, cost: int) -> tuple[Dim, Arguments]:
        """The jobs, and the arguments that every `LineKernel` takes."""
        shape, lanes = self.source.shape, context.isa.lanes
        length, columns = shape[self.outer], shape[-1] if self.across else 1
        cycles = (length if self.across else length // lanes) * cost + 30
        jobs, units = grid([*shape[: self.outer], sizes.ceil_div(columns, lanes)], cycles, context.threads)
        return jobs, {"source": strided(self.source, -1), "length": length, "columns": columns, "grid": units}


def _lines(context: Context, task: Task, axes: Sequence[int]) -> Lines:
    x = context.layout[task.inputs[0]]
    operands = [strides.broadcast(context.layout[value], x.shape) for value in task.operands]
    # Axes of size 1 go first, so that they never come between the others.
    order = sorted(strides.memory_order(x), key=lambda axis: x.shape[axis] != 1)
    reduced, kept = [axis for axis in order if axis in axes], [axis for axis in order if axis not in axes]
    line = strides.grouped(x, [reduced])
    adjacent = not reduced or order[order.index(reduced[0]) :][: len(reduced)] == reduced
    across = bool(kept) and order[-1] == kept[-1] and x.strides[order[-1]] == 1
    if (
        line is None
        or not adjacent
        or not (across or (strides.is_unit(line, 0) and order[len(kept) :] == reduced))
    ):
        order, across = kept + reduced, False
        x = rearranged(context, x, order)
    inside = order[order.index(reduced[-1]) + 1 :] if reduced and across else kept if across else []
    outside = [axis for axis in kept if axis not in inside]
    groups = [*strides.joint_groups([x, *operands], outside), *strides.joint_groups([x, *operands], inside)]
    groups.insert(len(groups) - across, reduced)
    source = strides.grouped(x, groups)
    assert source is not None
    return Lines(source, tuple(order), groups, across)


def lower_reduce(context: Context, task: Task, op: Reduce) -> None:
    dtype = task.output.dtype
    require_dtype(dtype, (*NUMBERS, BOOL) if op.kind in ("max", "min") else NUMBERS)
    lines = _lines(context, task, op.axes)
    result, (jobs, arguments) = lines.place(context, task), lines.work(context, 3)
    kernel = ReduceLines(dtype, lines.outer, lines.across, op.kind)
    context.step(f"reduce {op.kind}", kernel, arguments | {"result": result}, jobs)


def lower_integer_mean(context: Context, task: Task, op: IntegerMean) -> None:
    lines = _lines(context, task, op.axes)
    result, (jobs, arguments) = lines.place(context, task), lines.work(context, 2)
    kernel = AverageBytes(UINT8, lines.outer, lines.across, arguments["columns"] % context.isa.lanes != 0)
    context.step("integer mean", kernel, arguments | {"result": result}, jobs)


def lower_arg_reduce(context: Context, task: Task, op: ArgReduce) -> None:
    require_dtype(task.inputs[0].dtype, NUMBERS)
    lines = _lines(context, task, [op.axis])
    result, (jobs, arguments) = lines.place(context, task), lines.work(context, 10)
    kernel = ArgReduceLines(task.inputs[0].dtype, lines.outer, lines.across, op.kind, op.last)
    context.step(f"arg {op.kind}", kernel, arguments | {"result": result}, jobs)


def lower_softmax(context: Context, task: Task, op: Softmax) -> None:
    require_dtype(task.output.dtype, FLOATS)
    lines = _lines(context, task, [op.axis])
    result, (jobs, arguments) = lines.place(context, task), lines.work(context, 24)
    kernel = SoftmaxLines(task.output.dtype, lines.outer, lines.across, op.log)
    context.step("softmax", kernel, arguments | {"result": result}, jobs)


def lower_normalize(context: Context, task: Task, op: Normalize) -> None:
    require_dtype(task.output.dtype)
    lines = _lines(context, task, op.axes)
    output = destination(context, task, lines.order, lines.arrange)
    jobs, arguments = lines.work(context, 12 + task.epilogue.cost)
    kernel = NormalizeLines(FLOAT32, lines.outer, lines.across, op.centered, output.epilogue)
    epsilon = constant_view(constant(op.epsilon, FLOAT32))
    context.step("normalize", kernel, arguments | {"output": output.arguments, "epsilon": epsilon}, jobs)
