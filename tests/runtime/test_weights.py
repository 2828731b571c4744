"""A weight is packed once and resident once, however many plans use it."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_models import declared, model_of

import tallow
from tallow.driver.weights import Fingerprint, WeightStore
from tallow.ops.builder import Deferred, constant
from tallow.ops.views import Transpose

WIDTH = 512


@pytest.fixture(autouse=True)
def unguarded(monkeypatch):
    monkeypatch.delenv("TALLOW_GUARD", raising=False)  # Guarded weights are each plan's own.


def two_layers(seed):
    """A pass scales `w` anew in every plan, and the importer transposes `v` anew in every graph."""
    w, v = np.random.default_rng(seed).standard_normal((2, WIDTH, WIDTH), np.float32)
    nodes = [
        ("MatMul", "x w", "a", {}),
        ("Mul", "a scale", "b", {}),
        ("Transpose", "v", "t", {}),
        ("Max", "b floor", "c", {}),  # Changes nothing, but keeps the layers from merging.
        ("MatMul", "c t", "y", {}),
        ("Add", "y other", "z", {}),
    ]
    inputs = [declared("x", ["n", WIDTH]), declared("other", ["m", WIDTH])]
    outputs = [declared(name, [None, WIDTH]) for name in "yz"]
    constants = {"scale": np.full(WIDTH, 2, np.float32), "floor": np.float32([-100])}
    return model_of(nodes, inputs, outputs, w=w, v=v, **constants), 2 * w @ v.T


def test_plans_of_one_model_pack_each_weight_once():
    proto, matrix = two_layers(1)
    model, x, before = tallow.load(proto), np.eye(3, WIDTH, dtype=np.float32), tallow.stats()
    for other, outputs in [(x, None), (x, ["y"]), (x[:1], None)]:
        assert_allclose(model.run({"x": x, "other": other}, outputs)["y"], matrix[:3], atol=1e-3)
    after = tallow.stats()
    assert (after.plans - before.plans, after.weights_packed - before.weights_packed) == (3, 2)


def test_models_share_equal_weights_and_no_others():
    x, before = np.eye(3, WIDTH, dtype=np.float32), tallow.stats().weights_packed
    models = [(tallow.load(proto), matrix) for proto, matrix in map(two_layers, (2, 2, 3))]
    for model, matrix in models:
        assert_allclose(model.run({"x": x, "other": x})["y"], matrix[:3], atol=1e-3)
    assert tallow.stats().weights_packed == before + 4


def test_fingerprints_tell_apart_all_that_differs():
    def key(array, order=(1, 0)):
        return Fingerprint(Deferred(Transpose(order), [constant(array)])).key

    a = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert key(a) == key(a.copy())
    others = [key(a), key(a, (0, 1)), key(a[::-1]), key(a.reshape(3, 2)), key(a.view(np.float32))]
    others += [Fingerprint(lambda: None).key for _ in range(2)]
    assert len(set(others)) == len(others)


def test_a_form_goes_with_the_first_of_its_arrays():
    store, lasting, passing = WeightStore(), np.zeros(1), np.zeros(1)
    store.keep("both", "sum", lasting, passing)
    assert (store.kept("sum", lasting, passing), store.kept("sum", passing, lasting)) == ("both", None)
    del passing
    assert not store._kept and not store._keys[id(lasting)]


def test_memory_counts_a_table_that_is_never_packed():
    table = np.arange(1 << 20, dtype=np.float32).reshape(-1, 64)
    nodes, inputs = [("Gather", "table i", "y", {})], [declared("i", [1], "int64")]
    for name in ("i", "i2", "i33", "i444"):  # One of these leaves the table aligned in the file.
        proto = model_of(nodes, inputs, [declared("y", [1, 64])], table=table)
        proto.producer_name = name
        with tallow.load(proto) as model:
            assert_array_equal(model.run({"i": np.array([7])})["y"], table[7:8])
            held = tallow.memory().active
        assert table.nbytes <= held - tallow.memory().active < 1.1 * table.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", ["path", "external", "bytes", "uncached"])
def test_a_weight_is_resident_once(tmp_path, how):
    weights = {f"w{i}": np.full((2048, 2048), i, np.float32) for i in range(3)}
    nodes = [("MatMul", f"{x} {w}", y, {}) for x, w, y in zip("xab", weights, "aby", strict=True)]
    proto = model_of(nodes, [declared("x", [2, 2048])], [declared("y", [2, 2048])], **weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=how == "external")
    code = f"""
import numpy, os, pathlib, tallow
def resident():
    tallow.clear_cache()
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
path = pathlib.Path("m.onnx")
model = tallow.load(path.read_bytes() if {how == "bytes"} else path)
model.run({{"x": numpy.ones((2, 2048), "float32")}})
counted, before = tallow.memory().active, resident()
model.close()
print(counted, before - resident())
"""
    env = os.environ | {"TALLOW_PLAN_CACHE": str(int(how != "uncached"))}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, timeout=600)
    for size in map(int, printed.split()):
        assert 0.9 < size / (48 << 20) < 1.25
