"""If, Loop and Scan as ops of the graph at hand. They raise `NeedsStages` if a size depends on the path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.frontends.common.bodies import BodyContext, NeedsStages, tentatively
from tallow.frontends.common.lowering import ImportContext, Inline, half_among
from tallow.frontends.common.stacks import Growing, as_type, extended
from tallow.frontends.common.steps import Body, ImportStep, identity
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, maximum
from tallow.ir.types import BOOL, INT64, STRING, is_half
from tallow.ops.builder import constant
from tallow.ops.compose.slicing import flip, move_axis
from tallow.ops.control import If, Loop
from tallow.ops.movement import Gather

_ENDLESS = 2**62
# A loop that may end early gets room for its rows beforehand. One that fills it is run again, in stages.
MAX_STACK_BYTES, MIN_STACK_ROWS = 2**24, 64


def _tensor(item: Any) -> Value:
    if not isinstance(item, Value) or item.dtype == STRING:
        raise NeedsStages
    return item


def _scalar(g: ImportContext, item: Any, dtype: np.dtype) -> Value:
    if _tensor(item).dtype != dtype or not g.facts.decide(equal(item.type.size, 1), guess=True):
        raise NeedsStages
    return g.reshape(item, ())


def _is_true(value: Value) -> bool:
    return value.is_constant and bool(value.data)


def _half(g: ImportContext, x: Value) -> np.dtype | None:
    """The 16-bit type that a widened input was declared to have."""
    return dtype if is_half(dtype := g.declared_dtype(x)) else None


def branch(g: ImportContext, condition: Value, *bodies: Body) -> tuple[Value, ...]:
    with tentatively():
        condition, count = _scalar(g, condition, BOOL), len(g.step.outputs)
        contexts, captured = [BodyContext(g), BodyContext(g)], dict[Value, Value]()
        first, second = (
            list(map(_tensor, inner.run(body, [])[:count]))
            for inner, body in zip(contexts, bodies, strict=True)
        )
        halves, first = [half_among([y]) for y in first], contexts[0].widen(first)
        pairs = zip(first, contexts[1].widen(second), strict=True)
        second = [_tensor(as_type(contexts[1], y, like.type)) for like, y in pairs]
        graphs = [inner.cut(ys, captured, set()) for inner, ys in zip(contexts, (first, second), strict=True)]
        for graph in graphs:
            graph.inputs += captured.values()
        return tuple(map(g.narrow, g.apply_many(If(*graphs), condition, *captured), halves))


class _Trip:
    """One trip through a body, whose states follow a `skipped` number of inputs, and of outputs."""

    def __init__(
        self,
        g: ImportContext,
        body: Body,
        initial: Sequence[Any],
        skipped: tuple[int, int],
        trips: Callable[[], Dim],
    ) -> None:
        self.g, self.body, self.initial, self.inner = g, body, initial, BodyContext(g, trips)
        aliases = {
            step.outputs[0]: step.inputs[0] for step in body.steps if step.importer.function is identity
        }
        self.states: list[Any] = []  # As the body sees them.
        self.tensors: list[int] = []
        self.sequences: list[int] = []
        for at, item in enumerate(initial):
            source = body.outputs[skipped[1] + at].name
            while source in aliases:
                source = aliases[source]
            if source == body.inputs[skipped[0] + at].name:  # Some exporters carry even the weights.
                self.states.append(g.narrow(item, _half(g, item)) if isinstance(item, Value) else item)
            elif isinstance(item, Value):
                self.states.append(self.inner.narrow(self.inner.input("state", item.type), _half(g, item)))
                self.tensors.append(at)
            else:
                self.states.append(Growing(object()))
                self.sequences.append(at)

    def finish(self, results: Sequence[Any]) -> None:
        """Takes the next states, and then the rows."""
        inner, wide = self.inner, self.inner.widen(list(results))
        self.following = [_tensor(as_type(inner, wide[at], self.initial[at].type)) for at in self.tensors]
        for at in self.sequences:
            if not isinstance(wide[at], Growing) or wide[at].start is not self.states[at].start:
                raise NeedsStages
        self.read = [at for at in range(len(self.initial), len(self.g.step.outputs)) if self.g.wants(at)]
        self.rows = [_tensor(wide[at].rows) for at in self.sequences] + [
            _tensor(wide[at]) for at in self.read
        ]
        self.halves = [_half(self.g, self.initial[at]) for at in self.tensors]
        self.halves += [half_among([results[at]]) for at in self.read]

    def repeat(self, most: Dim, limit: Value, first: Value, goes_on: Value) -> tuple[Value, ...]:
        g, captured = self.g, dict[Value, Value]()
        runs = _is_true(first) and (limit.is_constant or limit.elements is not None)
        hoisted = self.inner.hoist(surely_runs=runs and g.facts.decide(at_least(g.dim(limit), 1), guess=True))
        graph = self.inner.cut([goes_on, *self.following, *self.rows], captured, hoisted)
        graph.inputs += captured.values()
        states = [self.initial[at] for at in self.tensors]
        return g.apply_many(Loop(graph, len(states), most), limit, first, *states, *captured)


def _outputs(
    g: ImportContext, trip: tuple[Any, ...], initial: Sequence[Any], results: Sequence[Value], trips: Dim
) -> tuple[Any, ...]:
    """The node's outputs. `trip` says where a `_Trip`'s tensors, sequences and rows go, and their halves."""
    (tensors, sequences, read, halves), outputs = trip, [*initial, *[None] * len(g.step.outputs)]
    states, stacks = results[: len(tensors)], [g.slice(y, 0, 0, trips) for y in results[len(tensors) :]]
    for at, y, half in zip([*tensors, *read], [*states, *stacks[len(sequences) :]], halves, strict=True):
        outputs[at] = g.narrow(y, half)
    for at, y in zip(sequences, stacks, strict=False):
        outputs[at] = extended(g, initial[at], g.reshape(y, (trips * y.shape[1], *y.shape[2:])))
        if outputs[at] is None:
            raise NeedsStages
    return tuple(outputs)


def _places(trip: _Trip) -> tuple[Any, ...]:
    return trip.tensors, trip.sequences, trip.read, trip.halves


def loop(
    g: ImportContext, body: Body, count: Any, condition: Any, initial: Sequence[Any], in_stages: ImportStep
) -> tuple[Any, ...] | Inline:
    with tentatively():
        limit = constant(_ENDLESS, INT64) if count is None else _scalar(g, count, INT64)
        first = constant(True) if condition is None else _scalar(g, condition, BOOL)
        trip = _Trip(g, body, initial, (2, 1), lambda: g.dim(limit))
        inner = trip.inner
        assert inner.counter is not None
        counter_shape, truth_shape = ((1,) * len(info.shape or ()) for info in body.inputs[:2])
        own = [inner.reshape(inner.counter, counter_shape), constant(np.ones(truth_shape, BOOL))]
        goes_on, *results = inner.run(body, [*own, *trip.states])
        goes_on = _scalar(inner, goes_on, BOOL)
        trip.finish(results)
    is_counted = count is not None and _is_true(first) and _is_true(goes_on)
    most: Dim = _ENDLESS
    if trip.rows and is_counted:
        most = g.dim(limit)  # Which may have to wait for the next stage.
        most = most if g.facts.decide(at_least(most, 0), guess=True) else 0
    elif trip.rows:
        most = MAX_STACK_BYTES // maximum(sum(row.type.size * row.dtype.itemsize for row in trip.rows), 1)
        if g.is_body or not g.facts.decide(at_least(most, MIN_STACK_ROWS), guess=True):
            raise NeedsStages
    with tentatively():
        trips, *results = trip.repeat(most, limit, first, goes_on)
        outputs = _outputs(g, _places(trip), initial, results, most)
    if is_counted or not trip.rows:
        return outputs
    return g.then(
        functools.partial(_trimmed, _places(trip), in_stages),
        trips,
        list(initial),
        results,
        keeps_inputs=True,
    )


def _trimmed(
    places: tuple[Any, ...],
    in_stages: ImportStep,
    g: ImportContext,
    trips: Value,
    initial: list[Any],
    results: list[Value],
) -> tuple[Any, ...] | Inline:
    count = maximum(g.dim(trips), 0)
    try:
        if g.facts.decide(at_least(results[-1].shape[0], count + 1)):
            return _outputs(g, places, initial, results, count)
    except NeedsStages:
        pass
    return Inline([in_stages], {})


def scan(
    g: ImportContext,
    body: Body,
    inputs: Sequence[Any],
    reads: Sequence[Sequence[int]],
    writes: Sequence[Sequence[int]],
) -> tuple[Any, ...]:
    """`reads` and `writes` are the axes and directions of the scanned inputs and the stacked outputs."""
    with tentatively():
        carried, scanned = len(inputs) - len(reads[0]), []
        for x, axis, backward in zip(map(_tensor, inputs[carried:]), *reads, strict=True):
            x = move_axis(g, x, g.axis(axis, x.rank), 0)
            scanned.append(flip(g, x, 0) if backward else x)
        length = scanned[0].shape[0]
        if not all(g.facts.decide(equal(x.shape[0], length), guess=True) for x in scanned):
            raise NeedsStages
        trip = _Trip(g, body, list(map(_tensor, inputs[:carried])), (0, 0), lambda: length)
        inner = trip.inner
        assert inner.counter is not None
        rows = [
            inner.narrow(inner.apply(Gather(0), x, inner.counter), _half(g, given))
            for x, given in zip(scanned, inputs[carried:], strict=True)
        ]
        trip.finish(inner.run(body, [*trip.states, *rows]))
        _, *results = trip.repeat(length, g.sizes(length), constant(True), constant(True))
        outputs = list(_outputs(g, _places(trip), trip.initial, results, length))
        for at, (axis, backward) in enumerate(zip(*writes, strict=True), carried):
            if at in trip.read:
                y = g.widen(outputs[at])
                y = move_axis(g, flip(g, y, 0) if backward else y, 0, g.axis(axis, y.rank))
                outputs[at] = g.narrow(y, half_among([outputs[at]]))
        return tuple(outputs)
