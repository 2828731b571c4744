"""Recurrent cells."""

from __future__ import annotations

import dataclasses
import functools

from tallow.ir import sizes
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, INT64, TensorType
from tallow.ops.recurrent import GATES, PARAMETER_ROWS, QuantizedRecurrence, Recurrence
from tallow.support import system
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.dots import steps_per_word
from tallow.targets.cpu.kernels.integer_recurrent import IntegerRecur, state_bytes
from tallow.targets.cpu.kernels.recurrent import KEPT_LINES, Recur, phases_of
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import with_dense_rows
from tallow.targets.cpu.lowering.integer_products import integer_block, integer_panels
from tallow.targets.cpu.lowering.jumps import begin_loop, end_loop
from tallow.targets.cpu.lowering.matmul import best_block
from tallow.targets.cpu.lowering.panels import panels
from tallow.targets.cpu.lowering.quantized import dot_for
from tallow.targets.cpu.lowering.splits import MAX_JOB, ceil_div, decide, job_count
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary

MIN_SHARED_STEPS = 4  # Over fewer, the first and last passes cost more than threads save.


def _split(
    time: int, batch: int, directions: int, hidden: int, kernel: Recur, lanes: int, threads: int
) -> tuple[int, ...]:
    """Jobs, whether they are stepwise, the parts of the hidden units, and the sequences in a tile."""
    if not batch * hidden:
        return 0, 0, 1, 1
    weights, count = GATES[kernel.op.cell] * hidden * hidden, ceil_div(hidden, kernel.vectors * lanes)
    tiles = ceil_div(batch, kernel.rows)
    weights //= steps_per_word(kernel.dot) if isinstance(kernel, IntegerRecur) else 1  # In words.
    cycles = (weights + 20 * GATES[kernel.op.cell] * hidden) // lanes * 3 + 1  # Of a tile's time step.
    # Weights that outgrow L2 are better divided among the threads than read by each, and by each tile.
    is_heavy = 4 * weights > system.cache_sizes().l2 * 3 // 4 and (tiles > 1 or directions < threads)
    # One job a thread, which then meets the same weights in every time step.
    work = directions * tiles * cycles
    sharing = min(job_count(work, threads), max(threads, work // MAX_JOB), directions * count * tiles)
    if (
        is_heavy
        or (sharing > directions * batch and time >= MIN_SHARED_STEPS)
        or time * cycles > 10 * MAX_JOB
    ):
        return sharing, 1, count, ceil_div(batch, tiles)
    tile = min(
        ceil_div(batch, ceil_div(threads, directions)), kernel.rows
    )  # Fewer, where threads would idle.
    units = directions * ceil_div(batch, tile)
    return min(units, job_count(units * time * cycles, threads)), 0, 1, tile


def lower_recurrence(context: Context, task: Task, op: Recurrence) -> None:
    require_dtype(task.output.dtype)
    gates, weights, extras, *rest = (context.layout[value] for value in task.inputs)
    (time, batch, directions, _), hidden, lanes = gates.shape, weights.shape[1], context.isa.lanes
    forward, count = dataclasses.replace(op, reverse=False), sizes.static(extras.shape[1:2])[0]
    if isinstance(op, QuantizedRecurrence):
        dot = dot_for(context.isa, task.inputs[1])
        kernel: Recur = IntegerRecur(
            forward, count - PARAMETER_ROWS, *integer_block(context.isa, dot, hidden), dot
        )
    else:
        kernel = Recur(forward, count, *best_block(context.isa.blocks, hidden, lanes))
    rows, vectors = kernel.rows, kernel.vectors
    dense_rows, width = functools.partial(with_dense_rows, context), vectors * lanes
    result, *last = (
        context.layout.place(value, range(value.rank), lambda home: strides.is_unit(home, -1))
        for value in task.node.outputs
    )
    jobs, stepwise, parts, tile = decide(
        _split, 4, time, batch, directions, hidden, kernel, lanes, context.threads
    )
    way, down, across = weights.strides
    by_gate = strides.with_axes(
        weights, (directions, GATES[op.cell], hidden, hidden), (way, across * hidden, down, across)
    )
    line = sizes.round_up(sizes.round_up(hidden, width), LINE) + LINE  # Not a power of two.
    counter = temporary(TensorType(INT64, ()))
    arguments = {
        "time": time,
        "batch": batch,
        "hidden": hidden,
        "stepwise": stepwise,
        "tile": tile,
        "reverse": int(op.reverse),
        "counter": counter,
        "gates": strided(dense_rows(gates).permuted((2, 1, 0))),
        "result": strided(result.permuted((2, 1, 0))),
        "kept": strided(temporary(TensorType(FLOAT32, (directions, batch, KEPT_LINES, line))), 3),
        "extras": strided(dense_rows(extras), 2),
        "first": [strided(dense_rows(view), 2) for view in rest[: op.states]],
        "last": [strided(view, 2) for view in last],
        "lengths": strided(rest[-1]) if op.ragged else None,
        "grid": {"jobs": jobs, "sizes": [directions, parts, sizes.ceil_div(batch, tile)]},
    }
    passes, scratch = time * phases_of(op) + 2, 4 * rows * GATES[op.cell] * width
    algorithm = op.cell.partition("_")[0]
    states: Dim = 0  # Bytes of scratch.
    if isinstance(kernel, IntegerRecur):
        arguments["panels"] = integer_panels(context, by_gate, kernel.dot, vectors)
        algorithm, states = f"integer {algorithm} ({kernel.dot})", state_bytes(rows, hidden)
    else:
        arguments["panels"] = panels(context, by_gate, 1, width)
    loop = begin_loop(context, counter, passes, chosen=stepwise)
    if step := context.step(algorithm, kernel, arguments, jobs, scratch=scratch + states):
        runs = stepwise * (passes - 1) + 1  # Reports multiply by these.
        step.work.flops, step.work.traffic = step.work.flops // runs, step.work.traffic // runs
    end_loop(context, loop)
