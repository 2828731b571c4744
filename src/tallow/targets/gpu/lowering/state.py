"""Writes into state, and attention over a KV cache."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.kv_cache import CachedAttention, WriteCache
from tallow.ops.state import WriteRows
from tallow.targets.gpu.kernels import state
from tallow.targets.gpu.lowering.context import Context
from tallow.targets.gpu.profiles import Limits, Profile
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import Task, copy

_GROUPS_FOR_A_CORE = 8  # These are small, and mostly wait for memory.
_MAX_PARTS, _MAX_WIDTH = 64, 1024


def _written(context: Context, task: Task) -> View:
    """The next version of the first input: in place for state, and else a copy."""
    x = task.inputs[0]
    if task.node in context.writes:
        context.layout.overwrite(x, task.output)
    else:
        copy(context, context.layout[x], context.layout.place(task.output, range(x.rank)))
    return context.layout[task.output]


def _unturned(cache: View, turned: bool) -> View:
    return cache.permuted((0, 1, 3, 2)) if turned else cache


def lower_write_rows(context: Context, task: Task, op: WriteRows) -> None:
    order = [op.axis, *(axis for axis in range(task.output.rank) if axis != op.axis)]
    indices, rows = context.layout[task.inputs[1]], context.layout[task.inputs[2]].permuted(order)
    whole = _written(context, task).permuted(order)
    target = strides.with_axes(whole, rows.shape, (0, *whole.strides[1:]))
    kernel = state.write_rows(target, rows, indices, whole.shape[0], whole.strides[0], context.faults)
    context.step("write rows", kernel, touches=[indices, rows, rows])


def lower_write_cache(context: Context, task: Task, op: WriteCache) -> None:
    rows, table, sequences, positions = (context.layout[value] for value in task.inputs[1:])
    cache = _unturned(_written(context, task), op.turned)
    pages = state.Pages(table, sequences, cache.shape[0], cache.shape[2])
    kernel = state.write_cache(cache, rows, pages, positions, context.faults)
    context.step("write KV cache", kernel, touches=[rows, rows])


def attention_obstacle(inputs: Sequence[Value], limits: Limits) -> str | None:
    depth, width = inputs[0].shape[2], inputs[2].shape[3]
    if not isinstance(depth, int) or not isinstance(width, int):
        return "the size of its heads varies"
    fits = depth > 0 and 0 < width <= _MAX_WIDTH and state.shared_bytes(depth) <= limits.shared_bytes
    return None if fits else "its heads don't fit in workgroup memory"


def _parts(profile: Profile, groups: int, positions: int, depth: int) -> int:
    """Enough to keep the GPU busy with one token, whose sequence may fill the cache."""
    blocks = -(-positions // state.THREADS)
    wanted = min(_GROUPS_FOR_A_CORE * profile.cores // max(groups, 1), blocks, _MAX_PARTS)
    longest = max(profile.limits.loop_iterations // state.iterations_for_a_block(depth) - 1, 1)
    return max(wanted, -(-blocks // longest), 1)


def lower_cached_attention(context: Context, task: Task, op: CachedAttention) -> None:
    q, keys, values, table, sequences, starts, stops, *biases = (context.layout[x] for x in task.inputs)
    (tokens, query_heads, depth), (count, heads, slots, width) = q.shape, values.shape
    groups = tokens * heads * sizes.ceil_div(query_heads // heads, 4)
    parts = sizes.call(_parts, context.profile, groups, table.shape[1] * slots, depth)
    sums, norms = (temporary(TensorType(FLOAT32, (tokens, query_heads, parts, size))) for size in (width, 2))
    biases = [strides.broadcast(bias, (tokens, query_heads, bias.shape[2])) for bias in biases]
    inputs = q, _unturned(keys, op.turned), values, starts, stops, *biases
    pages, output = state.Pages(table, sequences, count, slots), context.output(task, range(3))
    kernel = state.cached_attention(op, inputs, pages, sums, norms, context.faults)
    context.step("cached attention", kernel, touches=[q, sums])  # How much of the cache it reads is data.
    kernel = context.built(state.merge_parts, sums, norms, output)
    context.step("merge attention", kernel, touches=[sums, *output.views])
