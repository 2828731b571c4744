"""Pointwise ops, and the copies that other rules need."""

from __future__ import annotations

import numpy as np

from tallow.ir import sizes
from tallow.ir.formula import Formula, identity
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ops.pointwise import Pointwise
from tallow.ops.quantized import rounding_at
from tallow.targets.cpu.codegen.formulas import can_render
from tallow.targets.cpu.codegen.saturating_packs import PACKING_ISAS
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Kernel
from tallow.targets.cpu.kernels.elementwise import Access, Map, MultiRowMap, TransposingCopy
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, strided
from tallow.targets.cpu.lowering.splits import ceil_div, decide, job_count, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.lowering import rearranged

MAX_WOVEN_COST = 100  # The formula is written out for each row.
MAX_PACKED_COST = 50  # And for each of four vectors that are rounded to bytes together.
MAX_PICKED_STRIDE = 5
TRANSPOSE_BLOCK = 128, 128


def is_plain_data(dtype: np.dtype) -> bool:
    return not dtype.hasobject and dtype.kind not in "US" and dtype.itemsize in (1, 2, 4, 8)


def lower_pointwise(context: Context, task: Task, op: Pointwise) -> None:
    if not can_render(op.formula, context.isa):
        raise NoKernel(f"there is no kernel for arithmetic on {', '.join(map(str, op.formula.inputs))}")
    inputs = [context.layout[value] for value in task.inputs]
    order = strides.leading_order(inputs)
    inner = [axis for axis in order if task.output.shape[axis] != 1][-1:]
    if inner and strides.is_short(task.output.shape[inner[0]]):
        inner = []  # Vectors will run along another axis, so one layout is as good as another.
    result = context.layout.place(task.output, order, lambda view: all(view.strides[a] == 1 for a in inner))
    # A transposing copy and a dense loop are quicker than one loop that gathers.
    inputs = [rearranged(context, x, order) if _is_crosswise(x, inner) else x for x in inputs]
    add_map(context, op.formula, [result, *(strides.broadcast(x, result.shape) for x in inputs)], "pointwise")


def _is_crosswise(view: View, inner: list[int]) -> bool:
    if 1 not in view.strides or strides.is_short(view.shape[view.strides.index(1)]):
        return False
    return any(view.strides[axis] not in (0, 1) for axis in inner)


def add_copy(context: Context, source: View, result: View) -> None:
    if not is_plain_data(source.dtype):
        reason = f"there is no kernel for {source.dtype}"
        context.host_step(Pointwise(identity(source.dtype)), [source], [result], reason, helper=True)
    else:
        add_map(
            context, identity(np.dtype(f"u{source.dtype.itemsize}")), [result, source], "copy", helper=True
        )


def add_map(
    context: Context, formula: Formula, views: list[View], name: str, *, helper: bool = False
) -> None:
    """`views` are the result and then the inputs, all of one shape."""
    groups = strides.joint_groups(views, strides.memory_order(views[0]))
    groups = [[] for _ in range(2 - len(groups))] + groups
    merged = strides.regrouped(views, groups)
    assert merged is not None
    merged, woven, within = _with_woven_columns(merged) if name == "copy" else (merged, 1, 0)
    order, method = _arrange(formula, merged, is_copy=name == "copy")
    assert woven == 1 or method == "transpose"
    merged = [view.permuted(order) for view in merged]
    *outer, rows, columns = merged[0].shape
    cost, access = formula.cost + 3 * len(views), tuple(access_of(view, context.isa.lanes) for view in merged)
    kernel: Kernel = _map_kernel(formula, access, len(outer), context.isa)
    if method == "transpose":
        name, kernel = "transposing copy", TransposingCopy(len(outer), formula.dtype.itemsize, woven)
    elif method == "weave":
        assert isinstance(rows, int)
        access = tuple(
            "woven" if view.strides[-2:] == (1, rows) else access_of(view, context.isa.lanes)
            for view in merged
        )
        shared = False, *(view.strides[-2] == 0 for view in merged[1:])
        kernel, cost, rows = MultiRowMap(formula, access, len(outer), rows, shared), cost * rows, 1
    shape = sizes.product(outer), rows, columns
    jobs, block_rows, block_columns, *blocks = decide(
        _split, 5, *shape, cost, method == "transpose", context.isa.lanes, context.threads
    )
    arguments: Arguments = {
        "rows": rows,
        "columns": columns,
        "block_rows": block_rows,
        "block_columns": block_columns,
        "tensors": list(map(strided, merged)),
        "grid": {"jobs": jobs, "sizes": [*outer, *blocks]},
    }
    arguments |= {"within": within} if method == "transpose" else {}
    context.step(name, kernel, arguments, jobs, touches=views if helper else None)


def _map_kernel(formula: Formula, access: tuple[Access, ...], outer: int, isa: Isa) -> Map:
    """Bytes and 16-bit integers fill a register only with more lanes than floats have."""
    if not set(access) <= {"dense", "same"}:
        return Map(formula, access, outer)
    dtypes = {*formula.inputs, *(step.dtype for step in formula.instructions)}
    if all(dtype.kind in "iub" for dtype in dtypes):
        return Map(formula, access, outer, max(4 // max(dtype.itemsize for dtype in dtypes), 1))
    if isa.name in PACKING_ISAS and formula.cost <= MAX_PACKED_COST:
        x, zero = rounding_at(formula, formula.result) or (0, len(access))
        if access[1 + zero : 2 + zero] == ("same",):
            return Map(formula, access, outer, 4, (x, zero))
    return Map(formula, access, outer)


def _with_woven_columns(views: list[View]) -> tuple[list[View], int, Dim]:
    """Joins a last axis of 2 or 4 to the one before, if that makes a copy a transposition: a pixel shuffle.

    With the views come that axis's size and its stride in the source.
    """
    result, source = views
    *outer, groups, woven = result.shape
    has_rows = 1 in source.strides[:-2] and not strides.is_short(outer[source.strides.index(1)])
    is_dense = result.strides[-2:] == (woven, 1) and not strides.is_short(groups)
    if not (woven in (2, 4) and has_rows and is_dense and source.strides[-2] not in (0, 1, woven)):
        return views, 1, 0
    shape = (*outer, groups * woven)
    result = strides.with_axes(result, shape, (*result.strides[:-2], 1))
    assert isinstance(woven, int)
    return [result, strides.with_axes(source, shape, source.strides[:-1])], woven, source.strides[-1]


def _arrange(formula: Formula, views: list[View], *, is_copy: bool) -> tuple[list[int], str]:
    """The order of the axes, which ends with the kernel's rows and columns, and the kernel's method."""
    result = views[0]
    axes = list(range(len(result.shape)))
    long = [axis for axis in axes if not strides.is_short(result.shape[axis])]

    def ending(*last: int) -> list[int]:
        return [*(axis for axis in axes if axis not in last), *last]

    for view in views if formula.cost <= MAX_WOVEN_COST else ():
        unit = view.strides.index(1) if 1 in view.strides else None
        if unit is None or unit in long:
            continue
        for axis in long:
            if view.strides[axis] == view.shape[unit] and (view is result or result.strides[axis] == 1):
                return ending(unit, axis), "weave"
    if is_copy and result.strides[-1] == 1 and axes[-1] in long and views[1].strides[-1] != 0:
        for axis in long[:-1]:
            if views[1].strides[axis] == 1:
                return ending(axis, axes[-1]), "transpose"
    return ending(*long[-1:]), "map"


def access_of(view: View, lanes: int) -> Access:
    if isinstance(step := view.strides[-1], int) and 2 <= step <= min(MAX_PICKED_STRIDE, lanes // 2):
        return step
    return "dense" if strides.is_unit(view, -1) else "same" if view.strides[-1] == 0 else "strided"


def _split(
    outer: int,
    rows: int,
    columns: int,
    cost: int,
    transposes: bool,
    lanes: int,
    threads: int,
) -> tuple[int, ...]:
    """Jobs, a block's rows and columns, and the blocks along each."""
    if not outer * rows * columns:
        return 0, 1, 1, 0, 0
    jobs = job_count(outer * rows * ceil_div(columns, lanes) * cost, threads)
    if transposes:
        high, wide = TRANSPOSE_BLOCK
        block_rows, block_columns = high * max(wide // columns, 1), wide * max(high // rows, 1)
    else:
        elements = ceil_div(outer * rows * columns, 4 * jobs if jobs > 1 else 1)
        block_rows, block_columns = max(elements // columns, 1), round_up(elements, 64)
    down, across = ceil_div(rows, block_rows), ceil_div(columns, block_columns)
    return min(jobs, outer * down * across), block_rows, block_columns, down, across
