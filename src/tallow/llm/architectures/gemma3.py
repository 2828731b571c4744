"""Gemma 3's text model: norms on both sides of each sublayer, and mostly local attention."""

from __future__ import annotations

import functools
from typing import ClassVar

from tallow import nn
from tallow.lazy.tensors import Tensor
from tallow.llm.architectures.llama import Llama
from tallow.llm.layers import Attention, GatedMLP, RMSNorm
from tallow.llm.rope import read_rope
from tallow.llm.tracing import Step
from tallow.llm.weights import Weights


class Block(nn.Module):
    def __init__(self, model: Llama, weights: Weights, attention: Attention) -> None:
        model.config.choice("hidden_activation", ("gelu_pytorch_tanh",))
        gelu = functools.partial(nn.functional.gelu, approximate="tanh")
        self.input_layernorm = model.read_norm(weights / "input_layernorm")
        self.self_attn = attention
        self.post_attention_layernorm = model.read_norm(weights / "post_attention_layernorm")
        self.pre_feedforward_layernorm = model.read_norm(weights / "pre_feedforward_layernorm")
        self.mlp = GatedMLP(model.config, weights / "mlp", gelu)
        self.post_feedforward_layernorm = model.read_norm(weights / "post_feedforward_layernorm")

    def forward(self, x: Tensor, step: Step, rows: Tensor | None) -> Tensor:
        y = self.self_attn(self.input_layernorm(x, step), step, rows)
        x = (x if rows is None else x[rows]) + self.post_attention_layernorm(y, step)
        y = self.mlp(self.pre_feedforward_layernorm(x, step), step)
        return x + self.post_feedforward_layernorm(y, step)


class Gemma3(Llama):
    block = Block
    # The published configs of the larger models leave these out.
    defaults: ClassVar = {
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }

    def read_norm(self, weights: Weights, size: int | None = None) -> RMSNorm:
        norm = super().read_norm(weights, size)
        norm.scale += not self.config.is_gguf  # GGUF's have the 1 added already.
        return norm

    def read_attention(self, weights: Weights, index: int) -> Attention:
        config = self.config
        config.choice("use_bidirectional_attention", (False,))
        config.choice("attn_logit_softcapping", (0,))
        if config.get("layer_types"):
            is_local = self.is_listed_as_sliding(index)
        else:
            is_local = bool((index + 1) % config.size("sliding_window_pattern", 6))
        ropes = config.part("rope_parameters")
        own = config.with_values(rope_parameters=ropes.get(f"{'sliding' if is_local else 'full'}_attention"))
        if is_local:
            own = own.with_values(rope_scaling=None, rope_theta=config.get("rope_local_base_freq", 10_000))
        window = config.size("sliding_window", 4096) if is_local else None
        attention = Attention(config, weights, read_rope(own, self.head_size), window)
        attention.scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        attention.normalize_heads(*(self.read_norm(weights / f"{x}_norm", self.head_size) for x in "qk"))
        return attention

    def forward(self, step: Step) -> Tensor:
        logits = self.decode(self.embed_tokens(step.tokens, step) * self.width**0.5, step)
        if self.config.get("final_logit_softcapping"):
            cap = self.config.number("final_logit_softcapping")
            logits = (logits / cap).tanh() * cap
        return logits
