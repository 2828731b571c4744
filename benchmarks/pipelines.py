"""Times scikit-learn pipelines that need host steps beside onnxruntime, on 1 and 1,000 rows."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
from operators import best_time
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC

import tallow

ROWS = 1000


def pipelines() -> Iterator[tuple[str, bytes, np.ndarray]]:
    """Each has three classes, and is exported with the defaults, so that it returns a dict a row."""
    random = np.random.default_rng(0)
    numbers = random.standard_normal((ROWS, 20), np.float32)
    labels = np.digitize(numbers[:, 0] + numbers[:, 1], [-0.5, 0.5])
    words = np.array([f"word{n}" for n in range(3000)], object)
    texts = np.array([" ".join(words[random.zipf(1.3, 30) % len(words)]) for _ in range(ROWS)], object)
    categories = words[random.integers(0, 12, (ROWS, 5))]
    for name, steps, x in [
        ("TF-IDF, logistic regression", [TfidfVectorizer(), LogisticRegression()], texts),
        ("One-hot strings, logistic regression", [OneHotEncoder(), LogisticRegression()], categories),
        ("SVM with probabilities", [SVC(probability=True, random_state=0)], numbers),
        ("Logistic regression", [LogisticRegression()], numbers),
    ]:
        fitted = make_pipeline(*steps).fit(x, labels)
        if x.dtype.hasobject:
            x = x.reshape(ROWS, -1)
            options = {TfidfVectorizer: {"locale": "C"}}
            model = to_onnx(
                fitted, initial_types=[("X", StringTensorType([None, x.shape[1]]))], options=options
            )
        else:
            model = to_onnx(fitted, x[:1])
        yield name, model.SerializeToString(), x


def _scores(results: Any) -> list[list[float]]:
    return [list(row.values()) for row in list(results)[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each runtime and case")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    print("| Pipeline | Rows | tallow, ms | onnxruntime, ms | Speedup |\n|---|--:|--:|--:|--:|")
    for name, data, x in pipelines():
        for feeds in {"X": x[:1]}, {"X": x}:
            model = tallow.load(data, "cpu", threads=arguments.threads)
            ours = best_time(lambda model=model, feeds=feeds: model.run(feeds), arguments.seconds)
            session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
            theirs = best_time(
                lambda session=session, feeds=feeds: session.run(None, feeds), arguments.seconds
            )
            np.testing.assert_allclose(
                _scores(model.run(feeds).values()), _scores(session.run(None, feeds)), atol=1e-4
            )
            del session  # Its threads spin between calls.
            times = f"{ours * 1e3:.3g} | {theirs * 1e3:.3g}"
            print(f"| {name} | {len(feeds['X']):,} | {times} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
