"""The hook that profilers are built on: spans of time, reported to whoever listens.

Spans of one thread may nest, as a compile does in a plan. Times are those of `time.perf_counter_ns`.
A queued call's spans arrive once it has finished, on whichever thread notices, and by the time that
its `result()` or a `synchronize()` returns.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any, Literal, NamedTuple

from tallow.ir.errors import Origin

Phase = Literal[
    "load",  # Reading a model and building its graphs.
    "plan",
    "compile",
    "cache load",
    "bind",
    "pack",
    "allocation",
    "upload",  # Converting or copying inputs.
    "queued",  # From a submit to the start of its work. No thread spends this time.
    "queue wait",  # A thread blocked on a result, a synchronize or a full queue.
    "kernels",
    "host steps",
    "readback",
]


class StepReport(NamedTuple):
    """The `detail` of a step's span."""

    position: int
    algorithm: str
    origins: tuple[Origin, ...]
    flops: int
    traffic: int
    declined: tuple[str, ...]
    jobs: int
    workers: tuple[tuple[int, int, int], ...]  # (worker, begin, end) for each one that ran a job.


class Span(NamedTuple):
    phase: Phase
    name: str
    begin: int
    end: int
    thread: int  # The `threading.get_ident` of the thread that spent the time.
    tag: Any  # What `tag` held where the call was made.
    detail: Any = None  # A StepReport for a step; for a wait on a result, the tag of the awaited call.


Listener = Callable[[Span], None]

# Hot paths test this list, and do nothing more while it is empty.
listeners: list[Listener] = []
# A profiler or a front end sets this around a call to recognise the call's spans.
tag: ContextVar[Any] = ContextVar("tallow.trace.tag", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Reports every thread's spans to `listener`."""
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def report(finished: Span) -> None:
    for listener in tuple(listeners):
        listener(finished)


class _Timer:
    def __init__(self, phase: Phase, name: str, detail: Any) -> None:
        self._phase, self._name, self._detail = phase, name, detail

    def __enter__(self) -> None:
        self._begin = perf_counter_ns()

    def __exit__(self, *exception: object) -> None:
        end, thread = perf_counter_ns(), threading.get_ident()
        report(Span(self._phase, self._name, self._begin, end, thread, tag.get(), self._detail))


_UNHEARD = contextlib.nullcontext()


def span(phase: Phase, name: str = "", detail: Any = None) -> contextlib.AbstractContextManager[None]:
    return _Timer(phase, name, detail) if listeners else _UNHEARD
