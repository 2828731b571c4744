"""An opened adapter, and the lock that lets one thread at a time use it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import wgpu

from tallow.driver import counters, kernel_cache, parallel, system, trace
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import WAIT_SLICE_SECONDS
from tallow.ir.errors import DeviceError
from tallow.targets.wgpu.executor import native
from tallow.targets.wgpu.executor.memory import SMALLER, DeviceMemory, is_out_of_memory
from tallow.targets.wgpu.executor.stream import Stream
from tallow.targets.wgpu.profiles import Limits
from tallow.targets.wgpu.wgsl.builder import Source

TIMESTAMPS = "timestamp-query"
_START_AGAIN = "start the process again to use the GPU; device='cpu' still works"


class Pipeline(NamedTuple):
    wrapper: Any
    handle: int
    layout: Any  # Of its bind group.


class Session:
    def __init__(self, adapter: Any, limits: Limits) -> None:
        try:
            # Without required limits we get all that the adapter offers.
            self.gpu = adapter.request_device_sync(required_features=list(adapter.features & {TIMESTAMPS}))
        except (wgpu.GPUError, RuntimeError) as error:
            cause = f"the GPU can't be opened: {error}"
            raise DeviceError(cause, remedy="update its driver, or use device='cpu'") from error
        self.has_timestamps = TIMESTAMPS in self.gpu.features
        self.memory = DeviceMemory(self.gpu, limits.binding_bytes)
        self.stream = Stream(self.gpu, self.memory, limits.groups)
        self._failure: tuple[str, str] | None = None  # The cause and the remedy, once it is of no more use.
        self._lock = system.fork_safe_lock()
        self._compiling = system.fork_safe_lock(threading.Lock)
        self._pipelines: dict[str, Pipeline] = {}
        self._layouts: dict[tuple[bool, ...], tuple[Any, Any]] = {}

    def disown(self, error: DeviceError) -> None:
        """In a forked child, where even freeing the driver's objects could hang."""
        self._failure = error.cause, error.remedy
        system.keep_forever(self)

    def check(self) -> None:
        if self._failure:
            raise DeviceError(self._failure[0], remedy=self._failure[1])

    def translated(self, error: BaseException) -> BaseException:
        """One of wgpu's errors as one of ours. Any other is left as it is."""
        if not _is_wgpus(error):
            return error
        detail = " ".join(str(error).split())
        if is_out_of_memory(error):
            return DeviceError(f"the GPU is out of memory ({detail})", remedy=SMALLER)
        if isinstance(error, wgpu.GPUError) and "lost" not in detail.lower():
            return DeviceError(
                f"the GPU refused a command: {detail}", remedy="report this, and use device='cpu'"
            )
        self._failure = f"the GPU was lost ({detail})", _START_AGAIN
        return DeviceError(self._failure[0], remedy=_START_AGAIN)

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

    def pipelines(self, sources: Sequence[Source], threads: int) -> list[Pipeline]:
        """Builds those that are new, side by side."""
        if any(source.text not in self._pipelines for source in sources):
            self.check()
            with self._compiling, trace.span("compile", "gpu pipelines"):
                began = time.perf_counter()
                new = {source.text: source for source in sources if source.text not in self._pipelines}
                try:
                    for source in new.values():
                        self._add_layout(source.writes)
                    parallel.for_each(self._build, new.values(), threads)
                except wgpu.GPUError as error:
                    raise self.translated(error) from error
                counters.count(compile_seconds=time.perf_counter() - began)
        return [self._pipelines[source.text] for source in sources]

    def _add_layout(self, writes: tuple[bool, ...]) -> None:
        if writes not in self._layouts:
            kinds = ["uniform", *("storage" if written else "read-only-storage" for written in writes)]
            entries = [
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for binding, kind in enumerate(kinds)
            ]
            group = self.gpu.create_bind_group_layout(entries=entries)
            self._layouts[writes] = group, self.gpu.create_pipeline_layout(bind_group_layouts=[group])

    def _build(self, source: Source) -> None:
        began, (group, whole) = time.perf_counter(), self._layouts[source.writes]
        module = self.gpu.create_shader_module(label=source.name, code=source.text)
        built = self.gpu.create_compute_pipeline(
            label=source.name, layout=whole, compute={"module": module, "entry_point": "main"}
        )
        self._pipelines[source.text] = Pipeline(built, native.handle(built), group)
        counters.count(kernels_compiled=1)
        kernel_cache.log("compiled", f"gpu {source.name}", time.perf_counter() - began, "new in this process")


def _is_wgpus(error: BaseException) -> bool:
    is_failed_wait = type(error) is RuntimeError and str(error).startswith(
        ("Could not map", "Queue work done")
    )
    return is_failed_wait or isinstance(error, wgpu.GPUError)
