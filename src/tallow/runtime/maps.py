"""Maps as arrays, for whatever saves or compares a model's outputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class MapTable(NamedTuple):
    keys: np.ndarray  # Sorted.
    values: np.ndarray  # [keys] for one map, and [maps, keys] for a list of them.


def as_table(value: Any) -> MapTable | None:
    """None for anything but a dict, or a list of dicts that have the same keys."""
    maps = value if isinstance(value, list) else [value]
    if not maps or not all(isinstance(each, dict) and each.keys() == maps[0].keys() for each in maps):
        return None
    keys = sorted(maps[0])
    values = np.array([[each[key] for key in keys] for each in maps])
    return MapTable(np.array(keys), values if maps is value else values[0])


def as_arrays(results: dict[str, Any]) -> dict[str, np.ndarray]:
    """A sequence becomes NAME/0, NAME/1 and so on. A table of maps becomes NAME/keys and NAME/values."""
    arrays: dict[str, np.ndarray] = {}
    for name, value in results.items():
        if table := as_table(value):
            arrays |= {f"{name}/keys": table.keys, f"{name}/values": table.values}
        elif isinstance(value, list):
            arrays |= as_arrays({f"{name}/{at}": element for at, element in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    return arrays
