"""The frequencies of rotary position embeddings (RoPE), with the scalings that lengthen a context."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tallow.llm.config import Config


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # Radians for each position, of each pair of features.
    amplitude: float = 1.0


def read_rope(config: Config, head_size: int, divisors: np.ndarray | None = None) -> Rope:
    """GGUF stores Llama 3's scaling as `divisors` of the frequencies."""
    given = config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    given = given.with_defaults(
        rope_type=given.get("type"),
        rope_theta=config.get("rope_theta"),
        partial_rotary_factor=config.get("partial_rotary_factor"),
    )
    given.choice("partial_rotary_factor", (1,))
    config.choice("rotary_dim", (head_size,))
    theta = given.number("rope_theta", 10_000)
    kind = given.choice("rope_type", ("default", "linear", "llama3", "yarn"))
    if theta <= 1:
        raise given.error("rope_theta", "a number above 1")
    plain, amplitude = theta ** -(np.arange(0, head_size, 2) / head_size), 1.0
    factor = 1.0 if kind == "default" else given.number("factor")
    trained = given.size("original_max_position_embeddings", config.size("max_position_embeddings"))
    kept = np.zeros_like(plain)  # How much of each frequency is left as it is.
    with np.errstate(all="ignore"):
        if kind == "llama3":
            low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
            kept = _ramp(trained * plain / math.tau, low, high)
        elif kind == "yarn":
            kept, amplitude = _yarn(given, head_size, theta, trained, factor)
        frequencies = plain * (kept + (1 - kept) / factor) / (1 if divisors is None else divisors)
        return Rope(tuple(frequencies.astype(np.float32).tolist()), amplitude)


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1)


def _yarn(given: Config, size: int, theta: float, trained: int, factor: float) -> tuple[np.ndarray, float]:
    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(trained / (times * math.tau), theta)

    if given.get("mscale") and given.get("mscale_all_dim"):
        raise given.error("mscale", "none")
    low, high = pair_that_turns(given.number("beta_fast", 32)), pair_that_turns(given.number("beta_slow", 1))
    if given.choice("truncate", (True, False)):
        low, high = math.floor(low), math.ceil(high)
    amplitude = given.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return 1 - _ramp(np.arange(size // 2), max(low, 0), min(high, size - 1)), amplitude
