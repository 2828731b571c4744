import numpy as np
import pytest
from kernel_checks import every_isa
from onnx import numpy_helper

import tallow
from frontends.onnx.ml.checks import ml_agree, ml_node, ml_run, strings
from frontends.onnx.ml.forests import FEATURES, MODES, Branch, linked, listed, random_trees, rows, walked
from frontends.onnx.models import assert_same, load, on_onnxruntime
from tallow.frontends.onnx import open_program
from tallow.ops import trees as tree_ops
from tallow.ops.interpreter import Interpreter
from tallow.targets.cpu.lowering import splits
from tallow.targets.cpu.lowering import trees as tree_lowering

# None, every remainder of a group of walks, and several blocks.
ROW_COUNTS = [0, *range(1, 10), 16, 17, 101]


@pytest.fixture
def check(monkeypatch):
    """Runs a model between guard pages on one thread and on three, and on the NumPy references."""
    monkeypatch.setattr(splits, "MIN_JOB", 40)
    monkeypatch.setattr(tree_lowering, "MAX_BLOCK_ROWS", 24)

    def run(model, trees, targets, aggregate="SUM", dtype=np.float32):
        loaded = []
        for threads, side in ((1, "after"), (3, "before")):
            monkeypatch.setenv("TALLOW_GUARD", side)
            loaded.append(tallow.load(model, "cpu", threads))
        x = rows(max(ROW_COUNTS), dtype)
        wanted = walked(trees, x, targets, aggregate)
        assert_same(Interpreter().run(open_program(model), {"x0": x})["y0"], wanted, 0)
        for count in ROW_COUNTS:
            for each in loaded:
                assert_same(each.run({"x0": x[len(x) - count :]})["y0"], wanted[len(x) - count :], 0)
        assert "tree walks" in str(loaded[0].explain({"x0": x}))

    return run


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("count, targets, weights", [(1, 1, (1,)), (9, 3, (1,)), (23, 5, (0, 2, 5))])
def test_every_kind_of_node_and_aggregate(check, aggregate, count, targets, weights):
    trees = random_trees(count, targets=targets, weights=weights, seed=count)
    attributes = listed(trees) | {"n_targets": targets, "aggregate_function": aggregate}
    check(ml_node("TreeEnsembleRegressor", rows(1), **attributes)[0], trees, targets, aggregate)


@every_isa
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sets_of_opset_5(check, monkeypatch, isa, dtype):
    monkeypatch.setenv("TALLOW_ISA", isa)
    trees = random_trees(15, modes=[*MODES, "MEMBER"], targets=2)
    model, _ = ml_node("TreeEnsemble", rows(1, dtype), opset=5, n_targets=2, **linked(trees, dtype))
    check(model, trees, 2, dtype=dtype)


def test_trees_that_are_one_leaf(check):
    trees = [[(0, 1.0), (1, 2.0)], [(1, 4.0)]]
    check(ml_node("TreeEnsembleRegressor", rows(1), n_targets=2, **listed(trees))[0], trees, 2)


@pytest.mark.parametrize("mode", MODES[:-1])
def test_thresholds_finer_than_the_rows(mode):
    x = np.float32([[0.1], [np.nextafter(np.float32(0.1), 0)], [3e38], [np.inf]])
    trees = [Branch(mode, 0, value, False, [(at, 1.0)], [(at, 2.0)]) for at, value in enumerate([0.1, 1e39])]
    attributes = listed(trees)
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop("nodes_values")))
    assert_same(ml_run("TreeEnsembleRegressor", x, n_targets=2, **attributes), [walked(trees, x, 2)], 0)


def test_float16_rows():
    trees = [Branch("LT", 0, 0.5, True, [(0, 1.5)], [(0, 2.5)])]
    x = np.float16([[0.25], [0.5], [np.nan]])
    assert_same(ml_run("TreeEnsemble", x, opset=5, **linked(trees, np.float16)), [walked(trees, x, 1)], 0)


def test_many_small_weights_do_not_drift():
    count = 50_000
    attributes = linked([Branch("LEQ", 0, 0.0, False, [(0, 0.1)], [(0, 0.1)])]) | {"tree_roots": [0] * count}
    assert_same(ml_run("TreeEnsemble", rows(1), opset=5, **attributes), [np.float32([[count / 10]])], 1e-7)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [7, 5, 9]}, {"classlabels_strings": [*"bca"]}])
def test_classifier(transform, labels):
    attributes = listed(random_trees(7, modes=MODES[:4], targets=3, weights=(3,)), "class")
    options = {"post_transform": transform, "base_values": [0.0, 0.25, 0.5], **labels}
    ml_agree("TreeEnsembleClassifier", rows(40), outputs=2, **attributes, **options)


@pytest.mark.parametrize(
    "weights, transform, base, scores, labels",
    [
        ([0.25, 0.75], "NONE", None, [[0.75, 0.25], [0.25, 0.75]], "ab"),
        ([-0.5, 0.25], "NONE", [0.125], [[0.375, -0.375], [-0.375, 0.375]], "ab"),
        # onnxruntime gives these scores too, but the first label for the first row.
        ([np.log(1.5), np.log(3)], "LOGISTIC", None, [[0.4, 0.6], [0.25, 0.75]], "bb"),
    ],
)
def test_one_score_for_two_classes(weights, transform, base, scores, labels):
    attributes = listed([Branch("LEQ", 0, 0.0, False, *([(0, weight)] for weight in weights))], "class")
    options = {"post_transform": transform, "base_values": base, "classlabels_strings": ["a", "b"]}
    wanted = [strings(*labels), np.float32(scores)]
    ml_agree(
        "TreeEnsembleClassifier", np.int64([[0], [1]]), outputs=2, oracle=wanted, **attributes, **options
    )


def test_lists_long_enough_to_be_read_in_bulk():
    attributes = listed(random_trees(60, modes=MODES[:4], depth=6))
    assert len(attributes["nodes_modes"]) > 1024
    model, feeds = ml_node("TreeEnsembleRegressor", rows(20), n_targets=1, **attributes)
    assert_same(load(model).run(feeds)["y0"], on_onnxruntime(model, feeds)[0], 0)


TREE = Branch("LEQ", 0, 0.0, False, Branch("EQ", 3, 1.0, False, [(0, 1.0)], [(0, 2.0)]), [(0, 3.0)])
LISTED = listed([TREE]) | {
    "n_targets": 1,
    "nodes_nodeids": [0, 7, 14, 21, 28],
    "target_nodeids": [14, 21, 28],
}
LISTED |= {"nodes_truenodeids": [7, 14, 0, 0, 0], "nodes_falsenodeids": [28, 21, 0, 0, 0]}
LINKED = linked([TREE]) | {"n_targets": 1}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"nodes_truenodeids": [7, 0, 0, 0, 0]}, "has a cycle"),
        ({"nodes_falsenodeids": [28, 7, 0, 0, 0]}, "has a cycle"),
        ({"nodes_truenodeids": [7, 15, 0, 0, 0]}, "a branch names the node 15 of tree 1000"),
        ({"nodes_falsenodeids": [-(2**63), 21, 0, 0, 0]}, "a branch names the node -9"),
        ({"nodes_treeids": [1000, 1000, 1000, 1000, 5]}, "a branch names the node 28 of tree 1000"),
        ({"nodes_nodeids": [0, 7, 14, 14, 28]}, "two nodes with the id 14"),
        ({"nodes_featureids": [0, -1, 0, 0, 0]}, "the feature -1 is not from 0"),
        ({"nodes_featureids": [2**32, 0, 0, 0, 0]}, "the feature 4294967296 is not from 0"),
        ({"nodes_modes": ["BRANCH_MEMBER", *["LEAF"] * 4]}, "unknown mode 'BRANCH_MEMBER'"),
        ({"nodes_values": [0.0]}, "nodes_treeids has 5 entries, and nodes_values has 1"),
        ({"target_ids": [0, 1, 0]}, "the target 1 is not from 0 to 0"),
        ({"target_ids": [0, -1, 0]}, "the target -1 is not from 0 to 0"),
        ({"target_nodeids": [14, 21, 29]}, "a weight names the node 29"),
        ({"target_weights": [1.0]}, "target_weights has 1"),
        ({"base_values": [1.0, 2.0]}, "2 base values and 1 targets"),
        ({"n_targets": 0}, "0 targets"),
        ({"n_targets": 2**40}, "over tallow's limit"),
        ({"tree_roots": [2]}, "the root 2 is not from 0 to 1"),
        ({"tree_roots": [-1]}, "the root -1 is not from 0 to 1"),
        ({"tree_roots": [0], "nodes_trueleafs": [0, 0]}, "has a cycle"),
        ({"tree_roots": [0], "nodes_truenodeids": [2, 0]}, "the node 2 is not from 0 to 1"),
        ({"tree_roots": [0], "nodes_falsenodeids": [3, 1]}, "the leaf 3 is not from 0 to 2"),
        ({"tree_roots": [0], "nodes_falsenodeids": [-1, 1]}, "the leaf -1 is not from 0 to 2"),
        ({"tree_roots": [0], "leaf_targetids": [0, 0, 1]}, "the target 1 is not from 0 to 0"),
        ({"tree_roots": [0], "nodes_modes": numpy_helper.from_array(np.uint8([0, 7]))}, "the mode 7"),
        (
            {"tree_roots": [0], "nodes_modes": numpy_helper.from_array(np.uint8([0, 6]))},
            "0 sets, for 1 nodes",
        ),
    ],
)
def test_a_malformed_ensemble_is_refused_at_load(change, message):
    op, opset, valid = (
        ("TreeEnsemble", 5, LINKED) if "tree_roots" in change else ("TreeEnsembleRegressor", 3, LISTED)
    )
    with pytest.raises(tallow.ModelError, match=rf"node 'the_node' \({op}\): .*{message}"):
        load(ml_node(op, rows(1), opset=opset, **valid | change)[0])


def test_a_cycle_of_tests_for_equality_is_refused():
    ring = {"nodes_featureids": [0, 0], "nodes_modes": numpy_helper.from_array(np.uint8([4, 4]))}
    ring |= {"nodes_trueleafs": [1, 1], "nodes_truenodeids": [0, 0]}
    ring |= {"nodes_falseleafs": [0, 0], "nodes_falsenodeids": [1, 0]}
    with pytest.raises(tallow.ModelError, match="has a cycle"):
        load(ml_node("TreeEnsemble", rows(1), opset=5, **LINKED | ring)[0])


@pytest.mark.parametrize(
    "limit, message", [("MAX_TREE_DEPTH", "too deep"), ("MAX_TREE_STEPS", "steps for one row")]
)
def test_limits(monkeypatch, limit, message):
    monkeypatch.setattr(tree_ops, limit, 1)
    with pytest.raises(tallow.ModelError, match=message):
        load(ml_node("TreeEnsembleRegressor", rows(1), **LISTED)[0])


def test_rows_with_too_few_features_never_reach_the_kernel():
    model = load(ml_node("TreeEnsembleRegressor", rows(1), **LISTED)[0])
    model.run({"x0": rows(2)})
    with pytest.raises(
        tallow.ShapeError, match=rf"'the_node'.* read {FEATURES} features, and it is given \[2, 3\]"
    ):
        model.run({"x0": rows(2)[:, :3]})
