"""Command buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tallow.targets.gpu.executor.memory import DeviceMemory, Slab
from tallow.targets.gpu.executor.stream import Stream, Submission
from tallow.targets.wgpu import native


class WgpuStream(Stream):
    def __init__(self, gpu: Any, memory: DeviceMemory) -> None:
        super().__init__(memory)
        self._gpu = gpu
        self._encoder: Any = None
        self._pass: Any = None
        self._probe = memory.take(4, lasting=True)

    def encoder(self) -> Any:
        """For commands outside a compute pass."""
        if self._pass:
            ending, self._pass = self._pass, None
            ending.end()
        self._encoder = self._encoder or self._gpu.create_command_encoder()
        return self._encoder

    def begin_pass(self, timestamps: dict[str, Any] | None = None) -> None:
        self._pass = self.encoder().begin_compute_pass(timestamp_writes=timestamps)

    def compute_pass(self) -> int:
        """Its handle. WebGPU orders a dispatch after the earlier ones that touch its buffers."""
        if not self._pass:
            self.begin_pass()
        return native.handle(self._pass)

    def write(self, slab: Slab, data: np.ndarray, offset: int = 0) -> None:
        if data.size:
            whole_words = np.append(data, data.dtype.type(0)) if data.nbytes % 4 else data.reshape(-1)
            self._gpu.queue.write_buffer(slab.buffer, offset, whole_words.view(np.uint8))

    def _copy(self, source: Slab, staging: Slab, size: int) -> None:
        self.encoder().copy_buffer_to_buffer(source.buffer, 0, staging.buffer, 0, size)

    @contextlib.contextmanager
    def _staged(self, staging: Slab, size: int) -> Iterator[memoryview]:
        yield staging.buffer.read_mapped(0, size, copy=False)
        staging.buffer.unmap()

    def _close(self) -> Callable[[Submission], None]:
        commands = self.encoder().finish() if self._encoder else None
        self._encoder = None

        def submit(submission: Submission) -> None:
            if self._submitted:  # A submit to a lost device ends the process, where a write raises.
                self.write(self._probe.slab, np.zeros(1, np.uint32))
            if commands:
                self._gpu.queue.submit([commands])

        return submit

    def _wait(self, submission: Submission) -> None:
        if submission.fence is None:  # The promises outlive a Ctrl-C, so that the next wait can go on.
            submission.fence = [
                one.staging.slab.buffer.map_async("READ_NOSYNC", 0, one.size) for one in submission.readbacks
            ]
            if submission.seconds and not submission.fence:
                submission.fence.append(self._gpu.queue.on_submitted_work_done_async())
        for promise in submission.fence:
            promise.sync_wait()

    def abandon(self, error: BaseException, *, submitted_too: bool = False) -> None:
        self._encoder = self._pass = None
        super().abandon(error, submitted_too=submitted_too)
