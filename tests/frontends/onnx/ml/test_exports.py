"""What scikit-learn, XGBoost and LightGBM export gives onnxruntime's answers, for many rows and for one."""

import numpy as np
import pytest

from frontends.onnx.ml.checks import assert_same_outputs, strings
from frontends.onnx.models import load, on_onnxruntime

pytest.importorskip("skl2onnx")
pytestmark = pytest.mark.filterwarnings("ignore")

from skl2onnx import to_onnx  # noqa: E402
from skl2onnx.common import data_types  # noqa: E402
from sklearn import (  # noqa: E402
    compose,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline  # noqa: E402

RNG = np.random.default_rng(0)
X = (RNG.standard_normal((300, 5)) * [1, 2, 3, 1, 1]).astype(np.float32)
X[:, 4] = RNG.integers(0, 9, len(X))
HOLES = np.where(RNG.random(X.shape) < 0.15, np.float32("nan"), X)
AMOUNT = X[:, 0] * X[:, 1] + X[:, 2] + 3 * np.isin(X[:, 4], (1, 4, 7)) + RNG.standard_normal(len(X))
THREE, TWO = np.digitize(AMOUNT, [-1, 2]), np.digitize(AMOUNT, [1])
NAMED, SPACED = np.array(["low", "mid", "high"])[THREE], 5 * TWO + 2
TRAIN = slice(200)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """OpenMP's threads would spin on, beside later tests."""
    with pytest.importorskip("threadpoolctl").threadpool_limits(1):
        yield


def agree(model, feeds, tolerance=1e-5):
    loaded = load(model)
    for rows in (slice(None), slice(1), slice(-1, None)):
        some = {name: x[rows] for name, x in feeds.items()}
        assert_same_outputs(loaded.run(some).values(), on_onnxruntime(model, some), tolerance)


def trees(kind, count=9, **options):
    return kind(n_estimators=count, random_state=0, **options)


SCALED = preprocessing.StandardScaler
ESTIMATORS = {
    "ridge": (linear_model.Ridge(), X, np.stack([AMOUNT, -AMOUNT], 1)),
    "logistic": (make_pipeline(SCALED(), linear_model.LogisticRegression()), X, NAMED),
    "logistic-binary": (
        make_pipeline(impute.SimpleImputer(), linear_model.LogisticRegression()),
        HOLES,
        SPACED,
    ),
    "selected": (make_pipeline(feature_selection.SelectKBest(k=3), linear_model.Lasso()), X, AMOUNT),
    "linear-svc": (svm.LinearSVC(), X, SPACED),
    "svc": (svm.SVC(), X, NAMED),
    "svc-binary": (svm.SVC(kernel="poly", degree=2, coef0=1), X, SPACED),
    "svc-probabilities": (svm.SVC(probability=True, random_state=0), X, THREE),
    "svc-binary-probabilities": (svm.NuSVC(kernel="sigmoid", probability=True, random_state=0), X, TWO),
    "svr-far-from-zero": (svm.SVR(gamma=0.1), X + 1000, AMOUNT),
    "one-class-svm": (svm.OneClassSVM(), X / 3, None),
    "tree": (tree.DecisionTreeClassifier(random_state=0), HOLES, NAMED),
    "forest": (trees(ensemble.RandomForestClassifier), HOLES, THREE),
    "forest-binary": (trees(ensemble.RandomForestClassifier, max_depth=4), X, SPACED),
    "forest-two-targets": (trees(ensemble.ExtraTreesRegressor), X, np.stack([AMOUNT, THREE], 1)),
    "boosting": (trees(ensemble.GradientBoostingClassifier), X, NAMED),
    "boosting-binary": (trees(ensemble.GradientBoostingClassifier), X, SPACED),
    "histogram-boosting": (ensemble.HistGradientBoostingRegressor(max_iter=9), HOLES, AMOUNT),
    "isolation-forest": (trees(ensemble.IsolationForest, 2), X, None),
    "bins": (make_pipeline(preprocessing.KBinsDiscretizer(3, encode="onehot-dense")), X, None),
    "missing-categories": (preprocessing.OrdinalEncoder(encoded_missing_value=-1), HOLES[:, 4:], None),
    "binarizer": (make_pipeline(preprocessing.Normalizer(), preprocessing.Binarizer(threshold=0.1)), X, None),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_scikit_learn(name):
    estimator, x, y = ESTIMATORS[name]
    estimator.fit(x[TRAIN], None if y is None else y[TRAIN])
    agree(to_onnx(estimator, x[:1], target_opset={"": 18, "ai.onnx.ml": 3}), {"X": x[200:]}, 2e-5)


def test_decision_paths():
    estimator = tree.DecisionTreeClassifier(max_depth=3, random_state=0).fit(X, THREE)
    agree(to_onnx(estimator, X[:1], options={"decision_path": True, "zipmap": False}), {"X": X})


def test_neighbours_with_cdist():
    estimator = neighbors.KNeighborsClassifier().fit(X[TRAIN], THREE[TRAIN])
    agree(to_onnx(estimator, X[:1], options={"optim": "cdist"}), {"X": X[200:]})


def test_tied_votes_go_to_the_first_class_as_in_scikit_learn():
    """In float32 ten twentieths add up to more than a half."""
    forest = trees(ensemble.RandomForestClassifier, 20).fit(X[TRAIN], TWO[TRAIN])
    x = np.random.default_rng(1).standard_normal((2000, 5), np.float32)
    assert (forest.predict_proba(x)[:, 1] == 0.5).any()
    labels = load(to_onnx(forest, x[:1])).run({"X": x})["output_label"]
    np.testing.assert_array_equal(labels, forest.predict(x))


def test_a_table_of_numbers_and_categories():
    towns, rooms = strings(*"abcdefghé")[X[:, 4].astype(int)], 1 + TWO + THREE
    feeds = {"age": HOLES[:, 0], "town": towns, "rooms": rooms, "size": NAMED.astype(object)}
    feeds = {name: column[:, None] for name, column in feeds.items()}
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(strategy="median"), SCALED()), [0]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [1]),
        (preprocessing.OneHotEncoder(), [2]),
        (preprocessing.OrdinalEncoder(), [3]),
    )
    pipeline = make_pipeline(columns, trees(ensemble.RandomForestClassifier))
    pipeline.fit(np.hstack(list(feeds.values()))[TRAIN], NAMED[TRAIN])
    kinds = {"age": "Float", "town": "String", "rooms": "Int64", "size": "String"}
    declared = [(name, getattr(data_types, f"{kind}TensorType")([None, 1])) for name, kind in kinds.items()]
    feeds["town"][0] = "unheard of"
    agree(to_onnx(pipeline, initial_types=declared), feeds)


WORDS = np.array(
    ["The", "cat", "sat;", "a", "DOG", "ran,", "it's", "42", "well-known", "café", "naïve_x", "to?", "Go!"]
)
TEXTS = strings(*(" ".join(RNG.choice(WORDS, RNG.integers(1, 12))) for _ in range(60)))
TEXT = feature_extraction.text


@pytest.mark.parametrize(
    "vectoriser, options",
    [
        (TEXT.TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), {}),
        (
            TEXT.CountVectorizer(binary=True, lowercase=False),
            {"separators": [" ", "[.]", "\\?", ",", ";", "!"]},
        ),
        (TEXT.CountVectorizer(token_pattern=r"\b[a-z]{2,}\b|\pL+'s"), {}),
        (TEXT.CountVectorizer(analyzer="char"), {"keep_empty_string": True}),
    ],
)
def test_text(vectoriser, options):
    if "\\p" in vectoriser.token_pattern:
        pytest.importorskip("re2")
        options, vectoriser.token_pattern = {"tokenexp": vectoriser.token_pattern}, r"\b[a-z]{2,}\b|\w+'s"
    pipeline = make_pipeline(vectoriser, naive_bayes.MultinomialNB()).fit(TEXTS, NAMED[: len(TEXTS)])
    declared = [("text", data_types.StringTensorType([None]))]
    model = to_onnx(pipeline, initial_types=declared, options={id(vectoriser): {"locale": "C", **options}})
    agree(model, {"text": np.append(TEXTS, ["", "none of these words"])})


def test_hashed_features():
    hasher = feature_extraction.FeatureHasher(16, input_type="string", dtype=np.float32).fit()
    model = to_onnx(hasher, initial_types=[("X", data_types.StringTensorType([None, 1]))])
    agree(model, {"X": WORDS.astype(object)[:, None]})


def test_features_by_name():
    rows = [{f"f{i}": float(x) for i, x in enumerate(row) if x > 0} for row in X[:50]]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge()).fit(rows, AMOUNT[:50])
    kind = data_types.DictionaryType(data_types.StringTensorType([1]), data_types.FloatTensorType([]))
    model = to_onnx(pipeline, initial_types=[("row", kind)])
    loaded = load(model)
    for row in [*rows[:5], {"unheard of": 1.0}]:
        assert_same_outputs(loaded.run({"row": row}).values(), on_onnxruntime(model, {"row": row}))


def boosted(converter, booster):
    tools = pytest.importorskip("onnxmltools")
    declared = [("X", tools.convert.common.data_types.FloatTensorType([None, X.shape[1]]))]
    return getattr(tools, converter)(booster, initial_types=declared)


@pytest.mark.parametrize("kind, y", [("Regressor", AMOUNT), ("Classifier", TWO), ("Classifier", THREE)])
def test_xgboost(kind, y):
    booster = trees(getattr(pytest.importorskip("xgboost"), f"XGB{kind}"), n_jobs=1).fit(
        HOLES[TRAIN], y[TRAIN]
    )
    agree(boosted("convert_xgboost", booster), {"X": HOLES})


@pytest.mark.parametrize("kind, y", [("Regressor", AMOUNT), ("Classifier", SPACED), ("Classifier", NAMED)])
def test_lightgbm_with_a_categorical_feature(kind, y):
    options = {"n_jobs": 1, "verbose": -1, "min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1}
    booster = trees(getattr(pytest.importorskip("lightgbm"), f"LGBM{kind}"), **options)
    model = boosted("convert_lightgbm", booster.fit(HOLES[TRAIN], y[TRAIN], categorical_feature=[4]))
    assert b"BRANCH_EQ" in model.SerializeToString()
    agree(model, {"X": HOLES})
