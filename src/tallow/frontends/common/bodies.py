"""Imports a loop's body or a branch into the graph at hand, where no size depends on the path taken."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tallow.errors import InputError, ModelError
from tallow.frontends.common.host_steps import folded
from tallow.frontends.common.lowering import ImportContext, Inline, NeedsValue, OnHost
from tallow.frontends.common.slots import Slot
from tallow.frontends.common.steps import Body, ImportStep, identity, unique_name
from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.guards import Condition, SizeFacts, at_least
from tallow.ir.sizes import Dim, Sym, depends_on, linear_in, variable
from tallow.ir.types import STRING
from tallow.ops.compose.slicing import arange
from tallow.ops.control import COUNT, flops_of
from tallow.ops.halves import HalfCast, operands_of
from tallow.ops.host import HostOp, Table
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Concat, Gather, Pad, Repeat
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.ops.size_folding import elements_of, fold_sizes, is_small
from tallow.ops.views import Slice, ViewOp
from tallow.ops.windows import WindowOp
from tallow.support.checkpoints import checkpoint

# Beside a heavier body Python takes no time. As a stage it runs on any device, and is planned if reached.
MAX_FLOPS = 2**27
_MAX_DEPTH = 24  # Of the arithmetic that is traced back to a counter or to a weight.
# No data can make these fail, so they may run ahead of a loop that turns out to have no trip.
_HARMLESS = (ViewOp, Table, Pointwise, HalfCast, Concat, Pad, Repeat, MatMul, WindowOp, Resample)
_HARMLESS += (Reduce, ArgReduce, Softmax, Normalize)  # type: ignore[assignment]


class NeedsStages(Exception):
    """The body can't be a part of this graph."""


@contextlib.contextmanager
def tentatively() -> Iterator[None]:
    """An error in a body is only the user's if that body runs, which stages will find out."""
    try:
        yield
    except (NeedsValue, InputError, ModelError):
        raise NeedsStages from None


class _BodyFacts(SizeFacts):
    """What a body requires is only assumed, as it may never run. It must be so for every trip."""

    def __init__(self, outer: SizeFacts) -> None:
        self.outer, self.guessed, self.origin = outer, outer.guessed, outer.origin
        self.hints, self.guards = outer.hints, outer.guards
        self.trip: Sym | None = None  # The trip's number, once a size has needed it.
        self.trips: Dim = 0

    @property
    def hint(self) -> Callable[[Any], Any]:  # type: ignore[override]
        return self.outer.hint

    def add_hints(self, hints: Mapping[Sym, int]) -> None:
        self.outer.add_hints(hints)

    def varies(self, size: Any) -> bool:
        return self.trip is not None and depends_on(size, self.trip)

    def require(self, condition: Condition, cause: str, *values: Any, remedy: str = "") -> None:
        if not self.decide(condition, guess=True):
            raise NeedsStages

    def concrete(self, size: Dim) -> int:
        if self.varies(size):
            raise NeedsStages
        return self.outer.concrete(size)

    def decide(self, condition: Condition, *, guess: bool | None = None) -> bool:
        size = condition.size
        if condition.proven() is not None or not self.varies(size):
            return self.outer.decide(condition, guess=guess)
        if condition.relation != ">=":
            if self.decide(at_least(size, 1)) or self.decide(at_least(-1, size)):
                return condition.relation == "!="
            raise NeedsStages
        slope, first = self.line(size)
        ends = {
            self.outer.decide(at_least(end, 0), guess=guess)
            for end in (first, first + slope * (self.trips - 1))
        }
        if len(ends) > 1:
            raise NeedsStages
        return ends.pop()

    def line(self, size: Dim) -> tuple[Dim, Dim]:
        """What `size` grows by on each trip, and what it is on the first."""
        assert self.trip is not None
        if (line := linear_in(size, self.trip)) is None:
            raise NeedsStages
        return line


class BodyContext(ImportContext):
    """Its nodes read the outer graph's values directly, until it is `cut` out.

    A loop's has a `counter`, and may ask for the number of `trips` to let slices move with that.
    """

    facts: _BodyFacts

    def __init__(self, outer: ImportContext, trips: Callable[[], Dim] | None = None) -> None:
        super().__init__(_BodyFacts(outer.facts), outer._values, self._read)
        self.outer, self.step, self._trips, self._items = outer, outer.step, trips, dict[str, Any]()
        self.fed, self.pinned, self._counted = outer.fed, outer.pinned, outer._counted
        self._wide, self._narrow = ChainMap({}, outer._wide), ChainMap({}, outer._narrow)
        self.counter = self.input("trip", COUNT) if trips else None
        self.levels: list[BodyContext] = [self, *(outer.levels if isinstance(outer, BodyContext) else ())]
        self.is_body = True

    def run(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        """The body's outputs, with 16-bit floats as they are declared."""
        self._items |= body.constants
        self._items.update((info.name, item) for info, item in zip(body.inputs, arguments, strict=False))
        self._folding_left = self.outer._folding_left
        try:
            self._import(body.steps)
        finally:
            self.outer._folding_left = self._folding_left
        self.facts.origin = self.outer.facts.origin
        return [self._read(info.name) for info in body.outputs]

    def _read(self, name: str) -> Any:
        if name not in self._items:
            self._items[name] = self._own_weight(self.outer.read(name))
        return self._items[name]

    def _own_weight(self, item: Any, depth: int = 0) -> Any:
        """A converted constant is converted here again, so that passes see how it is stored."""
        if isinstance(item, Value) and item in self.outer._unfolded and item.node and depth < _MAX_DEPTH:
            inputs = [self._own_weight(x, depth + 1) for x in item.node.inputs]
            return self.apply_many(item.node.op, *inputs)[item.node.outputs.index(item)]
        return item

    def _import(self, steps: Sequence[ImportStep]) -> None:
        for step in steps:
            checkpoint()
            inputs = [self._read(name) if name else None for name in step.inputs]
            if step.importer.function is identity and len(step.outputs) == 1:
                self._items[step.outputs[0]] = inputs[0]
                continue
            if any(isinstance(x, Slot) or (isinstance(x, Value) and x.dtype == STRING) for x in inputs):
                raise NeedsStages
            results = self.run_importer(step, inputs)
            if isinstance(results, Inline):
                self._items |= {**results.constants, **results.items}
                self._import(results.steps)
                continue
            if isinstance(results, OnHost):
                known = [self.folded(self.widen(x)) if isinstance(x, Value) else x for x in inputs]
                if (results := folded(step, results, known) or ()) == ():
                    raise NeedsStages
            self._items.update(zip(step.outputs, results, strict=False))

    # Slices that move with a counter

    def numbers(self, value: Value) -> list[Any]:
        with contextlib.suppress(NeedsValue):
            return super().numbers(value)
        elements = elements_of(self._by_trip(value, {}, 0))
        assert elements is not None
        return list(elements.flat)

    def _by_trip(self, value: Value, seen: dict[Value, Value], depth: int) -> Value:
        """A stand-in whose elements are sizes. `value` gets none, so that all else still computes it."""
        if elements_of(value) is not None or self._follow(value):
            return value
        if value not in seen:
            seen[value] = stand_in = Value(value.type)
            if level := next((level for level in self.levels if level.counter is value), None):
                stand_in.elements = np.array(level._trip(), object)
            elif value.node and depth < _MAX_DEPTH and is_small(value.type):
                operands = [self._by_trip(x, seen, depth + 1) for x in operands_of(value.node)]
                stand_in.elements = fold_sizes(value.node.op, operands, value.type, self.facts)
            if stand_in.elements is None:
                raise NeedsValue
        return seen[value]

    def _trip(self) -> Sym:
        if self.facts.trip is None:
            assert self._trips is not None
            self.facts.trips, self.facts.trip = self._trips(), variable(unique_name("trip"))
            self.facts.add_hints({self.facts.trip: 0})
        return self.facts.trip

    def _varies(self, attribute: Any) -> bool:
        if isinstance(attribute, Op):
            attribute = tuple(getattr(attribute, field.name) for field in dataclasses.fields(attribute))
        if isinstance(attribute, tuple):
            return any(map(self._varies, attribute))
        return any(level.facts.varies(attribute) for level in self.levels)

    def apply_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if all(level.facts.trip is None for level in self.levels) or not self._varies(op):
            return super().apply_many(op, *inputs)
        if not isinstance(op, Slice) or self._varies(op.sizes):
            raise NeedsStages
        (x,) = inputs
        op.infer(self.facts, x.type)
        for axis, (start, size, step) in enumerate(zip(op.starts, op.sizes, op.steps, strict=True)):
            if self._varies(start):
                x = self.apply(Gather(axis), x, self._moving_range(start, size, step))
            else:
                x = self.slice(x, axis, start, size, step)
        return (x,)

    def _moving_range(self, start: Dim, size: Dim, step: int) -> Value:
        for level in self.levels:
            if level.counter and level.facts.varies(start):
                slope, first = level.facts.line(start)
                places = self._moving_range(first, size, step)
                return self.pointwise(
                    lambda at, n, trip: at + n * trip, places, self.sizes(slope), level.counter
                )
        return arange(self, size, start, step)

    # The body as a graph

    def hoist(self, *, surely_runs: bool) -> set[Node]:
        """The nodes that give the same on every trip, which are added to the outer graph."""
        varying, hoisted = set(self.inputs), []
        for node in self.nodes:
            may_move = isinstance(node.op, _HARMLESS) or (surely_runs and _is_pure(node.op))
            if may_move and varying.isdisjoint(node.inputs):
                hoisted.append(node)
            else:
                varying.update(node.outputs)
        self.outer.nodes += hoisted
        return {node for node in hoisted if node.outputs[0] not in self._unfolded}

    def cut(self, outputs: Sequence[Value], captured: dict[Value, Value], without: set[Node]) -> Graph:
        """Adds to `captured` each outer value that the graph reads, with the input that stands for it."""
        graph = Graph([], [node for node in self.nodes if node not in without], list(outputs), self.facts)
        graph.prune()
        facts: SizeFacts = self.levels[-1].facts.outer
        twins = {value: value for value in self.inputs}

        def twin(value: Value) -> Value:
            if value in twins or value.is_constant:
                return twins.get(value, value)
            return captured.setdefault(value, Value(value.type, value.name))

        nodes = []
        for node in graph.nodes:
            twins.update((y, Value(y.type, y.name)) for y in node.outputs)
            nodes.append(Node(node.op, map(twin, node.inputs), map(twin, node.outputs), node.origins))
        graph = Graph(list(self.inputs), nodes, list(map(twin, outputs)), facts)
        has_strings = any(value.dtype == STRING for value in (*graph.inputs, *graph.outputs))
        if has_strings or facts.hint(flops_of(graph)) > MAX_FLOPS:
            raise NeedsStages
        return graph


def _is_pure(op: Op) -> bool:
    """A nested loop or branch might draw random numbers."""
    return op.is_foldable() and not isinstance(op, HostOp)
