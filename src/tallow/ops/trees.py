"""Ensembles of decision trees."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from tallow.errors import ModelError
from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least
from tallow.ir.sizes import Dim
from tallow.ir.types import TensorType
from tallow.support.checkpoints import checkpoint, stoppable

Aggregate = Literal["sum", "mean", "min", "max"]
MAX_TREE_DEPTH = 2**16
MAX_TREE_STEPS = 2**28  # Comparisons and additions for one row, along the longest path of each tree.
_COMBINE = {"sum": np.add, "mean": np.add, "min": np.fmin, "max": np.fmax}
_WALKS_AT_ONCE = 2**16


class Splits(NamedTuple):
    """A row goes to a split's first child if its feature is at most the threshold, or else to the second.

    A child is a split's position, or `~leaf`. Several splits may share a child.
    """

    features: np.ndarray
    thresholds: np.ndarray  # In the dtype of the rows. No feature is at most NaN.
    children: np.ndarray  # [splits, 2]
    nan_goes_second: np.ndarray


class Leaves(NamedTuple):
    """Leaf `i` gives `weights[j]` to `targets[j]`, for `j` from `bounds[i]` up to `bounds[i + 1]`."""

    bounds: np.ndarray
    targets: np.ndarray
    weights: np.ndarray  # In the dtype of the rows.


def damaged(cause: str) -> ModelError:
    return ModelError(cause, remedy="export the model again")


def require_within(indices: np.ndarray, start: int, stop: int, what: str) -> None:
    if len(outside := indices[(indices < start) | (indices >= stop)]):
        raise damaged(f"{what} {outside[0]} is not from {start} to {stop - 1}")


class Forest:
    """Trees in which every index is in range and every walk ends, which kernels rely on."""

    def __init__(self, roots: np.ndarray, splits: Splits, leaves: Leaves, base: np.ndarray) -> None:
        """`base` has a float64 number for each target, which is added to what the trees give it."""
        self.roots, self.splits, self.leaves, self.base = roots, splits, leaves, base
        count, sizes = len(splits.features), np.diff(leaves.bounds)
        assert {len(column) for column in splits} == {count} and (sizes >= 0).all()
        assert (leaves.bounds[0], leaves.bounds[-1], len(leaves.weights)) == (0, *[len(leaves.targets)] * 2)
        if not len(roots):
            raise damaged("it has no trees")
        require_within(splits.features, 0, 2**31, "the feature")
        require_within(leaves.targets, 0, len(base), "the target")
        for links in (roots, splits.children.ravel()):
            require_within(links, -len(sizes), count, "the link")
        self.feature_count = int(splits.features.max(initial=-1)) + 1
        heights = _heights(splits.children, len(sizes))
        self.steps = int(heights[roots].sum()) + len(roots) * (1 + int(sizes.max()))
        if self.steps > MAX_TREE_STEPS:
            raise _too_large(f"its trees may take {self.steps:,} steps for one row", MAX_TREE_STEPS)


def _too_large(what: str, limit: int) -> ModelError:
    return ModelError(f"{what}, over tallow's limit of {limit:,}", remedy="train fewer or shallower trees")


def _heights(children: np.ndarray, leaves: int) -> np.ndarray:
    """The splits on the longest path down from each child. Leaves come last, where `~leaf` finds them."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    levels: list[np.ndarray] = []
    level = np.flatnonzero(parents == 0)
    while len(level):
        if len(levels) == MAX_TREE_DEPTH:
            raise _too_large("one of its trees is too deep", MAX_TREE_DEPTH)
        levels.append(level)
        below = children[level].ravel()
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    if parents.any():
        raise damaged("one of its trees has a cycle, so a row might never reach a leaf")
    heights = np.zeros(len(children) + leaves, np.int64)
    for level in reversed(levels):
        heights[level] = 1 + heights[children[level]].max(1)
    return heights


class TreeEnsemble(Op):
    """[rows, features] to [rows, targets]. Weights are combined in float64, in the order of the trees.

    A target that gets no weight is zero before its base is added.
    """

    forest: Forest
    aggregate: Aggregate

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        assert x.dtype == self.forest.splits.thresholds.dtype == self.forest.leaves.weights.dtype
        (rows, columns), needed = x.shape, self.forest.feature_count
        facts.require(
            at_least(columns, needed), "its trees read {} features, and it is given {}", needed, x.shape
        )
        return x.with_shape((rows, len(self.forest.base)))

    def _leaves_reached(self, x: np.ndarray) -> np.ndarray:
        roots, (features, thresholds, children, nan_goes_second) = self.forest.roots, self.forest.splits
        at = np.tile(roots, len(x))
        walking = np.flatnonzero(at >= 0)
        while len(walking):
            checkpoint()
            split = at[walking]
            value = x[walking // len(roots), features[split]]
            second = np.where(np.isnan(value), nan_goes_second[split], ~(value <= thresholds[split]))
            at[walking] = children[split, second.astype(np.intp)]
            walking = walking[at[walking] >= 0]
        return ~at

    def reference(self, x: np.ndarray) -> np.ndarray:
        trees, (bounds, targets, weights) = len(self.forest.roots), self.forest.leaves
        totals = np.full(
            (len(x), len(self.forest.base)), 0 if self.aggregate in ("sum", "mean") else np.nan, float
        )
        block = max(_WALKS_AT_ONCE // trees, 1)
        with np.errstate(all="ignore"):
            for first in stoppable(range(0, len(x), block)):
                leaves = self._leaves_reached(x[first : first + block])
                sizes = bounds[leaves + 1] - bounds[leaves]
                walks = np.repeat(np.arange(len(leaves)), sizes)
                entries = np.arange(len(walks)) + (bounds[leaves + 1] - sizes.cumsum())[walks]
                places = first + walks // trees, targets[entries]
                _COMBINE[self.aggregate].at(totals, places, weights[entries].astype(np.float64))
            if self.aggregate in ("min", "max"):
                totals[np.isnan(totals)] = 0
            return (totals / (trees if self.aggregate == "mean" else 1) + self.forest.base).astype(x.dtype)

    def flops(self, output: TensorType, x: TensorType) -> Dim:
        return x.shape[0] * self.forest.steps
