"""One published model, from its name on the hub to its meaning. TALLOW_REQUIRE_HUB forbids skipping it."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tallow
from tallow.frontends.onnx.hub import local_source

REPO = "hf:Xenova/all-MiniLM-L6-v2"
MODEL = f"{REPO}/onnx/model.onnx"
# Each pair says one thing in other words, and every word is a token.
SENTENCES = [
    "a small dog is sleeping on the sofa",
    "the puppy rests on a couch",
    "shares fell sharply after the bank raised interest rates again",
    "stock markets dropped",
    "he cooks dinner",
    "a man is preparing an evening meal in the kitchen",
]


@pytest.fixture
def vocabulary():
    try:
        _, path = map(local_source, [MODEL, f"{REPO}/vocab.txt"])
    except tallow.TallowError as error:
        (pytest.fail if os.environ.get("TALLOW_REQUIRE_HUB") else pytest.skip)(error.cause)
    return {token: index for index, token in enumerate(Path(path).read_text("utf-8").split("\n"))}


def tokenised(sentences, vocabulary):
    rows = [[vocabulary[word] for word in ["[CLS]", *text.split(), "[SEP]"]] for text in sentences]
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def test_minilm_matches_onnxruntime_and_pairs_paraphrases(vocabulary):
    model, oracle = tallow.load(MODEL), onnxruntime.InferenceSession(local_source(MODEL))
    for sentences in (SENTENCES[3:4], SENTENCES):
        feeds = tokenised(sentences, vocabulary)
        hidden, (expected,) = model.run(feeds)["last_hidden_state"], oracle.run(None, feeds)
        np.testing.assert_allclose(hidden, expected, rtol=0, atol=1e-5 * np.abs(expected).max(), strict=True)
    vectors = (hidden * feeds["attention_mask"][..., None]).sum(1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert (vectors @ vectors.T - np.eye(len(vectors))).argmax(1).tolist() == [1, 0, 3, 2, 5, 4]
    assert not [step for step in model.explain(feeds).steps if step.on_host]
