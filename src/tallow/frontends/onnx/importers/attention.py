"""Attention and rotary embeddings."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tallow.frontends.common.importers import Flag
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim
from tallow.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tallow.ops.builder import constant
from tallow.ops.compose import attention as compose
from tallow.ops.compose import indexing
from tallow.ops.compose.arithmetic import add, along
from tallow.ops.compose.kv_cache import attend_batch
from tallow.ops.compose.slicing import arange, pad, take
from tallow.ops.halves import Widen
from tallow.ops.kv_cache import CACHE_DTYPES
from tallow.ops.reductions import Reduce
from tallow.ops.state import WriteRows
from tallow.ops.views import ViewOp

_ANY_REACH = 2**31 - 1
_HIDING_GAP = (
    1e30  # A bias so far below its row's highest, as the lowest float32 is, leaves a weight of zero.
)


def _in_heads(g: ImportContext, x: Value, heads: int | None, attribute: str) -> Value:
    g.expect_rank(x, 3, 4)
    if x.rank == 4:
        if heads and heads > 0:
            g.facts.require(
                equal(x.shape[1], heads), attribute + " is {}, but the input is {}", heads, x.shape
            )
        return x
    if heads is None or heads < 1:
        raise g.invalid(f"inputs of 3 axes need a positive {attribute}")
    return compose.split_heads(g, x, heads)


def _padded_mask(g: ImportContext, mask: Value, keys: Dim) -> Value:
    """A mask that is too short hides the remaining keys."""
    if mask.rank == 0 or g.facts.decide(equal(mask.shape[-1], keys), guess=True):
        return mask
    g.facts.require(
        at_least(keys, mask.shape[-1]), "the mask {} is longer than the {} keys", mask.shape, keys
    )
    fill = constant(False) if mask.dtype == BOOL else constant(-math.inf, mask.dtype)
    return pad(g, mask, [0] * mask.rank, [0] * (mask.rank - 1) + [keys - mask.shape[-1]], fill=fill)


def _window_mask(g: ImportContext, queries: Dim, keys: Dim, offset: Value, left: int, right: int) -> Value:
    """Query i is at `offset + i`, and sees so many keys to either side. A negative reach has no limit."""
    places = add(g, indexing.positions(g, queries, 2, 4), offset)
    ahead = g.pointwise(lambda key, place: key - place, indexing.positions(g, keys, 3, 4), places)
    limits = [constant(reach if reach >= 0 else np.iinfo(INT64).max, INT64) for reach in (left, right)]
    return g.pointwise(lambda ahead, left, right: (ahead <= right) & (-ahead <= left), ahead, *limits)


def as_cache(g: ImportContext, x: Value) -> Value:
    """A KV cache is read as it is stored, if a kernel can."""
    return g.as_declared(x) if g.declared_dtype(x) in CACHE_DTYPES else x


def seen_slots(g: ImportContext, places: Value, used: Value, left: int, right: int) -> tuple[Value, Value]:
    """The starts and stops of windows round the queries' `places`. A negative reach has no limit."""
    left_of, right_of = (
        constant(min(reach, _ANY_REACH) if reach >= 0 else _ANY_REACH, places.dtype)
        for reach in (left, right)
    )
    starts = g.pointwise(lambda place, reach: where(place > reach, place - reach, 0), places, left_of)
    stops = g.pointwise(
        lambda place, reach, used: where(used - place > reach, place + reach + 1, used),
        places,
        right_of,
        used,
    )
    return starts, stops


def _slots_in_use(g: ImportContext, bias: Value) -> Value:
    """For each query, where the keys end that its row of `bias` does not hide from every head."""
    peak = g.apply(Reduce("max", (3,)), bias)
    slots = arange(g, bias.shape[3], dtype=INT32)
    ends = g.pointwise(lambda x, peak, slot: where(x < peak - _HIDING_GAP, 0, slot + 1), bias, peak, slots)
    ends = g.apply(Reduce("max", (1,)), g.apply(Reduce("max", (3,)), ends))
    return g.reshape(g.cast(ends, INT64), (bias.shape[0], bias.shape[2]))


def _is_scattered(x: Value) -> bool:
    while x.node and isinstance(x.node.op, ViewOp | Widen):
        x = x.node.inputs[0]
    return bool(x.node and isinstance(x.node.op, WriteRows))


def _attend_static_cache(
    g: ImportContext,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    lengths: Value | None,
    reaches: tuple[int, int],
    **options: Any,
) -> Value:
    """Reads only the slots in use, which `lengths` or else the mask tells."""
    queries, keys = q.shape[2], k.shape[2]
    if mask:
        if mask.dtype == BOOL:
            mask = g.pointwise(lambda seen, zero: where(seen, zero, -math.inf), mask, constant(0, FLOAT32))
        mask = g.expand(_padded_mask(g, g.cast(mask, FLOAT32), keys), (1, 1, 1, keys))
    if lengths:
        used = along(g, g.cast(lengths, INT64), 0, 2)
        places = add(g, arange(g, queries, -queries), used)
    else:
        assert mask
        used, places = _slots_in_use(g, mask), arange(g, queries)
    spans = [
        g.pointwise(
            lambda slot, keys: where(slot < 0, 0, where(slot > keys, keys, slot)), each, g.sizes(keys)
        )
        for each in seen_slots(g, places, used, *reaches)
    ]
    return attend_batch(g, q, k, v, spans[0], spans[1], mask, **options)


@importer("Attention")
def attention(
    g: ImportContext,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: Flag = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value | None, ...]:
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise g.invalid("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1:
        raise g.invalid(f"the window sizes {left_window_size} and {right_window_size} must be -1 or more")
    q = _in_heads(g, query, q_num_heads, "q_num_heads")
    k, v = (_in_heads(g, x, kv_num_heads, "kv_num_heads") for x in (key, value))
    past: Dim = 0
    if past_key and past_value:
        k, v, past = g.concat([past_key, k], 2), g.concat([past_value, v], 2), past_key.shape[2]
    queries, keys = q.shape[2], k.shape[2]
    # The softmax is computed in float32 unless float64 is asked for.
    wide_q, wide_k, wide_v = (g.cast(x, FLOAT64 if softmax_precision == 11 else q.dtype) for x in (q, k, v))
    masks = [_padded_mask(g, mask, keys)] if mask else []
    if lengths:
        used = along(g, g.cast(lengths, INT64), 0, 4)
        masks.append(g.pointwise(lambda key, used: key < used, indexing.positions(g, keys, 3, 4), used))
        # A weight of zero would still pass on a NaN in a slot that was never written.
        wide_v = g.pointwise(
            lambda x, key, used: where(key < used, x, 0), wide_v, indexing.positions(g, keys, 2, 4), used
        )
    diagonal = past if is_causal and not lengths else None
    right = 0 if is_causal and lengths else right_window_size
    if max(left_window_size, right) >= 0:
        offset = add(g, g.sizes(-queries), used) if lengths else g.sizes(past)
        masks.append(_window_mask(g, queries, keys, offset, left_window_size, right))
    attend = functools.partial(compose.attention, g, wide_q, wide_k, wide_v, scale=scale)
    softcap, mode = max(softcap, 0.0), qk_matmul_output_mode
    is_static_cache = lengths or (mask and not past_key and _is_scattered(key))
    if is_static_cache and {wide_q.dtype, k.dtype, v.dtype} == {FLOAT32}:
        stored = [
            as_cache(g, x) if g.declared_dtype(key) == g.declared_dtype(value) else x for x in (key, value)
        ]
        cached_k, cached_v = (_in_heads(g, x, kv_num_heads, "kv_num_heads") for x in stored)
        reaches = left_window_size, 0 if is_causal else right_window_size
        y = _attend_static_cache(
            g, q, cached_k, cached_v, mask, lengths, reaches, scale=scale, softcap=softcap
        )
    else:
        y = g.cast(attend(masks, softcap=softcap, diagonal=diagonal), q.dtype)
    results = compose.join_heads(g, y) if query.rank == 3 else y, k, v
    if not g.wants(3):
        return *results, None
    if mode not in range(4):
        raise g.invalid(f"the value qk_matmul_output_mode={mode} is not supported")
    if mode < 2:
        seen = attend(softcap=softcap if mode else 0.0, result="scores")
    else:
        seen = attend(masks, softcap=softcap, diagonal=diagonal, result="scores" if mode == 2 else "weights")
    return *results, g.cast(seen, q.dtype)


@importer("RotaryEmbedding")
def rotary_embedding(
    g: ImportContext,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _in_heads(g, x, num_heads if x.rank == 3 else None, "num_heads")
    if positions:
        cos, sin = take(g, cos, positions, 0), take(g, sin, positions, 0)
    turned = rotary_embedding_dim or heads.shape[3]
    g.facts.require(
        equal(2 * cos.shape[-1], turned), "the cache {} does not turn {} features", cos.shape, turned
    )
    cos, sin = (g.transpose(g.with_rank(table, 4), (1, 0, 2, 3)) for table in (cos, sin))
    y = compose.rotate(g, heads, cos, sin, interleaved=bool(interleaved))
    return compose.join_heads(g, y) if x.rank == 3 else y
