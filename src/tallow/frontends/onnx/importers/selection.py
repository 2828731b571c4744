"""Ops whose output size depends on data. Each ends a stage."""

from __future__ import annotations

import functools

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.importers import Flag
from tallow.frontends.common.lowering import ImportContext, Inline, OnHost, Pattern
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.sizes import maximum, minimum
from tallow.ir.types import INT64, is_ordinary
from tallow.ops.builder import constant
from tallow.ops.compose.selection import count_nonzero
from tallow.ops.selection import NonMaxSuppression, NonZero

_NOTE = "ends a stage"
_MAX_COLUMNS = 16


def _nonzero(x: np.ndarray) -> np.ndarray:
    return np.array(np.nonzero(x), np.int64) if x.ndim else np.empty((0, int(bool(x))), np.int64)


@importer("NonZero", note=_NOTE)
def non_zero(g: ImportContext, x: Value) -> Inline | OnHost:
    if x.rank == 0 or not is_ordinary(x.dtype):
        return OnHost(_nonzero, [(x.rank, None)], folds=True)
    return g.then(_coordinates, *count_nonzero(g, x))


def _coordinates(g: ImportContext, mask: Value, totals: Value, count: Value) -> Value:
    return g.apply(NonZero(maximum(g.dim(count), 0)), mask, totals)


def _shortened(x: Value, axis: int | None) -> Pattern:
    return (None,) if axis is None else (*x.shape[:axis], None, *x.shape[axis + 1 :])


@importer("Compress", runs="host")
def compress(g: ImportContext, x: Value, condition: Value, *, axis: int | None = None) -> OnHost:
    g.expect_rank(condition, 1)
    axis = None if axis is None else g.axis(axis, x.rank)

    def run(x: np.ndarray, condition: np.ndarray) -> np.ndarray:
        return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)

    return OnHost(run, [_shortened(x, axis)], folds=True)


def _ranks(rows: np.ndarray) -> np.ndarray:
    """Numbers that sort as short rows do. NumPy's own comparison of whole rows is slow."""
    order, ranks = np.lexsort(rows.T[::-1]), np.zeros(len(rows), np.int64)
    ranks[order[1:]] = (rows[order[1:]] != rows[order[:-1]]).any(1).cumsum()
    return ranks


def _distinct(keys: np.ndarray, axis: int | None) -> tuple[np.ndarray, ...]:
    """Where each distinct key first is, each key's rank, and the counts. Close integers need no sort."""
    if axis is None and keys.dtype.kind == "i" and keys.size:
        low, high = int(keys.min()), int(keys.max())
        if high - low <= 4 * keys.size:
            slots = keys.ravel().astype(np.int64) - low
            counts = np.bincount(slots)
            first, is_used = np.full(len(counts), keys.size), counts > 0
            np.minimum.at(first, slots, np.arange(keys.size))
            return first[is_used], (is_used.cumsum() - 1)[slots], counts[is_used]
    return np.unique(keys, True, True, True, axis)[1:]


def _unique(x: np.ndarray, axis: int | None, is_sorted: int) -> tuple[np.ndarray, ...]:
    # NumPy can't compare whole slices of objects, but it can compare their ranks.
    keys = np.unique(x, return_inverse=True)[1].reshape(x.shape) if x.dtype.kind not in "iufb" else x
    if axis is not None and keys.dtype.kind in "iub" and 0 < keys.size <= _MAX_COLUMNS * keys.shape[axis]:
        keys, axis_of_keys = _ranks(np.moveaxis(keys, axis, 0).reshape(keys.shape[axis], -1)), None
    else:
        axis_of_keys = axis
    first, inverse, counts = _distinct(keys, axis_of_keys)
    if not is_sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    return np.take(x, first, axis), *(each.astype(np.int64).ravel() for each in (first, inverse, counts))


@importer("Unique", runs="host")
def unique(g: ImportContext, x: Value, *, axis: int | None = None, sorted: Flag = 1) -> OnHost:
    axis = None if axis is None else g.axis(axis, x.rank)
    return OnHost(
        functools.partial(_unique, axis=axis, is_sorted=sorted), [_shortened(x, axis), *[(None,)] * 3]
    )


def _listed_boxes(kept: np.ndarray, counts: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    if not 0 <= overlap.item() <= 1:
        raise InputError(f"the overlap threshold is {overlap.item()}", remedy="give one from 0 to 1")
    each = counts.ravel()
    rows = np.arange(len(each)).repeat(each)
    chosen, places = np.empty((len(rows), 3), np.int64), np.arange(len(rows)) - (each.cumsum() - each)[rows]
    chosen[:, 0], chosen[:, 1] = np.divmod(rows, counts.shape[1])
    chosen[:, 2] = kept.reshape(len(each), kept.shape[2])[rows, places]
    return chosen


@importer("NonMaxSuppression", note=_NOTE)
def non_max_suppression(
    g: ImportContext,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: Flag = 0,
) -> Inline:
    def scalar(given: Value | None, dtype: np.dtype) -> Value:
        return constant(0, dtype) if given is None else g.cast(g.reshape(given, ()), dtype)

    g.expect_rank(scores, 3)
    most, overlap = scalar(most, INT64), scalar(overlap, scores.dtype)
    capacity = minimum(scores.shape[2], max(g.ints(most)[0], 0)) if most.is_constant else scores.shape[2]
    floor = [scalar(least, scores.dtype)] if least else []
    found = g.apply_many(
        NonMaxSuppression(capacity, bool(center_point_box)), boxes, scores, most, overlap, *floor
    )
    return g.then(lambda *_: OnHost(_listed_boxes, [(None, 3)]), *found, overlap)
