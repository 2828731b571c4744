"""Records command buffers and submits them, with one on the GPU while the next is being recorded.

A command buffer is submitted once the one before has finished. That keeps a long model cancellable and
lets the desktop draw in between, and the wait for one never includes the next.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.targets.wgpu.executor import native
from tallow.targets.wgpu.executor.memory import STAGING, DeviceMemory, Lease, Slab

Finish = Callable[[BaseException | None], None]


class _Readback(NamedTuple):
    staging: Lease
    size: int
    deliver: Callable[[memoryview], None]


class _Batch:
    def __init__(self) -> None:
        self.encoder: Any = None
        self.seconds = 0.0  # By estimate.
        self.readbacks: list[_Readback] = []
        self.finishers: list[Finish] = []
        self.promises: list[Any] | None = None


class Stream:
    """Only the holder of the session's lock may use it. Buffers must stay leased until they are submitted."""

    def __init__(self, gpu: Any, memory: DeviceMemory, most_groups: int) -> None:
        self._gpu, self._memory, self._most_groups = gpu, memory, most_groups
        self._open, self._pass, self._pass_handle = _Batch(), None, 0
        self._submitted: list[_Batch] = []  # All but the last have finished.
        self._probe = memory.take(4, lasting=True)
        self.submissions = 0

    @property
    def seconds(self) -> float:
        """An estimate of the work that has been recorded and not submitted."""
        return self._open.seconds

    def encoder(self) -> Any:
        """For commands outside a compute pass."""
        if self._pass:
            ending, self._pass = self._pass, None
            ending.end()
        self._open.encoder = self._open.encoder or self._gpu.create_command_encoder()
        return self._open.encoder

    def begin_pass(self, timestamps: dict[str, Any] | None = None) -> None:
        begun = self.encoder().begin_compute_pass(timestamp_writes=timestamps)
        self._pass, self._pass_handle = begun, native.handle(begun)

    def dispatch(self, pipeline: int, bind_group: int, groups: int, seconds: float) -> None:
        """WebGPU orders a dispatch after the earlier ones that touch its buffers."""
        if not self._pass:
            self.begin_pass()
        rows = -(-groups // self._most_groups)
        native.set_pipeline(self._pass_handle, pipeline)
        native.set_bind_group(self._pass_handle, 0, bind_group, 0, None)
        native.dispatch(self._pass_handle, -(-groups // rows), rows, 1)
        self._open.seconds += seconds

    def write(self, slab: Slab, data: np.ndarray, offset: int = 0) -> None:
        """It takes effect before everything that has not been submitted yet."""
        if data.size:
            self._gpu.queue.write_buffer(slab.buffer, offset, data.reshape(-1))

    def read(self, slab: Slab, size: int, deliver: Callable[[memoryview], None]) -> None:
        """`deliver` gets the bytes as they are after what has been recorded. It must copy what it keeps."""
        staging = self._memory.take(size, STAGING)
        staging.reusable = False  # Until it has been mapped and unmapped.
        self._open.readbacks.append(_Readback(staging, size, deliver))
        self.encoder().copy_buffer_to_buffer(slab.buffer, 0, staging.slab.buffer, 0, size)

    def when_done(self, finish: Finish) -> None:
        self._open.finishers.append(finish)

    def flush(self) -> None:
        """Submits what has been recorded."""
        batch = self._open
        if not (batch.encoder or batch.finishers):
            return
        commands = self.encoder().finish() if batch.encoder else None
        with trace.span("queue wait", "gpu"):
            if self._submitted:
                self._wait(self._submitted[-1])
                # A submit to a lost device ends the process, where a write raises.
                self.write(self._probe.slab, np.zeros(1, np.uint32))
            self._open = _Batch()
            self._submitted.append(batch)
            if commands:
                self._gpu.queue.submit([commands])
                self.submissions += 1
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

    def _wait(self, batch: _Batch) -> None:
        if batch.promises is None:  # They outlive a Ctrl-C, so that the next wait can go on.
            batch.promises = [
                one.staging.slab.buffer.map_async("READ_NOSYNC", 0, one.size) for one in batch.readbacks
            ]
            if batch.encoder and not batch.promises:
                batch.promises.append(self._gpu.queue.on_submitted_work_done_async())
        for promise in batch.promises:
            promise.sync_wait()

    def _deliver(self, keep: int) -> None:
        while len(self._submitted) > keep:
            batch = self._submitted[0]
            while batch.readbacks:
                staging, size, deliver = batch.readbacks[-1]
                with trace.span("readback", "from the gpu"):
                    deliver(staging.slab.buffer.read_mapped(0, size, copy=False))
                    batch.readbacks.pop()
                    staging.slab.buffer.unmap()
                staging.reusable = True
            while batch.finishers:
                batch.finishers.pop(0)(None)
            del self._submitted[0]

    def abandon(self, error: BaseException, *, submitted_too: bool = False) -> None:
        """Drops what has not been submitted, and fails the calls that it would have finished."""
        dropped, self._open, self._pass = [self._open], _Batch(), None
        if submitted_too:
            dropped, self._submitted = self._submitted + dropped, []
        for batch in dropped:
            for finish in batch.finishers:
                finish(error)
