"""The CPU as a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.driver import pool
from tallow.driver.device import Device, Executable, PlanOptions
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Ticket
from tallow.driver.weights import WeightStore
from tallow.errors import DeviceError
from tallow.ir.graph import Graph
from tallow.support import system
from tallow.targets.cpu.executor import compiler
from tallow.targets.cpu.executor.executable import CpuExecutable, GuardedOnBothSides, Lowered
from tallow.targets.cpu.executor.queue import Queue
from tallow.targets.cpu.executor.teams import Teams
from tallow.targets.cpu.executor.template import Template
from tallow.targets.cpu.isa import Isa, available_isas, chosen_isa, host_features
from tallow.targets.cpu.steps import Schedule


def _isa(name: str | None) -> Isa:
    if name is None:
        return chosen_isa()
    available = {isa.name: isa for isa in available_isas()}
    if name not in available:
        raise DeviceError(f"this CPU can't run {name!r}", remedy=f"use one of {', '.join(available)}")
    return available[name]


class CpuDevice(Device):
    name = "cpu"
    supports_state = True
    has_integer_kernels = True

    def __init__(self) -> None:
        self.weights = WeightStore(saves=True)
        self._teams: Teams | None = None
        self._lock = system.fork_safe_lock()
        self._queue = Queue(self.teams)

    @property
    def description(self) -> str:
        isa = chosen_isa()
        return f"{compiler.cpu_and_features(isa)[0]}, {system.cpu_count()} CPUs, {isa.name}"

    def teams(self) -> Teams:
        with self._lock:
            if self._teams is None:
                self._teams = Teams()
            return self._teams

    def plan(self, graph: Graph, options: PlanOptions) -> Executable:
        from tallow.targets.cpu.lowering.rules import lower

        isa = _isa(options.isa)
        schedule = lower(
            graph, isa, threads=options.threads, winograd=options.winograd, precision=options.precision
        )
        return self.adopt(graph, schedule, options._replace(isa=isa.name))

    def plan_identity(self, options: PlanOptions) -> Any:
        return _isa(options.isa), sorted(host_features()), system.cache_sizes()

    def adopt(self, graph: Graph, schedule: Schedule, options: PlanOptions) -> Executable:
        """Compiles a finished schedule. Of `graph` only the inputs, outputs and hints matter."""
        template = Template(graph, schedule, isolate=bool(options.guard_pages))
        return self.restore(Lowered(schedule, template, _isa(options.isa)), options)

    def restore(self, saved: Lowered, options: PlanOptions) -> Executable:
        def compiled(guard_pages: str | None) -> CpuExecutable:
            return CpuExecutable(
                saved, options._replace(guard_pages=guard_pages), self.teams(), self._queue, self.weights
            )

        if options.guard_pages == "both":
            return GuardedOnBothSides(compiled("before"), compiled("after"))
        return compiled(options.guard_pages)

    def enqueue(
        self, work: Callable[[Interrupt], Any], size: int = 0, after: Sequence[Ticket] = ()
    ) -> Ticket:
        return self._queue.post(work, size, after)

    def reserve(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return pool.reserve(shape, dtype)

    def synchronize(self) -> None:
        self._queue.synchronize()

    def idle_bytes(self) -> int:
        return self._teams.idle_bytes() if self._teams else 0

    def release_idle(self) -> None:
        self._queue.retire()
        if self._teams:
            self._teams.release_idle()


def find_devices() -> list[Device]:
    return [CpuDevice()]
