"""A graph on a device: matched against arrays, and planned on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.driver import counters, pool, trace
from tallow.driver.device import Binding, Device, Executable, PlanOptions, variables_of
from tallow.driver.device_arrays import DeviceArray
from tallow.driver.interrupt import Interrupt
from tallow.errors import DeviceError, InputError
from tallow.ir.graph import Graph, Value
from tallow.ir.size_program import compile_sizes
from tallow.ir.sizes import Sym, is_natural
from tallow.support import settings, system
from tallow.support.checkpoints import checking
from tallow.support.lru import Lru

PRECISIONS = ("f32", "bf16", "f16")
_MAX_OUTPUT_CHOICES = 8
_ARRAYS = np.ndarray, DeviceArray

Chosen = tuple[int, ...] | None  # Positions among a graph's outputs; None is all of them.
OutputTypes = list[tuple[tuple[int, ...], np.dtype]]


def plan_options(threads: int | None = None, **options: Any) -> PlanOptions:
    if unknown := sorted(set(options) - set(PlanOptions._fields)):
        raise InputError(f"{unknown[0]!r} is not an option", remedy="use threads, winograd or precision")
    chosen = PlanOptions(settings.thread_count(threads), **options)
    chosen = chosen._replace(guard_pages=chosen.guard_pages or settings.guard_side())
    if chosen.precision not in PRECISIONS:
        raise InputError(f"precision is {chosen.precision!r}", remedy=f"use one of {', '.join(PRECISIONS)}")
    if chosen.winograd not in (True, False):
        raise InputError(f"winograd is {chosen.winograd!r}", remedy="give True or False")
    return chosen


class PlannedGraph:
    def __init__(self, graph: Graph, device: Device, options: PlanOptions) -> None:
        if graph.states and not device.supports_state:
            cause = f"{device.name} can't update state in place"
            raise DeviceError(cause, remedy='run this model with device="cpu"')
        self.graph, self.device, self._options = graph, device, options
        self.variables = variables_of(graph)
        self._pattern = _InputPattern(graph.inputs, self.variables)
        self._check = graph.facts.checker(self.variables)
        self._executables: Lru[Executable] = Lru(_MAX_OUTPUT_CHOICES)
        self._with_states: Lru[PlannedGraph] = Lru(_MAX_OUTPUT_CHOICES)
        self._lock = system.fork_safe_lock()
        self._output_sizes: Callable[..., list[int]] | None = None
        # For the plan of all the outputs: its saved form, or else who wants to save it.
        self.saved: Any = None
        self.save: Callable[[Executable], None] | None = None

    def sizes_for(self, arrays: Sequence[Any]) -> tuple[int, ...] | None:
        """The variables' values, or None if this graph is not for such arrays. Impossible sizes raise."""
        sizes = self._pattern.match(arrays)
        return sizes if sizes is not None and self._check(*sizes) else None

    def output_types(self, sizes: tuple[int, ...]) -> OutputTypes:
        """Outputs that would not fit in memory raise."""
        outputs = self.graph.outputs
        if self._output_sizes is None:
            self._output_sizes = compile_sizes(self.variables, [size for y in outputs for size in y.shape])
        flat = iter(self._output_sizes(*sizes))
        types = [(tuple([next(flat) for _ in y.shape]), y.dtype) for y in outputs]
        pool.check_fits(types)
        return types

    def with_states(self, states: tuple[tuple[int, int], ...]) -> PlannedGraph:
        """The same graph, but updating these of its `possible_states` in place."""
        with self._lock:
            if planned := self._with_states.get(states):
                return planned
            from tallow.passes.declare_states import declare_states

            graph = declare_states(self.graph, states)
            return self._with_states.put(states, PlannedGraph(graph, self.device, self._options))

    def executable(self, chosen: Chosen = None) -> Executable:
        return self._executables.get(chosen) or self._plan(chosen)

    def _plan(self, chosen: Chosen) -> Executable:
        with self._lock, trace.span("plan"):
            if planned := self._executables.get(chosen):
                return planned
            if chosen is None and self.saved is not None:
                planned = self._executables.put(None, self.device.restore(self.saved, self._options))
                counters.count(plans_loaded=1)
                return planned
            from tallow.passes import optimize

            graph = self.graph.copy(None if chosen is None else [self.graph.outputs[i] for i in chosen])
            optimize(graph, integers=self.device.has_integer_kernels)
            planned = self._executables.put(chosen, self.device.plan(graph, self._options))
            counters.count(plans=1)
            if chosen is None and self.save:
                self.save(planned)
            return planned

    def bind(
        self, sizes: tuple[int, ...], chosen: Chosen = None, interrupt: Interrupt | None = None
    ) -> Binding:
        if interrupt is None:
            return self.executable(chosen).bind(sizes)
        with checking(interrupt.check):
            executable = self.executable(chosen)
            interrupt.check()
            return executable.bind(sizes)

    def bound(self, sizes: tuple[int, ...], chosen: Chosen = None) -> Binding | None:
        """The binding, if having it takes no work and no wait."""
        executable = self._executables.get(chosen)
        return executable.bound(sizes) if executable else None


class _InputPattern:
    """The sizes of a graph's inputs, then the elements that decide shapes, in one flat list."""

    def __init__(self, inputs: Sequence[Value], variables: Sequence[Sym]) -> None:
        self._types = [(value.dtype, value.rank) for value in inputs]
        self._watched = [(at, value.shape) for at, value in enumerate(inputs) if value.elements is not None]
        self._flat = [size for value in inputs for size in value.shape]
        self._flat += [size for value in inputs if value.elements is not None for size in value.elements.flat]
        self._sources = [self._flat.index(symbol) for symbol in variables]
        self._naturals = [at for at in self._sources if self._watched and is_natural(self._flat[at])]
        source_of = dict(zip(variables, self._sources, strict=True))
        self._holes = [(at, source_of[size]) for at, size in enumerate(self._flat) if isinstance(size, Sym)]

    def match(self, arrays: Sequence[Any]) -> tuple[int, ...] | None:
        found: list[int] = []
        for array, (dtype, rank) in zip(arrays, self._types, strict=True):
            if not isinstance(array, _ARRAYS) or array.dtype != dtype or array.ndim != rank:
                return None
            found += array.shape
        for at, shape in self._watched:
            if arrays[at].shape != shape:
                return None
            found += np.asarray(arrays[at]).ravel().tolist()
        expected = self._flat.copy()
        for at, source in self._holes:
            expected[at] = found[source]
        if found != expected or (self._naturals and min([found[at] for at in self._naturals]) < 0):
            return None
        return tuple([found[at] for at in self._sources])
