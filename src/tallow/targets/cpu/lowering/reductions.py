"""Reductions, softmax and normalisation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ir.types import BOOL, FLOAT32, FLOAT64, TensorType
from tallow.ops.builder import constant
from tallow.ops.quantized import UINT8, IntegerMean
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.targets.cpu.kernels.reductions import (
    ArgReduceLines,
    AverageBytes,
    Direction,
    LineKernel,
    NormalizeLines,
    NormalizeRows,
    ReduceLines,
    SoftmaxLines,
)
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import destination, fits
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view, temporary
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

    @property
    def direction(self) -> Direction:
        return "across" if self.across else "along"

    def add_steps(
        self,
        context: Context,
        name: str,
        kernel: LineKernel,
        result: Arguments,
        cost: int,
        touches: list[View] | None = None,
    ) -> None:
        """The step for `kernel` or, at sizes where lines are many and short, one that turns them."""
        (jobs, arguments), lanes, turns = self.work(context, cost), context.isa.lanes, 0
        # Turning costs by the element, and spares what a line costs beside its elements.
        longest = (6 if isinstance(kernel, ReduceLines) else 8) * lanes // max(kernel.dtype.itemsize, 4)
        length = self.source.shape[-1]
        if self.outer and not self.across and not (isinstance(length, int) and length > longest):
            *outer, count, _ = self.source.shape
            turns = sizes.call(_turns, count, length, lanes, longest)
            cycles = length * (cost + 6) + 20
            groups, units = grid([*outer, 1, sizes.ceil_div(count, lanes)], cycles, context.threads)
            turned = arguments | {"result": result, "columns": count, "grid": units}
            twin, scratch = replace(kernel, direction="turned"), longest * lanes * kernel.dtype.itemsize
            context.step(name, twin, turned, groups * turns, scratch=scratch, touches=touches)
        context.step(name, kernel, arguments | {"result": result}, jobs * (1 - turns), touches=touches)


def _turns(count: int, length: int, lanes: int, longest: int) -> int:
    return int(count >= lanes and 0 < length <= longest)


def _is_stubby(x: View, reduced: list[int], kept: list[int], lanes: int, longest: int) -> bool:
    """Whether there are many lines, too short for a vector. They are better copied to lie side by side."""
    length, count = (sizes.product(x.shape[axis] for axis in axes) for axes in (reduced, kept))
    is_many = not isinstance(count, int) or count >= 4 * lanes
    return isinstance(length, int) and 1 < length <= min(longest, lanes * 3 // 4) and is_many


def _is_narrow(x: View, order: list[int], reduced: list[int], lanes: int) -> bool:
    """Whether so few lines lie side by side that vectors across them would be mostly empty."""
    inside = order[order.index(reduced[-1]) + 1 :] if reduced else []
    columns = sizes.product(x.shape[axis] for axis in inside)
    return isinstance(columns, int) and 1 < columns <= lanes // 4


def _lines(
    context: Context, task: Task, axes: Sequence[int], source: View | None = None, *, can_turn: bool = True
) -> Lines:
    x = source or context.layout[task.inputs[0]]
    operands = [strides.broadcast(context.layout[value], x.shape) for value in task.operands]
    # Axes of size 1 go first, so that they never come between the others.
    order = sorted(strides.memory_order(x), key=lambda axis: x.shape[axis] != 1)
    reduced, kept = [axis for axis in order if axis in axes], [axis for axis in order if axis not in axes]
    line = strides.grouped(x, [reduced])
    adjacent = not reduced or order[order.index(reduced[0]) :][: len(reduced)] == reduced
    across = bool(kept) and order[-1] == kept[-1] and x.strides[order[-1]] == 1
    lanes = context.isa.lanes
    is_narrow = across and _is_narrow(x, order, reduced, lanes)
    can_turn = can_turn and line is not None and strides.is_unit(line, 0)
    if (is_narrow or not across) and _is_stubby(x, reduced, kept, lanes, 3 if can_turn else lanes):
        order, across = reduced + kept, True
        x = rearranged(context, x, order)
    elif (
        line is None
        or is_narrow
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


def _without_inner_axes(context: Context, task: Task, op: Reduce) -> View:
    """Where kept axes lie between reduced ones, the inner ones go first, which spares a rearranged copy."""
    x = context.layout[task.inputs[0]]
    order = [axis for axis in strides.memory_order(x) if x.shape[axis] != 1]
    inner = list(itertools.takewhile(op.axes.__contains__, order[::-1]))
    is_split = inner and any(axis in op.axes for axis in order[: -len(inner)])
    if not is_split or (op.kind == "mean" and x.dtype.kind != "f"):
        return x
    lines = _lines(context, task, inner)
    shape = tuple(1 if axis in inner else size for axis, size in enumerate(x.shape))
    result = temporary(TensorType(x.dtype, shape), lines.order)
    arranged = lines.arrange(result)
    assert arranged is not None
    kernel = ReduceLines(x.dtype, lines.outer, lines.direction, op.kind)
    lines.add_steps(context, f"reduce {op.kind}", kernel, strided(arranged, -1), 3, touches=[x])
    return result


def lower_reduce(context: Context, task: Task, op: Reduce) -> None:
    dtype = task.output.dtype
    require_dtype(dtype, (*NUMBERS, BOOL) if op.kind in ("max", "min") else NUMBERS)
    lines = _lines(context, task, op.axes, _without_inner_axes(context, task, op))
    kernel = ReduceLines(dtype, lines.outer, lines.direction, op.kind)
    lines.add_steps(context, f"reduce {op.kind}", kernel, lines.place(context, task), 3)


def lower_integer_mean(context: Context, task: Task, op: IntegerMean) -> None:
    lines = _lines(context, task, op.axes, can_turn=False)
    result, (jobs, arguments) = lines.place(context, task), lines.work(context, 2)
    kernel = AverageBytes(UINT8, lines.outer, lines.direction, arguments["columns"] % context.isa.lanes != 0)
    context.step("integer mean", kernel, arguments | {"result": result}, jobs)


def lower_arg_reduce(context: Context, task: Task, op: ArgReduce) -> None:
    require_dtype(task.inputs[0].dtype, NUMBERS)
    lines = _lines(context, task, [op.axis])
    kernel = ArgReduceLines(task.inputs[0].dtype, lines.outer, lines.direction, op.kind, op.last)
    lines.add_steps(context, f"arg {op.kind}", kernel, lines.place(context, task), 10)


def lower_softmax(context: Context, task: Task, op: Softmax) -> None:
    require_dtype(task.output.dtype, FLOATS)
    lines = _lines(context, task, [op.axis])
    kernel = SoftmaxLines(task.output.dtype, lines.outer, lines.direction, op.log)
    lines.add_steps(context, "softmax", kernel, lines.place(context, task), 24)


def lower_normalize(context: Context, task: Task, op: Normalize) -> None:
    require_dtype(task.output.dtype)
    lines = _lines(context, task, op.axes, can_turn=False)
    output = destination(context, task, lines.order, lines.arrange)
    cost, length = 12 + task.epilogue.cost, lines.source.shape[-1]
    jobs, arguments = lines.work(context, cost)
    kind = NormalizeLines
    if lines.outer and not lines.across and isinstance(length, int) and length <= NormalizeRows.MAX_LENGTH:
        kind, (*outer, count, _) = NormalizeRows, lines.source.shape
        cycles = kind.TOGETHER * (length // context.isa.lanes + 1) * cost
        jobs, units = grid([*outer, 1, sizes.ceil_div(count, kind.TOGETHER)], cycles, context.threads)
        arguments |= {"columns": count, "grid": units}
    kernel = kind(FLOAT32, lines.outer, lines.direction, op.centered, output.epilogue)
    arguments |= {"output": output.arguments, "epsilon": constant_view(constant(op.epsilon, FLOAT32))}
    context.step("normalize", kernel, arguments, jobs, scratch=8 * NormalizeRows.TOGETHER * context.isa.lanes)
