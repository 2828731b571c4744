import gc
import pickle
import weakref

import numpy as np
import onnx
import pytest
from frontends.onnx.models import parsed
from numpy.testing import assert_allclose, assert_array_equal
from small_models import (
    classifier,
    classifier_proto,
    classify,
    declared,
    endless_loop,
    image,
    lookup,
    model_of,
    positives,
    reshaper,
    sum_and_product,
)

import tallow
from tallow.driver import pool

A = np.arange(12, dtype=np.float32).reshape(4, 3)
FEEDS = {"a": A, "b": A + 1}


@pytest.fixture
def pair():
    return tallow.load(sum_and_product(), threads=1)


def test_inputs_and_outputs_are_described(pair):
    assert [(info.name, info.dtype, info.shape) for info in pair.inputs] == [
        (n, "f4", ("n", 3)) for n in "ab"
    ]
    assert [info.name for info in pair.outputs] == list(pair.run(FEEDS)) == ["sum", "product"]


def test_no_size_compiles_or_plans_after_the_first_run():
    model = tallow.load(classifier(), threads=2)
    model.run({"x": image()})
    before = tallow.stats()
    for n, h, w in [(1, 5, 5), (2, 5, 61), (7, 13, 6), (1, 97, 90), *((1, 5 + i, 31 - i) for i in range(26))]:
        x = image(n, h, w)
        assert_allclose(model.run({"x": x})["y"], classify(x), atol=1e-5)
    after = tallow.stats()
    assert after.bindings == before.bindings + 30
    for name in ("kernels_compiled", "kernels_loaded", "plans"):
        assert getattr(after, name) == getattr(before, name)


@pytest.mark.parametrize("weights", [True, False])
def test_after_warm_no_size_packs_weights(weights):
    w = np.random.default_rng(int(weights)).standard_normal((144, 144, 3, 3), np.float32)
    text = "(float[1, 144, h, w] x) => (y) { y = Conv <pads = [1, 1, 1, 1]> (x, kernel) }"
    model = tallow.load(parsed(text, kernel=w), "cpu", threads=1)
    model.warm(weights=weights)
    before, algorithms = tallow.stats().weights_packed, set()
    for side in (1, 6, 40):
        report = model.explain({"x": np.ones((1, 144, side, side), np.float32)})
        algorithms |= {step.algorithm for step in report.steps if step.flops}
    assert len(algorithms) > 1 and (tallow.stats().weights_packed == before) == weights


def test_chosen_outputs_come_in_the_callers_order(pair):
    expected = {"sum": A + A + 1, "product": A * (A + 1)}
    for names in [["product"], ["product", "sum"], ("sum", "sum"), [], ["sum"]] * 2:
        for results in (pair.run(FEEDS, names), pair.submit(FEEDS, names).result()):
            assert list(results) == list(dict.fromkeys(names))
            assert all((results[name] == expected[name]).all() for name in names)
    with pytest.raises(tallow.InputError, match=r"(?s)no output called 'produce'.*use 'product'"):
        pair.run(FEEDS, ["produce"])
    with pytest.raises(tallow.InputError, match="list of output names"):
        pair.run(FEEDS, "sum")


@pytest.mark.parametrize("order", [None, ["product", "sum"]])
def test_out_is_filled_whatever_its_layout_even_if_it_is_an_input(pair, order):
    for turn in range(3):
        a, strided = A + turn, np.zeros((4, 6), np.float32)
        out = {"sum": a, "product": strided[:, ::2]}
        results = pair.run({"a": a, "b": A}, order, out=out)
        assert all(results[name] is out[name] for name in out)
        assert_array_equal(a, 2 * A + turn)
        assert_array_equal(strided[:, ::2], (A + turn) * A)
        assert not strided[:, 1::2].any()
        dense = np.empty_like(A)
        assert_array_equal(pair.run(FEEDS, order, out={"product": dense})["sum"], 2 * A + 1)
        assert_array_equal(dense, A * (A + 1))


def test_a_bad_out_is_refused_before_anything_is_written(pair):
    good = np.zeros_like(A)
    cases = [
        ([good], "out is a list"),
        ({"sum": good, "total": A.copy()}, "does not return"),
        ({"sum": good, "product": np.zeros((5, 3), np.float32)}, r"float32\[5, 3\].*float32\[4, 3\]"),
        ({"sum": good, "product": np.zeros((4, 3))}, "float64"),
        ({"sum": good, "product": np.broadcast_to(A, A.shape)}, "not a writable"),
        ({"sum": good, "product": A.tolist()}, "not a writable"),
        ({"sum": good, "product": tallow.tensor(A)}, "(?s)not a writable.*on_device"),
        ({"sum": good, "product": good[::-1]}, "overlap"),
        ({"sum": good, "product": np.ndarray((4, 3), np.float32, A.copy(), 0, (0, 4))}, "share memory"),
        ({"sum": good, "product": np.ndarray((4, 3), np.float32, A.copy(), 0, (8, 4))}, "share memory"),
    ]
    for out, message in cases * 2:
        with pytest.raises(tallow.InputError, match=message):
            pair.run(FEEDS, out=out)
        assert not good.any()
        pair.run(FEEDS)


def test_a_pytorch_tensor_is_filled(pair):
    torch = pytest.importorskip("torch")
    out = {"sum": torch.zeros(4, 3), "product": torch.zeros(3, 4).T}
    for name, expected in pair.run(FEEDS).items():
        assert pair.run(FEEDS, out=out)[name] is out[name]
        assert_array_equal(out[name], expected)


def test_results_never_share_memory_with_inputs_weights_or_each_other():
    nodes = [("Identity", "x", "same", {}), ("Identity", "w", "fixed", {})]
    nodes += [("Neg", "x", "first", {}), ("Identity", "first", "second", {})]
    outputs = [declared(name, [4, 3]) for name in ("same", "fixed", "first", "second")]
    model, x = tallow.load(model_of(nodes, [declared("x", [4, 3])], outputs, w=A + 9), threads=1), A.copy()
    for _ in range(3):
        for result, expected in zip(model.run({"x": x}).values(), [A, A + 9, -A, -A], strict=True):
            assert_array_equal(result, expected)
            result[...] = 77
        assert_array_equal(x, A)


def test_sizes_that_depend_on_data_follow_it():
    model = tallow.load(positives(), threads=1)
    for x in ([1, -1, 2], [-1, -1, 5], [-1, -1, -1], [], [1, 2, 3, 4]):
        assert model.run({"x": x})["y"].tolist() == [[2 * each for each in x if each > 0]]
    out = np.zeros((1, 2), np.float32)
    assert model.run({"x": [3, 0, 4]}, out={"y": out})["y"] is out and out.tolist() == [[6, 8]]
    assert model.submit({"x": [0, 7]}).result()["y"].tolist() == [[14]]


def test_an_input_that_decides_a_shape_is_read_on_every_call():
    model, shape = tallow.load(reshaper(), threads=1), np.zeros(2, np.int64)
    for shape[:] in [(3, 4), (2, 6), (3, 4), (-1, 1), (2, 6)]:
        assert_array_equal(model.run({"x": A.ravel(), "shape": shape})["y"], A.reshape(shape))
    with pytest.raises(tallow.ShapeError, match="Reshape_y"):
        model.run({"x": A.ravel(), "shape": [5, 5]})


def test_submit_copies_its_feeds(pair):
    waiting = []
    for turn in range(4):  # The first goes the long way, as nothing is planned yet.
        a = A + turn
        waiting.append(pair.submit({"a": a, "b": A}))
        a[...] = -1
        if turn == 1:
            tallow.synchronize()
    for turn, pending in enumerate(waiting):
        assert_array_equal(pending.result()["sum"], 2 * A + turn)


def test_an_error_in_queued_work_surfaces_at_its_own_result():
    model = tallow.load(lookup(), threads=1)
    for _ in range(2):
        bad, good = (model.submit({"ids": np.array([index])}) for index in (10, 9))
        assert good.result()["rows"].tolist() == [[18, 19]]
        with pytest.raises(tallow.InputError, match="index 10"):
            bad.result()


def test_a_timeout_or_a_cancel_stops_a_loop():
    model, endless = tallow.load(endless_loop(), threads=1), {"x": [1.0], "turns": 1 << 60}
    assert model.run({"x": [1.0], "turns": 3})["y"].tolist() == [-1]
    with pytest.raises(tallow.TimedOutError):
        model.run(endless, timeout=0.05)
    pending = model.submit(endless)
    with pytest.raises(TimeoutError):
        pending.result(0.05)
    assert pending.cancel()
    assert model.submit({"x": [1.0], "turns": 4}).result()["y"].tolist() == [1]


@pytest.mark.parametrize("timeout", [-1, "1", float("nan")])
def test_a_bad_timeout_is_refused(pair, timeout):
    with pytest.raises(tallow.InputError, match="timeout is"):
        pair.run(FEEDS, timeout=timeout)


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"precision": "f8"}, {"device": "tpu"}, {"winograd": "no"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(tallow.TallowError, match=next(iter(options))):
        tallow.load(sum_and_product(), **options)


def test_close_frees_the_weights_at_once_and_spares_results_and_queued_calls(monkeypatch):
    monkeypatch.delenv("TALLOW_GUARD", raising=False)  # Guarded weights are not the pool's.
    weight = np.ones((512, 512), np.float32)
    proto = model_of(
        [("MatMul", "x w", "y", {})], [declared("x", [1, 512])], [declared("y", [1, 512])], w=weight
    )
    gc.collect()
    tallow.clear_cache()
    active = pool.host_pool.memory().active
    gc.disable()
    try:
        with tallow.load(proto, threads=1) as model:
            result, pending = model.run({"x": weight[:1]}), model.submit({"x": weight[:1]})
            assert tallow.memory().active >= active + weight.nbytes
        assert (result["y"] == 512).all() and (pending.result()["y"] == 512).all()
        tallow.clear_cache()
        assert tallow.memory().active <= active
    finally:
        gc.enable()
    model.close()
    for use in (model.run, model.submit, lambda feeds: pickle.dumps(model)):
        with pytest.raises(tallow.InputError, match="closed"):
            use({"x": weight[:1]})


def test_a_model_keeps_neither_feeds_nor_results(pair):
    a = A.copy()
    for _ in range(2):
        results = pair.run({"a": a, "b": a})
    references = [weakref.ref(array) for array in (a, *results.values())]
    del a, results
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("external", [False, True])
def test_a_pickle_carries_the_weights_that_were_loaded(tmp_path, external):
    path = tmp_path / "model.onnx"
    onnx.save(classifier_proto(), path, save_as_external_data=external, size_threshold=0)
    model = tallow.load(path, threads=1, winograd=False)
    for file in list(tmp_path.iterdir()):
        file.unlink()
    path.write_bytes(classifier(seed=1))
    twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    assert twin.device is model.device
    assert_array_equal(twin.run({"x": image(1, 40, 40)})["y"], model.run({"x": image(1, 40, 40)})["y"])


def test_guard_pages_can_be_switched_on_from_outside(monkeypatch):
    guarded, original = [], pool.guarded_bytes
    monkeypatch.setattr(
        pool, "guarded_bytes", lambda size, at_end: guarded.append(at_end) or original(size, at_end=at_end)
    )
    monkeypatch.setenv("TALLOW_GUARD", "both")
    model = tallow.load(classifier(), threads=2)
    for result in (model.run({"x": image()}), model.submit({"x": image()}).result()):
        assert_allclose(result["y"], classify(image()), atol=1e-5)
    assert guarded.count(True) == guarded.count(False) > 10
