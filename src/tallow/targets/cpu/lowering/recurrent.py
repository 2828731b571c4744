"""Recurrent cells."""

from __future__ import annotations

import dataclasses
import functools

from tallow.ir import sizes
from tallow.ops.recurrent import Recurrence
from tallow.targets.cpu.kernels.recurrent import Recur
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import with_dense_rows
from tallow.targets.cpu.lowering.matmul import best_block, panels
from tallow.targets.cpu.lowering.splits import ceil_div, grid
from tallow.targets.shared import strides


def _tile_rows(batch: int, directions: int, most: int, threads: int) -> int:
    """Fewer than a register block holds, where threads would otherwise be idle."""
    return max(min(ceil_div(batch, ceil_div(threads, directions)), most), 1)


def lower_recurrence(context: Context, task: Task, op: Recurrence) -> None:
    require_dtype(task.output.dtype)
    gates, weights, extras, *rest = (context.layout[value] for value in task.inputs)
    (time, batch, directions, columns), hidden, lanes = gates.shape, weights.shape[1], context.isa.lanes
    rows, vectors = best_block(context.isa.blocks, columns, lanes)

    dense_rows = functools.partial(with_dense_rows, context)

    result, *last = (
        context.layout.place(value, range(value.rank), lambda view: strides.is_unit(view, -1))
        for value in task.node.outputs
    )
    line = 3 * sizes.round_up(hidden, 16) + sizes.round_up(columns, 16) + sizes.round_up(vectors * lanes, 16)
    tile = sizes.call(_tile_rows, batch, directions, rows, context.threads)
    parts = [(0, 2 * hidden), (2 * hidden, hidden)] if op.cell == "gru" else [(0, columns)]
    arguments = {
        "time": time,
        "batch": batch,
        "hidden": hidden,
        "line": line,
        "tile": tile,
        "reverse": int(op.reverse),
        "gates": strided(dense_rows(gates).permuted((2, 1, 0))),
        "result": strided(result.permuted((2, 1, 0))),
        "extras": strided(dense_rows(extras), 2),
        "first": [strided(dense_rows(view), 2) for view in rest[: op.states]],
        "last": [strided(view, 2) for view in last],
        "panels": [
            panels(context, strides.narrowed(weights, 2, *part), 1, vectors * lanes) for part in parts
        ],
        "lengths": strided(rest[-1]) if op.ragged else None,
    }
    cycles = time * columns * (hidden + 20) // lanes * 3 + 1
    jobs, units = grid([directions, sizes.ceil_div(batch, tile)], cycles, context.threads)
    kernel = Recur(dataclasses.replace(op, reverse=False), sizes.static(extras.shape[1:2])[0], rows, vectors)
    context.step(
        op.cell.partition("_")[0], kernel, arguments | {"grid": units}, jobs, scratch=4 * rows * line
    )
