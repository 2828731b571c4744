"""Ops whose output size depends on data. Each ends a stage."""

from __future__ import annotations

import functools

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.importers import Flag
from tallow.frontends.common.lowering import ImportContext, OnHost, Pattern
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ops.compose.indexing import require_shape
from tallow.support.checkpoints import checkpoint


def _nonzero(x: np.ndarray) -> np.ndarray:
    return np.array(np.nonzero(x), np.int64) if x.ndim else np.empty((0, int(bool(x))), np.int64)


@importer("NonZero", runs="host")
def non_zero(g: ImportContext, x: Value) -> OnHost:
    return OnHost(_nonzero, [(x.rank, None)], folds=True)


def _shortened(x: Value, axis: int | None) -> Pattern:
    return (None,) if axis is None else (*x.shape[:axis], None, *x.shape[axis + 1 :])


@importer("Compress", runs="host")
def compress(g: ImportContext, x: Value, condition: Value, *, axis: int | None = None) -> OnHost:
    g.expect_rank(condition, 1)
    axis = None if axis is None else g.axis(axis, x.rank)

    def run(x: np.ndarray, condition: np.ndarray) -> np.ndarray:
        return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)

    return OnHost(run, [_shortened(x, axis)], folds=True)


def _unique(x: np.ndarray, axis: int | None, is_sorted: int) -> tuple[np.ndarray, ...]:
    # NumPy can't compare whole slices of objects, but it can compare their ranks.
    keys = np.unique(x, return_inverse=True)[1].reshape(x.shape) if x.dtype.kind not in "iufb" else x
    _, first, inverse, counts = np.unique(keys, True, True, True, axis)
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


def _survivors(corners: np.ndarray, order: np.ndarray, most: int, overlap: float) -> list[int]:
    """`corners` is [4, boxes]: the low ends of both axes, then the high ends."""
    kept: list[int] = []
    boxes = corners[:, order]
    boxes = np.vstack([boxes, (boxes[2:3] - boxes[0:1]) * (boxes[3:4] - boxes[1:2])])
    while len(order) and len(kept) < most:
        checkpoint()
        kept.append(order[0])
        best, rest = boxes[:, :1], boxes[:, 1:]
        sides = np.maximum(np.minimum(best[2:4], rest[2:4]) - np.maximum(best[:2], rest[:2]), 0)
        shared = sides[0] * sides[1]
        stays = ~(shared / (best[4] + rest[4] - shared) > overlap)
        order, boxes = order[1:][stays], rest[:, stays]
    return kept


def _suppress(
    boxes: np.ndarray,
    scores: np.ndarray,
    most: np.ndarray | None = None,
    overlap: np.ndarray | None = None,
    least: np.ndarray | None = None,
    *,
    centered: int,
) -> np.ndarray:
    limit, threshold = (0 if each is None else each.item() for each in (most, overlap))
    if not 0 <= threshold <= 1:
        raise InputError(f"the overlap threshold is {threshold}", remedy="give one from 0 to 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if centered:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1).transpose(0, 2, 1)
    eligible = np.ones(scores.shape, bool) if least is None else scores > least.item()
    chosen = []
    for image, kind in np.argwhere(eligible.any(-1)) if scores.size and limit > 0 else ():
        candidates = np.flatnonzero(eligible[image, kind])
        order = candidates[np.argsort(-scores[image, kind, candidates], kind="stable")]
        chosen += [(image, kind, box) for box in _survivors(corners[image], order, limit, threshold)]
    return np.array(chosen, np.int64).reshape(-1, 3)


@importer("NonMaxSuppression", runs="host")
def non_max_suppression(
    g: ImportContext,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: Flag = 0,
) -> OnHost:
    g.expect_rank(scores, 3)
    require_shape(g, boxes, (scores.shape[0], scores.shape[2], 4), "the boxes")
    return OnHost(functools.partial(_suppress, centered=center_point_box), [(None, 3)])
