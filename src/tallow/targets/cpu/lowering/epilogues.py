"""Fits a task's result and its epilogue's operands to the axes that a kernel works in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tallow.ir.formula import Formula
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.targets.cpu.kernels.operands import Epilogue, Mode
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.lowering import rearranged

# From a tensor's own axes to a kernel's, or None if its strides don't allow that.
Arrange = Callable[[View], View | None]


class Destination(NamedTuple):
    epilogue: Epilogue
    arguments: Arguments  # Those of an `Output`.


def fits(arrange: Arrange, view: View) -> bool:
    arranged = arrange(view)
    return arranged is not None and strides.is_unit(arranged, -1)


def arranged_input(context: Context, view: View, order: Sequence[int], arrange: Arrange) -> View:
    """`view` in the kernel's axes and dense along the last, by way of a copy in `order` if need be."""
    result = arrange(view if fits(arrange, view) else rearranged(context, view, order))
    assert result is not None
    return result


def with_dense_rows(context: Context, view: View) -> View:
    return arranged_input(context, view, range(len(view.shape)), lambda same: same)


def dense_result(context: Context, value: Value, order: Sequence[int]) -> View:
    return context.layout.place(value, order, lambda view: strides.is_dense(view, order))


def destination(context: Context, task: Task, order: Sequence[int], arrange: Arrange) -> Destination:
    """Places the task's result. `arrange` must accept a tensor that is dense in `order`."""
    result = context.layout.place(task.output, order, lambda view: fits(arrange, view))
    operands = [context.layout[value] for value in task.operands]
    return destination_of(context, result, task.epilogue, operands, order, arrange)


def destination_of(
    context: Context,
    result: View,
    formula: Formula,
    operands: list[View],
    order: Sequence[int],
    arrange: Arrange,
) -> Destination:
    views, modes = [arranged_input(context, result, order, arrange)], []
    assert views[0].buffer is result.buffer
    for operand in operands:
        view = arrange(whole := strides.broadcast(operand, result.shape))
        if view is None or view.strides[-1] not in (0, 1):
            view = arranged_input(context, whole, order, arrange)
        views.append(view)
        modes.append(_mode(view))
    arguments = {"result": strided(views[0], -1), "operands": [strided(view, -1) for view in views[1:]]}
    return Destination(Epilogue(formula, tuple(modes)), arguments)


def _mode(view: View) -> Mode:
    by_row = any(stride != 0 for stride in view.strides[:-1])
    if view.strides[-1] == 0:
        return "row" if by_row else "scalar"
    return "full" if by_row else "column"
