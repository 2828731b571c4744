"""onnxruntime's own attention ops."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.microsoft_quantized import scaled_product
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim
from tallow.ir.types import INT32
from tallow.ops.builder import constant
from tallow.ops.compose import attention as compose
from tallow.ops.compose.arithmetic import add, along, drop_axes, matmul
from tallow.ops.compose.indexing import gather_elements
from tallow.ops.compose.slicing import arange, split


def _padding(g: ImportContext, mask: Value, q: Value, keys: Dim, fill: float) -> Value:
    """What is added to the scores, for lengths, ends followed by starts, or ones where keys are seen."""
    g.expect_rank(mask, 1, 2, 3)
    mask, hidden, batch = g.cast(mask, INT32), constant(fill, q.dtype), q.shape[0]
    if mask.rank > 1:
        mask = g.reshape(mask, (mask.shape[0], *(1,) * (4 - mask.rank), *mask.shape[1:]))
        return g.pointwise(lambda seen, hidden: where(seen > 0, 0, hidden), mask, hidden)
    end, start = mask, constant([0], INT32)
    if not g.facts.decide(equal(mask.shape[0], batch), guess=True):
        end, start = split(g, mask, 0, [batch, batch])
    return g.pointwise(
        lambda key, start, end, hidden: where((start <= key) & (key < end), 0, hidden),
        *(along(g, arange(g, keys, dtype=INT32), 3, 4), along(g, start, 0, 4), along(g, end, 0, 4), hidden),
    )


class _Past(NamedTuple):
    """Cached keys and values. A buffer that the present shares holds only `length` of them."""

    tensors: list[Value]
    length: Value | None = None
    beams: Value | None = None  # [batch, beams, positions]: the beam whose cache holds each position.


def _from_beams(g: ImportContext, cache: Value, beams: Value) -> Value:
    g.expect_rank(beams, 3)
    (batch, width, _), (_, heads, length, size) = beams.shape, cache.shape
    chosen = g.reshape(g.slice(beams, 2, 0, length), (batch, width, 1, length, 1))
    shape = (batch, width, heads, length, size)
    return g.reshape(gather_elements(g, g.reshape(cache, shape), g.expand(chosen, shape), 1), cache.shape)


def _with_past(g: ImportContext, past: _Past, cache: Value, new: Value) -> tuple[Value, Value]:
    """The keys or values that the queries see, and the present ones."""
    if past.length is None:
        return (joined := g.concat([cache, new], 2)), joined
    used = g.dim(past.length)
    spare = cache.shape[2] - used - new.shape[2]
    for room in (used, spare):
        cause = "the cache {} has no room for {} new positions after {}"
        g.facts.require(at_least(room, 0), cause, cache.shape, new.shape[2], used)
    held, rest = g.slice(cache, 2, 0, used), g.slice(cache, 2, used + new.shape[2], spare)
    seen = _from_beams(g, held, past.beams) if past.beams else held
    return g.concat([seen, new], 2), g.concat([held, new, rest], 2)


def _attend(
    g: ImportContext,
    heads: list[Value],
    past: _Past,
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float,
    fill: float,
    causal: int,
) -> tuple[Value, Value, Value, Value | None]:
    """The result with its heads joined, the present keys and values, and the scores if they are read."""
    q, k, v = _, present_k, present_v = heads
    if past.tensors:
        pairs = zip(past.tensors, (k, v), strict=True)
        (k, present_k), (v, present_v) = (_with_past(g, past, *pair) for pair in pairs)
    if past.tensors and past.length:  # Masks may be as long as the buffer.
        mask, bias = (g.slice(x, x.rank - 1, 0, k.shape[2]) if x and x.rank > 1 else x for x in (mask, bias))
    masks = [x for x in (bias, mask and _padding(g, mask, q, k.shape[2], fill)) if x]
    diagonal = k.shape[2] - heads[1].shape[2] if causal else None
    is_cross = causal and not g.facts.decide(equal(q.shape[2], heads[1].shape[2]), guess=True)
    if is_cross and g.facts.decide(equal(q.shape[2], 1)):
        diagonal = None  # onnxruntime hides nothing from a single query.
    attend = functools.partial(compose.attention, g, q, k, v, masks, scale=scale or None, diagonal=diagonal)
    return (
        compose.join_heads(g, attend()),
        present_k,
        present_v,
        attend(result="scores") if g.wants(3) else None,
    )


def _parts(g: ImportContext, x: Value, axis: int, count: int) -> list[Value]:
    return [drop_axes(g, part, [axis]) for part in split(g, x, axis, [1] * count)]


def _heads(g: ImportContext, projected: Value, sizes: Ints, count: int) -> list[Value]:
    if count < 1 or len(sizes) not in (0, 3):
        raise g.invalid(f"num_heads={count} and qkv_hidden_sizes={list(sizes)} are not supported")
    parts = split(g, projected, 2, sizes or [projected.shape[2] // 3] * 3)
    return [compose.split_heads(g, part, count) for part in parts]


def _with_present(g: ImportContext, y: Value, k: Value, v: Value) -> tuple[Value | None, ...]:
    return y, g.concat([g.with_rank(k, 5), g.with_rank(v, 5)], 0) if g.wants(1) else None


def _stacked_past(g: ImportContext, past: Value | None, length: Value | None, is_shared: int) -> _Past:
    if past and is_shared and not length:
        raise g.invalid("past_present_share_buffer needs the input past_sequence_length")
    return _Past(_parts(g, past, 0, 2) if past else [], length if is_shared else None)


@importer("Attention", domain=MICROSOFT)
def attention(
    g: ImportContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: Flag = 0,
    mask_filter_value: float = -10000.0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Flag = 0,
) -> tuple[Value | None, ...]:
    g.expect_rank(x, 3)
    heads = _heads(g, add(g, matmul(g, x, weight), bias), qkv_hidden_sizes, num_heads)
    pasts = _stacked_past(g, past, past_length, past_present_share_buffer)
    results = _attend(
        g, heads, pasts, mask, attention_bias, scale=scale, fill=mask_filter_value, causal=unidirectional
    )
    return _with_present(g, *results[:3])


@importer("QAttention", domain=MICROSOFT)
def quantized_attention(
    g: ImportContext,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    mask_filter_value: float = -10000.0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Flag = 0,
) -> tuple[Value | None, ...]:
    g.expect_rank(x, 3)
    heads = _heads(
        g, scaled_product(g, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias), (), num_heads
    )
    pasts = _stacked_past(g, past, None, past_present_share_buffer)
    results = _attend(g, heads, pasts, mask, None, scale=scale, fill=mask_filter_value, causal=unidirectional)
    return _with_present(g, *results[:3])


@importer("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    g: ImportContext,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value | None, ...]:
    if num_heads < 1 or (past_key is None) != (past_value is None):
        raise g.invalid("num_heads must be positive, and past_key and past_value go together")
    if beams and past_key and not past_length:
        raise g.invalid("cache_indirection needs the input past_sequence_length")
    if key and value:
        g.expect_rank(query, 3)
        given = [query, key, value]
    else:  # Packed as [batch, length, heads, part, size].
        packed = key or query
        g.expect_rank(packed, 5)
        joined = (*packed.shape[:2], packed.shape[2] * packed.shape[4])
        given = [query] * bool(key) + [g.reshape(x, joined) for x in _parts(g, packed, 3, 2 if key else 3)]
    if bias:
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in given]
        # Keys and values that come in heads are a cache, which holds its bias already.
        given = [
            add(g, x, part) if x.rank == 3 else x
            for x, part in zip(given, split(g, bias, 0, widths), strict=True)
        ]
    for x in given:
        g.expect_rank(x, 3, 4)
    heads = [compose.split_heads(g, x, num_heads) if x.rank == 3 else x for x in given]
    pasts = _Past([past_key, past_value] if past_key and past_value else [], past_length, beams)
    return _attend(
        g, heads, pasts, mask, attention_bias, scale=scale, fill=mask_filter_value, causal=unidirectional
    )
