"""Llama, which SmolLM2 is too, and Mistral. The other architectures are variations on it."""

from __future__ import annotations

from typing import Any, ClassVar

from tallow import nn
from tallow.lazy.tensors import Tensor
from tallow.llm.config import MAX_LAYERS, Config
from tallow.llm.layers import Attention, Embedding, GatedMLP, Heads, Linear, RMSNorm
from tallow.llm.rope import read_rope
from tallow.llm.tracing import Step
from tallow.llm.weights import Weights


class Block(nn.Module):
    def __init__(self, model: Llama, weights: Weights, attention: Attention) -> None:
        model.config.choice("hidden_act", ("silu", "swish"))
        self.input_layernorm = model.read_norm(weights / "input_layernorm")
        self.self_attn = attention
        self.post_attention_layernorm = model.read_norm(weights / "post_attention_layernorm")
        self.mlp = GatedMLP(model.config, weights / "mlp", nn.functional.silu)

    def forward(self, x: Tensor, step: Step, rows: Tensor | None) -> Tensor:
        x = (x if rows is None else x[rows]) + self.self_attn(self.input_layernorm(x, step), step, rows)
        return x + self.mlp(self.post_attention_layernorm(x, step), step)


class Llama(nn.Module):
    block: ClassVar[Any] = Block
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config = config.with_defaults(**self.defaults)
        self.width, self.max_tokens = config.size("hidden_size"), config.size("max_position_embeddings")
        self.depth, self.head_size = config.size("num_hidden_layers", limit=MAX_LAYERS), Heads.of(config).size
        has_divisors = "rope_freqs.weight" in weights
        self.divisors = weights.vector("rope_freqs.weight", self.head_size // 2) if has_divisors else None
        is_tied = config.choice("tie_word_embeddings", (False, True))
        is_tied = is_tied and weights.merge("embed_tokens.weight", "lm_head.weight")
        table = weights.matrix("embed_tokens.weight", None, self.width)
        self.embed_tokens = Embedding(table)
        self.layers = nn.ModuleList()
        for index in range(self.depth):
            own = weights / f"layers.{index}"
            self.layers.append(self.block(self, own, self.read_attention(own / "self_attn", index)))
        self.norm = self.read_norm(weights / "norm")
        self.lm_head = Linear([table]) if is_tied else Linear.of(weights / "lm_head", table.rows, self.width)

    def read_norm(self, weights: Weights, size: int | None = None) -> RMSNorm:
        return RMSNorm(weights.vector("weight", size or self.width), self.config.number("rms_norm_eps", 1e-6))

    def read_attention(self, weights: Weights, index: int) -> Attention:
        rope = read_rope(self.config, self.head_size, self.divisors)
        return Attention(self.config, weights, rope, self.window(index))

    def window(self, index: int) -> int | None:
        return None

    def is_listed_as_sliding(self, index: int) -> bool:
        kinds = self.config.get("layer_types")
        if not isinstance(kinds, list) or len(kinds) != self.depth:
            raise self.config.error("layer_types", f"a list of {self.depth}")
        if kinds[index] not in ("full_attention", "sliding_attention"):
            raise self.config.error("layer_types", "'full_attention' or 'sliding_attention'")
        return bool(kinds[index] == "sliding_attention")

    def decode(self, x: Tensor, step: Step) -> Tensor:
        for layer in self.layers:
            # After the last attention, only the tokens whose logits are wanted matter.
            x = layer(x, step, step.outputs if layer is self.layers[-1] else None)
        return self.lm_head(self.norm(x, step), step)

    def forward(self, step: Step) -> Tensor:
        return self.decode(self.embed_tokens(step.tokens, step), step)


class Mistral(Llama):
    defaults: ClassVar = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def window(self, index: int) -> int | None:
        if self.config.get("layer_types") and not self.is_listed_as_sliding(index):
            return None
        return self.config.size("sliding_window") if self.config.get("sliding_window") else None
