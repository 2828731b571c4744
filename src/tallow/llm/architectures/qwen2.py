"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and perhaps a window in later layers."""

from __future__ import annotations

from typing import ClassVar

from tallow.llm.architectures.llama import Llama


class Qwen2(Llama):
    defaults: ClassVar = {"max_position_embeddings": 32_768, "sliding_window": 4096}

    def window(self, index: int) -> int | None:
        config = self.config
        if not config.choice("use_sliding_window", (False, True)) or not config.get("sliding_window"):
            return None
        if config.get("layer_types"):
            is_sliding = self.is_listed_as_sliding(index)
        else:
            is_sliding = config.get("max_window_layers") == 0 or index >= config.size("max_window_layers", 28)
        return config.size("sliding_window") if is_sliding else None
