import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from small_models import declared, image, model_of

import tallow
from tallow.driver import kernel_cache
from tallow.runtime import plan_cache, plan_pickling
from tallow.support import fingerprints
from tallow.targets.cpu.isa import chosen_isa


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TALLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TALLOW_PLAN_CACHE", "1")
    monkeypatch.setattr(plan_cache, "MIN_NODES", 1)


def network(scale=2.0):
    """Its scale is folded into the weights, its sizes are a table, and `shift` can be overridden."""
    weights = {
        "w": np.random.default_rng(0).standard_normal((200, 3, 3, 3), np.float32),
        "scale": np.full((200, 1, 1), scale, np.float32),
        "shift": np.ones(1, np.float32),
    }
    nodes = [
        ("Conv", "x w", "a", {}),
        ("Mul", "a scale", "b", {}),
        ("Add", "b shift", "y", {}),
        ("Shape", "b", "sizes", {}),
    ]
    inputs = [declared("x", ["n", 3, "h", "w"]), declared("shift", [1])]
    return model_of(nodes, inputs, [declared("y", [None] * 4), declared("sizes", [4], "int64")], **weights)


def first_call(source, **options):
    """The model, its result, and whether its plan came from the cache."""
    before, model = tallow.stats(), tallow.load(source, **{"threads": 1} | options)
    y, after = model.run({"x": image()})["y"], tallow.stats()
    assert after.plans + after.plans_loaded == before.plans + before.plans_loaded + 1
    return model, y, after.plans == before.plans


def test_a_saved_plan_does_all_that_a_fresh_one_does():
    (fresh, _, was_saved), (saved, _, is_saved) = (first_call(network()) for _ in range(2))
    assert (was_saved, is_saved) == (False, True) and saved.inputs == fresh.inputs
    assert kernel_cache.entries(kernel_cache.PLAN)[0].size < 200 * 27 * 4  # No weights.
    calls = [
        ({"x": image(2, 31, 9)}, None),
        ({"x": image()}, ["sizes"]),
        ({"x": image(), "shift": [5]}, None),
    ]
    for model in (saved, pickle.loads(pickle.dumps(saved))):
        for feeds, outputs in calls:
            np.testing.assert_equal(model.run(feeds, outputs), fresh.run(feeds, outputs))
    with pytest.raises(tallow.ShapeError, match="Conv_a"):
        saved.run({"x": image(1, 2, 2)})


def test_another_process_uses_the_plan(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    np.savez(tmp_path / "case.npz", x=image(), y=first_call(tmp_path / "model.onnx")[1])
    code = """
import numpy, tallow
case = numpy.load("case.npz")
assert (tallow.load("model.onnx", threads=1).run({"x": case["x"]})["y"] == case["y"]).all()
assert (tallow.stats().plans, tallow.stats().plans_loaded) == (0, 1)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=600)


@pytest.mark.parametrize("external", [False, True])
def test_a_changed_file_never_meets_the_old_plan(tmp_path, external):
    results = []
    for scale in (2.0, 0.0):
        (tmp_path / "weights").unlink(missing_ok=True)
        path = tmp_path / "model.onnx"
        onnx.save(network(scale), path, save_as_external_data=external, location="weights", size_threshold=0)
        os.utime(path, (1, 1))
        results.append(first_call(path))
    assert not results[1][2] and (results[1][1] == 1).all() and (results[0][1] != 1).any()


def test_other_options_or_code_or_cpu_need_their_own_plan(monkeypatch):
    first_call(network())
    assert not first_call(network(), threads=2)[2] and not first_call(network(), winograd=False)[2]
    with monkeypatch.context() as changed:
        changed.setattr(fingerprints, "package_digest", lambda: "other code")
        assert not first_call(network())[2]
    with monkeypatch.context() as changed:
        changed.setenv("TALLOW_PLAN_CACHE", "0")
        assert not first_call(network())[2]
    assert first_call(network())[2]
    if chosen_isa().name != "generic":
        monkeypatch.setenv("TALLOW_ISA", "generic")
        assert not first_call(network())[2]


def test_a_damaged_plan_is_made_again():
    _, y, _ = first_call(network())
    (entry,) = kernel_cache.entries(kernel_cache.PLAN)
    entry.path.write_bytes(entry.path.read_bytes()[:-20])
    for is_saved in (False, True):
        _, again, was_saved = first_call(network())
        assert was_saved == is_saved
        assert_array_equal(again, y)
    kernel_cache.clear()
    assert not entry.path.exists()


def test_a_plan_that_cannot_be_saved_still_runs(monkeypatch):
    monkeypatch.setattr(plan_pickling, "MAX_ARRAY_BYTES", 0)
    assert [first_call(network())[2] for _ in range(2)] == [False, False]
