"""Checks the arrays that a call updates in place."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence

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


def _refuse_overlap(states: Mapping[int, int], inputs: Sequence[np.ndarray]) -> None:
    for first, second in overlapping(inputs):
        if first in states or second in states:
            cause = f"inputs {first} and {second} share memory, which is updated in place"
            raise InputError(cause, remedy="give each state an array of its own")


def bounds(array: np.ndarray | DeviceArray) -> tuple[int, int]:
    """The addresses where it starts and stops. One on a device only overlaps itself."""
    if isinstance(array, DeviceArray):
        return id(array), id(array) + 1
    try:  # Five times as quick, for the arrays that it takes: a decoder checks many for each token.
        start = ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return byte_bounds(np.asarray(array))
    return start, start + array.nbytes


def overlapping(arrays: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """The positions, lower first, of each two arrays whose bounds overlap."""
    spans = sorted([(bounds(x), at) for at, x in enumerate(arrays) if x.size])
    unfinished: list[tuple[int, int]] = []
    furthest = 0
    for (start, end), at in spans:
        if start >= furthest:
            unfinished, furthest = [(end, at)], end
            continue
        unfinished, furthest = [each for each in unfinished if each[0] > start], max(furthest, end)
        yield from ((min(at, other), max(at, other)) for _, other in unfinished)
        unfinished.append((end, at))
