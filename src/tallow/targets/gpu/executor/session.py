"""An opened GPU, and the lock that lets one thread at a time use it. A back end fills in its API's calls."""

from __future__ import annotations

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from tallow.driver import counters, trace
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import WAIT_SLICE_SECONDS
from tallow.errors import DeviceError
from tallow.support import parallel, system
from tallow.targets.gpu.codegen.program import KernelCode
from tallow.targets.gpu.executor.clocks import Timestamps
from tallow.targets.gpu.executor.memory import DeviceMemory, Slab
from tallow.targets.gpu.executor.stream import Stream
from tallow.targets.gpu.executor.template import BoundLayout, Launch, Template

_START_AGAIN = "start the process again to use the GPU; device='cpu' still works"


class Launcher(Protocol):
    """Launches the steps of one template."""

    def recording(
        self, layout: BoundLayout, launches: Sequence[Launch], slabs: Mapping[int, Slab]
    ) -> Callable[[], None]:
        """A function that adds these launches to the stream each time that it is called."""


class Session(ABC):
    def __init__(self, memory: DeviceMemory, stream: Stream) -> None:
        self.memory, self.stream = memory, stream
        self._failure: tuple[str, str] | None = None  # The cause and the remedy, once it is of no more use.
        self._lock = system.fork_safe_lock()
        self._compiling = system.fork_safe_lock(threading.Lock)
        self._kernels: dict[KernelCode, Any] = {}

    @abstractmethod
    def launcher(self, template: Template, kernels: Sequence[Any]) -> Launcher:
        """`kernels` are what `compiled` gave for the template's steps."""

    @abstractmethod
    def timestamps(self) -> Timestamps | None: ...

    @abstractmethod
    def translated(self, error: BaseException) -> BaseException:
        """One of the API's errors as one of ours. Any other is left as it is."""

    @abstractmethod
    def _compile(self, program: KernelCode) -> Any:
        """Threads call this side by side, without the lock. It counts the kernel as compiled or loaded."""

    def _lost(self, detail: str) -> DeviceError:
        self._failure = f"the GPU was lost ({detail})", _START_AGAIN
        return DeviceError(self._failure[0], remedy=_START_AGAIN)

    def disown(self, error: DeviceError) -> None:
        """In a forked child, where even freeing the driver's objects could hang."""
        self._failure = error.cause, error.remedy
        system.keep_forever(self)

    def check(self) -> None:
        if self._failure:
            raise DeviceError(self._failure[0], remedy=self._failure[1])

    @contextlib.contextmanager
    def held(self, interrupt: Interrupt | None = None) -> Iterator[Stream]:
        """Whoever leaves the block has submitted all that they recorded, or it is dropped."""
        if not self._lock.acquire(blocking=False):
            with trace.span("queue wait", "another call"):
                while not self._lock.acquire(timeout=WAIT_SLICE_SECONDS):
                    if interrupt:
                        interrupt.check()
        try:
            self.check()
            yield self.stream
        except BaseException as error:
            failure = self.translated(error)
            self.stream.abandon(failure, submitted_too=bool(self._failure))
            if failure is error:
                raise
            raise failure from error
        finally:
            self._lock.release()

    def compiled(self, programs: Sequence[KernelCode], threads: int) -> list[Any]:
        """Compiles those that are new, side by side."""
        distinct = {id(program): program for program in programs}  # Hashing a program takes a while.
        if any(program not in self._kernels for program in distinct.values()):
            self.check()
            with self._compiling, trace.span("compile", "gpu kernels"):
                began, new = time.perf_counter(), set(distinct.values()).difference(self._kernels)
                try:
                    parallel.for_each(self._add, sorted(new, key=lambda program: -len(program.body)), threads)
                except Exception as error:
                    if (failure := self.translated(error)) is error:
                        raise
                    raise failure from error
                counters.count(compile_seconds=time.perf_counter() - began)
        kernels = {identity: self._kernels[program] for identity, program in distinct.items()}
        return [kernels[id(program)] for program in programs]

    def _add(self, program: KernelCode) -> None:
        self._kernels[program] = self._compile(program)
