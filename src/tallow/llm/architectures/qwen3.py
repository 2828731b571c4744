"""Qwen3: Qwen2 with each head's queries and keys normalised."""

from __future__ import annotations

from tallow.llm.architectures.qwen2 import Qwen2
from tallow.llm.layers import Attention
from tallow.llm.weights import Weights


class Qwen3(Qwen2):
    def read_attention(self, weights: Weights, index: int) -> Attention:
        attention = super().read_attention(weights, index)
        attention.normalize_heads(*(self.read_norm(weights / f"{x}_norm", self.head_size) for x in "qk"))
        return attention
