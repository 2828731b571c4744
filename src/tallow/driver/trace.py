"""The hook that profilers are built on: spans of time, reported to whoever listens.

Spans of one thread may nest, as a compile does in a plan. Times are those of `time.perf_counter_ns`.
A queued call's spans arrive once it has finished, on whichever thread notices, and by the time that
its `result()` or a `synchronize()` returns.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from time import perf_counter_ns
from types import FrameType
from typing import Any, Literal, NamedTuple

import numpy

from tallow.errors import Origin

Phase = Literal[
    "load",  # Reading a model and building its graphs.
    "plan",
    "tune",  # Timing a GPU's tile shapes.
    "compile",
    "cache load",
    "bind",
    "pack",
    "allocation",
    "dispatch",  # Python that hands planned work to a device.
    "upload",  # Converting or copying inputs.
    "queued",  # From a submit to the start of its work. No thread spends this time.
    "queue wait",  # A thread blocked on a result, a synchronize or a full queue.
    "kernels",
    "host steps",
    "readback",
    "profiling",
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
    device: str = "cpu"
    clock: str = ""  # How the step was timed, if not by the host's clock where it ran.
    threads: int = 1  # How many workers would have shared its jobs on an idle machine.


class Site(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int


class Renaming(NamedTuple):
    """The `tag` of a call whose plan is shared: turns the origins in the plan into this call's own."""

    own: Callable[[Origin], Origin]


class Retrace:
    """The `detail` of a trace by `tallow.compile`. The reason is known once the function has run."""

    __slots__ = ("function", "reason")

    def __init__(self, function: str) -> None:
        self.function, self.reason = function, ""  # There is none for a first trace that is kept.


class CallTag:
    """Tells one call from another while a `Recording` listens."""

    __slots__ = ("outer", "site", "thread")

    def __init__(self, outer: Any) -> None:
        self.outer, self.site, self.thread = outer, caller(), threading.get_ident()


class Span(NamedTuple):
    phase: Phase
    name: str
    begin: int
    end: int
    thread: int  # The `threading.get_ident` of the thread that spent the time.
    tag: Any  # What `tag` held where the call was made.
    detail: Any = None  # A StepReport for a step; for a wait on a result, the tag of the awaited call.
    site: Site | None = None  # The line that waited, read back, or called a model with host stages.


Listener = Callable[[Span], None]

# Hot paths test this list, and do nothing more while it is empty.
listeners: list[Listener] = []
# A profiler or a front end sets this around a call to recognise the call's spans.
tag: ContextVar[Any] = ContextVar("tallow.trace.tag", default=None)
_muted: ContextVar[bool] = ContextVar("tallow.trace.muted", default=False)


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


def report_later(spans: Callable[..., Iterable[Span]], *arguments: Any) -> None:
    """Reports `spans(*arguments)`, which a recording only works out once its clock has stopped."""
    for listener in tuple(listeners):
        if type(listener) is Recording:
            listener.deferred.append((spans, arguments))
        else:
            for each in spans(*arguments):
                listener(each)


class Recording:
    """A listener that costs the calls under it as little as it can. It listens inside its `with` block."""

    def __init__(self) -> None:
        self.reported: list[Span] = []
        self.deferred: list[tuple[Callable[..., Iterable[Span]], tuple]] = []

    def __call__(self, finished: Span) -> None:
        self.reported.append(finished)

    def __enter__(self) -> Recording:
        listeners.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        listeners.remove(self)

    def spans(self) -> list[Span]:
        deferred, self.deferred = self.deferred, []
        for spans, arguments in deferred:
            self.reported.extend(spans(*arguments))
        return self.reported


def call_tag() -> Any:
    """The tag for the spans of a call that is being made on this thread."""
    outer = tag.get()
    if type(outer) is not CallTag:
        for listener in listeners:
            if type(listener) is Recording:
                return CallTag(outer)
    return outer


# tallow's own frames, and those of the libraries through which a program reads an array.
_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(numpy.__file__) + os.sep,
    contextlib.__file__,
    threading.__file__,
)


def caller() -> Site | None:
    """None on a thread of tallow's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno) if frame else None


class _Timer:
    __slots__ = ("_begin", "_detail", "_name", "_phase")

    def __init__(self, phase: Phase, name: str, detail: Any) -> None:
        self._begin = perf_counter_ns()
        self._phase, self._name, self._detail = phase, name, detail

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        phase, thread = self._phase, threading.get_ident()
        site = caller() if phase in ("queue wait", "readback", "host steps") else None
        report(Span(phase, self._name, self._begin, perf_counter_ns(), thread, tag.get(), self._detail, site))


_UNHEARD = contextlib.nullcontext()


def span(phase: Phase, name: str = "", detail: Any = None) -> contextlib.AbstractContextManager[None]:
    """Times from now to the end of the `with` block."""
    return _Timer(phase, name, detail) if listeners and not _muted.get() else _UNHEARD


def is_heard() -> bool:
    return bool(listeners) and not _muted.get()


@contextlib.contextmanager
def whole_span(phase: Phase, name: str = "") -> Iterator[None]:
    """One span, for work whose own calls are none of the user's."""
    with span(phase, name):
        token = _muted.set(True)
        try:
            yield
        finally:
            _muted.reset(token)
