"""The variants of a stage that its calls have needed, and the search among them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.driver.device import MAX_BINDINGS, Device, PlanOptions
from tallow.errors import ModelError
from tallow.ir.program import Program, Stage, StageBuilder
from tallow.ir.size_program import compiled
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
        self.nested: dict[Program, Variants] = {}  # The first stages of its loop bodies.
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


class SignedCalls(NamedTuple):
    """Calls on some `variants`, by all that `Variants.find` goes by. A loop looks here on every trip."""

    signature: Callable[[Mapping[str, Any], Hashable], Hashable]  # Of the values, and the wanted outputs.
    by_signature: Fifo[Any]
    variants: Sequence[Variant] = ()
    read: Sequence[str] = ()
    watched: Sequence[str] = ()


_NO_CALLS = SignedCalls(lambda values, wanted: None, Fifo(0))


def _signed_calls(variants: Sequence[Variant], builder: StageBuilder) -> SignedCalls:
    """The signature is generated, which spares it two loops. No name from the model enters its source."""
    stages = [each.stage for each in variants]
    read = list({name for each in stages for name in (*each.input_names, *each.pinned)})
    watched = list({name for each in stages for name in each.watched})
    parts = [f"type(x := values[n{at}]), x.shape, x.dtype" for at in range(len(read))]
    parts += [f"values[n{read.index(name)}].tobytes()" for name in watched]
    source = f"""def program(values, wanted):
        try: return wanted, structure(values), {", ".join(parts)}
        except (AttributeError, KeyError): return None"""
    names = {f"n{at}": name for at, name in enumerate(read)}
    is_small = all(len(each.graph.nodes) <= _SMALL_GRAPH for each in stages)
    calls = Fifo[Any](MAX_BINDINGS * (8 if is_small else 1))
    return SignedCalls(
        compiled(source, {"structure": builder.structure, **names}), calls, variants, read, watched
    )


class Variants:
    """The stages that one builder has made, most recently used first."""

    def __init__(self, builder: StageBuilder, device: Device, options: PlanOptions) -> None:
        self._builder, self.device, self.options = builder, device, options
        self.known: tuple[Variant, ...] = ()
        self._lock = system.fork_safe_lock()
        self._guessed_feeds: int | None = None
        self.calls = _NO_CALLS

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
            self.calls = _NO_CALLS
        return variant

    def keep(self, call: Any, values: Mapping[str, Any], wanted: Hashable) -> None:
        """Adds a `Call` to `calls`, unless no signature can tell that other values are like these."""
        calls, variant = self.calls, call.variant
        if variant not in calls.variants:
            self.calls = calls = _signed_calls(self.known, self._builder)
        if variant not in calls.variants or set(map(type, map(values.get, calls.read))) - {np.ndarray}:
            return
        if not any(values[name].dtype.hasobject for name in calls.watched):
            call.expect_arrays()
            calls.by_signature.put(calls.signature(values, wanted), call)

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
