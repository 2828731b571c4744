"""A graph on a device: matched against arrays, and planned on first use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.driver import counters, settings, system, trace
from tallow.driver.device import Binding, Device, Executable, PlanOptions, variables_of
from tallow.driver.interrupt import Interrupt, current
from tallow.driver.lru import Lru
from tallow.driver.resident import DeviceArray
from tallow.ir.errors import InputError
from tallow.ir.graph import Graph
from tallow.ir.sizes import Dim, Sym, is_natural

PRECISIONS = ("f32", "bf16")
_MOST_OUTPUT_CHOICES = 8
_ARRAYS = np.ndarray, DeviceArray

Chosen = tuple[int, ...] | None  # Positions among a graph's outputs; None is all of them.


def plan_options(threads: int | None = None, **options: Any) -> PlanOptions:
    if unknown := sorted(set(options) - set(PlanOptions._fields)):
        raise InputError(f"{unknown[0]!r} is not an option", remedy="use threads, winograd or precision")
    chosen = PlanOptions(settings.thread_count(threads), **options)
    chosen = chosen._replace(guard=chosen.guard or settings.guard_side())
    if chosen.precision not in PRECISIONS:
        raise InputError(f"precision is {chosen.precision!r}", remedy=f"use one of {', '.join(PRECISIONS)}")
    return chosen


class PlannedGraph:
    def __init__(self, graph: Graph, device: Device, options: PlanOptions) -> None:
        self.graph, self._device, self._options = graph, device, options
        self.variables = variables_of(graph)
        self._check = graph.facts.checker(self.variables)
        self._executables: Lru[Executable] = Lru(_MOST_OUTPUT_CHOICES)
        self._lock = system.fork_safe_lock()

    def sizes_for(self, arrays: Sequence[Any]) -> tuple[int, ...] | None:
        """The variables' values, or None if this graph is not for such arrays. Impossible sizes raise."""
        found: dict[Sym, int] = {}
        for value, array in zip(self.graph.inputs, arrays, strict=True):
            dtype, shape = value.type
            if not isinstance(array, _ARRAYS) or array.dtype != dtype or array.ndim != len(shape):
                return None
            if not _match(shape, array.shape, found):
                return None
            elements = value.elements
            if elements is not None and not _match([*elements.flat], [*map(int, np.ravel(array))], found):
                return None
        sizes = tuple([found[symbol] for symbol in self.variables])
        return sizes if self._check(*sizes) else None

    def executable(self, chosen: Chosen = None) -> Executable:
        return self._executables.get(chosen) or self._plan(chosen)

    def _plan(self, chosen: Chosen) -> Executable:
        with self._lock, trace.span("plan"):
            if planned := self._executables.get(chosen):
                return planned
            from tallow.passes import optimize

            graph = self.graph.copy(None if chosen is None else [self.graph.outputs[i] for i in chosen])
            optimize(graph)
            planned = self._executables.put(chosen, self._device.plan(graph, self._options))
            counters.count(plans=1)
            return planned

    def bind(
        self, sizes: tuple[int, ...], chosen: Chosen = None, interrupt: Interrupt | None = None
    ) -> Binding:
        if interrupt is None:
            return self.executable(chosen).bind(sizes)
        token = current.set(interrupt)
        try:
            executable = self.executable(chosen)
            interrupt.check()
            return executable.bind(sizes)
        finally:
            current.reset(token)

    def bound(self, sizes: tuple[int, ...]) -> Binding | None:
        """The binding, if having it takes no work and no wait."""
        executable = self._executables.get(None)
        return executable.bound(sizes) if executable else None


def _match(pattern: Sequence[Dim], actual: Sequence[int], found: dict[Sym, int]) -> bool:
    for wanted, size in zip(pattern, actual, strict=True):
        if isinstance(wanted, Sym):
            if found.setdefault(wanted, size) != size or (size < 0 and is_natural(wanted)):
                return False
        elif wanted != size:
            return False
    return True
