"""The paged KV cache. Jobs follow from shapes alone; the kernels divide the lengths that they find."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.types import FLOAT16, FLOAT32, TensorType
from tallow.ops.builder import constant
from tallow.ops.kv_cache import CachedAttention, KeepSlots, WriteCache, cache_axes
from tallow.targets.cpu.kernels.cached_attention import STRIP, AttendCache
from tallow.targets.cpu.kernels.kv_cache import SLOTS_IN_A_COPY, CopySlots, StoreTokens
from tallow.targets.cpu.kernels.partial_softmax import SEGMENT, MergeSegments, Partial
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task, strided
from tallow.targets.cpu.lowering.epilogues import dense_result, with_dense_rows
from tallow.targets.cpu.lowering.splits import MEMORY_BYTES_PER_CYCLE, ceil_div, decide, grid, job_count
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view, temporary
from tallow.targets.shared.lowering import copy, dense

JOBS_PER_THREAD = 6  # Their lengths are data, so only taking over each other's jobs evens threads out.
MAX_PARTIALS = 1 << 23  # Floats that a step of several tokens may keep, to spread over more threads.


def _dense(context: Context, value: Value) -> View:
    return dense(context, context.layout[value], range(value.rank))


def _paging(
    context: Context, table: Value, sequences: Value, pages: sizes.Dim, slots: sizes.Dim
) -> Arguments:
    arrays = {"table": _dense(context, table), "sequences": _dense(context, sequences)}
    return {**arrays, "rows": table.shape[0], "columns": table.shape[1], "pages": pages, "slots": slots}


def lower_keep_slots(context: Context, task: Task, op: KeepSlots) -> None:
    (past, counts), (pages, heads, _, size) = task.inputs, task.output.shape
    # A write that alone reads it then has nothing to copy.
    reader = context.readers.sole(task.output)
    is_written = reader and isinstance(reader.op, WriteCache) and reader.inputs[0] is task.output
    result = dense_result(context, reader.output if reader and is_written else task.output, range(4))
    context.layout[task.output] = result
    cycles = (
        2 * sizes.minimum(op.length, SLOTS_IN_A_COPY) * size * past.dtype.itemsize // MEMORY_BYTES_PER_CYCLE
    )
    jobs, units = grid(
        [pages, heads, sizes.ceil_div(op.length, SLOTS_IN_A_COPY)], cycles + 1, context.threads
    )
    arguments: Arguments = {
        "past": strided(_dense(context, past), 2),
        "result": strided(result, 2),
        "grid": units,
    }
    arguments |= {"counts": _dense(context, counts), "held": past.shape[2], "length": op.length, "size": size}
    context.step("copy KV cache", CopySlots(past.dtype == FLOAT16), arguments, jobs)


def lower_write_cache(context: Context, task: Task, op: WriteCache) -> None:
    cache, new, table, sequences, positions = task.inputs
    if is_in_place := task.node in context.writes:
        context.layout.overwrite(cache, task.output)
    result = dense_result(context, task.output, range(4))
    if not is_in_place:
        copy(context, context.layout[cache], result)
    (pages, heads, slots, size), tokens = cache_axes(cache.shape, op.turned), new.shape[0]
    rows = with_dense_rows(context, context.layout[new])
    jobs, units = grid([heads], tokens * (20 + size // (1 if op.turned else 4)), context.threads)
    arguments: Arguments = {
        "cache": strided(result, 3),
        "rows": strided(rows, 2),
        "tokens": tokens,
        "size": size,
    }
    arguments |= {"positions": _dense(context, positions), "grid": units}
    arguments["paging"] = _paging(context, table, sequences, pages, slots)
    kernel = StoreTokens(cache.dtype == FLOAT16, op.turned)
    context.step("write KV cache", kernel, arguments, jobs, scratch=4 * size, touches=[rows, rows])


def _split(
    heads: int, tokens: int, run_length: int, segments: int, partials: int, cycles: int, threads: int
) -> tuple[int, int, int]:
    """The jobs, the parts of a token's segments, and 1 if there are several."""
    runs, parts = heads * ceil_div(tokens, run_length), 1
    if threads == 1 or not runs or job_count(cycles, threads) == 1:
        return min(runs, job_count(cycles, 1)), 1, 0
    wanted = JOBS_PER_THREAD * threads
    if tokens == 1 or partials <= MAX_PARTIALS:
        parts = max(min(ceil_div(wanted, runs), segments), 1)
    return min(heads * tokens * parts, max(runs * parts, 2 * wanted)), parts, int(parts > 1)


def lower_cached_attention(context: Context, task: Task, op: CachedAttention) -> None:
    q, keys, values, table, sequences, starts, stops, *biases = task.inputs
    (pages, heads, slots, depth), (tokens, query_heads, width) = (
        cache_axes(keys.shape, op.turned),
        task.output.shape,
    )
    if not sizes.is_static([query_heads // heads, depth, width]) or 0 in (query_heads, width):
        raise NoKernel("the number or the size of its heads is not fixed")
    if (op.turned or table.shape[1] != 1) and not (isinstance(slots, int) and slots and slots % STRIP == 0):
        raise NoKernel(f"its pages don't hold a multiple of {STRIP} slots")
    group, depth, width = sizes.static([query_heads // heads, depth, width])
    turned_slots = sizes.static([slots])[0] if op.turned else None
    kernel = AttendCache(
        keys.dtype == FLOAT16, turned_slots, group, depth, width, bool(op.softcap), bool(biases)
    )
    bias = with_dense_rows(context, context.layout[biases[0]]) if biases else None
    reach = sizes.minimum(table.shape[1] * slots, bias.shape[2]) if bias else table.shape[1] * slots

    lanes, segments = context.isa.lanes, sizes.ceil_div(reach, SEGMENT)
    length = Partial.length(width, lanes)
    cycles = tokens * query_heads * reach * ((depth + width) // lanes + 2)
    choices = heads, tokens, kernel.run_length, segments, tokens * query_heads * segments * length, cycles
    jobs, parts, is_split = decide(_split, 3, *choices, context.threads)
    partials = temporary(TensorType(FLOAT32, (is_split * tokens, query_heads, segments, length)))
    queries, result = (
        with_dense_rows(context, context.layout[q]),
        dense_result(context, task.output, range(3)),
    )
    spans: Arguments = {"starts": _dense(context, starts), "stops": _dense(context, stops)}
    spans |= {"result": strided(result, 2), "partials": strided(partials, 3)}
    spans["paging"] = _paging(context, table, sequences, pages, slots)
    factors = constant([op.scale / (op.softcap or 1), op.softcap], FLOAT32)
    arguments = {
        "q": strided(queries, 2),
        "keys": strided(
            _dense(context, keys) if op.turned else with_dense_rows(context, context.layout[keys]), 3
        ),
        "values": strided(with_dense_rows(context, context.layout[values]), 3),
        "bias": bias and strided(bias, 2),
        "factors": constant_view(factors),
        "reach": reach,
        "grid": {"jobs": jobs, "sizes": [heads, tokens, parts]},
    }
    scratch = 4 * sum(kernel.scratch_layout(context.isa).values())
    if step := context.step("attention over a KV cache", kernel, spans | arguments, jobs, scratch=scratch):
        # How much of the cache it reads is data.
        step.work.traffic = strides.stored_bytes(queries) + strides.stored_bytes(result)
    jobs, units = grid([query_heads, tokens], is_split * 200, context.threads)
    merge = MergeSegments(width)
    context.step(
        "merge attention", merge, spans | {"grid": units}, jobs, scratch=4 * length, touches=[result]
    )
