"""onnxruntime's ops for decoders with rotary positions and grouped heads."""

from __future__ import annotations

from typing import Literal

from tallow.frontends.common.importers import Flag
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.attention import rotary_embedding, window_mask
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.formula import Term, where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, product
from tallow.ir.types import INT64, replaced
from tallow.ops.compose import attention as compose
from tallow.ops.compose import indexing
from tallow.ops.compose.arithmetic import add
from tallow.ops.compose.slicing import arange, full, split, take


@importer("RotaryEmbedding", domain=MICROSOFT)
def rotary(
    g: ImportContext,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Flag = 0,
) -> Value:
    """`scale` and `is_packed_batching` change nothing in onnxruntime's results either."""
    g.expect_rank(x, 3, 4)
    g.expect_rank(cos, 2)
    if positions.rank < 2:  # Only the first position is given.
        positions = add(g, arange(g, x.shape[-2]), g.reshape(g.cast(positions, INT64), ()))
    heads = num_heads or g.facts.concrete(x.shape[-1] // (2 * cos.shape[1]))
    return rotary_embedding(
        g,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _appended(g: ImportContext, past: Value | None, new: Value, kept: Value, length: Dim) -> Value:
    """`length` rows for each head: each sequence's `kept` rows of the past, the new rows, and zeros."""
    batch, heads, count, size = new.shape
    rows = g.concat([*([past] if past else []), new, full(g, replaced(new.shape, 2, 1), 0, new.dtype)], 2)
    held = rows.shape[2] - count - 1
    starts = g.reshape(arange(g, batch * heads, 0, rows.shape[2]), (batch, heads, 1, 1))

    def source(at: Term, start: Term, kept: Term, held: Term, count: Term, beyond: Term) -> Term:
        row = where(at < kept, at, held + where(at - kept < count, at - kept, count))
        # A length that the past does not hold makes the lookup fail.
        return where((kept >= 0) & (kept <= held), start + row, beyond)

    numbers = map(g.sizes, (held, count, product(rows.shape[:3])))
    indices = g.pointwise(source, indexing.positions(g, length, 2, 4), starts, kept, *numbers)
    flat = g.reshape(rows, (product(rows.shape[:3]), size))
    return take(g, flat, g.reshape(indices, (batch, heads, length)), 0)


@importer("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    g: ImportContext,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last_positions: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: Flag = 0,
    rotary_interleaved: Flag = 0,
    smooth_softmax: Literal[-1, 0] = 0,
    qk_output: Literal[0, 1, 2] = 0,
    causal: Flag = 1,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    sliding_window_cache: Literal[0] = 0,
    # These only describe inputs that are refused.
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 0.0,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
) -> tuple[Value | None, ...]:
    if g.wants(3):
        raise g.invalid("its output output_qk is not supported", "export the model without that output")
    g.expect_rank(query, 3)
    pairs = (key, value), (past_key, past_value)
    if not (last_positions and total_length) or any(bool(a) != bool(b) for a, b in pairs):
        raise g.invalid("one of its inputs is missing")
    if min(num_heads, kv_num_heads) < 1 or local_window_size == 0:
        raise g.invalid("num_heads, kv_num_heads and local_window_size must be positive")
    counts = num_heads, kv_num_heads, kv_num_heads
    if key and value:
        q, k, v = (compose.split_heads(g, x, n) for x, n in zip((query, key, value), counts, strict=True))
    else:
        q, k, v = split(g, compose.split_heads(g, query, sum(counts)), 1, counts)
    queries, total, held = q.shape[2], g.dim(total_length), past_key.shape[2] if past_key else 0
    g.facts.require(equal(k.shape[2], queries), "it has {} queries but {} new keys", queries, k.shape[2])
    last = g.reshape(g.cast(last_positions, INT64), (q.shape[0], 1, 1, 1))
    # A prompt starts every sequence anew, whatever the buffer of the past holds.
    kept = g.pointwise(
        lambda last, count, total: where(count.equals(total), 0, last + 1 - count),
        last,
        g.sizes(queries),
        g.sizes(total),
    )
    if do_rotary:
        if not (cos and sin):
            raise g.invalid("do_rotary needs cos_cache and sin_cache")
        positions = positions or add(g, arange(g, queries), g.reshape(kept, (q.shape[0], 1)))
        turned = 2 * g.facts.concrete(cos.shape[-1])
        q, k = (
            rotary_embedding(
                g, x, cos, sin, positions, interleaved=rotary_interleaved, rotary_embedding_dim=turned
            )
            for x in (q, k)
        )
    length = total if g.facts.decide(at_least(total, held), guess=True) else held
    k, v = _appended(g, past_key, k, kept, length), _appended(g, past_value, v, kept, length)
    masks = [
        *([attention_bias] if attention_bias else []),
        window_mask(g, queries, total, kept, local_window_size - 1, 0 if causal else -1),
        g.pointwise(lambda key, last: key <= last, indexing.positions(g, total, 3, 4), last),
    ]
    seen_k, seen_v = (g.slice(x, 2, 0, total) for x in (k, v))
    y = compose.attention(g, q, seen_k, seen_v, masks, scale=scale or None, softcap=softcap)
    return compose.join_heads(g, y), k, v, None
