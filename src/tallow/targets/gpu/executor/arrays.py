"""Tensors on the GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device_arrays import DeviceArray
from tallow.errors import DeviceError, InputError
from tallow.ir.types import FLOAT16
from tallow.targets.gpu.codegen.types import STORED
from tallow.targets.gpu.executor.memory import Lease, Slab
from tallow.targets.gpu.executor.queued_device import QueuedDevice
from tallow.targets.gpu.executor.stream import Stream

_MAX_KEPT_COPY = 64 << 10  # An upload frees the host's copy of anything larger.


class GpuArray(DeviceArray):
    """Its elements are on the host, on the device, or both; each side gets them when it first needs them.

    So weights that only serve in a packed form are never uploaded as they are, and a dtype that no
    shader reads never leaves the host. `slab`, `allocate` and `read` need the session's lock.
    """

    device: QueuedDevice

    def __init__(
        self, device: QueuedDevice, shape: tuple[int, ...], dtype: np.dtype, host: np.ndarray | None = None
    ) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        self.host = host
        self.lease: Lease | None = None
        self.error: BaseException | None = None  # That of the call which was to write it.
        self.is_lasting = False
        self._stored = (
            dtype if dtype == FLOAT16 and device.profile.limits.has_halves else STORED.get(dtype, dtype)
        )

    @staticmethod
    def of(device: QueuedDevice, array: Any) -> GpuArray:
        if isinstance(array, DeviceArray):
            if array.device is not device:
                cause = f"a tensor on {array.device.name} was given to work on {device.name}"
                raise InputError(cause, remedy=f"move it with .to({device.name!r})")
            assert isinstance(array, GpuArray)
            return array
        return GpuArray(device, array.shape, array.dtype, array)

    @staticmethod
    def of_frozen(device: QueuedDevice, array: Any) -> GpuArray:
        """For an array that never changes: the same result for as long as it lives."""
        if isinstance(array, DeviceArray):
            return GpuArray.of(device, array)
        known = device.weights.kept("copy", array)
        return known or device.weights.keep(GpuArray.of(device, np.array(array, order="C")), "copy", array)

    @property
    def stored_bytes(self) -> int:
        return -(-self.size * self._stored.itemsize // 4) * 4

    @property
    def is_unwritten(self) -> bool:
        return self.host is None and self.lease is None and self.error is None

    def check(self) -> None:
        if self.error:
            raise self.error
        if self.is_unwritten:
            cause = "this tensor has no value: the call that was to compute it failed or was cancelled"
            raise DeviceError(cause, remedy="compute it again")

    def allocate(self) -> Slab:
        self.lease = self.device.session.memory.take(self.stored_bytes, lasting=self.is_lasting)
        return self.lease.slab

    def slab(self) -> Slab:
        if self.lease is None:
            session = self.device.session
            lease = session.memory.take(self.stored_bytes, lasting=self.is_lasting)
            with trace.span("upload", "to the gpu"):
                session.stream.write(lease.slab, np.ascontiguousarray(self.host, self._stored))
            self.lease = lease
            if self.nbytes > _MAX_KEPT_COPY:
                self.host = None
        return self.lease.slab

    def as_state(self) -> Slab:
        """Its memory, for a shader to update."""
        slab, self.host = self.slab(), None
        return slab

    def read(self, stream: Stream, into: np.ndarray | None = None) -> None:
        """Once the stream has delivered, the elements are `into` that array, or else in `host`."""
        if self.host is not None:
            if into is not None:
                np.copyto(into, self.host)
            return
        target = pool.empty(self.shape, self.dtype) if into is None else into

        def deliver(data: Any) -> None:
            if self.error and into is not None:  # The call was interrupted, and `into` is the caller's again.
                return
            np.copyto(target, np.frombuffer(data, self._stored, self.size).reshape(self.shape), "unsafe")
            if into is None:
                self.host = target

        if self.size:
            stream.read(self.slab(), self.stored_bytes, deliver)
        else:
            deliver(b"")

    def on_host(self, stream: Stream) -> np.ndarray:
        if self.host is None:
            self.read(stream)
            stream.settle()
        assert self.host is not None
        return self.host

    def numpy(self) -> np.ndarray:
        if self.is_unwritten:
            self.device.synchronize()
        host = self.host
        if host is None:
            with self.device.session.held() as stream:
                self.check()
                host = self.on_host(stream)
        self.check()
        result = host.view()
        result.flags.writeable = False
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return self.device.keep, (self.numpy(),)
