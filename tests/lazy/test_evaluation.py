import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_device import REFERENCE

import tallow
from tallow import nn
from tallow.driver import trace
from tallow.lazy import evaluation


def kernels_run(function):
    tallow.synchronize()
    with trace.Recording() as recording:
        function()
        tallow.synchronize()
    return [span for span in recording.spans() if span.phase in ("kernels", "host steps")]


def made():
    stats = tallow.stats()
    return stats.plans, stats.kernels_compiled + stats.kernels_loaded


def test_a_concat_loop_plans_and_compiles_once():
    a, b = np.ones((1, 6240), np.float32), np.zeros((1, 6), np.float32)
    counts = set()
    for _ in range(5):
        device = tallow.device("cpu")
        joined = tallow.concat([tallow.tensor(a, device=device), tallow.tensor(b, device=device)], axis=1)
        assert_array_equal(joined.numpy(), np.concatenate([a, b], 1))
        counts.add(made())
    assert len(counts) == 1


def test_growing_sizes_and_new_numbers_share_one_fused_kernel():
    counts, memory = set(), []
    for n in range(1024, 1124, 9):
        y = tallow.ones((n, n)) * tallow.ones((n, n)) * n
        assert len(kernels_run(lambda y=y: tallow.eval(y))) == 1
        assert (np.asarray(y) == n).all()
        counts.add(made())
        memory.append(sum(tallow.memory()[:2]))
    assert len(counts) == 1
    assert memory[-1] - memory[1] < 2 << 20


def test_slices_reshapes_and_images_of_new_sizes_need_no_new_plan():
    weight, counts = tallow.randn(8, 3, 3, 3, seed=0), set()
    for batch, height, width in [(1, 8, 8), (2, 9, 12), (3, 20, 7)]:
        x = tallow.ones((batch, 3, height + 2, width))[:, :, 1 : height + 1]
        y = tallow.conv2d(x, weight).reshape(batch, 8, -1)[:, :, height].numpy()
        assert_allclose(y, np.tile(np.asarray(weight).sum((1, 2, 3)), (batch, 1)), atol=1e-5)
        counts.add(made())
    assert len(counts) == 1


@pytest.mark.parametrize("mode, numpy_mode", [("constant", "constant"), ("replicate", "edge")])
def test_nor_do_padding_and_pooling_that_follow_the_size(mode, numpy_mode):
    counts = set()
    for height, width in [(5, 9), (8, 3), (14, 16), (2, 2)]:
        image = np.random.default_rng(0).random((2, 3, height, width), np.float32)
        padded = tallow.pad(image, (0, -width % 8, -height % 8, 0), mode)
        expected = np.pad(image, [(0, 0), (0, 0), (-height % 8, 0), (0, -width % 8)], numpy_mode)
        assert_array_equal(padded.numpy(), expected)
        pooled = tallow.avg_pool2d(padded, padded.shape[2:]) + tallow.max_pool2d(image, (height, width))
        assert_allclose(pooled.numpy()[..., 0, 0], expected.mean((2, 3)) + image.max((2, 3)), 1e-5)
        counts.add(made())
    assert len(counts) == 1


def test_a_compiled_window_that_happens_to_cover_the_image_stays_a_window():
    function = tallow.compile(lambda x: tallow.max_pool2d(x, 2))
    assert [function(tallow.ones(1, 1, size, size)).shape[2] for size in (2, 4)] == [1, 2]


def test_views_copy_nothing_until_a_kernel_needs_them():
    x = tallow.randn(6, 8, 10, seed=0)
    view = x.permute(1, 0, 2)[2:, None].broadcast_to(6, 5, 6, 10)
    assert not kernels_run(lambda: tallow.eval(view)) and view.is_ready()
    assert len(kernels_run(lambda: (view + 1).numpy())) == 1


def test_nothing_runs_twice():
    x = tallow.randn(8, 8, seed=0)
    product = x @ x
    first, second = product + 1, product + 2
    assert not product.is_ready()
    first.numpy()
    assert product.is_ready() and not second.is_ready()
    assert len(kernels_run(second.numpy)) == 1
    assert not kernels_run(lambda: (first.numpy(), second.numpy()))


def test_a_state_that_is_only_summed_does_not_pile_up():
    state, counts = tallow.tensor(np.zeros(4, np.float32)), set()
    for step in range(1, 20):
        state = (state + 1).reshape(4)
        assert state.sum().item() == 4 * step
        counts.add(made())
    assert len(counts) <= 2


def test_a_loop_that_never_evaluates_stays_bounded():
    x, early = tallow.tensor(np.zeros(3, np.float32), device=REFERENCE), None
    for step in range(3 * evaluation.MAX_DEPTH + 2):
        x = x + 1
        early = weakref.ref(x) if step == 5 else early
    assert early() is None
    assert x.tolist() == [3 * evaluation.MAX_DEPTH + 2] * 3


def test_so_does_a_loop_of_modules(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_DEPTH", 32)
    layer, x = nn.LeakyReLU(-1), tallow.tensor([-2.0], device=REFERENCE)
    first = weakref.ref(x)
    for _ in range(40):
        x = layer(x)
    assert first() is None and x.item() == 2


def test_so_does_a_short_loop_over_much_data(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_PINNED_BYTES", 10_000)
    total, frames = tallow.zeros(256, device=REFERENCE), []
    for _ in range(100):
        frame = tallow.tensor(np.ones(256, np.float32), device=REFERENCE)
        total = total + frame
        frames.append(weakref.ref(frame))
    assert sum(frame() is not None for frame in frames) <= 16
    assert total.tolist() == [100] * 256


def test_so_does_a_loop_over_a_compiled_function(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_PINNED_BYTES", 10_000)
    function, total, frames = tallow.compile(tallow.sum), 0, []
    for _ in range(100):
        frame = tallow.tensor(np.ones(256, np.float32), device=REFERENCE)
        total = total + function(frame)
        frames.append(weakref.ref(frame._stored[0]))
    assert sum(frame() is not None for frame in frames) <= 16
    assert total.item() == 25_600


def test_async_eval_returns_while_the_device_is_busy():
    gate = threading.Event()
    tallow.device("cpu").enqueue(lambda _: gate.wait(60))
    try:
        y = tallow.tensor([1.0, 2.0]) * 3
        tallow.async_eval({"y": [y]})
        z = y + 1
        tallow.async_eval(z)
        assert not y.is_ready() and not z.is_ready()
    finally:
        gate.set()
    assert z.tolist() == [4, 7] and y.is_ready()


def test_a_queued_error_names_the_line_that_caused_it():
    table = tallow.randn(4, 2)
    rows = table[tallow.tensor([1, 9])]
    line = rows._step[2][1]
    tallow.async_eval(rows)
    later = rows * 2 + 1
    tallow.async_eval(later)
    for failed in (later, rows, rows):
        with pytest.raises(tallow.InputError, match="index 9 is out of range") as raised:
            failed.numpy()
        assert raised.value.origin[1:] == ("take", __file__, line)
    assert table[tallow.tensor([1, 3])].numpy().shape == (2, 2)


def test_identical_blocks_share_a_plan_and_keep_their_own_names():
    blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    x, names, counts = tallow.randn(3, 4), [], set()
    for block in blocks:
        (span,) = kernels_run(lambda block=block: tallow.eval(block(x)))
        renaming = getattr(span.tag, "outer", span.tag)
        (origin,) = map(renaming.own, span.detail.origins)
        assert origin.file == __file__ and origin.kind == "linear"
        names.append(origin.name.split(".")[-1])
        counts.add(made())
    assert names == ["0", "1"] and len(counts) == 1


def test_weights_are_packed_once_and_die_with_their_tensor():
    x, weight = tallow.randn(1, 4, 6, 6), tallow.randn(4, 3, 3, 3)
    tallow.eval(tallow.conv_transpose2d(x, weight, stride=2))
    packed = tallow.stats().weights_packed
    tallow.eval(tallow.conv_transpose2d(x, weight, stride=2))
    assert tallow.stats().weights_packed == packed
    array = weakref.ref(weight._stored[0])
    del weight
    gc.collect()
    assert array() is None


def test_new_weights_at_an_old_address_are_not_mistaken():
    x = tallow.ones(1, 4, 6, 6)
    for value in range(1, 8):
        y = tallow.conv_transpose2d(x, np.full((4, 3, 2, 2), value, np.float32), stride=2).numpy()
        assert (y == 4 * value).all()


def test_threads_share_pending_tensors():
    wrong = []

    def read(shared, offset):
        for value, tensor in enumerate(shared):
            result = tensor + offset
            if offset % 2:
                tallow.async_eval(result)
            wrong.extend([value] * (result.tolist() != [2 * value + offset] * 5))

    shared = [tallow.tensor(np.full(5, value, np.float32)) * 2 for value in range(200)]
    threads = [threading.Thread(target=read, args=(shared, offset)) for offset in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and all(tensor.is_ready() for tensor in shared)


def test_moving_between_devices():
    x = (tallow.arange(3) * 2).to(REFERENCE)
    assert (x + 1).device is REFERENCE and x.to(REFERENCE) is x
    assert (x + np.arange(3)).to("cpu").tolist() == [0, 3, 6]
