"""The quick way through a model: feeds of known names, shapes and dtypes go straight to their binding."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tallow.driver import trace
from tallow.driver.device import MOST_BINDINGS, Arrays, Binding
from tallow.driver.interrupt import Interrupt
from tallow.runtime.destinations import Destinations
from tallow.runtime.stages import Shortcut

Feeds = Mapping[str, Any]
Positions = list[tuple[str, int]]  # Where each wanted output is among a binding's.
Conversions = list[tuple[str, Callable[[Any], Any]]]  # For the outputs that Python finishes.


def named(positions: Positions, conversions: Conversions | None, results: Arrays) -> dict[str, Any]:
    by_name = {name: results[position] for name, position in positions}
    return converted(by_name, conversions) if conversions else by_name


def converted(by_name: dict[str, Any], conversions: Conversions) -> dict[str, Any]:
    with trace.span("host steps", "labels and maps"):
        for name, convert in conversions:
            by_name[name] = convert(by_name[name])
    return by_name


class Route(NamedTuple):
    """For feeds with nothing left to check."""

    binding: Binding
    pick: Callable[[Feeds], Arrays]
    positions: Positions
    conversions: Conversions | None  # None if the binding's outputs are just the wanted ones.

    def run(
        self, feeds: Feeds, interrupt: Interrupt | None, destinations: Destinations | None
    ) -> dict[str, Any]:
        out = None
        if destinations and self.conversions is None:
            in_order = sorted(self.positions, key=operator.itemgetter(1))
            out = [destinations.place(name, *self.binding.outputs[position]) for name, position in in_order]
        results = named(self.positions, self.conversions, self.binding.run(self.pick(feeds), out, interrupt))
        return destinations.deliver(results) if destinations else results


class Routes:
    def __init__(self) -> None:
        # By the feeds' signature and the chosen outputs: a route, or the names of the inputs whose
        # contents extend that key.
        self._known: dict[tuple, Any] = {}

    def find(self, feeds: Feeds, outputs: Sequence[str] | None) -> Route | None:
        if not self._known:
            return None
        try:
            key = _key(feeds, outputs)
            route = self._known.get(key)
            return self._known.get(_with_contents(key, feeds, route)) if type(route) is list else route
        except (AttributeError, TypeError):  # Not a dict of arrays; the long way says what is wrong.
            return None

    def remember(
        self, feeds: Feeds, outputs: Sequence[str] | None, shortcut: Shortcut, wanted: list[str]
    ) -> None:
        if any(feeds[name].dtype.hasobject for name in shortcut.watched):
            return
        if len(self._known) >= MOST_BINDINGS:
            self._known.clear()  # They are quick to make again from the plans' own caches.
        key = _key(feeds, outputs)
        if shortcut.watched:
            self._known[key] = shortcut.watched
            key = _with_contents(key, feeds, shortcut.watched)
        position_of = {name: position for position, name in enumerate(shortcut.output_names)}
        conversions = None
        if made := shortcut.conversions:
            position_of |= {name: position_of[source] for name, (source, _) in made.items()}
            conversions = [(name, made[name][1]) for name in wanted if name in made]
        positions = [(name, position_of[name]) for name in wanted]
        self._known[key] = Route(shortcut.binding, _picker(shortcut.input_names), positions, conversions)


def _key(feeds: Feeds, outputs: Sequence[str] | None) -> tuple:
    key: tuple = (None if outputs is None else (type(outputs) is str, *outputs),)
    for name, array in feeds.items():
        # Another kind of array could claim a shape or dtype that it does not convert to.
        key += (name, type(array), array.shape, array.dtype)
    return key


def _with_contents(key: tuple, feeds: Feeds, watched: list[str]) -> tuple:
    return key, *[(name, feeds[name].tobytes()) for name in watched]


def _picker(names: list[str]) -> Callable[[Feeds], Arrays]:
    if len(names) == 1:
        (only,) = names
        return lambda feeds: (feeds[only],)
    return operator.itemgetter(*names) if names else lambda feeds: ()
