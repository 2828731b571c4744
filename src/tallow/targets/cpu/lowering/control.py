"""Loops and branches. Their bodies' steps join the schedule, between jumps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tallow.ir.graph import Graph, Value
from tallow.ir.memory import Buffer, View
from tallow.ops.control import If, Loop
from tallow.passes import optimize
from tallow.targets.cpu.kernels.elementwise import Map, MultiRowMap
from tallow.targets.cpu.lowering.context import Context, Draft, Task
from tallow.targets.cpu.lowering.epilogues import dense_result
from tallow.targets.cpu.lowering.jumps import begin_loop, end_loop, land, skip
from tallow.targets.cpu.lowering.state import store_rows
from tallow.targets.cpu.steps import HostStep
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import copy

Step = Draft | HostStep


def _optimized(body: Graph, given: Sequence[Value]) -> Graph:
    """What is `given` may have become constant since the body was built. Kernels pack only constants."""
    body = body.copy()
    constants = {inner: x for inner, x in zip(body.inputs[::-1], given[::-1], strict=False) if x.is_constant}
    for node in body.nodes:
        node.inputs = tuple(constants.get(x, x) for x in node.inputs)
    optimize(body)
    return body


def _is_true(value: Value) -> bool:
    return value.is_constant and bool(value.data)


def lower_if(context: Context, task: Task, op: If) -> None:
    condition, *inputs = (context.layout[value] for value in task.inputs)
    results = [dense_result(context, value, range(value.rank)) for value in task.node.outputs]
    first, second = (
        context.lower_body(_optimized(branch, task.inputs[1:]), inputs, results)
        for branch in (op.then_branch, op.else_branch)
    )
    to_second = skip(context, unless=condition)
    context.steps += first.steps
    to_end = skip(context)
    land(context, to_second)
    context.steps += second.steps
    land(context, to_end)


def lower_loop(context: Context, task: Task, op: Loop) -> None:
    layout, kept = context.layout, 1 + op.carried
    limit, condition, *given = (layout[value] for value in task.inputs)
    counter, *states = (temporary(value.type) for value in task.node.outputs[:kept])
    stacks = [dense_result(context, value, range(value.rank)) for value in task.node.outputs[kept:]]
    for value, view in zip(task.node.outputs, [counter, *states], strict=False):
        layout[value] = view
    for initial, state in zip(given, states, strict=False):
        copy(context, initial, state)

    body, fixed = _optimized(op.body, task.inputs[1 + kept :]), given[op.carried :]
    goes_on, *results = body.outputs
    body.outputs = list(dict.fromkeys(results if _is_true(goes_on) else body.outputs))
    places = {value: temporary(value.type) for value in body.outputs}
    unchanging = {view.buffer for view in fixed} - {stack.buffer for stack in stacks}
    inner = context.lower_body(body, [counter, *states, *fixed], list(places.values()), unchanging)
    inner.task = task
    for value, stack in zip(results[op.carried :], stacks, strict=True):
        row = places[value]
        row = strides.with_axes(row, (1, *row.shape), (0, *row.strides))
        store_rows(inner, stack, strides.with_axes(counter, (1,), (0,)), row, 0)
    for value, state in zip(results, states, strict=False):
        if _can_overwrite(inner.steps, state.buffer, places[value].buffer) and places[value] not in states:
            _move(inner.steps, places[value].buffer, state.buffer)
            places[value] = state
        copy(inner, places[value], state)

    first_condition = None if _is_true(task.inputs[1]) else condition
    loop = begin_loop(context, counter, op.most, limit, first_condition)
    context.steps += inner.steps
    end_loop(context, loop, None if _is_true(goes_on) else places[goes_on])


def _map_views(part: Any, change: Callable[[View], View]) -> Any:
    if isinstance(part, View):
        return change(part)
    if isinstance(part, dict):
        return {name: _map_views(each, change) for name, each in part.items()}
    return [_map_views(each, change) for each in part] if type(part) in (list, tuple) else part


def _views_of(step: Step, *buffers: Buffer) -> list[View]:
    found: list[View] = []

    def note(view: View) -> View:
        found.append(view)
        return view

    _map_views(step.arguments if isinstance(step, Draft) else [step.inputs, step.outputs], note)
    return [view for view in found if view.buffer in buffers]


def _can_overwrite(steps: list[Step], state: Buffer, result: Buffer) -> bool:
    """Whether the next state can be computed where the present one lies, which spares a copy."""
    reads, writes = ([at for at, step in enumerate(steps) if _views_of(step, x)] for x in (state, result))
    if not reads or not writes:
        return True
    last, first, positions = reads[-1], writes[0], {id(step): at for at, step in enumerate(steps)}
    for at, step in enumerate(steps):  # An inner loop would come back to the one after the other.
        if isinstance(step, Draft) and step.target and positions[id(step.target)] < last <= first < at:
            return False
    if last != first:
        return last < first
    step = steps[last]
    is_pointwise = isinstance(step, Draft) and isinstance(step.kernel, Map | MultiRowMap)
    return is_pointwise and len({view[1:] for view in _views_of(step, state, result)}) == 1


def _move(steps: list[Step], old: Buffer, new: Buffer) -> None:
    def moved(view: View) -> View:
        return view._replace(buffer=new) if view.buffer is old else view

    for step in steps:
        if isinstance(step, HostStep):
            step.inputs, step.outputs = _map_views([step.inputs, step.outputs], moved)
            continue
        step.arguments = _map_views(step.arguments, moved)
        if step.work.algorithm == "copy" and len(views := _views_of(step, new)) == 2 and views[0] == views[1]:
            step.jobs = 0  # Such as the copy that a scatter starts with.
