"""What a call holds by name: arrays on the host or on a device, lists of them, maps and None."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tallow.driver import pool
from tallow.driver.device_arrays import DeviceArray
from tallow.errors import InputError

Feeds = Mapping[str, Any]


def on_host(values: Feeds) -> dict[str, Any]:
    return {
        name: value.numpy() if isinstance(value, DeviceArray) else value for name, value in values.items()
    }


def copied(value: Any) -> Any:
    """A value that shares no memory with `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return pool.copy_of(np.asarray(value))
    if (
        type(value) is list and value and type(value[0]) is dict
    ):  # A classifier's scores, which hold no arrays.
        return value.copy()
    return [copied(element) for element in value] if isinstance(value, list | tuple) else value


def arrays_in(value: Any) -> list[np.ndarray]:
    if isinstance(value, list | tuple):
        return [array for element in value for array in arrays_in(element)]
    return [value] if isinstance(value, np.ndarray) else []


def listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))


def unknown_name(role: str, name: Any, known: list[str]) -> InputError:
    import difflib

    nearest = difflib.get_close_matches(str(name), known, 1)
    remedy = f"its {role}s are {listed(known)}" if known else f"it takes no {role}s"
    guess = f"use {nearest[0]!r}; " if nearest and len(known) > 1 else "use one of its names; "
    return InputError(f"the model has no {role} called {name!r}", remedy=guess + remedy)
