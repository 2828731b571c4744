"""Timestamp queries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.targets.gpu.executor.clocks import MAX_TIMED_STEPS, TimedStep
from tallow.targets.gpu.executor.memory import DeviceMemory
from tallow.targets.wgpu import native
from tallow.targets.wgpu.stream import WgpuStream


class TimestampQueries:
    method = "timestamp queries"

    def __init__(self, gpu: Any, memory: DeviceMemory, stream: WgpuStream) -> None:
        self._stream = stream
        self._queries = gpu.create_query_set(type="timestamp", count=2 * MAX_TIMED_STEPS)
        self._results = memory.take(16 * MAX_TIMED_STEPS, "queries", lasting=True)
        self._tick = native.nanoseconds_per_tick(gpu.queue)

    def recording(self, steps: Sequence[TimedStep]) -> Callable[[], None]:
        return functools.partial(self._record, steps)

    def _record(self, steps: Sequence[TimedStep]) -> None:
        for index, step in enumerate(steps):  # Only the ends of a pass can be timed on every adapter.
            ends = {"beginning_of_pass_write_index": 2 * index, "end_of_pass_write_index": 2 * index + 1}
            self._stream.begin_pass({"query_set": self._queries, **ends})
            step.record()

    def read(self, count: int) -> np.ndarray | None:
        """In a submission of its own: on Metal, queries that are resolved beside their work read zero."""
        stream, slab, found = self._stream, self._results.slab, []
        stream.encoder().resolve_query_set(self._queries, 0, 2 * count, slab.buffer, 0)
        stream.read(slab, 16 * count, lambda data: found.append(np.array(data).view(np.int64)))
        stream.settle()
        ticks = found[0].reshape(count, 2)
        return ((ticks - ticks[0, 0]) * self._tick).astype(np.int64) if ticks.all() else None
