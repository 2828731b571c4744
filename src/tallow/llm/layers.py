"""The layers that architectures are made of. Unlike `nn`'s own, their matrices stay packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tallow import nn
from tallow.ir.graph import Value
from tallow.ir.storage import Blocks, Format
from tallow.ir.storage_formats import FORMATS
from tallow.lazy.functions import concat, narrow
from tallow.lazy.recording import record
from tallow.lazy.tensors import Tensor
from tallow.llm.config import Config
from tallow.llm.rope import Rope
from tallow.llm.tracing import Step
from tallow.llm.weights import Rows, Weights, stacked
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose import attention, kv_cache
from tallow.ops.packed import PackedGather, PackedMatMul

MAX_HEAD_SIZE = 4096


class Heads(NamedTuple):
    queries: int
    keys: int  # And values.
    size: int

    @staticmethod
    def of(config: Config) -> Heads:
        queries = config.size("num_attention_heads")
        keys = config.size("num_key_value_heads", queries)
        size = config.size("head_dim", config.size("hidden_size") // queries, MAX_HEAD_SIZE)
        if queries % keys:
            raise config.error("num_key_value_heads", f"a divisor of the {queries} heads")
        if size % 2:
            raise config.error("head_dim", "an even number")
        return Heads(queries, keys, size)


def linear(g: GraphBuilder, stored: Format, x: Value, weights: Value) -> Value:
    return g.apply(PackedMatMul(stored, may_quantize=isinstance(stored, Blocks)), x, weights)


def embedding(g: GraphBuilder, stored: Format, depth: int, weights: Value, tokens: Value) -> Value:
    return g.apply(PackedGather(stored, depth), weights, tokens)


def reshape_rows(g: GraphBuilder, shape: tuple[int, ...], x: Value) -> Value:
    return g.reshape(x, (x.shape[0], *shape))


def rotate(g: GraphBuilder, x: Value, cos: Value, sin: Value) -> Value:
    return attention.rotate(g, x, cos, sin)


def attend(g: GraphBuilder, scale: float, window: int | None, *operands: Value) -> Value:
    q, k, v, keys, values, *step = operands
    return kv_cache.append_and_attend(
        g, q, k, v, keys, values, kv_cache.Step(*step), scale=scale, window=window
    )[0]


class Linear(nn.Module):
    """Its matrices' results side by side. Those of one format are one matmul."""

    def __init__(self, matrices: Sequence[Rows], bias: np.ndarray | None = None) -> None:
        self.matrices, self.bias = stacked(matrices), bias

    @staticmethod
    def of(weights: Weights, rows: int, depth: int) -> Linear:
        bias = weights.vector("bias", rows) if "bias" in weights else None
        return Linear([weights.matrix("weight", rows, depth)], bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        parts, end = [], 0
        for matrix in self.matrices:
            y = record((linear, FORMATS[matrix.format]), x, step.matrix(matrix))
            start, end = end, end + y.shape[1]
            parts.append(y if self.bias is None else y + step.tensor(self.bias[start:end]))
        return concat(parts, 1) if len(parts) > 1 else parts[0]


class Embedding(nn.Module):
    def __init__(self, table: Rows) -> None:
        self.table = table

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        recipe = embedding, FORMATS[self.table.format], self.table.depth
        return record(recipe, step.matrix(self.table), tokens)


class RMSNorm(nn.Module):
    """Over the last axis. `scale` may have more."""

    def __init__(self, scale: np.ndarray, epsilon: float) -> None:
        self.scale, self.epsilon = scale, epsilon

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return nn.functional.rms_norm(x, x.shape[-1], eps=self.epsilon) * step.tensor(self.scale)


class GatedMLP(nn.Module):
    def __init__(self, config: Config, weights: Weights, activation: Callable[[Tensor], Tensor]) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.gate_proj = Linear.of(weights / "gate_proj", inner, width)
        self.up_proj = Linear.of(weights / "up_proj", inner, width)
        self.down_proj = Linear.of(weights / "down_proj", width, inner)
        self.activation = activation

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x, step)) * self.up_proj(x, step), step)


class Attention(nn.Module):
    """Causal, over the KV cache. With a `window`, a token sees that many positions."""

    def __init__(self, config: Config, weights: Weights, rope: Rope, window: int | None) -> None:
        width, heads = config.size("hidden_size"), Heads.of(config)
        is_paired = config.is_gguf and config.get("model_type") == "llama"
        matrices, biases = [], []
        for name, count in {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}.items():
            own, rows, paired = weights / name, count * heads.size, count * (is_paired and name != "v_proj")
            matrices.append(own.matrix("weight", rows, width, paired))
            biases.append(own.vector("bias", rows, paired) if "bias" in own else np.zeros(rows, np.float32))
        bias = np.concatenate(biases)
        self.qkv_proj = Linear(matrices, bias if bias.any() else None)
        self.o_proj = Linear.of(weights / "o_proj", width, heads.queries * heads.size)
        self.heads, self.rope, self.window, self.scale = heads, rope, window, heads.size**-0.5
        self.qk_norm: RMSNorm | None = None

    def normalize_heads(self, queries: RMSNorm, keys: RMSNorm) -> None:
        scales = [queries.scale] * self.heads.queries + [keys.scale] * self.heads.keys
        self.qk_norm = RMSNorm(np.stack(scales), queries.epsilon)

    def forward(self, x: Tensor, step: Step, rows: Tensor | None = None) -> Tensor:
        """Every token is cached. The result is only for `rows`, if they are given."""
        queries, keys, size = self.heads
        qkv = record((reshape_rows, (queries + 2 * keys, size)), self.qkv_proj(x, step))
        qk, v = narrow(qkv, 1, 0, queries + keys), narrow(qkv, 1, queries + keys, keys)
        if self.qk_norm:
            qk = self.qk_norm(qk, step)
        qk = record((rotate,), qk, *step.rotation(self.rope))
        y = record(
            (attend, self.scale, self.window),
            *(narrow(qk, 1, 0, queries), narrow(qk, 1, queries, keys), v),
            *step.new_cache(keys, size),
            *(step.page_table, step.sequences, step.positions),
        )
        y = record((reshape_rows, (queries * size,)), y)
        return self.o_proj(y if rows is None else y[rows], step)
