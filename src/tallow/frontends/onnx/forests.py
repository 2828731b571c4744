"""From the lists that describe a tree ensemble in a file to a `Forest`, whose splits are all of one kind."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallow.ops.trees import Leaves, Splits, damaged, require_within

# A mode's number is its place here, as in opset 5.
MODES = (
    "BRANCH_LEQ",
    "BRANCH_LT",
    "BRANCH_GTE",
    "BRANCH_GT",
    "BRANCH_EQ",
    "BRANCH_NEQ",
    "BRANCH_MEMBER",
    "LEAF",
)
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(len(MODES))


class Branches(NamedTuple):
    """A file's inner nodes. A child is a position among them, or `~leaf`."""

    modes: np.ndarray
    features: np.ndarray
    values: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    nan_is_true: np.ndarray


def require_one_length(**lists: np.ndarray) -> None:
    (first, length), *others = ((name, len(entries)) for name, entries in lists.items())
    for name, other in others:
        if other != length:
            raise damaged(f"{first} has {length:,} entries, and {name} has {other:,}")


class NodeIndex:
    """Finds nodes by the ids of their tree and of themselves, which may be any integers."""

    def __init__(self, trees: np.ndarray, ids: np.ndarray) -> None:
        (self._trees, self.roots), self._ids = np.unique(trees, return_index=True), np.unique(ids)
        self.roots.sort()  # A tree begins with its root.
        keys = self._keys(trees, ids)
        self._order = keys.argsort(kind="stable")
        self._sorted, self._listed = keys[self._order], (trees, ids)
        for at in self._order[1:][np.diff(self._sorted) == 0][:1]:
            raise damaged(f"its tree {trees[at]} has two nodes with the id {ids[at]}")

    def _keys(self, trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._trees.searchsorted(trees) * len(self._ids) + self._ids.searchsorted(ids)

    def find(self, trees: np.ndarray, ids: np.ndarray, referrer: str) -> np.ndarray:
        found = self._order.take(self._sorted.searchsorted(self._keys(trees, ids)), mode="clip")
        for at in np.flatnonzero((self._listed[0][found] != trees) | (self._listed[1][found] != ids))[:1]:
            raise damaged(f"{referrer} names the node {ids[at]} of tree {trees[at]}, which does not exist")
        return found


def leaves_of(count: int, owners: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Leaves:
    order = owners.argsort(kind="stable")
    return Leaves(owners[order].searchsorted(np.arange(count + 1)), targets[order], weights[order])


def member_sets(modes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The branch that each member belongs to, and the members, from sets that each end with a NaN."""
    is_end, branches = np.isnan(values), np.flatnonzero(modes == MEMBER)
    count = int(is_end.sum()) + int(len(values) and not is_end[-1])
    if count != len(branches):
        raise damaged(f"membership_values has {count} sets, for {len(branches)} nodes that need one")
    return branches[is_end.cumsum()[~is_end]], values[~is_end]


def _at_most(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The largest numbers of `dtype` that are at most `values`."""
    rounded = values.astype(dtype)
    return np.where(rounded > values, np.nextafter(rounded, dtype.type(-np.inf)), rounded)


def _below(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The largest numbers of `dtype` that are less than `values`, or NaN where there is none."""
    rounded = values.astype(dtype)
    less = np.where(rounded >= values, np.nextafter(rounded, dtype.type(-np.inf)), rounded)
    return np.where(values == -np.inf, dtype.type(np.nan), less)


@np.errstate(all="ignore")
def splits_of(
    branches: Branches, roots: np.ndarray, dtype: np.dtype, sets: tuple[np.ndarray, np.ndarray] | None = None
) -> Splits:
    """For rows of `dtype`. Each branch keeps its position. `sets` are from `member_sets`."""
    modes, features, values, if_true, if_false, nan_is_true = branches
    require_within(modes, LEQ, MEMBER + (sets is not None), "the mode")
    is_upward = np.isin(modes, (GTE, GT))
    thresholds = np.where(np.isin(modes, (LT, GTE)), _below(values, dtype), _at_most(values, dtype))
    thresholds[is_upward & np.isnan(values)] = np.inf
    children = np.stack([np.where(is_upward, if_false, if_true), np.where(is_upward, if_true, if_false)], 1)
    splits = Splits(features, thresholds, children, is_upward == nan_is_true)
    if not (modes >= EQ).any():
        return splits
    branches, heads = _joined_chains(branches, roots)
    equalities = np.flatnonzero(np.isin(modes, (EQ, NEQ)) & ~np.isnan(values))
    owners, members = sets or (equalities[:0], values[:0])
    owners, members = np.append(owners, heads[equalities]), np.append(members, values[equalities])
    return _with_searches(splits, branches, owners, members)


def _joined_chains(branches: Branches, roots: np.ndarray) -> tuple[Branches, np.ndarray]:
    """Before opset 5 a set of categories is a chain of tests for equality that share their true child.

    The head of each chain takes over the rest. Also gives each branch's head, which may be itself.
    """
    modes, features, _, if_true, if_false, nan_is_true = branches
    links = np.concatenate([roots, if_true, if_false])
    parents = np.bincount(links[links >= 0], minlength=len(modes))
    before = np.flatnonzero((modes == EQ) & (if_false >= 0))
    after = if_false[before]
    joins = (modes[after] == EQ) & (parents[after] == 1)
    joins &= (features[after] == features[before]) & (if_true[after] == if_true[before])
    before, after, heads = before[joins], after[joins], np.arange(len(modes))
    heads[after] = before
    for _ in range(len(after).bit_length()):
        heads = heads[heads]
    tails, if_false, nan_is_true = np.setdiff1d(after, before), if_false.copy(), nan_is_true.copy()
    if_false[heads[tails]] = if_false[tails]
    nan_is_true[heads[nan_is_true]] = True
    return branches._replace(if_false=if_false, nan_is_true=nan_is_true), heads


def _with_searches(splits: Splits, branches: Branches, owners: np.ndarray, members: np.ndarray) -> Splits:
    """Makes each test for equality or membership a binary search among the edges of its members.

    A feature is a member if an odd number of edges are below it. NaN is above them all.
    """
    dtype, tests = splits.thresholds.dtype, np.flatnonzero(branches.modes >= EQ)
    is_negated = branches.modes == NEQ
    inside = np.where(is_negated, branches.if_false, branches.if_true)
    outside = np.where(is_negated, branches.if_true, branches.if_false)
    pairs = np.unique(np.rec.fromarrays([owners, members + 0.0]))  # Both zeros are one member.
    edges = np.stack([_below(pairs["f1"], dtype), _at_most(pairs["f1"], dtype)], 1).ravel()
    takes_nan = tests[branches.nan_is_true[tests] & ~is_negated[tests]]
    owners = np.append(pairs["f0"].repeat(2), takes_nan)
    order = owners.argsort(kind="stable")
    owners, edges = owners[order], np.append(edges, np.full(len(takes_nan), np.inf, dtype))[order]

    count, starts = len(splits.features), owners.searchsorted(np.arange(len(splits.features) + 1))
    features, thresholds = (
        np.append(splits.features, splits.features[owners]),
        np.append(splits.thresholds, edges),
    )
    children = np.concatenate([splits.children, np.stack([outside[owners]] * 2, 1)])
    nan_goes_second = np.append(splits.nan_goes_second, np.ones(len(edges), bool))
    children[tests], nan_goes_second[tests] = outside[tests, None], True  # For an empty set.

    searching = tests[starts[tests] < starts[tests + 1]]
    at, low, high = searching, starts[searching], starts[searching + 1]
    while len(at):
        middle = (low + high) // 2
        thresholds[at], owner = edges[middle], np.tile(owners[middle], 2)
        low, high = np.append(low, middle + 1), np.append(middle, high)
        ends = np.where((low - starts[owner]) % 2, inside[owner], outside[owner])
        following = count + (low + high) // 2
        children[at] = np.where(low < high, following, ends).reshape(2, -1).T
        at, low, high = following[low < high], low[low < high], high[low < high]
    return Splits(features, thresholds, children, nan_goes_second)
