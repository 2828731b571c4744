"""Checks the arrays that a call updates in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tallow.driver import pool
from tallow.driver.device_arrays import DeviceArray
from tallow.driver.footprints import Footprint
from tallow.errors import InputError


def outputs_with_state(
    states: Mapping[int, int],
    inputs: Sequence[np.ndarray],
    out: Sequence[np.ndarray] | None,
    types: Sequence[tuple[tuple[int, ...], np.dtype]],
) -> Sequence[np.ndarray]:
    """`out`, or else new arrays of `types`, where each state's output is its input. See `Graph.states`."""
    arrays = [inputs[source] for source in states]
    if not pool.are_dense_and_writable(arrays):
        for source, state in zip(states, arrays, strict=True):
            if not (isinstance(state, DeviceArray) or pool.are_dense_and_writable([state])):
                cause = f"input {source} is state, and can't be updated in place"
                raise InputError(cause, remedy="give a writable array in C order")
    for source, target in states.items():
        if out and out[target] is not inputs[source]:
            cause = f"output {target} is state, and can only be written to input {source}"
            raise InputError(cause, remedy="give that very array")
    _refuse_overlap(list(states), Footprint.of(arrays), inputs)
    if out:
        return out
    by_target = dict(zip(states.values(), arrays, strict=True))
    return [by_target[at] if at in by_target else pool.empty(*type_) for at, type_ in enumerate(types)]


def _refuse_overlap(sources: list[int], states: Footprint, inputs: Sequence[np.ndarray]) -> None:
    pairs = [(sources[first], sources[second]) for first, second in states.overlaps]
    for at in set(range(len(inputs))).difference(sources):
        pairs += [(at, sources[other]) for other in states.touched_by(inputs[at])]
    if pairs:
        cause = f"inputs {min(pairs[0])} and {max(pairs[0])} share memory, which is updated in place"
        raise InputError(cause, remedy="give each state an array of its own")
