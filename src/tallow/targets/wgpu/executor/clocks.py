"""Times each step while a profile listens: by the GPU's own timestamps, or else one step at a time."""

from __future__ import annotations

import threading
from time import perf_counter_ns

import numpy as np

from tallow.driver import trace
from tallow.targets.wgpu.executor import native
from tallow.targets.wgpu.executor.memory import QUERIES
from tallow.targets.wgpu.executor.session import Session

_MOST_STEPS = 512  # Between two readings of the timestamps.


def _report(name: str, step: trace.StepReport, begin: int, end: int) -> None:
    trace.report(trace.Span("kernels", name, begin, end, threading.get_ident(), trace.tag.get(), step))


class HostClock:
    """For an adapter without timestamp queries."""

    method = "the host's clock round a submission of each step, which includes the driver's delay"

    def __init__(self, session: Session) -> None:
        self._stream = session.stream
        self._steps: list[tuple[str, trace.StepReport]] = []

    @property
    def is_full(self) -> bool:
        return bool(self._steps)

    def start(self, name: str, step: trace.StepReport) -> None:
        """The next dispatch is this step's."""
        self._steps.append((name, step._replace(clock=self.method)))

    def collect(self) -> None:
        """Submits, waits and reports."""
        steps, self._steps, begin = self._steps, [], perf_counter_ns()
        self._stream.wait()
        for name, step in steps:
            _report(name, step, begin, perf_counter_ns())

    def reset(self) -> None:
        self._steps = []


class GpuClock(HostClock):
    method = "timestamp queries"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._queries = session.gpu.create_query_set(type="timestamp", count=2 * _MOST_STEPS)
        self._results = session.memory.take(16 * _MOST_STEPS, QUERIES, lasting=True)
        self._tick = native.nanoseconds_per_tick(session.gpu.queue)

    @property
    def is_full(self) -> bool:
        return len(self._steps) == _MOST_STEPS

    def start(self, name: str, step: trace.StepReport) -> None:
        # Only the ends of a pass can be timed on every adapter.
        first = 2 * len(self._steps)
        self._stream.begin_pass(
            {
                "query_set": self._queries,
                "beginning_of_pass_write_index": first,
                "end_of_pass_write_index": first + 1,
            }
        )
        super().start(name, step)

    def collect(self) -> None:
        steps, self._steps, stream, found = self._steps, [], self._stream, []
        if not steps:
            return
        stream.encoder().resolve_query_set(self._queries, 0, 2 * len(steps), self._results.slab.buffer, 0)
        stream.read(
            self._results.slab, 16 * len(steps), lambda data: found.append(np.array(data).view(np.int64))
        )
        begin = perf_counter_ns()
        stream.wait()
        end = perf_counter_ns()
        stream.settle()
        # The GPU's clock has a zero of its own, so its last reading is set at the end of the wait.
        ticks = np.maximum.accumulate(found[0])
        times = (end - ((ticks[-1] - ticks) * self._tick).astype(np.int64)).clip(begin, end).tolist()
        for index, (name, step) in enumerate(steps):
            _report(name, step, times[2 * index], times[2 * index + 1])


def clock_for(session: Session) -> HostClock:
    return (GpuClock if session.has_timestamps else HostClock)(session)
