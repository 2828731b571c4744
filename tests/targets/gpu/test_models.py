"""Models on the GPU: the queue, crossings, reports, and the promise not to stall."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import small_models
from quantized_networks import check_network
from random_graphs.comparing import Setup, compare
from random_graphs.drafts import THEME_SEEDS
from random_graphs.generating import generate
from small_models import classify, declared, image, model_of

import tallow
from tallow.driver import trace
from tallow.ir.types import FLOAT32, FLOAT64
from tallow.ops.host import HostOp
from tallow.ops.reductions import Softmax
from targets.gpu.checks import Check, reported_steps


@pytest.fixture(scope="module")
def classifier(gpu):
    return tallow.load(small_models.classifier(), gpu)


def test_new_sizes_build_no_pipeline(classifier):
    classifier.run({"x": image()})
    before = tallow.stats()
    for size in range(30):
        x = image(1 + size % 3, 5 + size, 40 - size)
        np.testing.assert_allclose(classifier.run({"x": x})["y"], classify(x), atol=1e-5)
    assert tallow.stats().kernels_compiled == before.kernels_compiled


def test_pipelines_count_as_compiled_kernels(spare_gpu):
    before = tallow.stats().kernels_compiled
    for _ in range(2):
        tallow.load(small_models.sum_and_product(), spare_gpu).warm()
        assert tallow.stats().kernels_compiled == before + 2


def test_repeated_calls_make_nothing_new_and_submit_once_each(gpu, classifier):
    feeds, phases, stream = {"x": image()}, set(), gpu.session.stream
    first = classifier.run(feeds)["y"]
    memory, submissions = gpu.memory(), stream.submissions
    for _ in range(100):
        assert np.array_equal(classifier.run(feeds)["y"], first)
    assert gpu.memory() == memory and stream.submissions == submissions + 100
    classifier.explain(feeds)
    with trace.listening(lambda span: phases.add((span.phase, span.name))):
        classifier.run(feeds)
    assert not {("bind", "bind group"), ("allocation", "device memory")} & phases


def test_closing_a_model_and_clearing_the_cache_free_the_device(spare_gpu):
    idle = spare_gpu.memory().active
    with tallow.load(small_models.lookup(), spare_gpu) as model:
        model.run({"ids": np.arange(5)})
        assert spare_gpu.memory().active > idle
    spare_gpu.release_idle()
    assert spare_gpu.memory()[:2] == (idle, 0)


def test_submit_and_done_never_wait_for_the_gpu(gpu, classifier):
    x = image()
    expected = classifier.run({"x": x})["y"]
    with gpu.session.held():  # As if a long call were running.
        first, cancelled, last = (classifier.submit({"x": x}) for _ in range(3))
        x[...] = 0
        assert not first.done() and cancelled.cancel()
        with pytest.raises(tallow.TimedOutError):
            first.result(timeout=0.01)
    tallow.synchronize()
    assert first.done() and np.array_equal(first.result()["y"], expected)
    assert np.array_equal(asyncio.run(asyncio.wait_for(last, 600))["y"], expected)
    with pytest.raises(tallow.CancelledError):
        cancelled.result()


def test_a_blocking_run_times_out_behind_another_call(gpu, classifier):
    classifier.run({"x": image()})
    with gpu.session.held(), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(classifier.run, {"x": image()}, timeout=0.01)
        assert isinstance(waiting.exception(), tallow.TimedOutError)


def test_after_ctrl_c_the_callers_array_is_left_alone(gpu, classifier, monkeypatch):
    def interrupt(batch):
        raise KeyboardInterrupt

    x, out = image(), np.zeros((1, 5), np.float32)
    classifier.run({"x": x})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu.session.stream, "_wait", interrupt)
        classifier.run({"x": x}, out={"y": out})
    np.testing.assert_allclose(classifier.run({"x": x})["y"], classify(x), atol=1e-5)
    assert not out.any()


def test_threads_that_run_and_submit_at_once_get_their_own_results(classifier):
    start = threading.Barrier(4)

    def work(seed):
        start.wait()
        images = [image(1, 5 + seed, 6 + turn % 3, seed + turn) for turn in range(12)]
        pending = [classifier.submit({"x": x}) for x in images[::2]]
        results = [classifier.run({"x": x}) for x in images[1::2]] + [one.result() for one in pending]
        for x, result in zip(images[1::2] + images[::2], results, strict=True):
            np.testing.assert_allclose(result["y"], classify(x), atol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_bad_index_fails_its_own_result_only(gpu):
    model = tallow.load(small_models.lookup(), gpu)
    model.run({"ids": np.array([0, 0])})
    before, bad, after = (model.submit({"ids": np.array([1, index])}) for index in (2, 10, -1))
    with pytest.raises(tallow.InputError, match=r"Gather_rows.*index 10"):
        bad.result()
    assert before.result()["rows"].tolist() == [[2, 3], [4, 5]]
    assert after.result()["rows"].tolist() == [[2, 3], [18, 19]]


def test_ops_without_a_shader_cross_together_and_come_back():
    def build(g, x):
        doubled = g.pointwise(lambda x: x + x, x)
        wide = [g.apply(Softmax(axis), g.cast(g.transpose(doubled, (1, 0)), FLOAT64)) for axis in (0, 1)]
        (ordered,) = g.apply_many(HostOp("Sort", np.sort, (x.type,)), doubled)
        joined = g.transpose(g.cast(g.concat(wide, 0), FLOAT32), (1, 0))
        return [g.concat([joined, g.pointwise(abs, ordered)], 1), wide[0], doubled]

    check = Check(build, ("m", "n"), crosses=True, atol=1e-6).at(m=3, n=5)
    devices = [step.device for step in check.steps]
    assert sum(a != b for a, b in itertools.pairwise(devices)) == 2
    reasons = {reason for step in check.steps for reason in step.declined}
    assert {
        "not on the GPU: Sort has no shader",
        "not on the GPU: shaders have no float64",
    } <= reasons
    check.at(m=1, n=0).at(m=7, n=2)


def test_a_model_whose_sizes_depend_on_its_data(gpu):
    model = tallow.load(small_models.positives(), gpu)
    assert model.run({"x": np.float32([1, -2, 3])})["y"].tolist() == [[2, 6]]


def test_explain_shows_the_phases_and_a_crossing(gpu):
    nodes = [("Relu", "x", "a", {}), ("Det", "a", "b", {}), ("Neg", "b", "y", {})]
    source = model_of(nodes, [declared("x", ["n", 4, 4])], [declared("y", ["n"])]).SerializeToString()
    report = tallow.load(source, gpu).explain({"x": np.ones((3, 4, 4), np.float32)})
    assert [step.device for step in report.steps] == [gpu.name, "cpu", "cpu", gpu.name]
    assert report.steps[1].algorithm == "crossing to the CPU"
    assert all(report.phases[name] > 0 for name in ("upload", "kernels", "readback", "queue wait"))


def timed_steps(device):
    model = tallow.load(small_models.sum_and_product(), device)
    with reported_steps() as steps:
        model.submit(dict.fromkeys("ab", np.ones((9, 3), np.float32))).result()
    assert len(steps) == 2
    return {step.clock for step in steps}


def test_steps_are_timed_by_the_gpu_where_it_can(spare_gpu):
    if not (timestamps := spare_gpu.session.timestamps()):
        pytest.skip("this adapter has no timestamp queries")
    assert timed_steps(spare_gpu) == {timestamps.method}


def test_without_timestamps_the_host_times_steps_and_says_so(spare_gpu, monkeypatch):
    monkeypatch.setattr(spare_gpu.session, "timestamps", lambda: None)
    assert all("host's clock" in method for method in timed_steps(spare_gpu))


def test_timestamps_that_read_zero_give_way_to_the_hosts_clock(spare_gpu, monkeypatch):
    import wgpu.backends.wgpu_native as native

    if not spare_gpu.session.timestamps():
        pytest.skip("this adapter has no timestamp queries")
    monkeypatch.setattr(native.GPUCommandEncoder, "resolve_query_set", lambda *arguments: None)
    (first,), (later,) = timed_steps(spare_gpu), timed_steps(spare_gpu)
    assert "by estimate" in first and "each step" in later and "read zero" in first and "read zero" in later


@pytest.mark.parametrize("theme", range(12))
def test_random_graphs(gpu, theme):
    difference = compare(generate(theme * THEME_SEEDS), Setup(device=gpu.name))
    assert difference is None, difference.detail


@pytest.mark.parametrize("seed", range(3))
def test_quantised_networks_run_in_float_and_give_the_same_levels(gpu, seed):
    check_network(seed, device=gpu)
