"""What `upscale` and `map` have in common, so that either runs here or on a cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

LOCAL = "local"  # The address of a cluster that we start ourselves.
Advance = Callable[[float], None]  # Told of progress, in files.


class Outcome(NamedTuple):
    source: str
    error: str = ""
    warning: str = ""


class Worker(Protocol):
    """Holds one loaded model. Doing a task twice writes the same file twice, and does no harm."""

    def work(self, tasks: Iterable[Any], advance: Advance) -> Iterator[Outcome]: ...


class JobPlan(NamedTuple):
    tasks: list[Any]
    to_do: int  # Files, of which a task may have many.
    done: int
    others: Sequence[str] = ()  # Inputs whose results an earlier run made, and this one leaves as they are.
