"""Layers of recent language models: state-carrying mixers, and mixtures of experts."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.indexing import in_range
from tallow.frontends.onnx.importers.windows import kernel_sizes, read_window
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.compose import activations, windows
from tallow.ops.compose.arithmetic import add, swap_last
from tallow.ops.compose.indexing import require_shape
from tallow.ops.compose.slicing import full, pad, take
from tallow.ops.host import for_sum_of
from tallow.support.checkpoints import stoppable


@importer("CausalConvWithState")
def causal_conv(
    g: ImportContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    window = read_window(g, x, kernel_sizes(g, weight, ()), (), (dilation,), ())
    (batch, channels, length), kept = x.shape, window.spans[0] - 1
    past = past or full(g, (batch, channels, kept), 0, x.dtype)
    require_shape(g, past, (batch, channels, kept), "the past state")
    history = g.concat([past, x], 2)
    # One cell more than needed, so that the window also fits when there is no new sample.
    padded = pad(g, history, (0, 0, 0), (0, 0, 1))
    y = g.slice(windows.conv(g, padded, weight, bias, window, g.facts.concrete(channels)), 2, 0, length)
    return y if activation == "none" else activations.silu(g, y), g.slice(history, 2, length, kept)


def _by_group(x: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    result = np.empty((*groups.shape, weights.shape[2]), x.dtype)
    for group in stoppable(np.unique(groups)):
        rows, choices = np.nonzero(groups == group)
        result[rows, choices] = for_sum_of(x.shape[1], x[rows]) @ weights[group]
    return result


@importer("GroupedMatMul", runs="host")
def grouped_matmul(
    g: ImportContext, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    g.expect_rank(weights, 3)
    g.expect_rank(groups, 2)
    weights = swap_last(g, weights) if transB else weights
    count, depth, width = weights.shape
    require_shape(g, x, (groups.shape[0], depth), "the input")
    groups = in_range(g, groups, count)
    (y,) = g.host(_by_group, [x, weights, groups], [x.type.with_shape((*groups.shape, width))], pure=False)
    if bias is not None:
        require_shape(g, bias, (count, width), "the bias")
    return add(g, y, bias and take(g, bias, groups, 0))


def _recur(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    state: np.ndarray,
    decay: np.ndarray,
    beta: np.ndarray,
    scale: float,
    is_delta: bool,
    keeps_states: bool,
) -> tuple[np.ndarray, ...]:
    """Sequences are [batch, time, heads, width]. Adjacent heads share where there are fewer."""
    (batch, time, heads, width), outputs = value.shape, max(query.shape[2], value.shape[2])
    query = query.repeat(outputs // query.shape[2], 2).reshape(
        batch, time, heads, outputs // heads, key.shape[3]
    )
    key, kept = key.repeat(heads // key.shape[2], 2), np.exp(decay)
    result = np.empty((*query.shape[:-1], width), np.float32)
    states = np.empty((batch, time * keeps_states, *state.shape[1:]), np.float32)
    state = for_sum_of(time, state)
    for t in stoppable(range(time if batch else 0)):
        state, update = state * kept[:, t, :, :, None], value[:, t, :, None]
        if is_delta:
            update = beta[:, t, :, :, None] * (update - key[:, t, :, None] @ state)
        state = state + key[:, t, :, :, None] * update
        result[:, t] = query[:, t] @ state
        if keeps_states:
            states[:, t] = state
    return result.reshape(batch, time, outputs * width) * (scale or key.shape[3] ** -0.5), state, states


@importer("LinearAttention", runs="host")
def linear_attention(
    g: ImportContext,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Value, ...]:
    if (decay is not None, beta is not None) != ("gated" in update_rule, "delta" in update_rule):
        raise g.invalid(f"its decay and beta inputs don't fit the rule {update_rule!r}")
    heads, outputs = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    if (
        min(heads, kv_num_heads, q_num_heads) < 1
        or outputs % kv_num_heads
        or (v_num_heads and q_num_heads != kv_num_heads)
    ):
        raise g.invalid("its numbers of heads don't fit each other")
    batch, time, _ = query.shape

    def by_head(x: Value | None, count: Dim) -> Value:
        if x is None:
            return full(g, (batch, time, 1, 1), 0, FLOAT32)
        require_shape(g, x, (batch, time, x.shape[-1]), "each sequence")
        return g.reshape(g.cast(x, FLOAT32), (batch, time, count, x.shape[-1] // count))

    sequences = [by_head(*pair) for pair in ((query, q_num_heads), (key, kv_num_heads), (value, heads))]
    state = TensorType(FLOAT32, (batch, heads, sequences[1].shape[3], sequences[2].shape[3]))
    start = g.cast(past, FLOAT32) if past else full(g, state.shape, 0, FLOAT32)
    require_shape(g, start, state.shape, "the past state")
    gates = [by_head(decay, heads), by_head(beta, beta.shape[-1] if beta else 1)]
    shapes = [
        (batch, time, outputs * state.shape[3]),
        state.shape,
        (batch, time * g.wants(2), *state.shape[1:]),
    ]
    types = [state.with_shape(shape) for shape in shapes]
    y, *states = g.host(
        _recur, [*sequences, start, *gates], types, scale, beta is not None, g.wants(2), pure=False
    )
    return g.convert(y, g.declared_dtype(query)), *(
        g.convert(s, g.declared_dtype(past or query)) for s in states
    )
