"""NumPy's indexing, as one view and at most one lookup."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.errors import InputError, ShapeError
from tallow.ir.types import BOOL, INT64
from tallow.lazy import evaluation
from tallow.lazy.arguments import whole
from tallow.lazy.cells import Cell
from tallow.lazy.recipes import shapes
from tallow.lazy.recording import AnyCell, record
from tallow.ops.movement import check_indices

_FAR = (1 << 62) - 1
_REMEDY = "index with whole numbers, slices, None, ..., or arrays of integers or bools"


def _item(given: Any) -> Any:
    """An int, a slice, None, Ellipsis, a tensor of integers, or a host array of integers or bools."""
    if given is None or given is ... or isinstance(given, slice):
        return given
    if isinstance(given, int | np.integer) and not isinstance(given, bool):
        return whole(given, "an index")
    if isinstance(given, Cell):
        if given._type[0].kind in "iu":
            return given
        given = evaluation.shared_array(given)  # A mask's count decides the shape.
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"a {type(given).__name__} is not an index: {error}", remedy=_REMEDY) from None
    if not array.size and isinstance(given, list | tuple):
        return array.astype(INT64)
    if array.dtype.kind not in "iub" or (array.dtype == BOOL and not array.ndim):
        raise InputError(f"{array.dtype}{list(array.shape)} is not an index", remedy=_REMEDY)
    return array


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == BOOL


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _bound(position: Any) -> int | None:
    if position is None:
        return None
    return max(-_FAR, min(position, _FAR)) if type(position) is int else whole(position, "a slice's bound")


def indexed(x: AnyCell, key: Any, as_tensor: Callable[[np.ndarray], Cell]) -> AnyCell:
    shape = x._type[1]
    items = [_item(each) for each in (key if type(key) is tuple else (key,))]
    spare, ellipses = len(shape) - sum(map(_axes_taken, items)), sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        cause = "an index has two ellipses" if spare >= 0 else f"too many indices for the shape {list(shape)}"
        raise ShapeError(cause, remedy="give at most one index for each axis, and one ellipsis")

    pattern: list[Any] = []
    positions: list[int | None] = []
    lookups: dict[int, Cell] = {}  # By their axis in the view.
    picks = []  # (place among the items, axis in the view) of each int and array.
    axis = kept = 0
    for place, item in enumerate(items if ellipses else [*items, ...]):
        added: list[Any] = ["all"] * (spare if item is ... else _axes_taken(item))
        if item is None:
            added = ["new"]
        elif isinstance(item, slice):
            step = _bound(item.step)
            if step is not None or item.start is not None or item.stop is not None:
                added = [1 if step is None else step]
                positions += _bound(item.start), _bound(item.stop)
        elif item is not ...:
            picks.append((place, kept))
            if isinstance(item, int):
                added = ["one"]
                positions.append(item)
            else:
                lookups.update(enumerate(_lookups(x, item, axis, as_tensor), kept))
        pattern += added
        axis += len(added) - added.count("new")
        kept += len(added) - added.count("one")
    if any(item != "all" for item in pattern):
        x = record((shapes.index, tuple(pattern)), x, *positions)
    if not lookups:
        return x
    are_adjacent = picks[-1][0] - picks[0][0] == len(picks) - 1
    return record((shapes.take, tuple(lookups), picks[0][1] if are_adjacent else 0), x, *lookups.values())


def _lookups(x: Cell, item: Any, axis: int, as_tensor: Callable[[np.ndarray], Cell]) -> list[Cell]:
    if isinstance(item, Cell):
        return [item]
    shape = x._type[1]
    if not _is_mask(item):
        check_indices(item, shape[axis])
        return [as_tensor(item)]
    if x._tracing:
        x._tracing.read_sizes = True
    if item.shape != shape[axis : axis + item.ndim]:
        cause = f"a mask of shape {list(item.shape)} does not fit {list(shape)} from axis {axis} on"
        raise ShapeError(cause, remedy="give the mask the sizes of the axes that it covers")
    return [as_tensor(found) for found in item.nonzero()]
