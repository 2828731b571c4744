"""A model's hyperparameters, under the names that transformers gives them. GGUF's are translated to those."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tallow.errors import ModelError

MAX_SIZE = 1 << 30
MAX_LAYERS = 1024
# By `model_type`: the module in `architectures`, and its class.
ARCHITECTURES = {
    "llama": "llama.Llama",
    "mistral": "llama.Mistral",
    "qwen2": "qwen2.Qwen2",
    "qwen3": "qwen3.Qwen3",
    "gemma3_text": "gemma3.Gemma3",
}
_GGUF_ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
_GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.dimension_count": "rotary_dim",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GGUF_ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_GGUF_NAMES = {ours: theirs for theirs, ours in _GGUF_KEYS.items()}
_GEMMA_27B_LAYERS = 62


def brief(value: Any) -> str:
    """Something from a file, fit for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


class Config:
    """Each value is checked as it is read. One that is absent or null takes the default, if there is one."""

    def __init__(self, values: Mapping[str, Any], source: str, *, is_gguf: bool = False) -> None:
        self.values, self.source, self.is_gguf = values, source, is_gguf

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, limit: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= limit:
            raise self.error(key, f"a whole number from 1 to {limit:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-30 <= value <= 1e30:
            raise self.error(key, "a positive number")
        return float(value)

    def choice(self, key: str, choices: tuple[Any, ...]) -> Any:
        """The first is the default."""
        value = self.get(key, choices[0])
        if type(value) not in (str, int, float, bool) or value not in choices:
            raise self.error(key, " or ".join(map(repr, choices)))
        return value

    def part(self, key: str) -> Config:
        if not isinstance(values := self.get(key, {}), dict):
            raise self.error(key, "an object")
        return Config(values, self.source)

    def with_defaults(self, **defaults: Any) -> Config:
        return Config(defaults | dict(self.values), self.source, is_gguf=self.is_gguf)

    def with_values(self, **values: Any) -> Config:
        return Config({**self.values, **values}, self.source, is_gguf=self.is_gguf)

    def error(self, key: str, wanted: str) -> ModelError:
        found = "is missing" if self.get(key) is None else f"is {brief(self.values[key])}"
        name = _GGUF_NAMES.get(key, key) if self.is_gguf else key
        cause = f"{name} {found} in {self.source}, where tallow takes {wanted}"
        return ModelError(cause, remedy="check that the file is not damaged, or use another model")


def _unknown_architecture(name: Any, source: str) -> ModelError:
    cause = f"{source} has the architecture {brief(name)}, which tallow.llm does not implement"
    return ModelError(cause, remedy="use a Llama, Mistral, Qwen2, Qwen3 or Gemma 3 model, or export to ONNX")


def from_transformers(values: Mapping[str, Any], source: str) -> Config:
    config = Config(values, source)
    if config.get("quantization_config"):
        method = brief(config.part("quantization_config").get("quant_method"))
        cause = f"{source} describes weights quantised by {method}, which tallow does not read"
        raise ModelError(cause, remedy="use a GGUF file, or the original weights with quantize=")
    kind = values.get("model_type")
    if kind == "gemma3":  # It has a vision tower too.
        text = config.part("text_config").with_values(model_type="gemma3_text")
        return text.with_defaults(tie_word_embeddings=config.get("tie_word_embeddings", True))
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise _unknown_architecture(kind, source)
    return config


def from_gguf(metadata: Mapping[str, Any], source: str) -> Config:
    kind = metadata.get("general.architecture")
    if not isinstance(kind, str) or kind not in _GGUF_ARCHITECTURES:
        raise _unknown_architecture(kind, source)
    own = {
        key.removeprefix(f"{kind}."): value[: MAX_LAYERS + 1].tolist()
        if isinstance(value, np.ndarray)
        else value
        for key, value in metadata.items()
        if key.startswith(f"{kind}.")
    }
    given = Config(own, source)
    given.choice("expert_count", (0,))
    given.choice("attention.causal", (True,))
    for key in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor"):
        given.choice(f"rope.scaling.{key}", (1,))
    given.choice("rope.scaling.yarn_log_multiplier", (0,))
    values = {ours: own[theirs] for theirs, ours in _GGUF_KEYS.items() if theirs in own}
    values["model_type"] = _GGUF_ARCHITECTURES[kind]
    scaling = {ours: own.get(f"rope.scaling.{theirs}") for theirs, ours in _GGUF_ROPE_KEYS.items()}
    scaling["factor"] = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if scaling["factor"]:
        name = given.choice("rope.scaling.type", ("linear", "yarn", "none"))
        values["rope_scaling"] = scaling | {"rope_type": "default" if name == "none" else name}
    config = Config(values, source, is_gguf=True)
    if kind == "gemma3":
        values |= _gemma_values(given, config)
    return config


def _gemma_values(given: Config, config: Config) -> dict[str, Any]:
    """GGUF does not store the scale of attention, which differs only in the largest model."""
    even = math.ceil(config.size("hidden_size") / config.size("num_attention_heads"))
    is_largest = config.size("num_hidden_layers") == _GEMMA_27B_LAYERS
    values: dict[str, Any] = {"query_pre_attn_scalar": even if is_largest else config.size("head_dim", even)}
    values["sliding_window"] = given.get("attention.sliding_window", MAX_SIZE)
    values["sliding_window_pattern"] = pattern = given.get("attention.sliding_window_pattern")
    if isinstance(pattern, list) and all(isinstance(each, int) for each in pattern):
        values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
    return values
