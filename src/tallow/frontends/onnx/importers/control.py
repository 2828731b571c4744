"""Ops with subgraphs, which join the graph at hand where their sizes allow.

Otherwise an If becomes the branch that it takes, and a loop's body is a program that Python repeats.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common import subgraphs
from tallow.frontends.common.bodies import NeedsStages
from tallow.frontends.common.host_steps import BodyFunction
from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext, Inline, Item, NeedsValue, OnHost
from tallow.frontends.common.slots import SEQUENCES, stacked
from tallow.frontends.common.steps import Body, alias
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.program import TensorInfo
from tallow.ir.sizes import static

Flags = tuple[Flag, ...]
_LOOP_NOTE = "Python repeats the body where its sizes change; see [loops](#loops-and-branches)"


def _expect_arity(g: ImportContext, body: Body, inputs: int, outputs: int) -> None:
    """`outputs` is the least number that the body must have."""
    own = [info for info in body.inputs if info.name not in body.constants]
    if not len(own) <= inputs <= len(body.inputs) or len(body.outputs) < outputs:
        raise g.invalid(
            f"its subgraph has {len(body.inputs)} inputs and {len(body.outputs)} outputs, "
            f"where it needs {inputs} and {outputs}"
        )


@importer(
    "If",
    note="ends a stage if its condition depends on data and its branches differ in size",
    takes_containers=True,
)
def branch(
    g: ImportContext, condition: Value, *, then_branch: Body, else_branch: Body
) -> Inline | tuple[Value, ...]:
    for body in (then_branch, else_branch):
        _expect_arity(g, body, 0, len(g.step.outputs))
    try:
        truth = g.array(condition)
    except NeedsValue:
        with contextlib.suppress(NeedsStages):
            return subgraphs.branch(g, condition, then_branch, else_branch)
        raise
    if truth.size != 1:
        raise g.facts.error(f"its condition is {condition.type}, and not a single truth value")
    body = then_branch if truth.item() else else_branch
    pairs = zip(body.outputs, g.step.outputs, strict=False)
    results = [alias(info.name, name, g.step.origin) for info, name in pairs if name]
    return Inline([*body.steps, *results], body.constants)


def _is_complete(info: TensorInfo) -> bool:
    return info.dtype is not None and info.shape is not None and all(type(n) is int for n in info.shape)


def _empty_stacks(step: BodyFunction, declared: Sequence[TensorInfo], *first: Any) -> list[np.ndarray]:
    """The scan outputs of a loop that never ran, shaped as if it had on its `first` inputs."""
    found = [None] * len(declared) if all(map(_is_complete, declared)) else step.output_types(*first)
    stacks = []
    for info, type_ in zip(declared, found[len(found) - len(declared) :], strict=True):
        shape = static(type_.shape) if type_ else [n if type(n) is int else 0 for n in info.shape or ()]
        dtype = info.dtype if info.dtype is not None else type_.dtype if type_ else np.float32
        stacks.append(np.empty((0, *shape), dtype))
    return stacks


@importer("Loop", note=_LOOP_NOTE, takes_containers=True)
def loop(
    g: ImportContext, count: Value | None = None, condition: Value | None = None, *initial: Item, body: Body
) -> tuple[Any, ...] | Inline | OnHost:
    _expect_arity(g, body, 2 + len(initial), 1 + max(len(initial), len(g.step.outputs)))
    in_python = functools.partial(_loop_in_python, len(initial))
    step = g.step._replace(importer=dataclasses.replace(g.step.importer, function=in_python))
    with contextlib.suppress(NeedsStages):
        return subgraphs.loop(g, body, count, condition, initial, step)
    return in_python(body=body)


def _loop_in_python(carried: int, *inputs: Any, body: Body) -> OnHost:
    counter_shape, truth_shape = ((1,) * len(info.shape or ()) for info in body.inputs[:2])
    declared, rank = body.outputs[1 + carried :], len(counter_shape)

    def run(step: BodyFunction, count: Any = None, condition: Any = None, *state: Any) -> tuple[Any, ...]:
        goes_on, true, history = condition is None or condition.item(), np.ones(truth_shape, bool), []
        for index in itertools.count() if count is None else range(count.item()):
            if not goes_on:
                break
            results = step(np.array(index, np.int64, ndmin=rank), true, *state)
            goes_on, state = results[0].item(), tuple(results[1 : 1 + carried])
            if declared:
                history.append(results[1 + carried :])
        if declared and not history:
            return *state, *_empty_stacks(step, declared, np.zeros(counter_shape, np.int64), true, *state)
        return *state, *map(stacked, zip(*history, strict=True))

    return OnHost(run, body=body, arity=2 + carried)


def _per_tensor(g: ImportContext, given: Ints, count: int) -> Ints:
    if given and len(given) != count:
        raise g.invalid(f"it has {len(given)} axes or directions for {count} tensors")
    return given or (0,) * count


@importer("Scan", note=_LOOP_NOTE, takes_containers=True)
def scan(
    g: ImportContext,
    first: Value | None = None,
    *others: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Flags = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Flags = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Flags = (),
) -> tuple[Any, ...] | OnHost:
    arity = len(others) + (g.opset >= 9)  # Before, the first input was the lengths of a batch.
    carried = arity - num_scan_inputs
    if carried < 0 or num_scan_inputs < 1 or (first is None and g.opset >= 9):
        raise g.invalid(f"it can't scan {num_scan_inputs} of its {arity} inputs")
    _expect_arity(g, body, arity, max(carried, len(g.step.outputs)))
    declared = body.outputs[carried:]
    reads = [
        _per_tensor(g, each, num_scan_inputs)
        for each in (scan_input_axes, scan_input_directions or directions)
    ]
    writes = [_per_tensor(g, each, len(declared)) for each in (scan_output_axes, scan_output_directions)]
    if g.opset >= 9:
        with contextlib.suppress(NeedsStages):
            return subgraphs.scan(g, body, [first, *others], reads, writes)

    def run(step: BodyFunction, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        state, history = inputs[:carried], []
        scanned = [
            np.moveaxis(x, axis, 0)[:: -1 if backward else 1]
            for x, axis, backward in zip(inputs[carried:], *reads, strict=True)
        ]
        if len(lengths := {len(x) for x in scanned}) > 1:
            raise InputError(f"its inputs have the lengths {sorted(lengths)}", remedy="give them one length")
        for index in range(len(scanned[0])):
            results = step(*state, *(x[index, ...] for x in scanned))
            state = tuple(results[:carried])
            history.append(results[carried:])
        if not history:
            stacks = _empty_stacks(step, declared, *state, *(np.zeros(x.shape[1:], x.dtype) for x in scanned))
            return *state, *(np.moveaxis(y, 0, axis) for y, axis in zip(stacks, writes[0], strict=True))
        return *state, *(
            stacked(parts[:: -1 if backward else 1], axis)
            for parts, axis, backward in zip(zip(*history, strict=True), *writes, strict=True)
        )

    def run_batch(
        step: BodyFunction, lengths: np.ndarray | None, *inputs: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        batch, longest = inputs[-1].shape[:2]
        rows = []
        for row in range(batch):
            length = longest if lengths is None else lengths[row]
            if not 0 < length <= longest:
                raise InputError(
                    f"a sequence has the length {length}", remedy=f"give one from 1 to {longest}"
                )
            results = run(
                step, *(x[row, ...] for x in inputs[:carried]), *(x[row, :length] for x in inputs[carried:])
            )
            padded = (np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[carried:])
            rows.append([*results[:carried], *padded])
        return tuple(map(np.stack, zip(*rows, strict=True)))

    return OnHost(run if g.opset >= 9 else run_batch, body=body, arity=arity)


@importer("SequenceMap", runs="host", note="the body is native", takes_containers=True)
def sequence_map(g: ImportContext, first: Item, *others: Item, body: Body) -> OnHost:
    _expect_arity(g, body, 1 + len(others), len(g.step.outputs))

    def run(step: BodyFunction, *inputs: Any) -> tuple[list[np.ndarray], ...]:
        lengths = {len(each) for each in inputs if isinstance(each, SEQUENCES)}
        if len(lengths) != 1 or not isinstance(inputs[0], SEQUENCES):
            raise InputError(
                f"its sequences have the lengths {sorted(lengths)}", remedy="give them one length"
            )
        results = [
            step(*(x[i] if isinstance(x, SEQUENCES) else x for x in inputs)) for i in range(len(inputs[0]))
        ]
        return tuple([each[i] for each in results] for i in range(len(body.outputs)))

    return OnHost(run, body=body, arity=1 + len(others))
