"""Chooses each token from its logits.

Every draw is exact, yet few take the exponential of the whole vocabulary. The logits are read as a grid, and
each column's largest, its peak, bounds the rest of it.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.errors import InputError, ModelError

MAX_LOGPROBS = 20
MAX_BIAS = 100
_COLDEST = 1e-5  # Lower temperatures are greedy, before their inverses overflow.
_ROWS = 64
_TRIALS = 3 * _ROWS  # At least one proposal in `_ROWS` is accepted, on average.


class OptionError(InputError):
    """An option is unknown, or has a value that it can't have."""

    def __init__(self, cause: str, *, remedy: str = "", option: str = "") -> None:
        super().__init__(cause, remedy=remedy)
        self.option = option


def check_number(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> None:
    kind: Any = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        remedy = f"give it a {'whole ' * whole}number from {low:,} to {high:,}"
        raise OptionError(f"{name} is {value!r:.60}", remedy=remedy, option=name)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The options apply in this order."""

    repetition_penalty: float = 1.0  # Divides the logits of tokens in the prompt or the answer.
    presence_penalty: float = 0.0  # Subtracted from those of tokens in the answer.
    frequency_penalty: float = 0.0  # Subtracted for each time that they are in it.
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 keep all.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logprobs: int | None = None  # How many of the likeliest tokens to report beside the chosen one.

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("temperature", self.temperature, 0, 100)
        check_number("top_k", self.top_k, -1, 2**31 - 1, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, MAX_LOGPROBS, whole=True)
        if not isinstance(self.logit_bias, Mapping):
            cause = f"logit_bias is {self.logit_bias!r:.60}"
            raise OptionError(cause, remedy="map token ids to numbers", option="logit_bias")
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -MAX_BIAS, MAX_BIAS)


class Choice(NamedTuple):
    token: int
    # The model's own, before any penalty, bias or temperature.
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None  # The likeliest first.


class Sampler:
    """For one sequence."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocabulary_size: int) -> None:
        self._sampling, self._size = sampling, vocabulary_size
        for token in sampling.logit_bias:
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary_size:
                remedy = f"use ids from 0 to {vocabulary_size - 1:,}"
                raise OptionError(
                    f"logit_bias names the token {token!r:.60}", remedy=remedy, option="logit_bias"
                )
        self._offsets = _Sparse(sampling.logit_bias)
        self._is_repetition_penalised = sampling.repetition_penalty != 1
        self._repeated = _Sparse(dict.fromkeys(prompt, 0.0) if self._is_repetition_penalised else {})
        self._answered: set[int] = set()
        self._columns = -(-vocabulary_size // _ROWS)
        self._random: np.random.Generator
        self._is_greedy = sampling.temperature < _COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        if not self._is_greedy:
            self._random = np.random.default_rng(
                None if sampling.seed is None else int(sampling.seed) % 2**64
            )

    def choose(self, logits: np.ndarray) -> Choice:
        """Overwrites `logits`, a float32 row."""
        wanted = self._sampling.logprobs
        if wanted is None:
            return Choice(self._next(logits))
        original, peaks = logits.copy(), self._peaks(logits)
        token = self._next(logits)
        top = peaks.item(peaks.argmax())
        total = top + math.log(_weights(original, top, 1.0).sum())
        best = _at_least(original, _kth_largest(peaks, wanted)) if wanted else np.zeros(0, np.intp)
        best = best[np.argsort(-original[best], kind="stable")[:wanted]]
        top_logprobs = {int(each): float(original[each]) - total for each in best}
        return Choice(token, float(original[token]) - total, top_logprobs)

    def _next(self, logits: np.ndarray) -> int:
        sampling = self._sampling
        if self._is_repetition_penalised:
            seen = logits[self._repeated.tokens]
            penalty = float(sampling.repetition_penalty)
            logits[self._repeated.tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self._offsets.tokens.size:
            logits[self._offsets.tokens] += self._offsets.values
        if self._is_greedy:
            token = int(logits.argmax())
            _check_finite(logits.item(token))
        else:
            token = self._draw(logits)
        if self._is_repetition_penalised:
            self._repeated.add(token, 0.0)
        if sampling.presence_penalty or sampling.frequency_penalty:
            presence = 0 if token in self._answered else sampling.presence_penalty
            self._offsets.add(token, -presence - sampling.frequency_penalty)
            self._answered.add(token)
        return token

    def _peaks(self, logits: np.ndarray) -> np.ndarray:
        ragged = self._size % self._columns
        peaks = logits[: self._size - ragged].reshape(-1, self._columns).max(axis=0)
        if ragged:
            np.maximum(peaks[:ragged], logits[-ragged:], out=peaks[:ragged])
        return peaks

    def _draw(self, logits: np.ndarray) -> int:
        sampling, peaks = self._sampling, self._peaks(logits)
        temperature, top_p, top = float(sampling.temperature), sampling.top_p, peaks.item(peaks.argmax())
        _check_finite(top)
        floor = top + temperature * math.log(sampling.min_p) if sampling.min_p else -math.inf
        if 0 < sampling.top_k < self._size:
            tokens = _at_least(logits, _kth_largest(peaks, sampling.top_k))
            ranked = np.sort(logits[tokens])[::-1][: sampling.top_k]
            floor = max(floor, self._nucleus_floor(ranked, top) if top_p < 1 else ranked[-1])
            return self._draw_among(logits, tokens[logits[tokens] >= floor], top)
        edges = _weights(peaks, top, temperature).cumsum(dtype=np.float64)
        if sampling.min_p:
            token = self._draw_among(logits, _at_least(logits, floor), top)
        else:
            token = self._draw_from_all(logits, peaks, edges)
        if top_p == 1 or logits.item(token) == top:
            return token
        # The draw stands if it fell in the nucleus. The peaks, a part of the total, usually show that it did.
        likelier = (logits > logits[token]).nonzero()[0]
        mass = _weights(logits[likelier], top, temperature).sum()
        if mass < top_p * edges[-1] or mass < top_p * (total := _weights(logits, top, temperature).sum()):
            return token
        floor = self._nucleus_floor(np.sort(logits[likelier])[::-1], top, float(total))
        return self._draw_among(logits, likelier[logits[likelier] >= floor], top)

    def _nucleus_floor(self, ranked: np.ndarray, top: float, total: float | None = None) -> float:
        """The lowest of the falling logits that `top_p` keeps."""
        edges = _weights(ranked, top, self._sampling.temperature).cumsum(dtype=np.float64)
        return ranked.item(edges[:-1].searchsorted(self._sampling.top_p * (total or edges[-1])))

    def _draw_among(self, logits: np.ndarray, tokens: np.ndarray, top: float) -> int:
        edges = _weights(logits[tokens], top, self._sampling.temperature).cumsum(dtype=np.float64)
        return tokens.item(edges[:-1].searchsorted(self._random.random() * edges[-1], "right"))

    def _draw_from_all(self, logits: np.ndarray, peaks: np.ndarray, edges: np.ndarray) -> int:
        """Rejection sampling: a column by its peak's weight, then any row, kept by its share of that."""
        while True:
            across, down, chance = self._random.random((3, _TRIALS))
            columns = edges[:-1].searchsorted(across * edges[-1], "right")
            tokens = (down * _ROWS).astype(np.intp) * self._columns + columns
            share = np.exp(
                (logits.take(tokens, mode="clip") - peaks[columns]).clip(max=0) / self._sampling.temperature
            )
            is_kept = (chance < share) & (tokens < self._size)
            if is_kept[first := is_kept.argmax()]:
                return tokens.item(first)


class _Sparse:
    """A number for each of a few tokens, in arrays."""

    def __init__(self, values: Mapping[int, float]) -> None:
        self._places = {token: place for place, token in enumerate(values)}
        self.tokens = np.array(list(values), np.intp)
        self.values = np.array(list(values.values()), np.float32)

    def add(self, token: int, value: float) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place < self.tokens.size:
            self.values[place] += value
        else:
            self.tokens = np.concatenate((self.tokens, (token,)))
            self.values = np.concatenate((self.values, (value,)), dtype=np.float32)


def _weights(logits: np.ndarray, top: float, temperature: float) -> np.ndarray:
    weights = logits - top
    if temperature != 1:
        weights *= 1 / temperature
    return np.exp(weights, out=weights)


def _at_least(logits: np.ndarray, floor: float) -> np.ndarray:
    return (logits >= floor).nonzero()[0]


def _kth_largest(peaks: np.ndarray, k: int) -> float:
    """At least k logits reach it."""
    return np.partition(peaks, -k).item(-k) if k <= peaks.size else -math.inf


def _check_finite(top: float) -> None:
    if not math.isfinite(top):
        raise ModelError(f"the model gave a logit of {top}", remedy="check that its file is not damaged")
