"""Runs a program stage by stage, keeping the variants of each stage that its calls have needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import system, trace
from tallow.driver.device import Binding, Device, PlanOptions
from tallow.driver.interrupt import Interrupt
from tallow.ir.errors import ModelError
from tallow.ir.program import Program, Stage, StageBuilder
from tallow.runtime.planned import PlannedGraph

MOST_VARIANTS = 32  # Of each stage.
_UNKNOWN = object()


class Variant:
    """A stage with its plans, and those of everything that it leads to, which are dropped with it."""

    def __init__(self, stage: Stage, structure: Hashable, device: Device, options: PlanOptions) -> None:
        self.stage, self.structure = stage, structure
        self.planned = PlannedGraph(stage.graph, device, options)
        self.input_names = [value.name for value in stage.graph.inputs]
        self.following = Variants(stage.following, device, options) if stage.following else None
        self.nested: dict[int, tuple[Program, Variants]] = {}

    def inputs(self, values: Mapping[str, Any]) -> list[Any]:
        found = [values.get(name) for name in self.input_names]
        return [np.asarray(value) if isinstance(value, np.generic) else value for value in found]

    def sizes_for(self, values: Mapping[str, Any]) -> tuple[int, ...] | None:
        for name, pin in self.stage.pinned.items():
            if not _same(pin, values.get(name)):
                return None
        return self.planned.sizes_for(self.inputs(values))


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

    def add(self, stage: Stage, structure: Hashable = _UNKNOWN) -> Variant:
        # A pin may be the caller's own array, which the caller is free to change.
        stage.pinned = {name: np.array(pin) for name, pin in stage.pinned.items()}
        variant = Variant(stage, structure, self.device, self.options)
        with self._lock:
            self.known = (variant, *self.known[: MOST_VARIANTS - 1])
        return variant

    def find(self, values: Mapping[str, Any], *, typical: bool = False) -> tuple[Variant, tuple[int, ...]]:
        """A `typical` call is one that the guessed stage, whose structure is unknown, may serve."""
        if typical and (found := self._search(values, _UNKNOWN)):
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


class Shortcut(NamedTuple):
    """A call that was no more than one binding's run. Calls of the same types can go straight there."""

    binding: Binding
    input_names: list[str]
    output_names: list[str]
    watched: list[str]  # Inputs whose contents must be the same as well.
    conversions: Mapping[str, tuple[str, Callable[[np.ndarray], Any]]] | None  # See `HostStage`.


class Outcome(NamedTuple):
    values: dict[str, Any]
    fresh: dict[str, np.ndarray]  # What the last stage's graph returned, which nothing else refers to.
    shortcut: Shortcut | None


class _Lent(NamedTuple):
    """The `Runner` that a variant's host stage gets."""

    owner: Variant
    variants: Variants
    interrupt: Interrupt | None

    def run(self, program: Program, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if id(program) not in self.owner.nested:
            entry = Variants(program.entry, self.variants.device, self.variants.options)
            self.owner.nested.setdefault(id(program), (program, entry))
        names = [output.name for output in program.outputs]
        values = run_stages(self.owner.nested[id(program)][1], feeds, names, self.interrupt).values
        return {name: values[name] for name in names}

    def check_interrupt(self) -> None:
        if self.interrupt:
            self.interrupt.check()


def run_stages(
    entry: Variants,
    feeds: Mapping[str, Any],
    wanted: Sequence[str],
    interrupt: Interrupt | None,
    *,
    typical: bool = False,
    place: Callable[[str, tuple[int, ...], np.dtype], np.ndarray] | None = None,
) -> Outcome:
    """`place(name, shape, dtype)` gives the array that the last graph should write an output to."""
    values, variants = dict(feeds), entry
    while True:
        if interrupt:
            interrupt.check()
        variant, sizes = variants.find(values, typical=typical and variants is entry)
        stage = variant.stage
        names, chosen = stage.output_names, None
        is_last = not stage.host and not stage.following
        if is_last:
            positions = {name: position for position, name in enumerate(names)}
            names = [name for name in positions if name in wanted]
            if names != stage.output_names:
                chosen = tuple(positions[name] for name in names)
        binding, fresh = None, {}
        if names:
            binding = variant.planned.bind(sizes, chosen, interrupt)
            out = None
            if is_last and place:
                out = [place(name, *type_) for name, type_ in zip(names, binding.outputs, strict=True)]
            fresh = dict(zip(names, binding.run(variant.inputs(values), out, interrupt), strict=True))
            values.update(fresh)
        if stage.host:
            with trace.span(
                "host steps", stage.host.origin.kind if stage.host.origin else "", stage.host.origin
            ):
                stage.host.run(values, _Lent(variant, variants, interrupt))
        if variant.following:
            variants = variant.following
            continue
        shortcut, conversions = None, stage.host.conversions if stage.host else None
        if binding and variants is entry and (set(names) == set(wanted) if is_last else conversions):
            watched = [value.name for value in stage.graph.inputs if value.elements is not None]
            shortcut = Shortcut(binding, variant.input_names, names, [*watched, *stage.pinned], conversions)
        return Outcome(values, fresh if is_last else {}, shortcut)
