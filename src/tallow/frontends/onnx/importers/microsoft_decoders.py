"""onnxruntime's ops for decoders with rotary positions and grouped heads."""

from __future__ import annotations

from typing import Literal

from tallow.frontends.common.importers import Flag
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.attention import as_cache, rotary_embedding, seen_slots
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import call
from tallow.ir.types import INT32, INT64, replaced
from tallow.ops.compose import attention as compose
from tallow.ops.compose.arithmetic import add
from tallow.ops.compose.kv_cache import attend_batch, write_batch
from tallow.ops.compose.slicing import arange, full, split
from tallow.ops.kv_cache import KeepSlots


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


def _are_equal(a: int, b: int) -> int:
    return int(a == b)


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
    used = g.pointwise(lambda last: last + 1, g.reshape(g.cast(last_positions, INT32), (q.shape[0], 1)))
    # A prompt starts every sequence anew, whatever the buffer of the past holds.
    is_prompt = g.sizes(call(_are_equal, queries, total), INT32)
    kept = g.pointwise(
        lambda used, count, anew: where(anew.equals(1), 0, used - count),
        used,
        g.sizes(queries, INT32),
        is_prompt,
    )
    places = add(g, arange(g, queries, dtype=INT32), kept)
    if do_rotary:
        if not (cos and sin):
            raise g.invalid("do_rotary needs cos_cache and sin_cache")
        turned = 2 * g.facts.concrete(cos.shape[-1])
        q, k = (
            rotary_embedding(
                g,
                x,
                cos,
                sin,
                positions or places,
                interleaved=rotary_interleaved,
                rotary_embedding_dim=turned,
            )
            for x in (q, k)
        )
    length = total if g.facts.decide(at_least(total, held + 1), guess=True) else held

    def appended(past: Value | None, new: Value) -> Value:
        past = as_cache(g, past) if past else full(g, replaced(new.shape, 2, 0), 0, new.dtype)
        return write_batch(g, g.apply(KeepSlots(length), past, g.reshape(kept, q.shape[:1])), new, places)

    starts, stops = seen_slots(g, places, used, local_window_size - 1, 0 if causal else -1)
    keys, values = appended(past_key, k), appended(past_value, v)
    fixed = kv_num_heads, v.shape[3]
    y = attend_batch(
        g, q, keys, values, starts, stops, attention_bias, scale=scale or None, softcap=softcap, fixed=fixed
    )
    return compose.join_heads(g, y), keys, values, None
