"""Decision trees, random forests and gradient boosting."""

from __future__ import annotations

import typing
from typing import Literal

import numpy as np

from tallow.errors import over_limit
from tallow.frontends.common.importers import NO_FLOATS, NO_INTS, FloatArray, IntArray, Strings
from tallow.frontends.common.limits import MAX_COLUMNS
from tallow.frontends.common.lowering import ImportContext, Inline
from tallow.frontends.onnx import forests
from tallow.frontends.onnx.forests import Branches, NodeIndex, require_one_length
from tallow.frontends.onnx.importers.ml_shared import (
    Transform,
    as_rows,
    best_label,
    both_classes,
    label_above,
    transformed,
    with_named_labels,
)
from tallow.frontends.onnx.registry import ML, importer
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32, FLOAT64
from tallow.ops.trees import Aggregate, Forest, Leaves, TreeEnsemble, damaged, require_within

_AGGREGATES: dict[str, Aggregate] = {"AVERAGE": "mean", "SUM": "sum", "MIN": "min", "MAX": "max"}


def _rows(g: ImportContext, x: Value) -> Value:
    return as_rows(g, x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def _numbers(g: ImportContext, name: str) -> np.ndarray:
    """The floats of an attribute that is a list or a tensor, which may be called `name`_as_tensor."""
    given = (g.step.attributes.get(each, NO_FLOATS) for each in (name, f"{name}_as_tensor"))
    first, second = (each.data.ravel() if isinstance(each, Value) else each for each in given)
    if len(first) and len(second):
        raise damaged(f"it has both {name} and {name}_as_tensor")
    return (second if len(second) else first).astype(np.float64)


def _base(values: np.ndarray, targets: int) -> np.ndarray:
    if targets > MAX_COLUMNS:
        raise over_limit(f"it has {targets:,} targets", MAX_COLUMNS)
    if targets < 1 or len(values) not in (0, targets):
        raise damaged(f"it has {len(values):,} base values and {targets:,} targets")
    return values if len(values) else np.zeros(targets)


def _lists(g: ImportContext, *names: str) -> dict[str, np.ndarray]:
    return {name: g.step.attributes.get(name, NO_INTS) for name in names}


def _nan_is_true(g: ImportContext, count: int) -> np.ndarray:
    given = g.step.attributes.get("nodes_missing_value_tracks_true", NO_INTS)
    return given != 0 if len(given) else np.zeros(count, bool)


def _modes(names: tuple[str, ...]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(forests.MODES) if number != forests.MEMBER}
    try:
        return np.fromiter(map(numbers.__getitem__, names), np.int8, len(names))
    except KeyError as error:
        raise damaged(f"one of its nodes has the unknown mode {error}") from None


def _listed_forest(
    g: ImportContext, dtype: np.dtype, prefix: str, targets: np.ndarray, base: np.ndarray
) -> Forest:
    """Before opset 5 leaves are among the nodes, and weights have attributes that begin with `prefix`."""
    nodes = _lists(g, *(f"nodes_{name}ids" for name in ("tree", "node", "feature", "truenode", "falsenode")))
    trees, ids, features, if_true, if_false = nodes.values()
    modes, values = _modes(g.step.attributes.get("nodes_modes", ())), _numbers(g, "nodes_values")
    nan_is_true = _nan_is_true(g, len(ids))
    require_one_length(
        **nodes, nodes_modes=modes, nodes_values=values, nodes_missing_value_tracks_true=nan_is_true
    )
    owners, weights = _lists(g, f"{prefix}_treeids", f"{prefix}_nodeids"), _numbers(g, f"{prefix}_weights")
    require_one_length(**owners, **{f"{prefix}_ids": targets, f"{prefix}_weights": weights})
    if not len(ids):
        raise damaged("it has no trees")

    index, is_leaf = NodeIndex(trees, ids), modes == forests.LEAF
    inner, links = np.flatnonzero(~is_leaf), np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    if_true, if_false = (
        links[index.find(trees[inner], each[inner], "a branch")] for each in (if_true, if_false)
    )
    branches = Branches(modes[inner], features[inner], values[inner], if_true, if_false, nan_is_true[inner])
    owner_trees, owner_ids = owners.values()
    leaves = ~links[index.find(owner_trees, owner_ids, "a weight")]
    require_within(targets, 0, len(base), "the target")
    used = np.flatnonzero(leaves >= 0)  # Early exporters gave weights to inner nodes too.
    if prefix == "target" and len(base) == 1:
        # onnxruntime then reads only a leaf's first weight, and exports of decision paths count on that.
        used = used[np.unique(leaves[used], return_index=True)[1]]
    with np.errstate(over="ignore"):
        entries = forests.leaves_of(
            int(is_leaf.sum()), leaves[used], targets[used], weights[used].astype(dtype)
        )
    roots = links[index.roots]
    return Forest(roots, forests.splits_of(branches, roots, dtype), entries, base)


@importer("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    g: ImportContext,
    x: Value,
    *,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    base_values: FloatArray = NO_FLOATS,
    base_values_as_tensor: Value | None = None,
    n_targets: int = 1,
    nodes_falsenodeids: IntArray = NO_INTS,
    nodes_featureids: IntArray = NO_INTS,
    nodes_hitrates: FloatArray = NO_FLOATS,
    nodes_hitrates_as_tensor: Value | None = None,
    nodes_missing_value_tracks_true: IntArray = NO_INTS,
    nodes_modes: Strings = (),
    nodes_nodeids: IntArray = NO_INTS,
    nodes_treeids: IntArray = NO_INTS,
    nodes_truenodeids: IntArray = NO_INTS,
    nodes_values: FloatArray = NO_FLOATS,
    nodes_values_as_tensor: Value | None = None,
    post_transform: Transform = "NONE",
    target_ids: IntArray = NO_INTS,
    target_nodeids: IntArray = NO_INTS,
    target_treeids: IntArray = NO_INTS,
    target_weights: FloatArray = NO_FLOATS,
    target_weights_as_tensor: Value | None = None,
) -> Value:
    """Hit rates are only a hint about speed."""
    x, base = _rows(g, x), _base(_numbers(g, "base_values"), n_targets)
    forest = g.kept(x.dtype.name, lambda: _listed_forest(g, x.dtype, "target", target_ids, base))
    scores = g.apply(TreeEnsemble(forest, _AGGREGATES[aggregate_function]), x)
    return transformed(g, g.convert(scores, FLOAT32), post_transform)


@importer("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(
    g: ImportContext,
    x: Value,
    *,
    base_values: FloatArray = NO_FLOATS,
    base_values_as_tensor: Value | None = None,
    class_ids: IntArray = NO_INTS,
    class_nodeids: IntArray = NO_INTS,
    class_treeids: IntArray = NO_INTS,
    class_weights: FloatArray = NO_FLOATS,
    class_weights_as_tensor: Value | None = None,
    classlabels_int64s: IntArray = NO_INTS,
    classlabels_strings: Strings = (),
    nodes_falsenodeids: IntArray = NO_INTS,
    nodes_featureids: IntArray = NO_INTS,
    nodes_hitrates: FloatArray = NO_FLOATS,
    nodes_hitrates_as_tensor: Value | None = None,
    nodes_missing_value_tracks_true: IntArray = NO_INTS,
    nodes_modes: Strings = (),
    nodes_nodeids: IntArray = NO_INTS,
    nodes_treeids: IntArray = NO_INTS,
    nodes_truenodeids: IntArray = NO_INTS,
    nodes_values: FloatArray = NO_FLOATS,
    nodes_values_as_tensor: Value | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value] | Inline:
    if named := with_named_labels(g, "classlabels_int64s"):
        return named
    x, labels, base = _rows(g, x), classlabels_int64s, _numbers(g, "base_values")
    require_within(class_ids, 0, len(labels), "the class")
    # With two classes exporters give only the second one's score, though under the id of the first.
    is_binary = len(labels) == 2 and len(class_ids) and class_ids.min() == class_ids.max()
    if is_binary:
        base = base[class_ids[:1]] if len(base) == 2 else base
        targets, base = np.zeros_like(class_ids), _base(base, 1)
    else:
        targets, base = class_ids, _base(base, len(labels))
    forest = g.kept(x.dtype.name, lambda: _listed_forest(g, x.dtype, "class", targets, base))
    scores = g.convert(g.apply(TreeEnsemble(forest, "sum"), x), FLOAT32)
    if not is_binary:
        return best_label(g, scores, labels), transformed(g, scores, post_transform)
    is_probability = post_transform in ("NONE", "PROBIT") and bool((forest.leaves.weights >= 0).all())
    both = both_classes(g, scores, int(is_probability))
    return label_above(g, scores, is_probability / 2, labels), transformed(g, both, post_transform)


def _links(ids: np.ndarray, are_leaves: np.ndarray, leaves: int) -> np.ndarray:
    require_within(ids[are_leaves != 0], 0, leaves, "the leaf")
    require_within(ids[are_leaves == 0], 0, len(ids), "the node")
    return np.where(are_leaves, ~ids, ids)


def _linked_forest(g: ImportContext, dtype: np.dtype, base: np.ndarray) -> Forest:
    names = ("featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    nodes, given = _lists(g, *(f"nodes_{name}" for name in names)), g.step.attributes
    features, true_ids, true_leaves, false_ids, false_leaves = nodes.values()
    modes, values = given["nodes_modes"].data.ravel().astype(np.int64), _numbers(g, "nodes_splits")
    roots, targets, weights = given["tree_roots"], given["leaf_targetids"], _numbers(g, "leaf_weights")
    nan_is_true = _nan_is_true(g, len(modes))
    require_one_length(
        **nodes, nodes_modes=modes, nodes_splits=values, nodes_missing_value_tracks_true=nan_is_true
    )
    require_one_length(leaf_targetids=targets, leaf_weights=weights)
    require_within(roots, 0, len(modes), "the root")
    if_true, if_false = (
        _links(true_ids, true_leaves, len(weights)),
        _links(false_ids, false_leaves, len(weights)),
    )
    branches = Branches(modes, features, values, if_true, if_false, nan_is_true)
    sets = forests.member_sets(modes, _numbers(g, "membership_values"))
    splits = forests.splits_of(branches, roots, dtype, sets)
    with np.errstate(over="ignore"):
        return Forest(
            roots, splits, Leaves(np.arange(len(weights) + 1), targets, weights.astype(dtype)), base
        )


@importer("TreeEnsemble", domain=ML)
def tree_ensemble(
    g: ImportContext,
    x: Value,
    *,
    leaf_targetids: IntArray,
    leaf_weights: Value,
    nodes_falseleafs: IntArray,
    nodes_falsenodeids: IntArray,
    nodes_featureids: IntArray,
    nodes_modes: Value,
    nodes_splits: Value,
    nodes_trueleafs: IntArray,
    nodes_truenodeids: IntArray,
    tree_roots: IntArray,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: Value | None = None,
    n_targets: int = 1,
    nodes_hitrates: Value | None = None,
    nodes_missing_value_tracks_true: IntArray = NO_INTS,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Value:
    x, base = _rows(g, x), _base(NO_FLOATS, n_targets)
    forest = g.kept(x.dtype.name, lambda: _linked_forest(g, x.dtype, base))
    scores = g.apply(TreeEnsemble(forest, list(_AGGREGATES.values())[aggregate_function]), x)
    return transformed(g, scores, typing.get_args(Transform)[post_transform])
