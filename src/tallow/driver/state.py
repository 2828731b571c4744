"""Checks the arrays that a call updates in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tallow.driver import pool
from tallow.driver.device_arrays import DeviceArray
from tallow.errors import InputError


def outputs_with_state(
    states: Mapping[int, int],
    inputs: Sequence[np.ndarray],
    out: Sequence[np.ndarray] | None,
    types: Sequence[tuple[tuple[int, ...], np.dtype]],
) -> Sequence[np.ndarray]:
    """`out`, or else new arrays of `types`, where each state's output is its input. See `Graph.states`."""
    arrays = {target: inputs[source] for source, target in states.items()}
    for source, target in states.items():
        state = inputs[source]
        is_fit = isinstance(state, np.ndarray) and pool.is_dense(state) and state.flags.writeable
        if not (is_fit or isinstance(state, DeviceArray)):
            cause = f"input {source} is state, and can't be updated in place"
            raise InputError(cause, remedy="give a writable array in C order")
        if out and out[target] is not state:
            cause = f"output {target} is state, and can only be written to input {source}"
            raise InputError(cause, remedy="give that very array")
    _refuse_overlap(states, inputs)
    return out or [arrays[at] if at in arrays else pool.empty(*type_) for at, type_ in enumerate(types)]


def _bounds(array: np.ndarray | DeviceArray) -> tuple[int, int]:
    """One on a device only overlaps itself."""
    return (id(array), id(array) + 1) if isinstance(array, DeviceArray) else byte_bounds(np.asarray(array))


def _refuse_overlap(states: Mapping[int, int], inputs: Sequence[np.ndarray]) -> None:
    spans = sorted((*_bounds(array), at) for at, array in enumerate(inputs) if array.size)
    # The furthest end so far, of all inputs and of states, each with its input.
    of_any = of_states = (0, -1)
    for start, end, at in spans:
        reach, other = of_any if at in states else of_states
        if start < reach:
            cause = f"inputs {min(at, other)} and {max(at, other)} share memory, which is updated in place"
            raise InputError(cause, remedy="give each state an array of its own")
        of_any = max(of_any, (end, at))
        of_states = max(of_states, (end, at)) if at in states else of_states
