"""The variants of a stage that its calls have needed, and the search among them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tallow.driver import trace
from tallow.driver.device import MAX_BINDINGS, Device, PlanOptions
from tallow.errors import ModelError
from tallow.ir.program import Program, Stage, StageBuilder
from tallow.runtime.planned import PlannedGraph
from tallow.support import system
from tallow.support.lru import Fifo

MAX_VARIANTS = 32  # Of each stage.
_SMALL_GRAPH = 64  # Nodes. Its bindings are cheap to keep, and a loop may meet new sizes on every trip.
_MAX_SHARINGS = 8
_UNKNOWN = object()


class Variant:
    """A stage with its plans, and those of everything that it leads to, which are dropped with it."""

    def __init__(self, stage: Stage, structure: Hashable, device: Device, options: PlanOptions) -> None:
        self.stage, self.structure = stage, structure
        self.planned = PlannedGraph(stage.graph, device, options)
        self.positions = [(name, position) for position, name in enumerate(stage.output_names)]
        self.following = Variants(stage.following, device, options) if stage.following else None
        self.nested: dict[int, tuple[Program, Any]] = {}  # The functions of its loop bodies.
        self._in_place: Fifo[tuple[PlannedGraph, list[tuple[str, str]]]] = Fifo(_MAX_SHARINGS)

    def in_place(self, shared: Mapping[str, str]) -> tuple[PlannedGraph, list[tuple[str, str]]]:
        """For outputs in the arrays of inputs: a graph that updates what it can in place, and those."""
        if found := self._in_place.get(key := (*shared, *shared.values())):
            return found
        from tallow.passes.declare_states import possible_states

        inputs, outputs = self.stage.input_names, self.stage.output_names
        states = [(x, y) for x, y in possible_states(self.stage.graph) if shared.get(outputs[y]) == inputs[x]]
        planned = self.planned.with_states(tuple(states)) if states else self.planned
        return self._in_place.put(key, (planned, [(outputs[y], inputs[x]) for x, y in states]))

    def sizes_for(self, values: Mapping[str, Any]) -> tuple[int, ...] | None:
        for name, pin in self.stage.pinned.items():
            if not _same(pin, values.get(name)):
                return None
        return self.planned.sizes_for(self.stage.inputs(values))


def _same(pin: np.ndarray, value: Any) -> bool:
    if not isinstance(value, np.ndarray | np.generic) or (pin.shape, pin.dtype) != (value.shape, value.dtype):
        return False
    return pin.tolist() == value.tolist() if pin.dtype.hasobject else pin.tobytes() == value.tobytes()


class Variants:
    """The stages that one builder has made, most recently used first."""

    def __init__(self, builder: StageBuilder, device: Device, options: PlanOptions) -> None:
        self._builder, self.device, self.options = builder, device, options
        self.known: tuple[Variant, ...] = ()
        self._lock = system.fork_safe_lock()
        self._guessed_feeds: int | None = None
        # The names that the known variants read, those whose contents they watch, and calls by `signature`.
        self.signed: tuple[list[str], list[str], Fifo[Any]] = [], [], Fifo(0)

    def add_guess(self, stage: Stage, feeds: int) -> None:
        """A stage whose structure is unknown. It may serve calls of that many feeds that are all arrays."""
        self._guessed_feeds = feeds
        self.add(stage, _UNKNOWN)

    def add(self, stage: Stage, structure: Hashable) -> Variant:
        # A pin may be the caller's own array, which the caller is free to change.
        stage.pinned = {name: np.array(pin) for name, pin in stage.pinned.items()}
        variant = Variant(stage, structure, self.device, self.options)
        with self._lock:
            self.known = (variant, *self.known[: MAX_VARIANTS - 1])
            stages = [each.stage for each in self.known]
            read = list({name for each in stages for name in (*each.input_names, *each.pinned)})
            watched = list({name for each in stages for name in each.watched})
            is_small = all(len(each.graph.nodes) <= _SMALL_GRAPH for each in stages)
            self.signed = read, watched, Fifo(MAX_BINDINGS * (8 if is_small else 1))
        return variant

    def signature(self, values: Mapping[str, Any], read: list[str], watched: list[str]) -> Hashable | None:
        """All that `find` goes by, or None if that can't be told quickly."""
        key = [self._builder.structure(values)]
        for array in map(values.get, read):
            if type(array) is not np.ndarray:
                return None
            key += array.shape, array.dtype
        for array in map(values.get, watched):
            if type(array) is not np.ndarray or array.dtype.hasobject:
                return None
            key.append(array.tobytes())
        return tuple(key)

    def find(self, values: Mapping[str, Any]) -> tuple[Variant, tuple[int, ...]]:
        """The variant for these values, built if none fits, and the values of its size variables."""
        is_typical = len(values) == self._guessed_feeds and all(
            isinstance(value, np.ndarray) for value in values.values()
        )
        if is_typical and (found := self._search(values, _UNKNOWN)):
            return found
        structure = self._builder.structure(values)
        if found := self._search(values, structure):
            return found
        with self._lock:
            if found := self._search(values, structure):
                return found
            with trace.span("plan", "build"):
                variant = self.add(self._builder.build(values), structure)
        sizes = variant.sizes_for(values)
        if sizes is None:
            cause = "the graph that was built for these inputs does not accept them"
            raise ModelError(cause, remedy="report this as a bug in tallow, with the model")
        return variant, sizes

    def _search(
        self, values: Mapping[str, Any], structure: Hashable
    ) -> tuple[Variant, tuple[int, ...]] | None:
        known = self.known
        for variant in known:
            if variant.structure == structure:
                sizes = variant.sizes_for(values)
                if sizes is not None:
                    if variant is not known[0]:
                        reordered = (variant, *[other for other in known if other is not variant])
                        self.known = reordered if self.known is known else self.known
                    return variant, sizes
        return None
