"""Metrics in Prometheus's text format. Its own client would add a tenth to the server's start."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100)


class Counter(dict[str, float]):
    """By the value of its label. Only one thread adds to it."""

    def add(self, amount: float = 1, label: object = "") -> None:
        self[str(label)] = self.get(str(label), 0) + amount


class Histogram:
    """Only one thread adds to it."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = (*bounds, math.inf), [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def samples(self) -> Iterator[tuple[str, float]]:
        counts = list(itertools.accumulate(self._counts))
        for bound, count in zip(self._bounds, counts, strict=True):
            yield f'_bucket{{le="{float(bound) if bound < math.inf else "+Inf"}"}}', count
        yield "_sum", self._sum
        yield "_count", counts[-1]


class Metrics:
    def __init__(self) -> None:
        self._families: list[tuple[str, str, str, Callable]] = []
        self.requests = self.counter(
            "requests_total", "Requests to the model; 499 is a client that left", "status"
        )
        self.queue_seconds = self.histogram("queue_seconds", "A request's wait for its turn")
        self.compute_seconds = self.histogram("compute_seconds", "From a request's turn to its last result")

    def counter(self, name: str, about: str, label: str = "") -> Counter:
        counter = Counter({} if label else {"": 0})

        def samples() -> list[tuple[str, float]]:
            return [(label and f'{{{label}="{value}"}}', count) for value, count in sorted(counter.items())]

        self._families.append((name, "counter", about, samples))
        return counter

    def histogram(self, name: str, about: str, bounds: Sequence[float] = _SECONDS) -> Histogram:
        histogram = Histogram(bounds)
        self._families.append((name, "histogram", about, histogram.samples))
        return histogram

    def gauge(self, name: str, about: str, read: Callable[[], float]) -> None:
        self._families.append((name, "gauge", about, lambda: [("", read())]))

    def text(self) -> str:
        lines = []
        for name, kind, about, samples in self._families:
            lines += [f"# HELP tallow_{name} {about}", f"# TYPE tallow_{name} {kind}"]
            lines += [f"tallow_{name}{suffix} {value}" for suffix, value in samples()]
        return "\n".join(lines) + "\n"
