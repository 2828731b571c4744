"""onnxruntime's own attention ops."""

from __future__ import annotations

from typing import Literal

from tallow.ir.facts import equal
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim
from tallow.ir.types import INT32
from tallow.onnx.importers.microsoft_quantized import scaled_product
from tallow.onnx.lowering import Lowering
from tallow.onnx.registry import MICROSOFT, Flag, Ints, importer
from tallow.ops.builder import constant
from tallow.ops.compose import attention as compose
from tallow.ops.compose.arithmetic import add, along, drop_axes, matmul
from tallow.ops.compose.slicing import arange, split


def _padding(g: Lowering, mask: Value, q: Value, keys: Dim, fill: float) -> Value:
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


def _attend(
    g: Lowering,
    heads: list[Value],
    pasts: list[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float,
    fill: float,
    causal: int,
) -> tuple[Value, Value, Value]:
    """The result with its heads joined, and all the keys and values."""
    q, k, v = heads
    if pasts:
        k, v = g.concat([pasts[0], k], 2), g.concat([pasts[1], v], 2)
    masks = [x for x in (bias, mask and _padding(g, mask, q, k.shape[2], fill)) if x]
    diagonal = (pasts[0].shape[2] if pasts else 0) if causal else None
    is_cross = causal and not g.facts.decide(equal(q.shape[2], heads[1].shape[2]), guess=True)
    if is_cross and g.facts.decide(equal(q.shape[2], 1)):
        diagonal = None  # onnxruntime hides nothing from a single query.
    y = compose.attention(g, q, k, v, masks, scale=scale or None, diagonal=diagonal)
    return compose.join_heads(g, y), k, v


def _parts(g: Lowering, x: Value, axis: int, count: int) -> list[Value]:
    return [drop_axes(g, part, [axis]) for part in split(g, x, axis, [1] * count)]


def _heads(g: Lowering, projected: Value, sizes: Ints, count: int) -> list[Value]:
    if count < 1 or len(sizes) not in (0, 3):
        raise g.invalid(f"num_heads={count} and qkv_hidden_sizes={list(sizes)} are not supported")
    parts = split(g, projected, 2, sizes or [projected.shape[2] // 3] * 3)
    return [compose.split_heads(g, part, count) for part in parts]


def _with_present(g: Lowering, y: Value, k: Value, v: Value) -> tuple[Value, ...]:
    return (y, g.concat([g.with_rank(k, 5), g.with_rank(v, 5)], 0)) if g.wants(1) else (y,)


@importer("Attention", domain=MICROSOFT)
def attention(
    g: Lowering,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: Flag = 0,
    mask_filter_value: float = -10000.0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Value, ...]:
    g.expect_rank(x, 3)
    heads = _heads(g, add(g, matmul(g, x, weight), bias), qkv_hidden_sizes, num_heads)
    pasts = _parts(g, past, 0, 2) if past else []
    results = _attend(
        g, heads, pasts, mask, attention_bias, scale=scale, fill=mask_filter_value, causal=unidirectional
    )
    return _with_present(g, *results)


@importer("QAttention", domain=MICROSOFT)
def quantized_attention(
    g: Lowering,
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
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Value, ...]:
    g.expect_rank(x, 3)
    heads = _heads(
        g, scaled_product(g, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias), (), num_heads
    )
    pasts = _parts(g, past, 0, 2) if past else []
    results = _attend(g, heads, pasts, mask, None, scale=scale, fill=mask_filter_value, causal=unidirectional)
    return _with_present(g, *results)


@importer("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    g: Lowering,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, ...]:
    if num_heads < 1 or (past_key is None) != (past_value is None):
        raise g.invalid("num_heads must be positive, and past_key and past_value go together")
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
    pasts = [past_key, past_value] if past_key and past_value else []
    return _attend(
        g, heads, pasts, mask, attention_bias, scale=scale, fill=mask_filter_value, causal=unidirectional
    )
