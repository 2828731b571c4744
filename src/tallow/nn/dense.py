"""Linear layers, embeddings and attention."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallow.errors import InputError, ShapeError
from tallow.lazy import layers
from tallow.lazy.arguments import positive
from tallow.lazy.creation import Where
from tallow.lazy.functions import together
from tallow.lazy.recipes import layers as recipes
from tallow.lazy.recording import record
from tallow.lazy.tensors import Tensor
from tallow.nn.modules import Module
from tallow.nn.weights import Weights, normal, or_fresh, uniform


class Linear(Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Where = None,
        weights: Weights | None = None,
    ) -> None:
        self.in_features = positive(in_features, "in_features")
        self.out_features = positive(out_features, "out_features")
        weights, initial = or_fresh(weights, device), uniform(in_features)
        self.weight = weights.get("weight", (out_features, in_features), initial)
        self.bias = weights.get("bias", [out_features], initial) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return layers.linear(x, self.weight, self.bias)


class Embedding(Module):
    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None,
        *, device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise InputError(f"padding_idx is {padding_idx}", remedy=f"give a row among the {num_embeddings}")

        def initial(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            table = normal(random, shape)
            if padding_idx is not None:
                table[padding_idx] = 0
            return table

        self.weight = or_fresh(weights, device).get("weight", (num_embeddings, embedding_dim), initial)

    def forward(self, indices: Tensor) -> Tensor:
        return layers.embedding(indices, self.weight)


class MultiheadAttention(Module):
    """As in PyTorch, a bool mask is true where a query may not look. The weights cost nothing unless read."""

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True,
        *, kdim: int | None = None, vdim: int | None = None, batch_first: bool = False,
        device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.embed_dim, self.num_heads = positive(embed_dim, "embed_dim"), positive(num_heads, "num_heads")
        self.batch_first, weights = batch_first, or_fresh(weights, device)
        if embed_dim % num_heads:
            cause = f"{embed_dim} features don't divide into {num_heads} heads"
            raise InputError(cause, remedy="make embed_dim a multiple of num_heads")
        widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.in_proj_weight = None
        if len(set(widths)) == 1:
            self.in_proj_weight = weights.get("in_proj_weight", (3 * embed_dim, embed_dim))
        else:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                weights.get(f"{name}_proj_weight", (embed_dim, width))
                for name, width in zip("qkv", widths, strict=True)
            )
        self.in_proj_bias = weights.get("in_proj_bias", [3 * embed_dim], 0) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, weights=weights / "out_proj")

    def _projected(self, inputs: list[Tensor]) -> list[Tensor]:
        joined, bias = self.in_proj_weight, self.in_proj_bias
        if joined is not None and inputs[0] is inputs[1] is inputs[2]:
            return layers.linear(inputs[0], joined, bias).chunk(3, -1)
        matrices = (
            [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
            if joined is None
            else joined.chunk(3)
        )
        return list(map(layers.linear, inputs, matrices, [None] * 3 if bias is None else bias.chunk(3)))

    def _masks(self, key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> list[Tensor]:
        masks = [] if key_padding_mask is None else [key_padding_mask[..., None, None, :]]
        if attn_mask is not None:
            masks.append(attn_mask.unflatten(0, (-1, self.num_heads)) if attn_mask.ndim == 3 else attn_mask)
        if any(mask.dtype.kind not in "bf" for mask in masks):
            raise InputError(
                "a mask holds integers", remedy="give bools that are true where to hide, or floats to add"
            )
        return [~mask if mask.dtype.kind == "b" else mask for mask in masks]

    def forward(
        self, query: Any, key: Any, value: Any, key_padding_mask: Any = None, need_weights: bool = True,
        attn_mask: Any = None, average_attn_weights: bool = True, is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        *inputs, key_padding_mask, attn_mask = together(query, key, value, key_padding_mask, attn_mask)
        rank = inputs[0].ndim
        if rank not in (2, 3) or any(x.ndim != rank for x in inputs):
            cause = f"query, key and value have {[x.ndim for x in inputs]} axes"
            raise ShapeError(
                cause, remedy="give each a length and a feature axis, and all or none a batch axis"
            )
        order = (1, 2, 0, 3) if rank == 3 and not self.batch_first else (0, 2, 1, 3)
        parts = [(x if rank == 3 else x.unsqueeze(0)) for x in self._projected(inputs)]
        operands = [x.unflatten(2, (self.num_heads, -1)).permute(order) for x in parts]
        operands += self._masks(key_padding_mask, attn_mask)
        heads = record((recipes.attention, (None, bool(is_causal), "output")), *operands)
        output = self.out_proj(heads.permute([order.index(axis) for axis in range(4)]).flatten(2))
        if not need_weights:
            return output if rank == 3 else output.squeeze(0), None
        weights = record((recipes.attention, (None, bool(is_causal), "weights")), *operands)
        weights = weights.mean(1) if average_attn_weights else weights
        return (output, weights) if rank == 3 else (output.squeeze(0), weights.squeeze(0))
