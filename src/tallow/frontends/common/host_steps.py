"""The Python that runs between two stages."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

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
from tallow.frontends.common.slots import SEQUENCES, Constant, Slot, StageValue, fetch, is_text
from tallow.frontends.common.steps import ImportStep
from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts
from tallow.ir.program import HostStage, Program, Runner, Stage, TensorInfo
from tallow.ir.sizes import static
from tallow.ir.types import STRING, TensorType, is_half
from tallow.ops.builder import constant
from tallow.ops.halves import operands_of
from tallow.ops.interpreter import run_reference
from tallow.ops.movement import Gather
from tallow.ops.size_folding import MAX_ELEMENTS
from tallow.ops.views import ViewOp
from tallow.support.lru import Fifo

Action = Callable[[dict[str, Any], Runner], None]
_SMALL = range(2**16)
_MAX_LISTED_POSITIONS = 256  # So few strings are moved by one `take`, whatever the node.
_MAX_EAGER_FORMS = 256  # Of a node on strings: one for each shape, such as each number of tokens.


class BodyProgram(Program, Protocol):
    def stage_with_outputs(self, values: Mapping[str, Any]) -> Stage:
        """A first stage whose graph gives every output that it can, even those that need no work."""


def host_stage(actions: Sequence[Action], steps: Sequence[ImportStep]) -> HostStage | None:
    def run(values: dict[str, Any], runner: Runner) -> None:
        for action in actions:
            action(values, runner)

    kinds = "+".join(dict.fromkeys(step.origin.kind for step in steps))
    origin = steps[0].origin._replace(kind=kinds) if steps else None
    return HostStage(run if len(actions) > 1 else actions[0], origin) if actions else None


def _reader(carried: StageValue, *, widens: bool = True) -> Callable[[dict[str, Any]], Any]:
    """`fetch` for one thing, with float32 for 16-bit floats if it `widens`."""
    if isinstance(carried, Slot) and (carried.half is None or not widens):  # `half` marks all 16-bit floats.
        return operator.itemgetter(carried.name)
    if isinstance(carried, Constant) and _is_small_constant(carried.value):
        array = np.asarray(_widened(carried.value.data) if widens else carried.value.data, order="C")
        return lambda values: array
    return (lambda values: _widened(fetch(carried, values))) if widens else functools.partial(fetch, carried)


def node_action(
    step: ImportStep, work: OnHost, inputs: Sequence[StageValue], body: BodyProgram | None
) -> Action:
    readers, function = [_reader(each) for each in inputs], work.function
    outputs = [(index, name) for index, name in enumerate(step.outputs) if name]

    def run(values: dict[str, Any], runner: Runner) -> None:
        try:
            arguments = [read(values) for read in readers]
            if body is not None:
                arguments.insert(0, BodyFunction(body, work.arity, values, runner))
            results = function(*arguments)
            results = results if isinstance(results, tuple) else (results,)
            for index, name in outputs:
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

    def __init__(self, body: BodyProgram, arity: int, values: dict[str, Any], runner: Runner) -> None:
        self._body, self._run = body, runner.repeater(body)
        self._names = [info.name for info in body.inputs[:arity]]
        self._outputs = [info.name for info in body.outputs]
        self._captured = {info.name: values[info.name] for info in body.inputs[arity:]}

    def _feeds(self, inputs: Sequence[Any]) -> dict[str, Any]:
        feeds = self._captured.copy()
        for at, name in enumerate(self._names):
            feeds[name] = inputs[at]
        return feeds

    def __call__(self, *inputs: Any) -> list[Any]:
        self._run(values := self._feeds(inputs))
        return [values[name] for name in self._outputs]

    def output_types(self, *inputs: Any) -> list[TensorType | None]:
        """What a call would give, where that can be told without running the body."""
        try:
            stage = self._body.stage_with_outputs(self._feeds(inputs))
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
        return np.asarray(held, info.dtype if narrow else None)  # The runtime copies it for the caller.

    read, name = _reader(carried, widens=False), info.name

    def run(values: dict[str, Any], runner: Runner) -> None:
        values[name] = read(values) if is_nested else deliver(read(values))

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
                return _import_eagerly(step, arrays)(*arrays)
        if (function := imported.get(tuple(key))) is None:
            texts = [at for at, held in enumerate(arrays) if held is not None and held.dtype == STRING]
            try:
                function = imported.put(tuple(key), _import_eagerly(step, arrays, texts))
            except NeedsValue:
                function = _import_eagerly(step, arrays)
        return function(*arrays)

    return OnHost(run)


def _import_eagerly(step: ImportStep, arrays: Sequence[Any], texts: Sequence[int] = ()) -> Callable[..., Any]:
    """A function of the inputs. They are imported as constants, but for those at `texts`."""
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
    for position in texts:
        items[position] = variables[position] = g.input("text", items[position].type)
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

    if list(texts) == [0] and arrays[0].size <= _MAX_LISTED_POSITIONS and _only_moves(g, results):
        (positions,) = map(np.array, run(np.arange(arrays[0].size).reshape(arrays[0].shape)))
        if positions.dtype.kind == "i":  # Otherwise the strings are a constant's.
            return lambda x, *_: x.take(positions)
    return run


def _only_moves(g: ImportContext, results: tuple[Any, ...]) -> bool:
    """Whether the one result is a few strings, picked from others."""
    if len(results) != 1 or not isinstance(y := results[0], Value) or y.dtype != STRING or not y.rank:
        return False
    is_small = static([y.type.size])[0] <= _MAX_LISTED_POSITIONS
    return is_small and all(isinstance(node.op, ViewOp | Gather) for node in g.nodes)
