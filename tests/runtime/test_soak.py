"""Threads, submits, cancels and changing sizes all at once. The long forms are marked slow."""

import contextlib
import gc
import mmap
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_models import classifier, image, lookup, positives

import tallow
from tallow.driver.device import MAX_BINDINGS


def quick_and_slow(quick, slow):
    return [quick, pytest.param(slow, marks=pytest.mark.slow)]


def cases():
    """(source, feeds, a lone run's bits or None for an error), at more sizes than a plan keeps bound."""
    rng, net, rows, staged = np.random.default_rng(0), classifier(), lookup(), positives()
    feeds = [(net, {"x": image(1 + i % 3, 5 + i % 37, 5 + i % 41, i)}) for i in range(MAX_BINDINGS + 30)]
    feeds += [(net, {"x": image(2, 150, 150)}), (net, {"x": image(1, 3, 3)})]
    feeds += [(rows, {"ids": rng.integers(-10, 11, n)}) for n in range(20)]
    feeds += [(staged, {"x": rng.standard_normal(n, np.float32)}) for n in range(20)]
    models = {source: tallow.load(source, threads=1) for source in (net, rows, staged)}
    return [(source, each, outcome(models[source].run, each)) for source, each in feeds]


def outcome(call, *arguments, **options):
    try:
        (result,) = call(*arguments, **options).values()
    except tallow.InputError:
        return None
    return result.shape, result.tobytes()


@pytest.mark.parametrize("turns", quick_and_slow(250, 25_000))
def test_every_call_gets_its_own_answer_whatever_the_others_do(turns):
    listed = cases()
    models = {source: tallow.load(source, threads=2) for source, _, _ in listed[::10]}

    def work(seed):
        rng, waiting, checked = random.Random(seed), [], 0
        for _ in range(turns):
            source, feeds, expected = rng.choice(listed[-50:] if rng.random() < 0.5 else listed)
            model, dice = models[source], rng.random()
            if dice < 0.35:
                assert outcome(model.run, feeds) == expected
            elif dice < 0.45:
                with contextlib.suppress(tallow.TimedOutError):
                    assert outcome(model.run, feeds, timeout=rng.random() / 1000) == expected
            elif dice < 0.9:
                mine = {name: array.copy() for name, array in feeds.items()}
                waiting.append((model.submit(mine), expected))
                next(iter(mine.values()))[...] = 0
            elif dice < 0.97 and waiting:
                rng.choice(waiting)[0].cancel()
            elif dice < 0.995:
                rng.choice([tallow.clear_cache, tallow.synchronize, tallow.memory])()
            else:
                models[source] = tallow.load(source, threads=rng.randint(1, 3))
            while len(waiting) > rng.randint(0, 8):
                pending, expected = waiting.pop(rng.randrange(len(waiting)))
                if pending.cancelled():
                    with pytest.raises(tallow.CancelledError):
                        pending.result()
                else:
                    assert outcome(pending.result, 600) == expected
                    checked += 1
        return checked

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as workers:
            assert min(workers.map(work, range(4))) > turns // 5
    finally:
        sys.setswitchinterval(interval)
    tallow.synchronize()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="there a signal can come between `with` and its lock")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("turns", quick_and_slow(1000, 50_000))
def test_ctrl_c_at_any_moment_leaves_everything_usable(turns):
    model, rng, interrupted = tallow.load(classifier(), threads=2), random.Random(0), 0
    feeds = [{"x": image(1 + i % 2, 5 + i % 50, 5 + i % 61)} for i in range(MAX_BINDINGS + 30)]
    listed = [(each, outcome(model.run, each)) for each in feeds]
    model.warm()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for turn in range(turns):
            each, expected = rng.choice(listed)
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 4e-4))
                    for _ in range(3):
                        model.run(each) if turn % 2 else model.submit(each).result()
                        tallow.clear_cache()
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert outcome(model.run, each) == outcome(model.submit(each).result, 600) == expected
    finally:
        signal.signal(signal.SIGALRM, handler)
    tallow.synchronize()
    assert interrupted and not any(crew.words[0] for crew in model.device.teams()._crews)


@pytest.mark.parametrize("calls", quick_and_slow(2_000, 1_000_000))
def test_calls_at_ever_new_sizes_leave_memory_flat(calls):
    model, pixels = tallow.load(classifier(), threads=1), image(3, 44, 44).ravel()

    def run(turns):
        for turn in turns:
            n, h, w = 1 + turn % 3, 5 + turn % 37, 5 + turn % 40
            feeds = {"x": pixels[: n * 3 * h * w].reshape(n, 3, h, w)}
            results = model.run(feeds) if turn % 8 else model.submit(feeds).result()
        assert_array_equal(results["y"], model.run(feeds)["y"])
        gc.collect()
        return np.array([sys.getallocatedblocks(), sum(tallow.memory()[:2]), resident_bytes()])

    before = run(range(4 * MAX_BINDINGS))
    objects, pooled, resident = run(range(calls - calls % MAX_BINDINGS)) - before
    assert objects < 1000 and pooled < 1 << 20 and resident < 8 << 20


def resident_bytes():
    """0 where the system has no such file."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
