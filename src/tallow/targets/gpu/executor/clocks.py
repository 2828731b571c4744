"""Times each step while a profile listens: by the GPU's own timestamps, or else one step at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import NamedTuple, Protocol

import numpy as np

from tallow.driver import trace
from tallow.driver.interrupt import Interrupt
from tallow.targets.gpu.executor.stream import Stream

MAX_TIMED_STEPS = 512  # Between two readings of the timestamps.
_BY_THE_HOST = "the host's clock round a submission of each step, which includes the driver's delay"
_READ_ZERO = " (the GPU's timestamps read zero)"
_BY_ESTIMATE = "the host's clock round all steps together, shared out by estimate" + _READ_ZERO


class TimedStep(NamedTuple):
    record: Callable[[], None]
    seconds: float  # By estimate.
    name: str
    report: trace.StepReport


class Timestamps(Protocol):
    method: str

    def recording(self, steps: Sequence[TimedStep]) -> Callable[[], None]:
        """A function that records the steps, each between two readings of the GPU's clock."""

    def read(self, count: int) -> np.ndarray | None:
        """[count, 2] nanoseconds from any zero, once the work has finished. None if the driver gave zeros."""


class Clock:
    def __init__(self, stream: Stream, timestamps: Timestamps | None) -> None:
        self._stream, self._timestamps = stream, timestamps
        self._method = timestamps.method if timestamps else _BY_THE_HOST

    def time(self, steps: Sequence[TimedStep], interrupt: Interrupt) -> None:
        """Runs the steps and reports them."""
        while steps:
            interrupt.check()
            count = MAX_TIMED_STEPS if self._timestamps else 1
            self._time_together(steps[:count])
            steps = steps[count:]

    def _time_together(self, steps: Sequence[TimedStep]) -> None:
        timestamps, method = self._timestamps, self._method
        record = timestamps.recording(steps) if timestamps else steps[0].record
        begin = perf_counter_ns()
        record()
        self._stream.note_work(sum(step.seconds for step in steps))
        self._stream.wait()
        end = perf_counter_ns()
        if timestamps is None:
            times = np.array([begin, end])
        elif (readings := timestamps.read(len(steps))) is not None:
            # The GPU's clock has a zero of its own, so its last reading is set at the end of the wait.
            readings = np.maximum.accumulate(readings.reshape(-1))
            times = (end - (readings[-1] - readings)).clip(begin, end)
        else:
            self._timestamps, self._method, method = None, _BY_THE_HOST + _READ_ZERO, _BY_ESTIMATE
            edges = np.cumsum([0, *(step.seconds for step in steps)])
            times = begin + ((end - begin) * edges / edges[-1]).astype(np.int64).repeat(2)[1:-1]
        thread, tag = threading.get_ident(), trace.tag.get()
        for step, (first, last) in zip(steps, times.reshape(-1, 2).tolist(), strict=True):
            trace.report(
                trace.Span("kernels", step.name, first, last, thread, tag, step.report._replace(clock=method))
            )
