"""One stage's graph at one set of sizes, ready to run or to queue."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import Arrays, Binding
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Pending, Ticket
from tallow.driver.state import outputs_with_state
from tallow.runtime.destinations import Destinations
from tallow.runtime.planned import Chosen, OutputTypes
from tallow.runtime.values import Feeds
from tallow.runtime.variants import Variant

# Gives the array to write an output to, by its name and type.
Place = Callable[[str, tuple[int, ...], np.dtype], Any] | Destinations
Positions = list[tuple[str, int]]  # Where each result is among the graph's outputs.
Conversions = Sequence[tuple[str, Callable[[Any], Any]]]  # For the results that Python finishes.


class Call:
    """Whoever runs it vouches that the arrays are like those that it was prepared for."""

    def __init__(self, variant: Variant, sizes: tuple[int, ...], wanted: Sequence[str] | None) -> None:
        """A last stage computes only the `wanted` outputs."""
        self.variant, self.device, self._sizes = variant, variant.planned.device, sizes
        stage = variant.stage
        self._names, self._positions = stage.output_names, variant.positions
        self._chosen: Chosen = None
        if wanted is not None and stage.is_last and wanted != self._names:
            chosen = {name: position for name, position in self._positions if name in wanted}
            if len(chosen) < len(self._names):
                self._names, self._chosen = list(chosen), tuple(chosen.values())
                self._positions = [(name, position) for position, name in enumerate(chosen)]
        self._pick: Callable[[Feeds], Arrays] = stage.inputs
        self._conversions: Conversions = ()
        self._binding: Binding | None = None
        self._types: OutputTypes | None = None
        self.step: tuple[int, ...] | None = None  # That of its binding, once it has run.

    def output_types(self) -> OutputTypes:
        """Of all the graph's outputs. This plans nothing."""
        if self._types is None:
            self._types = self.variant.planned.output_types(self._sizes)
        return self._types

    def _bind(self, interrupt: Interrupt | None) -> Binding:
        self._binding = binding = self.variant.planned.bind(self._sizes, self._chosen, interrupt)
        self.step = binding.step
        return binding

    def _bind_for(self, values: Feeds, out: Destinations, interrupt: Interrupt | None) -> Binding:
        """Where `out` has an output in the array of the input that it updates, that becomes state."""
        if (shared := out.survey(values)) and self.device.supports_state:
            planned, pairs = self.variant.in_place(shared)
            if pairs:
                out.update_in_place([(output, values[name]) for output, name in pairs])
                binding = planned.bind(self._sizes, self._chosen, interrupt)
                self.step = binding.step
                return binding
        return self._binding or self._bind(interrupt)

    def grown(self, feeds: Feeds) -> Call | None:
        """For a call that stands alone and has a `step`: the next one, if the feeds are for that."""
        if len(feeds) != len(self.variant.stage.input_names) or set(map(type, feeds.values())) != {
            np.ndarray
        }:
            return None
        sizes = tuple(map(operator.add, self._sizes, self.step or ()))
        if self.variant.sizes_for(feeds) != sizes:
            return None
        call = Call.__new__(Call)
        call.__dict__.update(self.__dict__, _sizes=sizes, _binding=None, _types=None, step=None)
        return call

    def run(self, inputs: Arrays, out: Arrays | None = None, interrupt: Interrupt | None = None) -> Arrays:
        """Reads the inputs now, in place: queued calls that write them must be done."""
        return (self._binding or self._bind(interrupt)).run(inputs, out, interrupt)

    def submit(self, inputs: Arrays, out: Arrays | None = None, after: Sequence[Ticket] = ()) -> Ticket:
        """Queues `run`, with any planning. The inputs are not copied, and come `after` what writes them."""
        if binding := self._binding or self.variant.planned.bound(self._sizes, self._chosen):
            self._binding = binding
            return binding.submit(inputs, out, after)
        if states := self.variant.stage.graph.states:  # An unfit state is refused now, as a binding would.
            out = outputs_with_state(states, inputs, out, self.output_types())
        size = sum(array.nbytes for array in (*inputs, *(out or ())))
        return self.device.enqueue(functools.partial(self.run, inputs, out), size, after)

    def run_by_name(
        self, values: Feeds, interrupt: Interrupt | None = None, place: Place | None = None
    ) -> dict[str, Any]:
        binding, out = self._binding, None
        if binding is None and not self._names:
            return {}
        if place is None or not self.variant.stage.is_last:
            binding = binding or self._bind(interrupt)
        elif isinstance(place, Destinations):
            binding = self._bind_for(values, place, interrupt)
            out = place.arrays_for(self._names, binding.outputs)
        else:
            binding = binding or self._bind(interrupt)
            out = [place(name, *type_) for name, type_ in zip(self._names, binding.outputs, strict=True)]
        pick, by_name = self._pick, {}
        results = binding.run(pick(values), out, interrupt)
        for name, position in self._positions:  # Quicker than a call to `_named`.
            by_name[name] = results[position]
        return _converted(by_name, self._conversions) if self._conversions else by_name

    def run_into(self, values: dict[str, Any], interrupt: Interrupt | None) -> None:
        """Adds the results to `values`."""
        if self._names:
            results = (self._binding or self._bind(interrupt)).run(self._pick(values), None, interrupt)
            for name, position in self._positions:
                values[name] = results[position]

    def submit_by_name(self, feeds: Feeds) -> Pending[dict[str, Any]]:
        """The feeds are copied."""
        with trace.span("upload"):
            inputs = [pool.copy_of(array) for array in self._pick(feeds)]
        return Pending(self.submit(inputs), functools.partial(_named, self._positions, self._conversions))

    def stand_alone(self, wanted: Sequence[str]) -> bool:
        """Has a whole stage give just the `wanted` results, from feeds that are all arrays, if it can."""
        stage, positions = self.variant.stage, dict(self._positions)
        made = (stage.host and stage.host.conversions) or {}
        positions |= {name: positions[source] for name, (source, _) in made.items()}
        if not positions or not positions.keys() >= set(wanted):
            return False
        self._positions = [(name, positions[name]) for name in wanted]
        self._conversions = [(name, made[name][1]) for name in wanted if name in made]
        self.expect_arrays()
        return True

    def expect_arrays(self) -> None:
        """From now on every input is an array, and can be picked without a look."""
        if len(names := self.variant.stage.input_names) == 1:
            (only,) = names
            self._pick = lambda feeds: (feeds[only],)
        elif names:
            self._pick = operator.itemgetter(*names)


def _named(positions: Positions, conversions: Conversions, results: Arrays) -> dict[str, Any]:
    by_name = {name: results[position] for name, position in positions}
    return _converted(by_name, conversions) if conversions else by_name


def _converted(by_name: dict[str, Any], conversions: Conversions) -> dict[str, Any]:
    with trace.span("host steps", "labels and maps"):
        for name, convert in conversions:
            by_name[name] = convert(by_name[name])
    return by_name
