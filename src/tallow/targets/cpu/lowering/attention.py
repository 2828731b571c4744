"""Attention. Both kernels are planned, and the number of queries divides the work between them."""

from __future__ import annotations

import math

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.types import replaced
from tallow.ops.attention import Attention
from tallow.targets.cpu.codegen.formulas import can_render
from tallow.targets.cpu.kernels.attention import AttendBlocks, AttendRows
from tallow.targets.cpu.kernels.operands import Epilogue, Mode
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import with_dense_rows
from tallow.targets.cpu.lowering.splits import ceil_div, grid, job_count, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides

MAX_GROUP = 384  # Queries that take a chunk of keys in turn. What they keep meanwhile stays in L2.


def _operand(context: Context, view: View, keys: sizes.Dim) -> tuple[View, Mode]:
    if view.strides[-2:] == (0, 0):
        return view, "scalar"
    view = with_dense_rows(context, strides.broadcast(view, replaced(view.shape, len(view.shape) - 1, keys)))
    return view, "column" if view.strides[-2] == 0 else "full"


def _in_blocks(queries: int, lanes: int) -> int:
    """A few queries go by rows. So does one past whole vectors, as a class token or a 7x7 window leaves."""
    if 2 * queries <= lanes:
        return 0
    return queries - queries % lanes if queries % lanes <= lanes // 8 else queries


def _groups(batch: int, blocks: int, most: int, block_cycles: int, threads: int) -> int:
    """The groups into which each head's blocks are divided."""
    jobs = job_count(batch * blocks * block_cycles, threads)
    groups = max(ceil_div(blocks, most), ceil_div(jobs, max(batch, 1)))
    return min(
        blocks, round_up(groups, jobs // math.gcd(jobs, batch)) if batch * groups < 4 * jobs else groups
    )


def lower_attention(context: Context, task: Task, op: Attention) -> None:
    require_dtype(task.output.dtype)
    if not can_render(op.scores, context.isa):
        raise NoKernel("its scores pass through a dtype that has no kernel")
    shape, rank, lanes = task.output.shape, task.output.rank, context.isa.lanes
    q, k, v = (with_dense_rows(context, context.layout[value]) for value in task.inputs[:3])
    (queries, width), keys, depth = shape[-2:], k.shape[-2], q.shape[-1]
    operands = [_operand(context, context.layout[value], keys) for value in task.inputs[3:]]
    # Laid out like q, the heads can be joined again without a copy.
    order = [*(axis for axis in strides.memory_order(q) if axis != rank - 1), rank - 1]
    result = context.layout.place(task.output, order, lambda view: strides.is_unit(view, -1))
    batch = [axis for axis in range(rank - 2) if shape[axis] != 1]

    def by_row(view: View) -> Arguments:
        return strided(view.permuted([*batch, rank - 2]))

    in_blocks = sizes.call(_in_blocks, queries, lanes)
    arguments: Arguments = {"in_blocks": in_blocks, "keys": keys, "depth": depth, "width": width}
    arguments["diagonal"] = 0 if op.diagonal is None else op.diagonal
    arguments |= {"q": by_row(q), "k": by_row(k), "v": by_row(v), "result": by_row(result)}
    arguments["operands"] = [by_row(view) for view, _ in operands]
    scores = Epilogue(op.scores, tuple(mode for _, mode in operands))
    spec = len(batch), scores, op.diagonal is not None, op.zero_rows
    outer = [shape[axis] for axis in batch]

    vectors = 3 if context.isa.name == "avx512" else 2
    side, block_rows = vectors * lanes, next(rows for rows, n in context.isa.blocks if n == vectors)
    kernel = AttendBlocks(*spec, Summation.of(depth), block_rows, vectors)
    cycles = (keys + 8) * (depth + width + 20) * vectors
    blocks, most = sizes.ceil_div(in_blocks, side), MAX_GROUP // side
    groups = sizes.call(_groups, sizes.product(outer), blocks, most, cycles, context.threads)
    each = sizes.ceil_div(blocks, groups)
    jobs, units = grid([*outer, groups], each * cycles, context.threads)
    scratch = 4 * kernel.scratch_floats(depth, width, lanes, each)
    main = context.step("attention by blocks", kernel, arguments | {"grid": units}, jobs, scratch=scratch)

    cycles = keys * ((depth + width) // lanes + 4) + 100
    jobs, units = grid([*outer, queries - in_blocks], cycles, context.threads)
    by_rows = AttendRows(*spec, Summation.of(sizes.ceil_div(depth, lanes)))
    scratch = 4 * (keys + lanes)
    rest = context.step("attention by rows", by_rows, arguments | {"grid": units}, jobs, scratch=scratch)

    for step, count in ((rest, queries - in_blocks), (main, in_blocks)):
        if step:
            step.work.flops = sizes.floor_div(step.work.flops, queries) * count
