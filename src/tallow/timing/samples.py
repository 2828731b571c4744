"""What repeated timings say, and how sure that is. Nothing here assumes a distribution."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tallow.support.forks import cached_property
from tallow.timing.text import printable, table
from tallow.timing.wording import counted, duration

ROUNDS = 12
MIN_ROUNDS = 6  # With fewer, not even the whole range is a 95% interval.
_NOISY_INTERVAL, _NOISY_QUARTILES = 0.15, 0.5  # Widths, as shares of the median.
_MIN_REAL_DIFFERENCE = 0.02  # The placement of code and data in memory alone does this much.


def median_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """The two order statistics that hold the true median between them, by the sign test."""
    ordered, count = sorted(values), len(values)
    skipped, ways, tail = 0, 1, 1
    while True:
        ways = ways * (count - skipped) // (skipped + 1)
        tail += ways
        if 2 * tail / 2**count > 1 - confidence:
            return ordered[skipped], ordered[-1 - skipped]
        skipped += 1


def in_rounds(samples: Sequence[float]) -> list[list[float]]:
    count = min(ROUNDS, len(samples))
    edges = [len(samples) * part // count for part in range(count + 1)]
    return [list(samples[begin:end]) for begin, end in itertools.pairwise(edges)]


@dataclass(frozen=True, repr=False)
class Timing:
    """What `tallow.timeit` returns, in seconds. The first call and the warm-up are not among the samples."""

    first: float
    rounds: list[list[float]]  # The samples, in stretches of consecutive calls.
    warmup: int = 0
    faults: list[str] = field(default_factory=list)

    @cached_property
    def samples(self) -> list[float]:
        return [sample for stretch in self.rounds for sample in stretch]

    @cached_property
    def medians(self) -> list[float]:
        return [statistics.median(stretch) for stretch in self.rounds]

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def max(self) -> float:
        return max(self.samples)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @cached_property
    def median(self) -> float:
        return statistics.median(self.samples)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """95% confidence for the median. Neighbouring calls share their luck, so a round counts once."""
        low, high = median_interval(self.medians)
        return min(low, self.median), max(high, self.median)

    @property
    def warnings(self) -> list[str]:
        low, high = self.interval
        quartiles = statistics.quantiles(self.samples) if len(self.samples) >= MIN_ROUNDS else [0, 0, 0]
        if quartiles[2] - quartiles[0] > _NOISY_QUARTILES * self.median:
            spread = f"the middle half of the calls took {duration(quartiles[0])} to {duration(quartiles[2])}"
        elif high - low > _NOISY_INTERVAL * self.median:
            spread = f"the median could be anywhere from {duration(low)} to {duration(high)}"
        else:
            return list(self.faults)
        noisy = f"The machine was too noisy to tell: {spread}. Stop other programs, or time for longer."
        return [*self.faults, noisy]

    def __repr__(self) -> str:
        low, high = map(duration, self.interval)
        sure = "95%:" if len(self.rounds) >= MIN_ROUNDS else "range:"
        calls = f"{counted(len(self.samples), 'call')} after {self.warmup:,} to warm up"
        others = ", ".join(f"{name} {duration(getattr(self, name))}" for name in ("min", "mean", "max"))
        lines = [
            f"median {duration(self.median)} ({sure} {low} to {high}), {calls}",
            f"{others}; the first call took {duration(self.first)}",
        ]
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


class Ratio(NamedTuple):
    """One median over another, with the interval that their rounds support."""

    value: float
    low: float
    high: float
    is_real: bool

    @staticmethod
    def of(top: Timing, bottom: Timing) -> Ratio:
        """The two took turns, so what the machine did to a round cancels within its pair."""
        pairs = [a / b for a, b in zip(top.medians, bottom.medians, strict=True)]
        value = top.median / bottom.median
        low, high = median_interval(pairs, 0.99)
        low, high = min(low, value), max(high, value)
        differs = (low > 1 or high < 1) and abs(math.log(value)) > _MIN_REAL_DIFFERENCE
        return Ratio(value, low, high, differs and len(pairs) >= MIN_ROUNDS)

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Comparison(Mapping[str, Timing]):
    """What `tallow.compare` returns: each callable's `Timing`, by name."""

    def __init__(self, timings: Mapping[str, Timing]) -> None:
        self._timings = dict(timings)
        self.fastest = min(timings, key=lambda name: timings[name].median)

    def ratio(self, name: str, other: str | None = None) -> Ratio:
        """How many times as long `name` takes as `other`, or else as the fastest."""
        return Ratio.of(self[name], self[self.fastest if other is None else other])

    @property
    def is_real(self) -> bool:
        """Whether the fastest is truly faster than all the others."""
        return len(self) > 1 and all(self.ratio(name).is_real for name in self if name != self.fastest)

    def __getitem__(self, name: str) -> Timing:
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def __repr__(self) -> str:
        rows = []
        for name in sorted(self, key=lambda name: self[name].median):
            ratio = self.ratio(name)
            verdict = "a real difference" if ratio.is_real else "can't be told apart"
            verdict = "fastest" if name == self.fastest else f"{ratio} as long: {verdict}"
            rows.append((name, duration(self[name].median), verdict))
        warnings = [f"warning: {printable(name)}: {text}" for name in self for text in self[name].warnings]
        return "\n".join(table(rows, "<><") + warnings)
