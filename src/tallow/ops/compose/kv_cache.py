"""A decoder layer's attention over its paged KV cache."""

from __future__ import annotations

import math
from typing import NamedTuple

from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import INT32
from tallow.ops.builder import GraphBuilder, constant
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
