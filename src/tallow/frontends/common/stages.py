"""Imports steps into a graph until the rest must wait for data, and leaves those to the next stage."""

from __future__ import annotations

import copy
import weakref
from collections import ChainMap
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.agenda import Agenda, AgendaItem, extended
from tallow.frontends.common.host_steps import Action, eagerly, folded, host_stage, node_action, output_action
from tallow.frontends.common.lowering import (
    ImportContext,
    Inline,
    NeedsStaticShape,
    NeedsValue,
    OnHost,
    half_among,
)
from tallow.frontends.common.slots import Constant, Rows, Slot, SlotOpener, StageValue, slots_in
from tallow.frontends.common.stacks import Stack
from tallow.frontends.common.steps import Body, ImportStep, identity, unique_name
from tallow.ir.graph import Value
from tallow.ir.guards import NeedsSizes, SizeFacts
from tallow.ir.program import Stage, TensorInfo
from tallow.ir.sizes import TooIntricate
from tallow.ir.types import FLOAT32, STRING, is_half
from tallow.ops.size_folding import is_small
from tallow.support.checkpoints import checkpoint


def carried_constants(constants: Mapping[str, Value]) -> dict[str, StageValue]:
    return {name: Constant(value) for name, value in constants.items()}


def _uncertain_slots(known: Mapping[str, StageValue]) -> dict[str, list[str]]:
    """Those that may hold something other than a tensor."""
    found = {
        name: [slot.name for slot in slots_in(each) if not slot.is_tensor] for name, each in known.items()
    }
    return {name: slots for name, slots in found.items() if slots}


class PendingSteps:
    """The steps that are still to run, what they can read, and the program's outputs."""

    is_nested = False  # Whether the outputs stay within the call, and so need not be copied.

    def __init__(
        self, steps: Sequence[ImportStep], known: Mapping[str, StageValue], outputs: Sequence[TensorInfo]
    ) -> None:
        self.steps = steps  # Those that are not yet on the `agenda`.
        self.agenda, self.number = Agenda(), 0
        self.known, self.outputs = ChainMap(dict(known)), outputs
        self.output_positions = {info.name: position for position, info in enumerate(outputs)}
        self._note_uncertain(_uncertain_slots(known))

    def _note_uncertain(self, slots: dict[str, list[str]]) -> None:
        self._uncertain, self._uncertain_names = slots, [name for names in slots.values() for name in names]

    def following(self, agenda: Agenda, known: ChainMap[str, StageValue]) -> PendingSteps:
        """What is left after a stage, which added the first layer of `known`."""
        rest, added = copy.copy(self), known.maps[0]
        rest.steps, rest.agenda, rest.known, rest.number = (), agenda, known, self.number + 1
        older = {
            name: slots
            for name, slots in self._uncertain.items()
            if name not in added and agenda.is_read(name)
        }
        rest._note_uncertain(older | _uncertain_slots(added))
        return rest

    def structure(self, values: Mapping[str, Any]) -> Hashable:
        kinds: list[Hashable] = []
        for name in self._uncertain_names:  # A comprehension would cost a call on every trip of a loop.
            each = values.get(name)
            kinds.append(each.dtype.hasobject if type(each) is np.ndarray else type(each).__name__)
        return tuple(kinds)

    def build(
        self, values: Mapping[str, Any], *, guessed: bool = False, checked: Sequence[str] = ()
    ) -> Stage:
        """`checked` become inputs of the graph even if it does not read them."""
        static: set[str] = set()
        while True:
            facts = SizeFacts(guessed=guessed)
            try:
                return _StageImport(self, values, facts, static).run(checked)
            except InputError:
                facts.blame_guesses()
                raise
            except NeedsStaticShape as need:
                static.add(need.args[0])
            except TooIntricate:
                if guessed:
                    raise NeedsSizes from None
                if static.issuperset(values):
                    raise
                static.update(values)  # A stage for each set of sizes, then.


@dataclass(eq=False)
class Subprogram:
    """A loop's body. Its inputs are the body's own, and then the outer tensors that it reads."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    entry: Any
    overridable: Sequence[TensorInfo] = ()

    @staticmethod
    def of(body: Body, arity: int, captured: Mapping[str, StageValue]) -> Subprogram:
        own = {info.name: Slot(info.name, info.shape) for info in body.inputs[:arity]}
        outer = dict.fromkeys(slot.name for each in captured.values() for slot in slots_in(each))
        outputs = [TensorInfo(info.name, None, None, info.container) for info in body.outputs]
        entry = PendingSteps(body.steps, {**captured, **carried_constants(body.constants), **own}, outputs)
        entry.is_nested = True
        return Subprogram([TensorInfo(name, None, None) for name in [*own, *outer]], outputs, entry)

    def guess(self) -> Stage | None:
        return None

    def stage_with_outputs(self, values: Mapping[str, Any]) -> Stage:
        entry: PendingSteps = copy.copy(self.entry)
        entry.is_nested = False
        return entry.build(values)


class _StageImport:
    def __init__(
        self, todo: PendingSteps, values: Mapping[str, Any], facts: SizeFacts, static: Collection[str]
    ) -> None:
        own = weakref.proxy(self)  # A cycle would keep the weights until the next garbage collection.
        self.todo, self.g = todo, ImportContext(facts, values, lambda name: own._read(name))
        self.opener = SlotOpener(self.g, values, todo.number, static)
        self.known = extended(todo.known)  # From before this stage.
        self.items: dict[str, Any] = {}  # Computed or opened in it.
        self.agenda = Agenda(todo.agenda)
        self.waiting: list[AgendaItem] = []  # For contents that this stage computes.
        self.on_host: list[tuple[ImportStep, OnHost]] = []
        self.pending: dict[str, str] = {}  # What Python will compute, by each of its names.
        self.results: dict[str, Value] = {}  # The graph's outputs.
        self.stored: dict[Value, str] = {}

    def run(self, checked: Sequence[str]) -> Stage:
        for name in checked:
            self._read(name)
        self.agenda.add(self.todo.steps)
        for entry in self.agenda.due():
            checkpoint()
            if self._import(entry):
                self.agenda.remove(entry.step)
                self.agenda.wake(entry.step.outputs)
        return self._finish()

    def _has(self, name: str) -> bool:
        return name in self.items or name in self.known

    def _read(self, name: str) -> Any:
        if name not in self.items:
            self.items[name] = self.opener.open(self.known[name])
        return self.items[name]

    def _import(self, entry: AgendaItem) -> bool:
        """False if the step is left for later."""
        step = entry.step
        if step.importer.function is identity and len(step.outputs) == 1 and step.inputs[0] in self.pending:
            self.pending[step.outputs[0]] = self.pending[step.inputs[0]]
            return True
        if self.agenda.blocks(entry, self._has):
            return False
        inputs = [self._read(name) if name else None for name in step.inputs]
        if step.importer.function is identity and len(step.outputs) == 1:
            self.items[step.outputs[0]] = inputs[0]  # Whatever it is, even a slot.
            return True
        try:
            results = eagerly(step) if _needs_python(step, inputs) else self.g.run_importer(step, inputs)
        except NeedsValue:
            self.waiting.append(entry)
            return False
        if isinstance(results, Inline):
            self.known.update(carried_constants(results.constants))
            self.items.update(results.items)
            self.agenda.add(results.steps, entry.position)
            return True
        if isinstance(results, OnHost):
            known = [self._as_constant(x) if results.folds and isinstance(x, Value) else x for x in inputs]
            results = folded(step, results, known) or results
        if isinstance(results, OnHost):
            self.on_host.append((step, results))
            self.pending.update((name, name) for name in step.outputs if name)
        else:
            self.items.update(zip(step.outputs, results, strict=False))
        return True

    def _as_constant(self, value: Value) -> Value:
        """`value` in the dtype that Python computes with, and as a constant if it can be one."""
        return self.g.folded(self.g.widen(value))

    def _finish(self) -> Stage:
        due, deliveries = self._deliver_outputs()
        actions, produced = [], {}
        for step, work in self.on_host:
            actions.append(self._host_action(step, work))
            produced.update(self._host_results(step, work))
        produced.update((name, produced[first]) for name, first in self.pending.items())
        conversions = None if self.agenda.remaining or deliveries else self._conversions(due)
        # An output that Python computes only needs its type settled.
        deliveries += [output_action(info, produced[info.name], self.todo.is_nested) for info in due]
        following = self._following(produced) if self.agenda.remaining else None
        self.g.facts.origin = None
        host = host_stage(actions + deliveries, [step for step, _ in self.on_host])
        if host:
            host.conversions = conversions
        graph = self.g.finish(list(self.results.values()))
        return Stage(graph, list(self.results), host, following, self.g.pinned)

    def _following(self, produced: Mapping[str, StageValue]) -> PendingSteps:
        for entry in self.waiting:
            self.agenda.retry(entry)
        self.agenda.wake(produced)
        self.known.update({name: self._carry_name(name) for name in self.items if self.agenda.is_read(name)})
        self.known.update({name: produced[name] for name in produced if self.agenda.is_read(name)})
        return self.todo.following(self.agenda, self.known)

    def _new_outputs(self) -> Sequence[TensorInfo]:
        """Those that no stage before this one had, and that it or its host steps have."""
        todo = self.todo
        if not todo.number:
            return [info for info in todo.outputs if self._has(info.name) or info.name in self.pending]
        names = [name for name in (*self.items, *self.pending) if name in todo.output_positions]
        positions = [todo.output_positions[name] for name in names if name not in todo.known]
        return [todo.outputs[position] for position in sorted(positions)]

    def _conversions(self, due: Sequence[TensorInfo]) -> dict[str, Any] | None:
        found = {}
        for step, work in self.on_host:
            source = self._carry_name(step.inputs[0]) if work.converts else None
            if not isinstance(source, Slot) or source.name not in self.results or source.half:
                return None
            found[step.outputs[0]] = source.name, work.function
        return {info.name: found[self.pending[info.name]] for info in due}

    def _deliver_outputs(self) -> tuple[list[TensorInfo], list[Action]]:
        """Returns the outputs that host steps will compute, and the actions that deliver others."""
        due, deliveries = [], []
        for info in self._new_outputs():
            if not self._has(info.name):
                due.append(info)
            elif isinstance(item := self._read(info.name), Value) and not self._passes_by(item):
                self.g.facts.origin = item.node.origins[0] if item.node and item.node.origins else None
                if info.dtype is not None and info.dtype != item.dtype:
                    item = self.g.widen(item)
                    item = (
                        self.g.cast(item, info.dtype)
                        if item.dtype == FLOAT32 and is_half(info.dtype)
                        else item
                    )
                self.results[info.name] = item
                if not is_half(item.dtype):
                    self.stored[item] = info.name
            else:
                deliveries.append(output_action(info, self._carry_name(info.name), self.todo.is_nested))
        return due, deliveries

    def _passes_by(self, item: Value) -> bool:
        """Whether Python hands an output on. A loop may carry even its weights from trip to trip."""
        is_held = (item.is_constant and is_small(item.type)) or item in self.g.fed
        return item.dtype == STRING or (self.todo.is_nested and is_held and not is_half(item.dtype))

    def _host_action(self, step: ImportStep, work: OnHost) -> Action:
        inputs = [self._carry_name(name) if name else None for name in step.inputs]
        if work.body is None:
            return node_action(step, work, inputs, None)
        captured = {name: self._carry_name(name) for name in work.body.captures}
        return node_action(step, work, inputs, Subprogram.of(work.body, work.arity, captured))

    def _host_results(self, step: ImportStep, work: OnHost) -> dict[str, StageValue]:
        inputs = [self.items.get(name) for name in step.inputs]
        half = half_among(item for item in inputs if isinstance(item, Value))
        shapes = [*work.shapes, *[None] * len(step.outputs)]
        return {
            name: Slot(name, shape, half=half, is_tensor=shape is not None)
            for name, shape in zip(step.outputs, shapes, strict=False)
        }

    def _carry_name(self, name: str) -> StageValue:
        if name not in self.items or isinstance(self.known.get(name), Constant):
            return self.known[name]
        return self._carry(self.items[name], name)

    def _carry(self, item: Any, label: str) -> StageValue:
        if isinstance(item, list):
            return [self._carry(part, label) for part in item]
        if isinstance(item, Stack):
            return Rows(self._carry(item.rows, label))
        if not isinstance(item, Value):
            return item
        half, item = half_among([item]), self._as_constant(item)
        if item.is_constant:
            return Constant(item, half)
        name = self.g.fed.get(item) or self.stored.get(item)
        if name is None:
            name = self.stored[item] = unique_name(label)
            self.results[name] = item
        elements = item.elements if item.dtype.kind == "i" else None
        return Slot(name, item.shape, item.dtype, elements, half, is_tensor=True)


def _needs_python(step: ImportStep, inputs: Sequence[Any]) -> bool:
    """Whether the node reads strings, which no graph can."""
    if step.importer.takes_containers:
        return False
    if any(isinstance(item, Slot) for item in inputs):
        return True
    tensors = [item for item in inputs if isinstance(item, Value)]
    return any(each.dtype == STRING for each in tensors) and not all(each.is_constant for each in tensors)
