"""The operators other than trees, one node at a time."""

import sys

import numpy as np
import pytest
from kernel_checks import Check, every_isa
from onnx.numpy_helper import from_array

import tallow
from frontends.onnx.ml.checks import ml_agree, ml_node, ml_run, strings
from frontends.onnx.ml.single_nodes import CASES, LINEAR, ODD, SVC2, SVC4, SVR, TEXT, TOKENS, X, numbers
from frontends.onnx.models import assert_same, ints, load, on_onnxruntime, on_reference, one_node, parsed, run
from tallow.ops.pairwise import Pairwise


@pytest.mark.parametrize("op, inputs, options", CASES, ids=[case[0] for case in CASES])
def test_as_onnxruntime(op, inputs, options):
    ml_agree(op, *inputs, **options)


@pytest.mark.parametrize(
    "pattern", ["\\w+", "\\d", "[^a-z.]+", "[\\w\\-']+", "\\?", "a|ab", "(a)(b)?", "\\s", "\\pL+", "b*"]
)
@pytest.mark.parametrize("shortest", [1, 2])
def test_patterns_mean_what_they_do_in_re2(pattern, shortest):
    pytest.importorskip("re2")
    text = strings("ab abb a_9 naïve? it's well-known\v٣ ١٢\n.", "", "ÀB bab")
    ml_agree("Tokenizer", text, **TOKENS | {"tokenexp": pattern, "mincharnum": shortest})
    if pattern != "b*":  # On a separator that can be empty, onnxruntime drops text.
        ml_agree("Tokenizer", text, **TOKENS | {"separators": [pattern], "mincharnum": shortest})


def test_only_other_patterns_than_the_usual_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    assert ml_run("Tokenizer", strings("a b"), tokenexp="[a-zA-Z0-9_]+", **TOKENS)[0].tolist() == [["a", "b"]]
    with pytest.raises(tallow.TallowError, match=r"(?s)'the_node'.*tallow\[text\]"):
        ml_run("Tokenizer", strings("a b"), tokenexp="(a+)+b", **TOKENS)


@pytest.mark.parametrize(
    "op, x, options, wanted",
    [
        ("LabelEncoder", ints(1), {"keys_int64s": [1, 1], "values_int64s": [5, 6], "opset": 4}, ints(6)),
        ("LinearRegressor", X[:1] * 0, {"coefficients": [1.0] * 3, "post_transform": "LOGISTIC"}, [[0.5]]),
        ("Binarizer", np.int32([0, 1]), {"threshold": 0.5}, np.int32([0, 1])),
        ("Scaler", ODD[1], {"scale": [2.0]}, [-6, -2, -4]),
        ("CastMap", {3: "1.5", 9: "2"}, {"map_form": "SPARSE", "max_map": 5}, [[0, 0, 0, 1.5, 0]]),
        ("DictVectorizer", {"b": np.int64(2**60 + 1)}, {"string_vocabulary": ["b"]}, ints(2**60 + 1)[None]),
        ("DictVectorizer", {4: np.float64(0.1)}, {"int64_vocabulary": [3, 4]}, np.array([[0, 0.1]])),
        ("DictVectorizer", {4: "x"}, {"int64_vocabulary": [3, 4]}, strings(["", "x"])),
    ],
)
def test_the_standard_where_onnxruntime_leaves_it_or_refuses(op, x, options, wanted):
    ml_agree(op, x, oracle=[np.float32(wanted) if isinstance(wanted, list) else wanted], **options)


@pytest.mark.parametrize(
    "op, x, options, message",
    [
        ("LinearRegressor", X, {"coefficients": numbers(4)}, r"takes 4 features, and is given \[7, 3\]"),
        (
            "LinearRegressor",
            X,
            {"coefficients": numbers(3), "targets": 2},
            "3 coefficients don't make 2 rows",
        ),
        (
            "LinearClassifier",
            X,
            LINEAR | {"classlabels_ints": [1, 2]},
            "3 rows of coefficients for 2 classes",
        ),
        ("LinearClassifier", X, LINEAR | {"classlabels_strings": [*"abc"]}, "either classlabels_strings or"),
        ("SVMClassifier", X, SVC4 | {"rho": [1.0]}, "rho has 1 entries, where it needs 6"),
        ("SVMClassifier", X, SVC2 | {"vectors_per_class": [7, -1]}, "can't have"),
        ("SVMRegressor", X[:, :2], SVR | {"kernel_type": "RBF"}, "takes 3 features"),
        ("Scaler", X, {"offset": numbers(2)}, "its offset is for 2 features"),
        ("Imputer", X, {"imputed_value_int64s": [1]}, "needs imputed_value_floats"),
        ("OneHotEncoder", TEXT, {"cats_strings": ["a", "b"], "zeros": 0}, "'é' is not one of its categories"),
        ("OneHotEncoder", ints(1, 3), {"cats_int64s": [1], "zeros": 0}, "3 is not one of its categories"),
        ("OneHotEncoder", strings("a", None), {"cats_strings": ["a"]}, "None is not a string"),
        ("LabelEncoder", X, {"keys_strings": ["a"], "values_int64s": [1]}, "its keys are strings"),
        ("LabelEncoder", X, {"keys_floats": [1.0], "values_int64s": [1, 2]}, "1 keys and 2 values"),
        ("ZipMap", X, {"classlabels_int64s": [1, 2]}, "it has 2 labels"),
        ("DictVectorizer", X, {"int64_vocabulary": [1]}, "it takes a map"),
        ("DictVectorizer", {"a": np.float32(1)}, {"int64_vocabulary": [1]}, "not of its vocabulary's type"),
        ("Scaler", {"a": np.float32(1)}, {"scale": [1.0]}, "is given a map"),
        ("CastMap", {-1: np.float32(1)}, {"map_form": "SPARSE"}, "the key -1 is negative"),
        ("Scaler", X, {"scale": [1.0], "opset": 6}, "ai.onnx.ml opset 6"),
    ],
)
def test_refusals_name_the_node_and_the_cause(op, x, options, message):
    with pytest.raises(tallow.TallowError, match=message) as raised:
        ml_run(op, x, **options)
    assert "'the_node'" in str(raised.value)


def test_labels_as_tensors():
    options = {"keys_tensor": from_array(np.float64([0.1, 2])), "values_tensor": from_array(np.int16([3, 4]))}
    options["default_tensor"] = from_array(np.int16([9]))
    ml_agree("LabelEncoder", np.float64([2, 0.1, 1]), opset=4, oracle=[np.int16([4, 3, 9])], **options)


def test_a_row_of_nan_leaves_the_other_probabilities_alone():
    options = SVC4 | {"kernel_type": "RBF", "prob_a": numbers(6, 4), "prob_b": numbers(6, 5)}
    model, feeds = ml_node("SVMClassifier", ODD, **options)
    got = load(model).run(feeds)["y1"]
    assert np.isnan(got[0]).all()
    np.testing.assert_allclose(got[1:], on_onnxruntime(model, feeds)[1][1:], atol=1e-5)


@every_isa
@pytest.mark.parametrize("measure", ["squared distance", "product"])
def test_pairwise_kernel_on_every_remainder(monkeypatch, isa, measure):
    monkeypatch.setenv("TALLOW_ISA", isa)
    check = Check(lambda g, a, b: g.apply(Pairwise(measure), a, b), ("m", "k"), ("k", "n"))
    for size in (*range(10), 17, 64, 67, 131):
        check.at(m=size, k=3, n=9).at(m=9, k=size, n=5).at(m=11, k=2, n=size)
    assert check.algorithms == {f"pairwise {measure}"}


@pytest.mark.parametrize("pattern, message", [("(?u)\\w+", "RE2 can't read"), ("a(?P<n>b)", "a named group")])
def test_a_pattern_that_cannot_be_used_is_refused(pattern, message):
    pytest.importorskip("re2")
    with pytest.raises(tallow.ModelError, match=f"'the_node'.*{message}"):
        ml_run("Tokenizer", strings("ab"), tokenexp=pattern, **TOKENS)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather <axis = 1> (x, places)",
        "y = Gather(x, last)",
        "y = Transpose(x)",
        "y = Reshape(x, flat)",
        "y = Slice(x, flat, start, axis, flat)",
        "y = Tile(x, twice)",
        "y = Concat <axis = 0> (x, x)",
        "row = Gather(x, last)  y = Gather(row, last)",
    ],
)
def test_strings_move_anew_on_every_call(nodes):
    constants = {"places": ints(2, 0, -1), "last": np.int64(-1), "flat": ints(-1), "twice": ints(2, 1)}
    model = parsed(f"(string[n, 3] x) => (y) {{ {nodes} }}", start=ints(-9), axis=ints(1), **constants)
    loaded = load(model)
    for call, rows in enumerate([1, 2, 2, 100, 1, 100]):
        x = np.array([f"{call}-{at}" for at in range(3 * rows)], object).reshape(3, rows).T
        assert_same(loaded.run({"x": x})["y"], np.asarray(on_reference(model, {"x": x})[0], object))


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize(
    "x", [strings("2", "?", "0"), strings(["1"], ["1"]), strings(), np.array("1", object)]
)
def test_strings_of_any_shape_are_looked_up(count, x):
    keys = [str(at) for at in range(count)]
    hot = np.asarray(x[..., None] == np.array(keys, object), np.float32)
    ml_agree("OneHotEncoder", x, cats_strings=keys, oracle=[hot])
    values = np.arange(1, count + 1, dtype=np.float32)
    options = {"keys_strings": keys, "values_floats": values.tolist(), "default_float": 0.0}
    ml_agree("LabelEncoder", x, oracle=[np.asarray(hot @ values)], **options)


def test_words_are_counted_in_rows_of_any_length():
    options = {"ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2], "pool_strings": [*"abab"], "mode": "TF"}
    options |= {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    model, _ = one_node("TfIdfVectorizer", [strings(["a"])], **options)
    loaded = load(model)
    for x in strings(["a"]), strings([*"aba"], [*"bab"]), strings([*"abxab"]):
        assert_same(list(loaded.run({"x0": x}).values()), on_onnxruntime(model, {"x0": x}))
    with pytest.raises(tallow.InputError, match=r"'the_node'.*1 or 2 axes"):
        run("TfIdfVectorizer", strings([["a"]]), **options)
