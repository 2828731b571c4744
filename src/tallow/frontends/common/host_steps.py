"""The Python that runs between two stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.errors import InputError, ModelError, TallowError
from tallow.frontends.common.lowering import (
    MISFITS,
    ImportContext,
    NeedsValue,
    OnHost,
    misfit_error,
    misfits_as_errors,
)
from tallow.frontends.common.slots import SEQUENCES, StageValue, fetch, is_text
from tallow.frontends.common.steps import ImportStep
from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts
from tallow.ir.program import HostStage, Program, Runner, TensorInfo
from tallow.ir.types import STRING, TensorType, is_half
from tallow.ops.builder import constant
from tallow.ops.halves import operands_of
from tallow.ops.interpreter import run_reference
from tallow.ops.size_folding import MAX_ELEMENTS
from tallow.support.lru import Fifo

Action = Callable[[dict[str, Any], Runner], None]
_SMALL = range(2**16)
_MAX_EAGER_FORMS = 256  # Of a node on strings: one for each shape, such as each number of tokens.


def host_stage(actions: Sequence[Action], steps: Sequence[ImportStep]) -> HostStage | None:
    def run(values: dict[str, Any], runner: Runner) -> None:
        with np.errstate(all="ignore"):
            for action in actions:
                action(values, runner)

    kinds = "+".join(dict.fromkeys(step.origin.kind for step in steps))
    return HostStage(run, steps[0].origin._replace(kind=kinds) if steps else None) if actions else None


def node_action(step: ImportStep, work: OnHost, inputs: Sequence[StageValue], body: Program | None) -> Action:
    def run(values: dict[str, Any], runner: Runner) -> None:
        arguments = [_widened(fetch(carried, values)) for carried in inputs]
        if body is not None:
            arguments.insert(0, BodyFunction(body, work.arity, values, runner))
        try:
            results = work.function(*arguments)
            results = results if isinstance(results, tuple) else (results,)
            for index, name in enumerate(step.outputs):
                if name:
                    values[name] = results[index]
        except MISFITS as error:
            raise misfit_error(error, step.origin) from error
        except TallowError as error:
            error.origin = error.origin or step.origin
            raise

    return run


def folded(step: ImportStep, work: OnHost, inputs: Sequence[Any]) -> tuple[Value, ...] | None:
    """The results of a quick host step on small constants, which spares the model a stage."""
    if not work.folds or not all(map(_is_small_constant, inputs)):
        return None
    with misfits_as_errors(step.origin), np.errstate(all="ignore"):
        results = work.function(*(item and item.data for item in inputs))
    return tuple(map(constant, results if isinstance(results, tuple) else (results,)))


def _is_small_constant(item: Any) -> bool:
    return item is None or (isinstance(item, Value) and item.is_constant and item.type.size in _SMALL)


def _widened(held: Any) -> Any:
    return held.astype(np.float32) if isinstance(held, np.ndarray) and is_half(held.dtype) else held


class BodyFunction:
    """A loop's body, from its own inputs to its outputs."""

    def __init__(self, body: Program, arity: int, values: dict[str, Any], runner: Runner) -> None:
        self._body, self._runner = body, runner
        self._names = [info.name for info in body.inputs[:arity]]
        self._captured = {info.name: values[info.name] for info in body.inputs[arity:]}

    def _feeds(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return self._captured | dict(zip(self._names, inputs, strict=True))

    def __call__(self, *inputs: Any) -> list[Any]:
        self._runner.check_interrupt()
        results = self._runner.run(self._body, self._feeds(inputs))
        return [results[info.name] for info in self._body.outputs]

    def output_types(self, *inputs: Any) -> list[TensorType | None]:
        """What a call would give, where that can be told without running the body."""
        try:
            stage = self._body.entry.build(self._feeds(inputs))
        except (InputError, ModelError):  # A body that never runs need not fit its inputs.
            return [None] * len(self._body.outputs)
        pairs = zip(stage.output_names, stage.graph.outputs, strict=True)
        types = {name: TensorType(y.dtype, stage.graph.facts.hint(y.shape)) for name, y in pairs}
        return [types.get(info.name) for info in self._body.outputs]


def output_action(info: TensorInfo, carried: StageValue, is_nested: bool) -> Action:
    """Delivers an output that no graph can: a sequence, an optional, a map or strings."""

    def deliver(held: Any) -> Any:
        if isinstance(held, SEQUENCES):
            return list(held if held and type(held[0]) is dict else map(deliver, held))
        if held is None or isinstance(held, dict):
            return held
        narrow = info.dtype is not None and is_half(info.dtype)
        return np.array(held, info.dtype if narrow else None)  # A copy, for the caller to keep.

    def run(values: dict[str, Any], runner: Runner) -> None:
        held = fetch(carried, values)
        values[info.name] = held if is_nested else deliver(held)

    return run


def eagerly(step: ImportStep) -> OnHost:
    """Runs any node on strings, by importing it for the inputs at hand."""
    imported: Fifo[Callable[..., Any]] = Fifo(_MAX_EAGER_FORMS)

    def run(*arrays: Any) -> Any:
        key: list[Any] = []
        for held in arrays:
            if held is None or (type(held) is np.ndarray and held.dtype == STRING):
                key.append(None if held is None else held.shape)
            elif type(held) is np.ndarray and held.size <= MAX_ELEMENTS:
                key.append((held.dtype, held.shape, held.tobytes()))
            else:
                return _import_eagerly(step, arrays, False)(*arrays)
        if (function := imported.get(tuple(key))) is None:
            try:
                function = imported.put(tuple(key), _import_eagerly(step, arrays, True))
            except NeedsValue:
                function = _import_eagerly(step, arrays, False)
        return function(*arrays)

    return OnHost(run)


def _import_eagerly(step: ImportStep, arrays: Sequence[Any], for_any_text: bool) -> Callable[..., Any]:
    """A function of the inputs. They are imported as constants, but for the strings if `for_any_text`."""
    g, variables = ImportContext(SizeFacts(), {}), {}

    def wrap(held: Any) -> Any:
        if isinstance(held, SEQUENCES):
            return list(map(wrap, held))
        if isinstance(held, dict):
            raise ModelError("it takes tensors, but is given a map", remedy=step.importer.remedy)
        if held is None:
            return None
        return constant(held, STRING) if is_text(held) else constant(np.array(_widened(held)))

    items = list(map(wrap, arrays))
    for position, item in enumerate(items):
        if for_any_text and item and arrays[position].dtype == STRING:
            items[position] = variables[position] = g.input("text", item.type)
    results = g.run_importer(step, items)
    if isinstance(results, OnHost):
        return results.function
    assert isinstance(results, tuple)
    nodes = [(node, operands_of(node)) for node in g.nodes]

    def run(*arrays: Any) -> tuple[Any, ...]:
        known = {value: arrays[position] for position, value in variables.items()}

        def read(item: Any) -> Any:
            if isinstance(item, Value):
                return known[item] if item.source is None else item.source()
            return None if item is None else list(map(read, item))

        for node, operands in nodes:
            known.update(
                zip(node.outputs, run_reference(node.op, list(map(read, operands)), step.origin), strict=True)
            )
        return tuple(map(read, results))

    return run
