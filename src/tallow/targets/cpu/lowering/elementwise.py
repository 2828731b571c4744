"""Pointwise ops, and the copies that other rules need."""

from __future__ import annotations

import numpy as np

from tallow.ir import sizes
from tallow.ir.formula import Formula, identity
from tallow.ir.memory import View
from tallow.ops.pointwise import Pointwise
from tallow.passes import strides
from tallow.targets.cpu.codegen.formulas import can_render
from tallow.targets.cpu.kernels.elementwise import Access, Map, TransposingCopy
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, strided
from tallow.targets.cpu.lowering.splits import ceil_div, decide, job_count, round_up
from tallow.targets.cpu.steps import Argument
from tallow.targets.shared.lowering import copy as copy
from tallow.targets.shared.lowering import dense as dense
from tallow.targets.shared.lowering import rearranged as rearranged

SHORT_AXIS = 4  # Vectors along a shorter axis would be mostly empty.
TRANSPOSE_BLOCK = 32, 256


def is_plain_data(dtype: np.dtype) -> bool:
    return not dtype.hasobject and dtype.kind not in "US" and dtype.itemsize in (1, 2, 4, 8)


def lower_pointwise(context: Context, task: Task, op: Pointwise) -> None:
    if not can_render(op.formula, context.isa):
        raise NoKernel(f"there is no kernel for arithmetic on {', '.join(map(str, op.formula.inputs))}")
    inputs = [context.layout[value] for value in task.inputs]
    order = strides.leading_order(inputs)
    inner = [axis for axis in order if task.output.shape[axis] != 1][-1:]
    result = context.layout.place(task.output, order, lambda home: all(home.strides[a] == 1 for a in inner))
    # A transposing copy and a dense loop are quicker than one loop that gathers.
    inputs = [rearranged(context, x, order) if _is_crosswise(x, inner) else x for x in inputs]
    _map(context, op.formula, [result, *(strides.broadcast(x, result.shape) for x in inputs)], helper=False)


def _is_crosswise(view: View, inner: list[int]) -> bool:
    return (
        view.dtype.itemsize == 4 and 1 in view.strides and any(view.strides[a] not in (0, 1) for a in inner)
    )


def add_copy(context: Context, source: View, result: View) -> None:
    if not is_plain_data(source.dtype):
        reason = f"there is no kernel for {source.dtype}"
        context.host_step(Pointwise(identity(source.dtype)), [source], [result], reason, helper=True)
    else:
        _map(context, identity(np.dtype(f"u{source.dtype.itemsize}")), [result, source], helper=True)


def _map(context: Context, formula: Formula, views: list[View], *, helper: bool) -> None:
    """`views` are the result and then the inputs, all of one shape."""
    groups = strides.joint_groups(views, strides.memory_order(views[0]))
    groups = [[] for _ in range(2 - len(groups))] + groups
    merged = strides.regrouped(views, groups)
    assert merged is not None
    shape, order = merged[0].shape, list(range(len(groups)))
    is_short = [isinstance(size, int) and size < SHORT_AXIS for size in shape]
    source_axis = merged[1].strides.index(1) if 1 in merged[1].strides else order[-1]
    transposes = (
        helper and views[0].dtype.itemsize == 4 and merged[0].strides[-1] == 1 and source_axis != order[-1]
    )
    if transposes and not (is_short[-1] and is_short[source_axis]):
        order.insert(-1, order.pop(source_axis))
    else:
        transposes = False
        if is_short[-1] and False in is_short:
            order.append(order.pop(max(axis for axis in order if not is_short[axis])))
    merged = [view.permuted(order) for view in merged]

    *outer, rows, columns = merged[0].shape
    cost = formula.cost + 3 * len(views)
    most = TRANSPOSE_BLOCK if transposes else (0, 0)
    split = decide(
        _split, 5, sizes.product(outer), rows, columns, cost, *most, context.isa.lanes, context.threads
    )
    jobs, block_rows, block_columns, *blocks = split
    arguments: list[Argument] = [rows, columns, block_rows, block_columns]
    arguments += [argument for view in merged for argument in strided(view)]
    arguments += [jobs, *outer, *blocks]
    touches = views if helper else None
    if transposes:
        context.step(
            "transposing copy", TransposingCopy(len(outer)), arguments, jobs, scratch=1024, touches=touches
        )
    else:
        kernel = Map(formula, tuple(map(_access, merged)), len(outer))
        context.step("copy" if helper else "pointwise", kernel, arguments, jobs, touches=touches)


def _access(view: View) -> Access:
    return "dense" if strides.is_unit(view, -1) else "same" if view.strides[-1] == 0 else "strided"


def _split(
    outer: int,
    rows: int,
    columns: int,
    cost: int,
    block_rows: int,
    block_columns: int,
    lanes: int,
    threads: int,
) -> tuple[int, ...]:
    """Jobs, a block's rows and columns (chosen here if they are 0), and the blocks along each."""
    if not outer * rows * columns:
        return 0, 1, 1, 0, 0
    jobs = job_count(outer * rows * ceil_div(columns, lanes) * cost, threads)
    if not block_rows:
        elements = ceil_div(outer * rows * columns, 4 * jobs if jobs > 1 else 1)
        block_rows, block_columns = max(elements // columns, 1), round_up(elements, 64)
    down, across = ceil_div(rows, block_rows), ceil_div(columns, block_columns)
    return min(jobs, outer * down * across), block_rows, block_columns, down, across
