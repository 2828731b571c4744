"""A loaded model."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import MOST_BINDINGS, Arrays, Binding, Device, PlanOptions
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Pending
from tallow.ir.errors import InputError
from tallow.ir.program import Program, TensorInfo
from tallow.runtime.destinations import Destinations
from tallow.runtime.feeds import arrays_in, checked_feeds, copied, unknown_name
from tallow.runtime.stages import Shortcut, Variants, run_stages
from tallow.timing.report import Report, explained

Feeds = Mapping[str, Any]


class _Route(NamedTuple):
    """How feeds of known names, shapes and dtypes reach their binding, with nothing left to check."""

    binding: Binding
    pick: Callable[[Feeds], Arrays]
    positions: list[tuple[str, int]]  # Where each wanted output is among the binding's.

    def named(self, results: Arrays) -> dict[str, Any]:
        return {name: results[position] for name, position in self.positions}


class _Open(NamedTuple):
    """What `close` lets go of."""

    program: Program
    entry: Variants
    # By the feeds' signature and the chosen outputs: a route, or the names of the inputs whose contents
    # extend that key.
    routes: dict[tuple, _Route | list[str]]
    recipe: Callable[[], Model] | None


def _picker(names: list[str]) -> Callable[[Feeds], Arrays]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda feeds: [feeds[name] for name in names]


class Model:
    """What `tallow.load` returns. Any number of threads may use it at once."""

    def __init__(
        self,
        program: Program,
        device: Device,
        options: PlanOptions,
        recipe: Callable[[], Model] | None = None,
    ) -> None:
        """`recipe` loads the model again in another process."""
        self.inputs: list[TensorInfo] = list(program.inputs)
        self.outputs: list[TensorInfo] = list(program.outputs)
        self.device = device
        self._load_seconds: float | None = None
        self._output_names = list(dict.fromkeys(info.name for info in program.outputs))
        entry = Variants(program.entry, device, options)
        if guessed := program.guess():
            entry.add(guessed)
        self._routes: dict[tuple, _Route | list[str]] = {}
        self._open: _Open | None = _Open(program, entry, self._routes, recipe)

    def run(
        self,
        feeds: Feeds,
        outputs: Sequence[str] | None = None,
        *,
        out: Feeds | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """The outputs by name: all of them in the model's order, or the chosen `outputs` in theirs.

        `out` maps output names to arrays to fill. After `timeout` seconds the call stops and raises.
        """
        if out is None and timeout is None and (route := self._route(feeds, outputs)):
            binding, pick, positions = route
            results, named = binding.run(pick(feeds)), {}
            for name, position in positions:
                named[name] = results[position]
            return named
        interrupt = None if timeout is None else Interrupt(timeout)
        opened, wanted = self._opened(), self._wanted(outputs)
        with trace.span("upload"):
            values = checked_feeds(opened.program, feeds)
        destinations = None if out is None else Destinations(out, wanted, values)
        return self._run(opened, values, None if outputs is None else wanted, interrupt, destinations)

    def submit(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Pending[dict[str, Any]]:
        """Queues a call and returns at once. The feeds are copied, so the caller may change them."""
        route = self._route(feeds, outputs)
        if route is None:
            opened, wanted = self._opened(), None if outputs is None else self._wanted(outputs)
            feeds = checked_feeds(opened.program, feeds)
            route = self._route(feeds, wanted)
        with trace.span("upload"):
            if route:
                inputs = [pool.copy_of(array) for array in route.pick(feeds)]
            else:
                values = {name: copied(value) for name, value in feeds.items()}
        if route:
            return Pending(route.binding.submit(inputs), route.named)
        size = sum(array.nbytes for array in arrays_in(list(values.values())))
        return Pending(self.device.enqueue(functools.partial(self._run, opened, values, wanted), size), dict)

    def explain(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Report:
        """Runs the model once and says where the time went. Print the report to see it all."""
        return explained(self.run, (feeds, outputs), self._load_seconds)

    def warm(self) -> bool:
        """Compiles the model's kernels now. False if some can only be known from a run on real inputs."""
        variants = self._opened().entry.known
        for variant in variants:
            variant.planned.executable()
        self.device.enqueue(lambda interrupt: None).wait_until(float("inf"))  # The queue has code too.
        return bool(variants) and not any(variant.stage.host or variant.following for variant in variants)

    def close(self) -> None:
        """Frees the weights and plans once calls in progress have finished. Results stay valid."""
        self._open, self._routes = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self._opened().recipe
        if recipe is None:
            raise InputError("this model has no source to pickle", remedy="make it with tallow.load")
        return recipe, ()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in infos) for infos in (self.inputs, self.outputs))
        return f"<{'' if self._open else 'closed '}Model ({inputs}) -> ({outputs}) on {self.device.name}>"

    def _opened(self) -> _Open:
        opened = self._open
        if opened is None:
            raise InputError("this model has been closed", remedy="load it again")
        return opened

    def _wanted(self, outputs: Sequence[str] | None) -> list[str]:
        if outputs is None:
            return self._output_names
        if not isinstance(outputs, list | tuple):
            raise InputError(f"outputs is {outputs!r}", remedy="pass a list of output names")
        for name in outputs:
            if name not in self._output_names:
                raise unknown_name("output", name, self._output_names)
        return list(dict.fromkeys(outputs))

    def _route(self, feeds: Feeds, outputs: Sequence[str] | None) -> _Route | None:
        try:
            key = _key(feeds, outputs)
            route = self._routes.get(key)
            if type(route) is list:
                route = self._routes.get(_with_contents(key, feeds, route))
        except (AttributeError, TypeError):  # Not a dict of arrays; the long way says what is wrong.
            return None
        return route  # type: ignore[return-value]

    def _run(
        self,
        opened: _Open,
        values: dict[str, Any],
        outputs: list[str] | None,
        interrupt: Interrupt | None,
        destinations: Destinations | None = None,
    ) -> dict[str, Any]:
        if not destinations and (route := self._route(values, outputs)):
            return route.named(route.binding.run(route.pick(values), None, interrupt))
        wanted = self._output_names if outputs is None else outputs
        are_tensors = all(isinstance(value, np.ndarray) for value in values.values())
        found, fresh, shortcut = run_stages(
            opened.entry,
            values,
            wanted,
            interrupt,
            typical=are_tensors and len(values) == len(opened.program.inputs),
            place=destinations.place if destinations else None,
        )
        if shortcut and are_tensors:
            _remember(opened.routes, _key(values, outputs), values, shortcut, wanted)
        with trace.span("readback"):
            results = {name: fresh[name] if name in fresh else copied(found[name]) for name in wanted}
        return destinations.deliver(results) if destinations else results


def _key(feeds: Feeds, outputs: Sequence[str] | None) -> tuple:
    key: tuple = (None if outputs is None else (*outputs,),)
    for name, array in feeds.items():
        # Another kind of array could claim a shape or dtype that it does not convert to.
        key += (name, type(array), array.shape, array.dtype)
    return key


def _with_contents(key: tuple, feeds: Feeds, watched: list[str]) -> tuple:
    return key, *[(name, feeds[name].tobytes()) for name in watched]


def _remember(routes: dict, key: tuple, values: Feeds, shortcut: Shortcut, wanted: list[str]) -> None:
    if any(values[name].dtype.hasobject for name in shortcut.watched):
        return
    if len(routes) >= MOST_BINDINGS:
        routes.clear()  # They are quick to make again from the plans' own caches.
    if shortcut.watched:
        routes[key] = shortcut.watched
        key = _with_contents(key, values, shortcut.watched)
    positions = [(name, shortcut.output_names.index(name)) for name in wanted]
    routes[key] = _Route(shortcut.binding, _picker(shortcut.input_names), positions)
