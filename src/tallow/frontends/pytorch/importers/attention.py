"""Scaled dot-product attention, and the fused layers of `torch.nn`'s fast path."""

from __future__ import annotations

from typing import Literal

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.importers.products import linear
from tallow.frontends.pytorch.registry import importer, unsupported
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim
from tallow.ir.types import BOOL
from tallow.ops.compose import activations, arithmetic, norms, slicing
from tallow.ops.compose.attention import attention, join_heads, split_heads

MaskType = Literal[0, 1, 2] | None  # Of [queries, keys], of [batch, keys], or with all four axes.


@importer("scaled_dot_product_attention")
def scaled_dot_product(
    g: ImportContext, query: Value, key: Value, value: Value, attn_mask: Value | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Value:  # fmt: skip
    if dropout_p:
        raise unsupported("attention with dropout (call the module's eval() first)")
    masks = [] if attn_mask is None else [attn_mask]
    return attention(g, query, key, value, masks, scale=scale, diagonal=0 if is_causal else None)


@importer("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    g: ImportContext, query: Value, key: Value, value: Value, dropout_p: float = 0.0, is_causal: bool = False,
    *, attn_mask: Value | None = None, scale: float | None = None,
) -> list[Value | None]:  # fmt: skip
    if g.wants(1):
        raise unsupported("attention's log-sum-exp")
    return [scaled_dot_product(g, query, key, value, attn_mask, dropout_p, is_causal, scale=scale), None]


@importer("_native_multi_head_attention")
def multi_head_attention(
    g: ImportContext, query: Value, key: Value, value: Value, embed_dim: Dim, num_head: Dim,
    qkv_weight: Value, qkv_bias: Value, proj_weight: Value, proj_bias: Value, mask: Value | None = None,
    need_weights: bool = True, average_attn_weights: bool = True, mask_type: MaskType = None,
) -> list[Value | None]:  # fmt: skip
    weights, biases = (slicing.split(g, each, 0, [embed_dim] * 3) for each in (qkv_weight, qkv_bias))
    layers = zip((query, key, value), weights, biases, strict=True)
    q, k, v = (split_heads(g, linear(g, *layer), num_head) for layer in layers)
    masks = []
    if mask is not None:
        seen = arithmetic.elementwise(g, "not", g.cast(mask, BOOL))
        masks = [g.reshape(seen, (mask.shape[0], 1, 1, mask.shape[1])) if mask_type == 1 else seen]
    y = linear(g, join_heads(g, attention(g, q, k, v, masks)), proj_weight, proj_bias)
    if not need_weights or not g.wants(1):
        return [y, None]
    shares = attention(g, q, k, v, masks, result="weights")
    return [y, arithmetic.reduce(g, "mean", shares, [1], keep=False) if average_attn_weights else shares]


@importer("_transformer_encoder_layer_fwd")
def encoder_layer(
    g: ImportContext, x: Value, embed_dim: Dim, num_heads: Dim, qkv_weight: Value, qkv_bias: Value,
    proj_weight: Value, proj_bias: Value, use_gelu: bool, norm_first: bool, eps: float, scale_1: Value,
    shift_1: Value, scale_2: Value, shift_2: Value, weight_1: Value, bias_1: Value, weight_2: Value,
    bias_2: Value, mask: Value | None = None, mask_type: MaskType = None,
) -> Value:  # fmt: skip
    def attend(x: Value) -> Value:
        layer = embed_dim, num_heads, qkv_weight, qkv_bias, proj_weight, proj_bias
        y, _ = multi_head_attention(g, x, x, x, *layer, mask, False, False, mask_type)
        assert y is not None
        return y

    def feed_forward(x: Value) -> Value:
        hidden = linear(g, x, weight_1, bias_1)
        return linear(
            g, activations.gelu(g, hidden) if use_gelu else activations.relu(g, hidden), weight_2, bias_2
        )

    for block, scale, shift in ((attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)):
        if norm_first:
            x = arithmetic.add(g, x, block(norms.layer_norm(g, x, [2], scale, shift, eps)))
        else:
            x = norms.layer_norm(g, arithmetic.add(g, x, block(x)), [2], scale, shift, eps)
    return x
