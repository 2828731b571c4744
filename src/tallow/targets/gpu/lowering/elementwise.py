"""Pointwise ops and lookups."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallow.ir.memory import View
from tallow.ir.sizes import Shape, product, static
from tallow.ir.types import replaced
from tallow.ops.linear import Resample
from tallow.ops.movement import Gather
from tallow.ops.pointwise import Pointwise
from tallow.targets.gpu.codegen.tensors import in_memory_order, with_unit_axis
from tallow.targets.gpu.codegen.types import STORED
from tallow.targets.gpu.kernels import lookup
from tallow.targets.gpu.lowering.context import Context
from tallow.targets.shared import strides
from tallow.targets.shared.lowering import Task, dense


def lower_pointwise(context: Context, task: Task, op: Pointwise) -> None:
    inputs = [context.layout[value] for value in task.inputs]
    result = context.layout.place(task.output, strides.leading_order(inputs))
    context.step("pointwise", context.pointwise("pointwise", op.formula, result, inputs))


def _over_result(
    context: Context, task: Task, x: View, axis: int, guides: Sequence[tuple[View, Shape]]
) -> list[View]:
    """The result, the table `x` and the guides as `kernels.lookup` takes them.

    Each guide comes with its strides along the result's axes that stand for `axis`.
    """
    rank = task.output.rank
    result = context.layout.place(
        task.output, strides.memory_order(x) if rank == len(x.shape) else range(rank)
    )
    before, after = x.strides[:axis], x.strides[axis + 1 :]
    views = [result, strides.with_axes(x, result.shape, (*before, *(0,) * len(guides[0][1]), *after))]
    for guide, steps in guides:
        views.append(
            strides.with_axes(guide, result.shape, (*(0,) * len(before), *steps, *(0,) * len(after)))
        )
    views = in_memory_order(views)
    return views if all(view.strides[-1] == 0 for view in views[2:]) else list(map(with_unit_axis, views))


def lower_gather(context: Context, task: Task, op: Gather) -> None:
    x, indices = (context.layout[value] for value in task.inputs)
    size, pieces = x.shape[op.axis], [(0, x)]
    if context.is_oversized(x):
        (row_bytes,) = static([product(replaced(x.shape, op.axis, 1)) * STORED[x.dtype].itemsize])
        pieces = [
            (first, context.packed(piece, piece.shape, np.ascontiguousarray))
            for first, piece in context.in_pieces(x, op.axis, row_bytes)
        ]
    for first, piece in pieces:
        result, table, wanted = _over_result(context, task, piece, op.axis, [(indices, indices.strides)])
        stride, rows = piece.strides[op.axis], (first, piece.shape[op.axis])
        kernel = lookup.gather(result, table, wanted, size, stride, rows, context.faults)
        context.step("gather", kernel, touches=[indices, result, result])


def lower_resample(context: Context, task: Task, op: Resample) -> None:
    x = context.layout[task.inputs[0]]
    guides = [dense(context, context.layout[value], (0, 1)) for value in task.inputs[1:]]
    result, table, positions, weights = _over_result(
        context, task, x, op.axis, [(g, g.strides[:1]) for g in guides]
    )
    size, stride, taps = x.shape[op.axis], x.strides[op.axis], guides[0].shape[1]
    context.step("interpolate", lookup.resample(result, table, positions, weights, size, stride, taps))
