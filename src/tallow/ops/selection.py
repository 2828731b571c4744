"""Ops that choose elements by their values."""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, static
from tallow.ir.types import BOOL, INT32, INT64, TensorType, replaced
from tallow.support.checkpoints import checkpoint

MAX_CANDIDATES = 2**31 - 1  # Along the axis that is sorted.


def _require_sortable(facts: SizeFacts, count: Dim) -> None:
    cause = f"it would sort {{}} elements, over tallow's limit of {MAX_CANDIDATES:,}"
    facts.require(at_least(MAX_CANDIDATES, count), cause, count)


class TopK(Op):
    """The `count` largest or smallest along `axis`, in order, and their positions.

    NaN is the largest of all. Of equals, the first comes first.
    """

    axis: int
    count: Dim
    largest: bool = True

    def infer(self, facts: SizeFacts, x: TensorType) -> tuple[TensorType, ...]:
        cause = "can't take the top {} along axis {} of {}"
        for room in self.count, x.shape[self.axis] - self.count:
            facts.require(at_least(room, 0), cause, self.count, self.axis, x.shape)
        _require_sortable(facts, x.shape[self.axis])
        shape = replaced(x.shape, self.axis, self.count)
        return x.with_shape(shape), TensorType(INT64, shape)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        keys = np.moveaxis(x, self.axis, -1)
        if self.largest:
            order = keys.shape[-1] - 1 - keys[..., ::-1].argsort(kind="stable")[..., ::-1]
        else:
            order = keys.argsort(kind="stable")
        order = np.moveaxis(order[..., : static([self.count])[0]], -1, self.axis).astype(INT64)
        return np.take_along_axis(x, order, self.axis), order

    def flops(self, output: TensorType, x: TensorType) -> Dim:
        return x.size


MASK_BLOCK = 4096


class CountTrue(Op):
    """How many elements are true in each `MASK_BLOCK` of a mask, in C order. The last block is never full."""

    def infer(self, facts: SizeFacts, mask: TensorType) -> TensorType:
        assert mask.dtype == BOOL
        return TensorType(INT64, (mask.size // MASK_BLOCK + 1,))

    def reference(self, mask: np.ndarray) -> np.ndarray:
        counts = np.bincount(np.flatnonzero(mask) // MASK_BLOCK, minlength=mask.size // MASK_BLOCK + 1)
        return counts.astype(INT64)


class NonZero(Op):
    """The coordinates of a mask's `count` true elements, as [axes, count].

    It also takes the running totals of `CountTrue`, so that each block knows where its own go.
    """

    count: Dim

    def infer(self, facts: SizeFacts, mask: TensorType, totals: TensorType) -> TensorType:
        assert (mask.dtype, totals.dtype, totals.rank) == (BOOL, INT64, 1)
        facts.require(equal(totals.size, mask.size // MASK_BLOCK + 1), "the totals don't fit {}", mask.shape)
        facts.require(at_least(self.count, 0), "the count {} is negative", self.count)
        return TensorType(INT64, (mask.rank, self.count))

    def reference(self, mask: np.ndarray, totals: np.ndarray) -> np.ndarray:
        return np.array(np.nonzero(mask), INT64)


class NonMaxSuppression(Op):
    """For each image and class, the boxes that no better one overlaps by more than a threshold.

    It takes boxes [images, boxes, 4], scores [images, classes, boxes], and as scalars the most boxes to
    keep, the threshold and, optionally, the score to exceed. It gives the kept boxes' numbers from the best
    down, as int32 [images, classes, capacity], and how many there are. The rest of each row is undefined.
    """

    capacity: Dim
    centered: bool  # Whether a box is its centre and size, rather than two corners.

    def is_foldable(self) -> bool:
        return False  # It may take the square of its size.

    def infer(
        self, facts: SizeFacts, boxes: TensorType, scores: TensorType, most: TensorType, *bounds: TensorType
    ) -> tuple[TensorType, ...]:
        assert (most, *bounds) == (TensorType(INT64, ()), *[scores.with_shape(())] * len(bounds))
        if boxes.dtype != scores.dtype or scores.dtype.kind != "f" or (boxes.rank, scores.rank) != (3, 3):
            raise facts.error(f"the boxes are {boxes} and the scores {scores}", "give floats with three axes")
        images, classes, count = scores.shape
        for got, wanted in zip(boxes.shape, (images, count, 4), strict=True):
            facts.require(
                equal(got, wanted),
                "the boxes must have the shape {}, not {}",
                (images, count, 4),
                boxes.shape,
            )
        _require_sortable(facts, count)
        return TensorType(INT32, (images, classes, self.capacity)), TensorType(INT64, (images, classes))

    def reference(
        self, boxes: np.ndarray, scores: np.ndarray, most: np.ndarray, overlap: np.ndarray, *least: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        (capacity,) = static([self.capacity])
        kept, counts = np.zeros((*scores.shape[:2], capacity), INT32), np.zeros(scores.shape[:2], INT64)
        with np.errstate(all="ignore"):
            first, second = boxes[..., :2], boxes[..., 2:]
            if self.centered:
                first, second = first - second / 2, first + second / 2
            lows, highs = np.minimum(first, second), np.maximum(first, second)
            for row in np.ndindex(*counts.shape):
                low, high, order = lows[row[0]], highs[row[0]], np.argsort(-scores[row], kind="stable")
                area, order = (high - low).prod(1), order[scores[row][order] > least[0]] if least else order
                while len(order) and counts[row] < min(capacity, most.item()):
                    checkpoint()
                    best, order = order[0], order[1:]
                    kept[row][counts[row]] = best
                    counts[row] += 1
                    sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
                    shared = np.maximum(sides, 0).prod(1)
                    order = order[~(shared / (area[best] + area[order] - shared) > overlap)]
        return kept, counts
