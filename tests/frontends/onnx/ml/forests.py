"""Random trees with every kind of node, their attributes in either opset, and a plain walk of them."""

import operator
from typing import NamedTuple

import numpy as np
from onnx import numpy_helper

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"]
_TESTS = [
    operator.le,
    operator.lt,
    operator.ge,
    operator.gt,
    operator.eq,
    operator.ne,
    lambda x, set_: x in set_,
]
# Rows and thresholds are drawn from the same few numbers, so that they often meet.
NUMBERS = np.float32([-np.inf, -3e38, -2, -1, -1e-45, -0.0, 0, 1e-45, 0.5, 1, 2, 3, 3e38, np.inf, np.nan])
FEATURES = 4


class Branch(NamedTuple):
    mode: str
    feature: int
    value: float | list
    nan_is_true: bool
    if_true: "Branch | list"  # A leaf is a list of (target, weight).
    if_false: "Branch | list"


def rows(count, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).choice(NUMBERS, (count, FEATURES)).astype(dtype)


def random_trees(count, *, modes=MODES[:-1], targets=1, weights=(1,), depth=5, seed=0):
    """Each leaf has one of `weights` entries, whose sums are exact."""
    rng = np.random.default_rng(seed)

    def grow(left, is_root=False):
        if not left or (not is_root and rng.random() < 0.25):
            chosen = rng.permutation(targets)[: rng.choice(weights)]
            return [(int(target), float(rng.integers(-4, 5))) for target in chosen]
        mode, feature = str(rng.choice(modes)), int(rng.integers(FEATURES))
        value = rng.choice(NUMBERS[:-1], rng.integers(7)) if mode == "MEMBER" else rng.choice(NUMBERS)
        node = Branch(mode, feature, value.tolist(), rng.random() < 0.5, grow(left - 1), grow(left - 1))
        while mode == "EQ" and rng.random() < 0.6:  # As LightGBM writes a set.
            node = node._replace(
                value=rng.choice(NUMBERS).item(), nan_is_true=rng.random() < 0.2, if_false=node
            )
        return node

    return [grow(depth, is_root=True) for _ in range(count)]


def walked(trees, x, targets, aggregate="SUM"):
    combine = {"SUM": sum, "AVERAGE": lambda found: sum(found) / len(trees), "MIN": min, "MAX": max}[
        aggregate
    ]
    result = np.zeros((len(x), targets), x.dtype)
    for row, features in enumerate(x.tolist()):
        found = [[] for _ in range(targets)]
        for node in trees:
            while isinstance(node, Branch):
                value = features[node.feature]
                holds = _TESTS[MODES.index(node.mode)](value, node.value) or (
                    node.nan_is_true and value != value
                )
                node = node.if_true if holds else node.if_false
            for target, weight in node:
                found[target].append(weight)
        result[row] = [combine(weights or [0]) for weights in found]
    return result


def _nodes(node, found):
    """By identity, as branches may share a child."""
    if id(node) not in found:
        found[id(node)] = node
        for child in node[-2:] if isinstance(node, Branch) else ():
            _nodes(child, found)
    return found


def _columns(names, table):
    return {name: list(column) for name, column in zip(names, zip(*table, strict=True), strict=True)}


def listed(trees, prefix="target"):
    """The attributes of opsets 1 and 3, with ids that are not in order."""
    nodes, entries = [], []
    for number, tree in enumerate(trees):
        found = _nodes(tree, {})
        ids, tree_id = (
            {key: (len(found) - place) % len(found) for place, key in enumerate(found)},
            1000 - 3 * number,
        )
        for key, node in found.items():
            if isinstance(node, Branch):
                links = ids[id(node.if_true)], ids[id(node.if_false)]
                test = f"BRANCH_{node.mode}", node.feature, node.value, int(node.nan_is_true)
                nodes.append((tree_id, ids[key], *test, *links))
            else:
                nodes.append((tree_id, ids[key], "LEAF", 0, 0.0, 0, 0, 0))
                entries += [(tree_id, ids[key], *entry) for entry in node]
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    attributes = _columns([f"nodes_{name}" for name in names.split()], nodes)
    return attributes | _columns(
        [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")], entries
    )


def linked(trees, dtype=np.float32):
    """The attributes of opset 5, where a leaf has one weight."""
    found = {}
    for tree in trees:
        _nodes(tree, found)
    branches = [node for node in found.values() if isinstance(node, Branch)]
    leaves = [node for node in found.values() if not isinstance(node, Branch)]
    places = {id(node): place for group in (branches, leaves) for place, node in enumerate(group)}
    attributes = {
        "tree_roots": [places[id(tree)] for tree in trees],
        "nodes_featureids": [node.feature for node in branches],
        "nodes_missing_value_tracks_true": [int(node.nan_is_true) for node in branches],
        "leaf_targetids": [leaf[0][0] for leaf in leaves],
    }
    for side in ("true", "false"):
        children = [getattr(node, f"if_{side}") for node in branches]
        attributes[f"nodes_{side}nodeids"] = [places[id(child)] for child in children]
        attributes[f"nodes_{side}leafs"] = [int(not isinstance(child, Branch)) for child in children]
    members = [each for node in branches if node.mode == "MEMBER" for each in (*node.value, np.nan)]
    tensors = {
        "nodes_modes": np.uint8([MODES.index(node.mode) for node in branches]),
        "nodes_splits": np.array([0 if node.mode == "MEMBER" else node.value for node in branches], dtype),
        "leaf_weights": np.array([leaf[0][1] for leaf in leaves], dtype),
        "membership_values": np.array(members, dtype),
    }
    return attributes | {
        name: numpy_helper.from_array(array) for name, array in tensors.items() if array.size
    }
