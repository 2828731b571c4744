"""Chooses each token from its logits.

Every draw is exact, and none sorts: a token is drawn from all, and if top-k or top-p would have dropped it,
again from those that are likelier.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import random
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tallow.errors import InputError, ModelError
from tallow.targets.cpu.logits import Passes

MAX_LOGPROBS = 20
MAX_BIAS = 100
_COLDEST = 1e-5  # Lower temperatures are greedy, before their inverses overflow.
_LEAST_WEIGHT = 1e-38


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


# A token, its log probability, and those of the likeliest tokens, in order. They are the model's own, before
# any penalty, bias or temperature.
Choice = tuple[int, float | None, dict[int, float] | None]


class Sampler:
    """For one sequence."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocabulary_size: int) -> None:
        self._sampling, self._passes = sampling, Passes(vocabulary_size)
        self._changes, self._places = array("d"), dict[int, int]()  # As `Passes.largest` takes them.
        for token, bias in sampling.logit_bias.items():
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary_size:
                cause = f"logit_bias names the token {token!r:.60}"
                raise OptionError(
                    cause, remedy=f"use ids from 0 to {vocabulary_size - 1:,}", option="logit_bias"
                )
            self._change(token, 1, bias)
        for token in set(prompt) if sampling.repetition_penalty != 1 else ():
            self._change(token, sampling.repetition_penalty, 0)
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._answered: set[int] | None = None if penalties == (1, 0, 0) else set()
        self._top_k = sampling.top_k if 0 < sampling.top_k < vocabulary_size else 0
        self._is_greedy = sampling.temperature < _COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        self._random = random.Random(None if sampling.seed is None else int(sampling.seed) % 2**64).random

    def _change(self, token: int, penalty: float, offset: float) -> None:
        place = self._places.setdefault(token, len(self._changes))
        if place == len(self._changes):
            self._changes.extend((token, penalty, offset))
        else:
            self._changes[place + 1] = penalty
            self._changes[place + 2] += offset

    def choose(self, logits: np.ndarray) -> Choice:
        """Overwrites `logits`, a float32 row."""
        sampling, passes = self._sampling, self._passes
        row = passes.Row.from_buffer(logits)  # type: ignore[arg-type]
        original = None if sampling.logprobs is None else passes.Row.from_buffer_copy(row)
        token, top = passes.largest(row, self._changes)
        if not -math.inf < top < math.inf:
            raise ModelError(
                f"the model gave a logit of {row[token]}", remedy="check that its file is not damaged"
            )
        if not self._is_greedy:
            token = self._draw(row, passes.weigh(row, top, sampling.temperature))
        if self._answered is not None:
            presence = 0 if token in self._answered else sampling.presence_penalty
            self._change(token, sampling.repetition_penalty, -presence - sampling.frequency_penalty)
            self._answered.add(token)
        return (token, None, None) if original is None else (token, *self._logprobs(original, token))

    def _draw(self, weights: Any, total: float) -> int:
        passes, floor = self._passes, self._sampling.min_p * (1 - 1e-6)
        mass = passes.above(weights, floor)[1] if floor else total
        while True:
            token, weight = passes.find(weights, floor, self._random() * mass)
            if token < 0:  # The sums were rounded.
                continue
            if weight == 1 or not (self._top_k or self._sampling.top_p < 1):
                return token
            rank, likelier = passes.above(weights, weight)
            if self._is_kept(weights, weight, rank, likelier, total):
                return token
            floor, mass = weight, likelier

    def _is_kept(self, weights: Any, weight: float, rank: int, likelier: float, total: float) -> bool:
        """By top-k, and then by top-p. `rank` tokens are likelier than this one, and weigh `likelier`."""
        top_k, top_p = self._top_k, self._sampling.top_p
        if 0 < top_k <= rank or (top_p < 1 and likelier >= top_p * total):
            return False
        # top-p is a share of the k likeliest. Their weight is closed in on only as far as the answer needs.
        low, high = _LEAST_WEIGHT, weight
        while top_k and top_p < 1:
            floor = max(math.sqrt(low * high), high / 16)
            count, mass = self._passes.above(weights, floor)
            if not low * (1 + 1e-6) < floor:  # The k-th is one of several equals.
                count, mass = self._passes.above(weights, high)
                return likelier < top_p * (mass + (top_k - count) * high)
            if count <= top_k and likelier < top_p * mass:
                break
            if count >= top_k and likelier >= top_p * mass:
                return False
            low, high = (floor, high) if count > top_k else (low, floor)
        return True

    def _logprobs(self, row: Any, token: int) -> tuple[float, dict[int, float]]:
        chosen, top, best = row[token], self._passes.largest(row)[1], {}
        for _ in range(self._sampling.logprobs or 0):
            other, logit = self._passes.largest(row)
            if logit > -math.inf:
                best[other], row[other] = logit, -math.inf
        for other, logit in best.items():
            row[other] = logit
        total = top + math.log(self._passes.weigh(row, top, 1))
        return chosen - total, {other: logit - total for other, logit in best.items()}
