"""A decoder layer's attention over its KV cache, which is paged or has one page for each row of a batch."""

from __future__ import annotations

import math
from typing import NamedTuple

from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import INT32
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.arithmetic import broadcast_to
from tallow.ops.compose.slicing import arange
from tallow.ops.kv_cache import CachedAttention, WriteCache

PAGE_SLOTS = 32


class Step(NamedTuple):
    """Where a step's tokens belong, in int32. `ops/kv_cache.py` says how."""

    table: Value
    sequences: Value
    positions: Value


def cache_shapes(pages: Dim, heads: Dim, depth: Dim, width: Dim | None = None) -> tuple[Shape, Shape]:
    """Of a layer's keys and values. The keys are turned, so that a vector holds one feature of many."""
    return (pages, heads, depth, PAGE_SLOTS), (pages, heads, PAGE_SLOTS, depth if width is None else width)


def append_and_attend(
    g: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    keys: Value,
    values: Value,
    step: Step,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    """Causal attention for [tokens, heads, size], and the next versions of caches of `cache_shapes`.

    With a `window`, a token sees that many positions, its own included.
    """
    keys, values = g.apply(WriteCache(turned=True), keys, k, *step), g.apply(WriteCache(), values, v, *step)
    stops = g.pointwise(lambda position: position + 1, step.positions)
    if window is None:
        starts = g.pointwise(lambda position: position - position, step.positions)
    else:
        starts = g.pointwise(
            lambda stop, size: where(stop > size, stop - size, 0), stops, constant(window, INT32)
        )
    op = CachedAttention(
        1 / math.sqrt(g.facts.concrete(q.shape[2])) if scale is None else scale, True, softcap
    )
    return g.apply(op, q, keys, values, step.table, step.sequences, starts, stops), keys, values


def _by_token(g: GraphBuilder, numbers: Value, x: Value) -> Value:
    """Numbers that broadcast to the batch and the length of `x`, as a flat int32 list."""
    batch, _, length, _ = x.shape
    return g.reshape(broadcast_to(g, g.cast(numbers, INT32), (batch, length)), (batch * length,))


def _as_step(g: GraphBuilder, x: Value) -> tuple[Value, Value, Value]:
    """The rows of [batch, heads, length, size] as a list of tokens, their table, and their sequences."""
    batch, heads, length, size = x.shape
    table = g.reshape(arange(g, batch, dtype=INT32), (batch, 1))
    return (
        g.reshape(g.transpose(x, (0, 2, 1, 3)), (batch * length, heads, size)),
        table,
        _by_token(g, table, x),
    )


def write_batch(g: GraphBuilder, cache: Value, new: Value, positions: Value) -> Value:
    """Both are [batch, heads, slots or length, size], and `positions` is [batch, length]."""
    return g.apply(WriteCache(), cache, *_as_step(g, new), _by_token(g, positions, new))


def attend_batch(
    g: GraphBuilder,
    q: Value,
    keys: Value,
    values: Value,
    starts: Value,
    stops: Value,
    bias: Value | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    fixed: tuple[Dim, Dim] | None = None,
) -> Value:
    """`compose.attention.attention` over the slots from `starts` to `stops`, which are [batch, length].

    The kernel is made for the number of key heads and the values' width. Files may leave these open in
    a cache's shape, so `fixed` can give them from elsewhere.
    """
    batch, query_heads, length, depth = q.shape
    heads, width = fixed or (keys.shape[1], values.shape[3])
    query_heads, heads, depth, width = map(g.facts.concrete, (query_heads, heads, depth, width))

    def with_sizes(x: Value, count: int, size: int) -> Value:
        for got, wanted in zip((x.shape[0], x.shape[1], x.shape[3]), (batch, count, size), strict=True):
            cause = "{} does not have a batch of {}, and {} heads of size {}"
            g.facts.require(equal(got, wanted), cause, x.shape, batch, count, size)
        return g.slice(g.slice(x, 1, 0, count), 3, 0, size)

    rows, table, sequences = _as_step(g, with_sizes(q, query_heads, depth))
    inputs = [rows, with_sizes(keys, heads, depth), with_sizes(values, heads, width), table, sequences]
    inputs += [_by_token(g, starts, q), _by_token(g, stops, q)]
    if bias is not None:
        bias = g.reshape(bias, g.aligned([bias.shape, (1, query_heads, 1, 1)])[0])
        _, bias_heads, _, reach = bias.shape
        inputs.append(_as_step(g, broadcast_to(g, bias, (batch, bias_heads, length, reach)))[0])
    y = g.apply(
        CachedAttention(1 / math.sqrt(max(depth, 1)) if scale is None else scale, False, softcap), *inputs
    )
    return g.transpose(g.reshape(y, (batch, length, query_heads, width)), (0, 2, 1, 3))
