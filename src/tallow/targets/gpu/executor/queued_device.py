"""A GPU with its session and its queue. It is opened on first use, so that listing devices costs little."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tallow.driver.device import Device
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Ticket
from tallow.driver.pool import Memory
from tallow.errors import DeviceError
from tallow.support import system
from tallow.support.forks import cached_property
from tallow.targets.gpu.executor.clocks import Clock
from tallow.targets.gpu.executor.queue import Queue
from tallow.targets.gpu.executor.session import Session
from tallow.targets.gpu.profiles import Profile


class QueuedDevice(Device):
    profile: Profile

    def __init__(self, name: str) -> None:
        self.name = name
        self._opened: tuple[Session, Queue] | None = None
        self._lock = system.fork_safe_lock()
        self._fork_error: DeviceError | None = None
        system.after_fork(self._after_fork)

    def _after_fork(self) -> None:
        """The driver's threads, which it may have started just to list adapters, are gone."""
        self._fork_error = DeviceError(
            "a GPU that was found before a fork can't be used in the child",
            remedy="start workers with multiprocessing's 'spawn' method, or fork before asking for a GPU",
        )
        if self._opened:
            self.session.disown(self._fork_error)

    @abstractmethod
    def _new_session(self) -> Session: ...

    def _open(self) -> tuple[Session, Queue]:
        if self._opened is None:
            if self._fork_error:
                raise self._fork_error
            with self._lock:
                if self._opened is None:
                    session = self._new_session()
                    self._opened = session, Queue(session)
        return self._opened

    @property
    def session(self) -> Session:
        return self._open()[0]

    @property
    def queue(self) -> Queue:
        return self._open()[1]

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.session.stream, self.session.timestamps())

    def enqueue(
        self, work: Callable[[Interrupt], Any], size: int = 0, after: Sequence[Ticket] = ()
    ) -> Ticket:
        return self.queue.post_python(work, size, after)

    def synchronize(self) -> None:
        if self._opened:
            self.queue.synchronize()

    def memory(self) -> Memory:
        """Bytes of device memory that are in use, kept for reuse, and the most ever in use."""
        with self.session.held():
            return self.session.memory.report()

    def release_idle(self) -> None:
        if self._opened:
            with contextlib.suppress(DeviceError), self.session.held() as stream:
                stream.settle()
                self.session.memory.clear()
