"""Tensors that stay on the GPU."""

import contextlib
import copy
import pickle

import numpy as np
import pytest
import small_models
from kernel_checks import whole

import tallow
from tallow import nn
from tallow.driver import trace


@contextlib.contextmanager
def transfers():
    """Lists the uploads and the packing of tensors, and their readbacks. Timestamps are read back too."""
    from tallow.targets.gpu.executor.arrays import GpuArray

    seen, read = [], GpuArray.read

    def note(span):
        if span.name == "to the gpu" or span.phase == "pack":
            seen.append(span.phase)

    with pytest.MonkeyPatch.context() as patch, trace.listening(note):
        patch.setattr(GpuArray, "read", lambda *given: seen.append("readback") or read(*given))
        yield seen


def test_the_loops_that_never_stall(gpu):
    def turn(n):
        device = gpu
        parts = [tallow.tensor(whole(1, size), device=device) for size in (6240, 6)]
        assert np.array_equal(tallow.concat(parts, axis=1).numpy(), np.hstack([whole(1, 6240), whole(1, 6)]))
        product = tallow.ones((n, n), device=device) * tallow.ones((n, n), device=device) * n
        assert np.array_equal(product.numpy(), np.full((n, n), n))

    turn(64)
    before = tallow.stats().kernels_compiled
    for n in range(65, 85):
        turn(n)
    assert tallow.stats().kernels_compiled == before


def test_values_stay_on_the_device_between_evaluations(gpu):
    x = tallow.tensor(whole(5, 7), device=gpu)
    with transfers() as seen:
        for _ in range(3):
            x = x + x
            tallow.async_eval(x)
        tallow.eval(x)
    assert seen == ["upload"] and x.device is gpu
    assert np.array_equal(x.T[1:].to("cpu").numpy(), 8 * whole(5, 7).T[1:])
    assert np.array_equal(pickle.loads(pickle.dumps(x)).numpy(), 8 * whole(5, 7))


def test_a_dtype_that_shaders_lack_still_works(gpu):
    x = tallow.tensor(np.float64([1 + 2**-40, 3]), device=gpu)
    assert (x * x).numpy().tolist() == [(1 + 2**-40) ** 2, 9]


def test_mixing_devices_is_an_error(gpu):
    here, there = tallow.ones((2, 3)), tallow.ones((2, 3), device=gpu)
    with pytest.raises(tallow.InputError, match=r"\.to\("):
        here + there
    with pytest.raises(tallow.InputError, match=f"'a' is on {gpu.name}, but the model is on cpu"):
        tallow.load(small_models.sum_and_product(), "cpu").run({"a": there, "b": here})


def test_a_module_packs_its_weights_once(gpu):
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8))
    moved = copy.deepcopy(net).to(gpu)
    for function in (moved, tallow.compile(moved)):
        for size in (5, 9):
            x = small_models.image(1, size, size + 1)
            with transfers() as seen:
                result = function(tallow.tensor(x, device=gpu)).numpy()
            np.testing.assert_allclose(result, net(tallow.tensor(x)).numpy(), atol=1e-5)
        assert seen == ["upload", "readback"]


def test_an_error_reaches_the_tensors_that_follow_from_it(gpu):
    table = tallow.tensor(whole(4, 2), device=gpu)
    rows = table[tallow.tensor(np.array([1, 4]), device=gpu)]
    tallow.async_eval(rows)
    for tensor in (rows + 1, rows):
        with pytest.raises(tallow.InputError, match="index 4"):
            tensor.numpy()
    assert np.array_equal(table.numpy(), whole(4, 2))


def test_one_model_feeds_the_next_without_the_host(gpu):
    model, a = tallow.load(small_models.sum_and_product(), gpu), whole(5, 3)
    x = tallow.tensor(a, device=gpu)
    with transfers() as seen:
        first = model.run({"a": x, "b": x + x}, on_device=True)
        second = model.submit({"a": first["sum"], "b": first["product"]}, ["sum"], on_device=True).result()
    assert seen == ["upload"] and second["sum"].device is gpu
    assert np.array_equal(model.run({"a": second["sum"], "b": a})["sum"], 4 * a + 2 * a * a)
    with pytest.raises(tallow.ShapeError, match="has shape"):
        model.run({"a": x.T, "b": x})


@pytest.mark.parametrize("on_gpu", [True, False])
def test_models_that_read_their_inputs_on_the_host_take_tensors_too(gpu, on_gpu):
    device = gpu.name if on_gpu else "cpu"
    x = tallow.tensor(np.arange(-2, 18, dtype=np.float32), device=device)
    found = tallow.load(small_models.positives(), device, 1).run({"x": x}, on_device=True)["y"]
    assert found.device.name == device and found.tolist() == [list(range(2, 36, 2))]
    shape = tallow.tensor(np.array([4, 5]), device=device)
    assert tallow.load(small_models.reshaper(), device, 1).run({"x": x, "shape": shape})["y"].shape == (4, 5)
