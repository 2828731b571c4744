"""Records work and submits it, with one batch on the GPU while the next is being recorded.

A batch is submitted once the one before has finished. That keeps a long model cancellable and lets the
desktop draw in between, and the wait for one never includes the next.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.targets.gpu.executor.memory import DeviceMemory, Lease, Slab

Finish = Callable[[BaseException | None], None]


class Readback(NamedTuple):
    staging: Lease
    size: int
    deliver: Callable[[memoryview], None]


class Submission:
    def __init__(self) -> None:
        self.seconds = 0.0  # By estimate.
        self.readbacks: list[Readback] = []
        self.finishers: list[Finish] = []
        self.fence: Any = None  # What the back end waits on.


class Stream(ABC):
    """Only the holder of the session's lock may use it. Buffers must stay leased until they are submitted."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory, self._open = memory, Submission()
        self._submitted: list[Submission] = []  # All but the last have finished.
        self.submissions = 0

    @abstractmethod
    def write(self, slab: Slab, data: np.ndarray, offset: int = 0) -> None:
        """`data` is dense, and free to change afterwards. Unsubmitted work must not use the slab."""

    @abstractmethod
    def _copy(self, source: Slab, staging: Slab, size: int) -> None: ...

    @abstractmethod
    def _staged(self, staging: Slab, size: int) -> AbstractContextManager[memoryview]: ...

    @abstractmethod
    def _close(self) -> Callable[[Submission], None]:
        """Ends the recording, and gives the function that submits it."""

    @abstractmethod
    def _wait(self, submission: Submission) -> None: ...

    @property
    def seconds(self) -> float:
        """An estimate of the work that has been recorded and not submitted."""
        return self._open.seconds

    def note_work(self, seconds: float) -> None:
        """Whoever records a launch says so."""
        self._open.seconds += seconds

    def read(self, slab: Slab, size: int, deliver: Callable[[memoryview], None]) -> None:
        """`deliver` gets the bytes as they are after what has been recorded. It must copy what it keeps."""
        staging = self._memory.take(size, "staging")
        staging.reusable = False  # Until it has been mapped and unmapped.
        self._open.readbacks.append(Readback(staging, size, deliver))
        self._copy(slab, staging.slab, size)

    def when_done(self, finish: Finish) -> None:
        self._open.finishers.append(finish)

    def flush(self) -> None:
        """Submits what has been recorded."""
        batch = self._open
        if not (batch.seconds or batch.readbacks or batch.finishers):
            return
        submit = self._close()
        with trace.span("queue wait", "gpu"):
            if self._submitted:
                self._wait(self._submitted[-1])
            submit(batch)
            self._open = Submission()
            self._submitted.append(batch)
            self.submissions += bool(batch.seconds or batch.readbacks)
        self._deliver(keep=1)

    def wait(self) -> None:
        """Submits, and waits for the GPU."""
        self.flush()
        if self._submitted:
            with trace.span("queue wait", "gpu"):
                self._wait(self._submitted[-1])

    def settle(self) -> None:
        """Submits, waits for the GPU, and delivers what was read."""
        self.wait()
        self._deliver(keep=0)

    def _deliver(self, keep: int) -> None:
        while len(self._submitted) > keep:
            batch = self._submitted[0]
            while batch.readbacks:
                staging, size, deliver = batch.readbacks[-1]
                with trace.span("readback", "from the gpu"), self._staged(staging.slab, size) as data:
                    batch.readbacks.pop()
                    deliver(data)
                staging.reusable = True
            while batch.finishers:
                batch.finishers.pop(0)(None)
            del self._submitted[0]

    def abandon(self, error: BaseException, *, submitted_too: bool = False) -> None:
        """Drops what has not been submitted, and fails the calls that it would have finished."""
        dropped, self._open = [self._open], Submission()
        if submitted_too:
            dropped, self._submitted = self._submitted + dropped, []
        for batch in dropped:
            for finish in batch.finishers:
                finish(error)
