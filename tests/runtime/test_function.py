"""The one `Function` under models, lazy tensors and compiled functions."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from small_models import declared, model_of

import tallow
from tallow.driver.device import MAX_BINDINGS
from tallow.runtime.function import Function
from tallow.support.lru import Fifo


def negation():
    return model_of([("Neg", "x", "y", {})], [declared("x", ["n"])], [declared("y", ["n"])])


def through_model():
    model = tallow.load(negation())
    return lambda x: model.run({"x": x})["y"]


def through_queue():
    model = tallow.load(negation())
    return lambda x: model.submit({"x": x}).result()["y"]


def through_tensors():
    tallow.device("cpu").functions.clear()
    return lambda x: (-tallow.tensor(x)).numpy()


def through_compile():
    tallow.device("cpu").functions.clear()
    compiled = tallow.compile(lambda x: -x)
    return lambda x: compiled(x).numpy()


@pytest.mark.parametrize("front", [through_model, through_queue, through_tensors, through_compile])
def test_each_front_searches_once_for_each_size(front, monkeypatch):
    searches, prepare = [], Function.prepare
    monkeypatch.setattr(Function, "prepare", lambda *given: searches.append(given[0]) or prepare(*given))
    negate, before = front(), tallow.stats()
    for size in (5, 7, 5, 7, 5):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(negate(x), -x)
    assert len(searches) == 2 and searches[0] is searches[1]
    assert (tallow.stats().plans - before.plans, tallow.stats().bindings - before.bindings) == (1, 2)


def test_a_full_cache_of_calls_forgets_only_its_oldest():
    calls = Fifo(MAX_BINDINGS)
    for size in range(MAX_BINDINGS + 1):
        calls.put(size, size)
    assert list(calls) == list(range(1, MAX_BINDINGS + 1))


def test_a_pickle_that_names_the_first_release_s_modules_opens():
    stored = pickle.dumps(tallow.load(negation()), 0)
    old = stored.replace(tallow.load.__module__.encode() + b"\n", b"tallow.loading\n")
    assert old != stored
    program = (
        "import pickle, sys; model = pickle.load(sys.stdin.buffer); "
        "assert type(model) is pickle.loads(b'ctallow.runtime.model\\nModel\\n.'); "
        "print(model.run({'x': [2]})['y'])"
    )
    done = subprocess.run([sys.executable, "-c", program], input=old, capture_output=True)
    assert done.stdout.strip() == b"[-2.]", done.stderr
