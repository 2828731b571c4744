"""Nodes other than trees that onnxruntime runs, as (op, inputs, options of `ml_node`)."""

import numpy as np

from frontends.onnx.ml.checks import strings
from frontends.onnx.models import floats, ints
from tallow.frontends.onnx.registry import MICROSOFT

X = floats(7, 3)
ODD = np.float32([[-3, 1, np.nan], [-3, -1, -2], [0, 0, 0], [2, 1, 5]])
TEXT = strings(["a", "b"], ["é", "zz"])


def numbers(count, seed=1):
    return floats(count, seed=seed).tolist()


SVC = {"support_vectors": numbers(18), "kernel_params": [0.5, 1.0, 3.0], "outputs": 2}
SVC2 = SVC | {
    "vectors_per_class": [2, 4],
    "coefficients": numbers(6),
    "rho": [0.1],
    "classlabels_ints": [4, 2],
}
SVC4 = SVC | {"vectors_per_class": [2, 1, 1, 2], "coefficients": numbers(18, 2), "rho": numbers(6, 3)}
SVC4 |= {"classlabels_strings": [*"dcba"]}
LINEAR = {"coefficients": numbers(9), "intercepts": numbers(3), "outputs": 2, "classlabels_ints": [3, 1, 2]}
BINARY = {"coefficients": numbers(3), "intercepts": [0.5], "outputs": 2, "classlabels_strings": ["no", "yes"]}
SVR = {"support_vectors": numbers(12), "coefficients": numbers(4), "rho": [0.3], "n_supports": 4}
SVR |= {"kernel_params": [0.5, 1.0, 3.0]}
TOKENS = {"domain": MICROSOFT, "mark": 0, "mincharnum": 1, "pad_value": "#"}

CASES = [
    ("ArrayFeatureExtractor", [floats(2, 3, 4), ints(3, 0, 3)], {}),
    ("ArrayFeatureExtractor", [ints(5, 6, 7), ints(2, 0, 1, 1).reshape(2, 2)], {}),
    ("ArrayFeatureExtractor", [TEXT, ints(1)], {}),
    ("ArrayFeatureExtractor", [strings("a", "b"), ints(1, 1, 0)], {}),
    ("Binarizer", [X], {"threshold": 0.25}),
    ("CastMap", [{3: np.float32(1.5), 1: np.float32(-2.5)}], {"cast_to": "TO_INT64"}),
    ("CastMap", [{1: np.float32(0.25)}], {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 3}),
    (
        "CategoryMapper",
        [TEXT],
        {"cats_strings": ["é", "a", "a"], "cats_int64s": [5, 6, 7], "default_int64": 9},
    ),
    ("CategoryMapper", [ints(6, 4)], {"cats_strings": ["x", "y"], "cats_int64s": [5, 6]}),
    ("DictVectorizer", [{"b": np.float32(2), "z": np.float32(1)}], {"string_vocabulary": [*"abcb"]}),
    ("FeatureVectorizer", [X, floats(7, 2, 2)], {"inputdimensions": [5, 3]}),
    ("FeatureVectorizer", [ints(1, 2, 3)], {"inputdimensions": [3]}),
    ("Imputer", [ODD], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
    ("Imputer", [ODD], {"imputed_value_floats": [7.0]}),
    ("Imputer", [ints(1, -1, 3)[None]], {"imputed_value_int64s": [4, 5, 6], "replaced_value_int64": -1}),
    ("LabelEncoder", [TEXT], {"opset": 1, "classes_strings": ["b", "a"]}),
    ("LabelEncoder", [ints(1, -1, 2)], {"opset": 1, "classes_strings": ["b", "a"], "default_string": "?"}),
    (
        "LabelEncoder",
        [ints(1, 9, 0)],
        {"opset": 2, "keys_int64s": [1, 1, 0], "values_floats": [1.0, 2.0, 3.0]},
    ),
    ("LabelEncoder", [ODD], {"opset": 2, "keys_floats": [np.nan, 1.0], "values_strings": ["a", "b"]}),
    ("LabelEncoder", [TEXT], {"opset": 2, "keys_strings": ["é"], "values_strings": ["e"]}),
    ("LabelEncoder", [ODD], {"opset": 4, "keys_floats": [np.nan, -0.0, 5.0], "values_int64s": [1, 2, 3]}),
    ("LabelEncoder", [ints(2**53 + 1, 2**53)], {"opset": 4, "keys_int64s": [2**53], "values_strings": ["a"]}),
    *[
        ("LinearClassifier", [X], LINEAR | {"post_transform": each})
        for each in ("NONE", "SOFTMAX", "LOGISTIC")
    ],
    ("LinearClassifier", [ints(1, 2, 3)[None]], LINEAR),
    *[("LinearClassifier", [X], BINARY | {"post_transform": each}) for each in ("NONE", "LOGISTIC")],
    ("LinearRegressor", [X], {"coefficients": numbers(6), "targets": 2}),
    (
        "LinearRegressor",
        [np.float32([[0.01], [0.3], [0.9]])],
        {"coefficients": [1.0], "post_transform": "PROBIT"},
    ),
    *[("Normalizer", [x], {"norm": norm}) for norm in ("MAX", "L1", "L2") for x in (ODD, ints(3, -4))],
    ("OneHotEncoder", [TEXT], {"cats_strings": ["b", "é", "c"]}),
    ("OneHotEncoder", [ODD + 0.5], {"cats_int64s": [0, -2, 5]}),
    ("OneHotEncoder", [ints(2, 1, 7)], {"cats_int64s": [1, 2, 2]}),
    ("OneHotEncoder", [ints(2, 1)], {"cats_int64s": [1, 2], "zeros": 0}),
    ("Scaler", [X], {"offset": numbers(3), "scale": numbers(3, 2)}),
    ("Scaler", [1e9 + X.astype(np.float64)], {"offset": [1e9], "scale": [2.0]}),
    *[("SVMClassifier", [X], SVC4 | {"kernel_type": kind}) for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")],
    ("SVMClassifier", [X], SVC4 | {"kernel_type": "RBF", "prob_a": numbers(6, 4), "prob_b": numbers(6, 5)}),
    *[("SVMClassifier", [X], SVC2 | {"post_transform": each}) for each in ("NONE", "LOGISTIC")],
    ("SVMClassifier", [X], SVC | {"coefficients": numbers(9), "rho": [0.5], "classlabels_ints": [3, 1, 2]}),
    ("SVMRegressor", [X], SVR | {"kernel_type": "RBF"}),
    ("SVMRegressor", [X], SVR | {"one_class": 1}),
    ("SVMRegressor", [X], {"coefficients": numbers(3), "rho": [0.3], "kernel_params": [0.0] * 3}),
    ("ZipMap", [X], {"classlabels_int64s": [5, 3, 4]}),
    ("ZipMap", [X[0]], {"classlabels_strings": [*"bca"]}),
    ("ZipMap", [X[:0]], {"classlabels_strings": [*"bca"]}),
    ("CDist", [X, floats(5, 3)], {"domain": MICROSOFT, "metric": "euclidean"}),
    ("CDist", [X.astype(np.float64), floats(11, 3).astype(np.float64)], {"domain": MICROSOFT}),
    ("MurmurHash3", [strings("", "a", "éa", "four", "several words")], {"domain": MICROSOFT}),
    ("MurmurHash3", [ints(1, -(2**40))], {"domain": MICROSOFT, "seed": -3, "positive": 0}),
    ("Tokenizer", [TEXT], TOKENS | {"tokenexp": ".", "mark": 1}),
    ("Tokenizer", [strings("", "!")], TOKENS | {"tokenexp": "\\w+", "mark": 1}),
    ("Tokenizer", [strings("a;bé, cd;;e", "")], TOKENS | {"separators": [";", "[, ]+"], "mincharnum": 2}),
]
