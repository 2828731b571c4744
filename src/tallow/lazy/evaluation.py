"""Runs recorded steps: when a value is needed, and when too many have piled up."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.errors import InputError, TallowError
from tallow.lazy import in_place
from tallow.lazy.cells import VIEWS, Cell
from tallow.lazy.launches import Evaluation, Queued
from tallow.lazy.plans import function_for, prepare
from tallow.lazy.sites import name_culprit, running_scope
from tallow.lazy.tapes import Tape

# A chain of steps is queued unasked once it is this long. Inside a module it may be longer, so that a
# network is one plan.
MAX_DEPTH, MAX_DEPTH_IN_MODULE = 512, 4096
# Or once it alone keeps this much data alive. That is looked at whenever its length has doubled.
MAX_PINNED_BYTES, FIRST_INSPECTED_DEPTH = 32 << 20, 16
MAX_QUEUED_UNASKED = 4


def stored_arrays(cells: Iterable[Cell], *, wait: bool) -> tuple[list[Any], list[Queued]]:
    """For cells without steps: their arrays, and the queued calls that write them."""
    arrays, writers = [], []
    for cell in cells:
        if deferred := cell._deferred:
            outputs, queued = deferred[0].start(wait=wait)
            cell._store(outputs[deferred[1]], queued)
        if cell._stored is None:
            raise InputError(
                "this tensor has no value: it follows from an argument that tallow.compile traced",
                remedy="return it and read it outside the function. Use tallow.where in place of `if`, and "
                "pass state such as a cache in as an argument",
            )
        array, queued = cell._stored
        arrays.append(array)
        if queued:
            writers.append(queued)
    return arrays, writers


def _launch(roots: Sequence[Cell], *, wait: bool) -> tuple[Evaluation, list[Cell]]:
    """A launch for cells with steps on one device, and the cells that it computes, `roots` first.

    Tensors that the program still holds are computed too. It would otherwise pay for them twice, and a
    loop that only reads the sum of its state would start from the beginning on every pass.
    """
    with trace.span("dispatch"):
        tape = Tape(roots)
        outputs = [tape.slots[id(root)] for root in roots]
        if len(tape.sites) > len(outputs):
            outputs += [slot for slot in tape.outliving(outputs) if slot in tape.sites]
        function = function_for(tape.entries, outputs, roots[0]._device)
        leaves, writers = stored_arrays(tape.leaves, wait=wait)
        try:
            call, feeds = prepare(function, leaves, tape.number_arrays(), tape.sizes, writers)
        except TallowError as error:
            name_culprit(error, tape.sites)
            raise
        return Evaluation(call, feeds, writers, tape.sites), [tape.cells[slot] for slot in outputs]


def start(cells: Sequence[Cell], *, wait: bool) -> tuple[list[Any], list[Queued]]:
    """Leaves every cell stored, if perhaps still being written, and gives their `stored_arrays`."""
    by_device: dict[Any, dict[int, Cell]] = {}
    for cell in cells:
        if cell._step:
            by_device.setdefault(cell._device, {})[id(cell)] = cell
    for roots in by_device.values():
        launch, computed = _launch(list(roots.values()), wait=wait)
        arrays, queued = launch.start(wait=wait)
        for cell, array in zip(computed, arrays, strict=True):
            cell._store(array, queued)
    return stored_arrays(cells, wait=wait)


def _viewed(cell: Cell) -> Cell:
    """The cell itself, unless it is a view of one that has no step."""
    base: Any = cell
    while (step := base._step) and step[0][0] in VIEWS:
        base = step[1][0]
    return cell if step else base


def evaluate(cells: Sequence[Cell], *, wait: bool) -> None:
    """A view of a tensor that has its value already is left a view."""
    with trace.span("dispatch"):
        cells = [_viewed(cell) for cell in cells]
        start(cells, wait=wait)
        for cell in cells if wait else ():
            finished(cell)


def finished(cell: Cell) -> Any:
    """The array of a stored cell, once it has been written."""
    assert cell._stored is not None
    array, queued = cell._stored
    if queued:
        queued.wait()
        cell._stored = array, None
    return array


def is_ready(cell: Cell) -> bool:
    stored = _viewed(cell)._stored
    return stored is not None and (stored[1] is None or stored[1].done())


def device_array(value: Any) -> Any:
    """What holds a GPU tensor's value, once its work has been queued. Anything else is returned as it is."""
    is_on_gpu = isinstance(value, Cell) and value._device.name != "cpu"
    return start([value], wait=False)[0][0] if is_on_gpu else value


def shared_array(cell: Cell) -> np.ndarray:
    """The value on the host, which may be the cell's own memory."""
    if cell._overwritten:
        in_place.warn_of_read(cell)
    start([cell], wait=True)
    array = finished(cell)
    with trace.span("readback"):
        return np.asarray(array)


def private_array(cell: Cell, *, is_last_use: bool) -> np.ndarray:
    """The value on the host, in memory that nothing else refers to.

    A result that the cell need not keep is handed over without a copy. The cell then stays as it was.
    """
    if cell._overwritten:
        in_place.warn_of_read(cell)
    deferred = cell._deferred
    if cell._step and (is_last_use or _viewed(cell) is not cell):
        launch, computed = _launch([cell], wait=True)
        array, *others = launch.run()
        for other, kept in zip(computed[1:], others, strict=True):
            other._store(kept, None)
    elif is_last_use and deferred and deferred[0].is_unstarted_and_single():
        (array,) = deferred[0].run()
    else:
        start([cell], wait=True)
        array = finished(cell)
        with trace.span("readback"):
            return pool.copy_of(np.asarray(array))
    if type(array) is np.ndarray and not trace.listeners:
        return array
    with trace.span("readback"):
        return array if type(array) is np.ndarray else pool.copy_of(np.asarray(array))


def bound_backlog(cell: Cell) -> None:
    """Queues the steps behind a newly recorded cell if they have become a burden."""
    depth = cell._depth
    if cell._tracing:
        return
    is_too_long = depth >= MAX_DEPTH and (depth >= MAX_DEPTH_IN_MODULE or not running_scope.get())
    if is_too_long or (not depth & (depth - 1) and _pinned_bytes(cell) >= MAX_PINNED_BYTES):
        _queue_unasked(cell)


def _queue_unasked(cell: Cell) -> None:
    """A loop that records faster than the device computes is held back here, before memory fills."""
    backlog = cell._device.backlog
    for queued in start([cell], wait=False)[1]:
        backlog.append(weakref.ref(queued._ticket))
    while len(backlog) > MAX_QUEUED_UNASKED:
        try:
            ticket = backlog.popleft()()
        except IndexError:  # Another thread took it.
            return
        if ticket:
            ticket.wait_until(math.inf)


def _pinned_bytes(cell: Cell) -> int:
    """Of the data that only these steps keep alive, but for the largest array: one input is no pile."""
    tape = Tape([cell])
    held = set(tape.outliving())
    pinned = [each for slot, each in enumerate(tape.cells) if slot not in held and slot not in tape.sites]
    return sum(sorted(map(_bytes_behind, pinned))[:-1])


def _bytes_behind(leaf: Cell) -> int:
    (dtype, shape), deferred = leaf._type, leaf._deferred
    return deferred[0].input_bytes() if deferred else dtype.itemsize * math.prod(shape)


def freeze(weight: Cell) -> None:
    """Has plans keep `weight` packed. One that changes with a traced argument can't be."""
    if not weight._frozen and not weight._tracing:
        start([weight], wait=False)
        weight._frozen = True
