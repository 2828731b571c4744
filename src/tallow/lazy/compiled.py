"""`tallow.compile`: runs a function's Python once, and from then on only its plan."""

from __future__ import annotations

import functools
import inspect
from abc import ABC
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.driver.device import MAX_BINDINGS, Device
from tallow.errors import InputError, TallowError
from tallow.lazy import evaluation, in_place, trees
from tallow.lazy.captures import Captures
from tallow.lazy.cells import Tracing, current_tracing
from tallow.lazy.creation import tensor
from tallow.lazy.functions import together
from tallow.lazy.launches import Evaluation, Queued
from tallow.lazy.plans import Options, function_for, prepare
from tallow.lazy.sites import name_culprit, running_scope, warn
from tallow.lazy.tapes import Tape
from tallow.lazy.tensors import Tensor
from tallow.lazy.watches import Watch, own_effect
from tallow.runtime.calls import Call
from tallow.runtime.planned import plan_options
from tallow.support.lru import Lru

_JUST_TENSORS = {Tensor}


class _Array(ABC):  # noqa: B024
    """Data, of whatever library. It is an argument of the plan, where other values are part of the trace."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return (hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")) and not issubclass(
            kind, np.generic
        )


class _Output:
    """Stands in a traced function's result for a tensor that each call computes."""

    def __init__(self, position: int) -> None:
        self.position = position


class _Bound(NamedTuple):
    call: Call | None  # None for a function that returns no tensor.
    rest: list[Any]  # The feeds after the arguments.
    types: list[tuple[np.dtype, tuple[int, ...]]]
    trace: _Trace


class _Trace:
    watch: Watch

    def __init__(
        self, function: Callable[..., Any], call: Any, arguments: Sequence[Tensor], options: Options
    ) -> None:
        self.tracing = tracing = Tracing(options)
        stand_ins = [Tensor(each._type, each._device, tracing=tracing) for each in arguments]
        remaining = iter(stand_ins)
        positional, named = trees.mapped(call, _Array, lambda _: next(remaining))
        token, outer = current_tracing.set(tracing), running_scope.set(None)
        try:
            result = function(*positional, **named)
        finally:
            current_tracing.reset(token)
            running_scope.reset(outer)
        outputs: dict[int, tuple[Tensor, _Output]] = {}

        def note(output: Tensor) -> _Output:
            if output._overwritten:
                in_place.warn_of_read(output)
            return outputs.setdefault(id(output), (output, _Output(len(outputs))))[1]

        self._result = trees.mapped(result, Tensor, note)
        _refuse_hidden_tensors(self._result)
        # The arguments that went to an op with `inplace=True`, by position.
        self._overwrites = [(at, each._overwritten) for at, each in enumerate(stand_ins) if each._overwritten]
        roots = [output for output, _ in outputs.values()]
        devices = {each._device for each in (*stand_ins, *roots)}
        if len(devices) > 1:
            cause = (
                f"a compiled function got or made tensors on {' and '.join(sorted(d.name for d in devices))}"
            )
            raise InputError(cause, remedy="move them to one device with .to(device)")
        _freeze_captured([*stand_ins, *roots])
        tape = Tape([*stand_ins, *roots])
        tracing.scopes |= {leaf._holder for leaf in tape.leaves if hasattr(leaf, "_holder")}
        self._captured, writers = evaluation.stored_arrays(tape.leaves[len(stand_ins) :], wait=True)
        for writer in writers:
            writer.wait()
        self._numbers, self._sizes, self._sites = tape.number_arrays(), tape.sizes, tape.sites
        slots = [tape.slots[id(root)] for root in roots]
        self._function = function_for(tape.entries, slots, devices.pop(), options) if roots else None

    def bind(self, arguments: Sequence[Tensor]) -> _Bound:
        if self._function is None:
            return _Bound(None, [], [], self)
        arrays, _ = _queued(arguments)
        try:
            call, feeds = prepare(self._function, arrays + self._captured, self._numbers, self._sizes, ())
        except TallowError as error:
            name_culprit(error, self._sites)
            raise
        types = [(dtype, shape) for shape, dtype in call.output_types()]
        return _Bound(call, feeds[len(arrays) :], types, self)

    def call(self, bound: _Bound, arguments: Sequence[Tensor]) -> Any:
        call, rest, types, _ = bound
        for position, culprit in self._overwrites:
            arguments[position]._overwritten = culprit
        if call is None:
            return self._result
        arrays, writers = _queued(arguments)
        device = call.device
        device.recorded_ops += 1
        launch, outputs = Evaluation(call, arrays + rest, writers, self._sites), []
        for position, type_ in enumerate(types):
            outputs.append(output := Tensor(type_, device))
            output._deferred = launch, position
        if type(self._result) is _Output:
            return output
        return trees.mapped(self._result, _Output, lambda output: outputs[output.position])


def _queued(arguments: Sequence[Tensor]) -> tuple[list[Any], list[Queued]]:
    """Arguments are queued at the call, so that a chain of calls never piles up."""
    for argument in arguments:
        if argument._step:
            return evaluation.start(arguments, wait=False)
    return evaluation.stored_arrays(arguments, wait=False)


def _freeze_captured(roots: list[Tensor]) -> None:
    """Tensors from outside the function are its weights. Those that it made may follow its sizes."""
    tape = Tape(roots)
    for slot in tape.outliving([tape.slots[id(root)] for root in roots]):
        evaluation.freeze(tape.cells[slot])


def _refuse_hidden_tensors(result: Any) -> None:
    """An object of the function's own making would go on holding the traced tensors."""
    for leaf in trees.leaves(result):
        if not (leaf is None or isinstance(leaf, _Output | int | float | str | np.generic | np.dtype)):
            cause = f"a compiled function returned a {type(leaf).__name__}"
            raise InputError(cause, remedy="return tensors and numbers, in tuples, lists or dicts")


def _layout(tree: Any, found: list[Any]) -> Hashable:
    """All of a call but its arrays, which are added to `found`."""
    if isinstance(tree, _Array):
        found.append(tree)
        return None
    if isinstance(tree, tuple | list):
        return type(tree), *[_layout(item, found) for item in tree]
    if isinstance(tree, dict):
        return dict, *[(key, _layout(value, found)) for key, value in tree.items()]
    if not isinstance(tree, Hashable):
        cause = f"a compiled function got a {type(tree).__name__}"
        raise InputError(cause, remedy="pass tensors, arrays and hashable values, in tuples, lists or dicts")
    return type(tree), repr(tree) if isinstance(tree, float | np.floating) else tree


class Compiled:
    """What `tallow.compile` returns. Any number of threads may call it at once."""

    def __init__(self, function: Callable[..., Any], options: Options, assume_constant: bool = False) -> None:
        if inspect.isroutine(function):
            functools.update_wrapper(self, function)
        self._function, self._options = function, options
        self._watched = None if assume_constant else function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._traces: Lru[_Trace] = Lru(MAX_BINDINGS)
        self._bound: Lru[_Bound] = Lru(MAX_BINDINGS)
        # What can't be watched, by the layout of the call. It is not looked for again while it stands.
        self._obstacles: Lru[tuple[str, Watch]] = Lru(MAX_BINDINGS)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> Any:
        return Compiled, (self._function, self._options, self._watched is None)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if outer := current_tracing.get():
            if lost := [
                f"{name}={value!r}" for name, value in self._options if (name, value) not in outer.options
            ]:
                warn(
                    f"{self._name} was compiled with {', '.join(lost)}, which has no effect inside another "
                    "compiled function; give it to the outer one"
                )
            positional, named = trees.mapped((positional, named), _Array, tensor)
            return self._function(*positional, **named)
        if not trace.listeners:
            return self._call(positional, named)
        with trace.span("dispatch"):
            return self._call(positional, named)

    def _call(self, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        arguments: Any = positional
        layout: Hashable = None
        if named or set(map(type, positional)) != _JUST_TENSORS:
            found: list[Any] = []
            layout = _layout((positional, named), found)
            arguments = self._as_tensors(found)
        signature = [layout]
        for argument in arguments:
            signature += argument._type, argument._device
            if argument._overwritten:
                in_place.warn_of_read(argument)
        bound = self._bound.get(key := tuple(signature))
        if bound is None or not bound.trace.watch.is_current():
            bound = self._traced((positional, named), layout, arguments).bind(arguments)
            if not bound.trace.tracing.unrepeatable:
                self._bound.put(key, bound)
        return bound.trace.call(bound, arguments)

    def _as_tensors(self, given: list[Any]) -> Sequence[Tensor]:
        """Arrays go where the tensors among the arguments are, or else where a module is."""
        if any(type(each) is Tensor for each in given):
            return together(*given)
        device = getattr(self._function, "device", None)
        return [tensor(array, device=device if isinstance(device, Device) else None) for array in given]

    def _traced(self, call: Any, layout: Hashable, arguments: Sequence[Tensor]) -> _Trace:
        any_size = layout, *[(each.dtype, each.ndim, each.device) for each in arguments]
        these_sizes = any_size, *[each._type for each in arguments]
        note = trace.Retrace(self._name)
        for key in (any_size, these_sizes):
            if traced := self._traces.get(key):
                if traced.watch.is_current():
                    return traced
                note.reason = f"{traced.watch.change()} had changed" if trace.listeners else ""
        with trace.span("plan", "trace", note):
            if self._watched is None:
                traced = _Trace(self._function, call, arguments, self._options)
                traced.watch = Watch()
            else:
                traced = self._watched_trace(call, layout, arguments)
        if traced.tracing.unrepeatable:
            note.reason = f"it {traced.tracing.unrepeatable}"
        else:
            self._traces.put(these_sizes if traced.tracing.read_sizes else any_size, traced)
        return traced

    def _watched_trace(self, call: Any, layout: Hashable, arguments: Sequence[Tensor]) -> _Trace:
        others = [(leaf, "an argument") for leaf in trees.leaves(call) if not isinstance(leaf, _Array)]
        roots = [(self._function, self._name), *others]
        obstacle, standing = self._obstacles.get(layout) or ("", None)
        before = None if standing and standing.is_current() else Captures(roots)
        traced = _Trace(self._function, call, arguments, self._options)
        tracing = traced.tracing
        if before:
            after = before if before.obstacle else Captures(roots)
            traced.watch, obstacle = Watch(after, before, tracing.scopes), after.obstacle
            if obstacle:
                self._obstacles.put(layout, (obstacle, traced.watch))
            else:
                tracing.unrepeatable = tracing.unrepeatable or own_effect(before, after)
        if obstacle:
            tracing.unrepeatable = (
                f"reaches {obstacle}. That can't be watched: pass it as an argument, or compile with "
                "assume_constant=True if it never changes"
            )
        return traced


def compile(
    function: Callable[..., Any] | None = None,
    /,
    *,
    threads: int | None = None,
    assume_constant: bool = False,
    **options: Any,
) -> Any:
    """Traces a function or module on its first call, and then runs it as one plan. It also decorates.

    The function runs again only for other dtypes, ranks or non-tensor arguments, for new sizes if it
    read a shape, and after something that it reads from outside has changed. If it reaches something
    that can't be watched it runs on every call, and a profile says why. `assume_constant` declares that
    nothing that it captures will change, so that nothing is watched. `options` are those of `tallow.load`.
    """
    if function is None:
        return functools.partial(compile, threads=threads, assume_constant=assume_constant, **options)
    if not callable(function):
        raise InputError(f"can't compile a {type(function).__name__}", remedy="give a function or a module")
    plan_options(threads, **options)
    options = options if threads is None else {"threads": threads, **options}
    return Compiled(function, tuple(sorted(options.items())), bool(assume_constant))
