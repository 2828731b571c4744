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
