"""Memory comes back when its owner goes, with no help from the garbage collector."""

import asyncio
import contextlib
import gc
import tracemalloc

import numpy as np
import onnx
import pytest
from small_models import declared, model_of

import tallow
from tallow import nn
from tallow.runtime import plan_cache

WEIGHT = np.ones((1024, 1024), np.float32)
X = np.ones((256, 1024), np.float32)


def network(*further):
    """The index makes it fail on demand."""
    nodes = [("Transpose", "w", "t", {}), ("MatMul", "x t", "a", {}), ("Gather", "a i", "y", {}), *further]
    outputs = [declared("y", [None, None]), declared("a", [None, None])]
    outputs += [declared(node[2], [None, None], "int64") for node in further]
    return model_of(nodes, [declared("x", ["n", 1024]), declared("i", ["m"], "int64")], outputs, w=WEIGHT)


def feeds(index=0):
    return {"x": X, "i": np.full(256, index)}


def assert_nothing_stays(work):
    work()  # Imports, kernels and the like.
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        before = tallow.memory().active
        kept = work()
        tallow.synchronize()
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
        assert tallow.memory().active - before + sum(trace.size for trace in arrays.traces) < X.nbytes / 2, (
            kept
        )
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("kind", ["plain", "saved plan", "external weights", "stages"])
def test_closing_a_model_frees_its_file_and_its_packed_weights(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "MIN_NODES", 1 if kind == "saved plan" else 99)
    source = network(("NonZero", "y", "z", {})) if kind == "stages" else network()
    source = onnx.load_from_string(source) if isinstance(source, bytes) else source
    onnx.save(source, tmp_path / "model.onnx", save_as_external_data=kind == "external weights")

    def work():
        with tallow.load(tmp_path / "model.onnx") as model:
            model.run(feeds()), model.run(feeds(), ["a"]), model.submit(feeds())
            with pytest.raises(tallow.InputError):
                model.submit(feeds(999)).result()
        return model

    assert_nothing_stays(work)


def test_so_does_dropping_a_model_or_a_compiled_module():
    source = network()

    def work():
        tallow.load(source).run(feeds())
        tallow.compile(nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024)))(X).numpy()

    assert_nothing_stays(work)


@pytest.fixture(scope="module")
def model():
    return tallow.load(network())


def test_awaits_that_time_out_or_fail_hold_nothing(model):
    async def calls():
        for index in (0, 999) * 8:
            with contextlib.suppress(TimeoutError, tallow.InputError):
                await asyncio.wait_for(model.submit(feeds(index)), 60 if index else 1e-4)

    assert_nothing_stays(lambda: asyncio.run(calls()))


def test_a_pending_that_was_cancelled_or_failed_holds_only_its_error(model):
    def work():
        failed, *others = [model.submit(feeds(999))] + [model.submit(feeds()) for _ in range(8)]
        cancelled = [pending for pending in reversed(others) if pending.cancel()]
        for _ in range(2):
            with pytest.raises(tallow.InputError, match="index 999"):
                failed.result()
        return failed, cancelled

    assert_nothing_stays(work)


@pytest.mark.parametrize("index", [0, 999])
def test_queued_lookups_go_with_their_tensors(index):
    def work():
        looked_up = tallow.tensor(X)[tallow.tensor(feeds(index)["i"])]
        tallow.async_eval(looked_up)
        with contextlib.suppress(tallow.InputError):
            looked_up.numpy()

    assert_nothing_stays(work)
