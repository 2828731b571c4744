"""The timer, on a clock that only the timed functions advance."""

import dataclasses
import itertools
import random
import sys
import threading
import types

import pytest
from small_models import image

import tallow
from tallow.driver import counters
from tallow.timing import timer
from tallow.timing.samples import median_interval


class Clock:
    def __init__(self):
        self.now = self.cpu = self.spin_until = 0.0

    def perf_counter(self):
        return self.now

    def perf_counter_ns(self):
        return round(self.now * 1e9)

    def process_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.cpu += max(0, min(seconds, self.spin_until - self.now))
        self.now += seconds

    def taking(self, milliseconds):
        """A function whose calls take these times, one after another."""
        times = iter(milliseconds)
        return lambda: self.sleep(next(times) / 1000)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timer, "time", fake := Clock())
    return fake


def test_fixed_counts_are_kept_exactly(clock):
    timing = tallow.timeit(clock.taking([500, 90, 80, 3, 1, 2, 10]), warmup=2, repeat=4)
    figures = timing.first, timing.min, timing.median, timing.mean, timing.max
    assert figures == pytest.approx((0.5, 0.001, 0.0025, 0.004, 0.01))
    assert clock.now == pytest.approx(0.686) and "the first call took 500 ms" in str(timing)
    assert tallow.timeit(clock.taking([5, 2]), warmup=0, repeat=1).samples == pytest.approx([0.002])


def test_warm_up_lasts_until_times_settle(clock):
    timing = tallow.timeit(clock.taking(itertools.chain([900, 80, 60, 40, 30, 20], itertools.repeat(5))))
    assert (timing.max, *timing.interval) == pytest.approx([0.005] * 3) and timing.warnings == []


def test_a_slow_function_is_called_few_times(clock):
    assert len(tallow.timeit(clock.taking([10_000] * 8)).samples) == 6


@pytest.mark.parametrize("times", [[1, 10] * 30, [10] * 30 + [13] * 30])
def test_noise_is_reported(clock, times):
    (warning,) = tallow.timeit(clock.taking([1, *times]), warmup=0, repeat=60).warnings
    assert "too noisy" in warning


def test_the_interval_holds_the_true_median_as_often_as_it_says():
    rng = random.Random(0)
    intervals = [median_interval([rng.lognormvariate(0, 1) for _ in range(12)]) for _ in range(2000)]
    assert 0.95 < sum(low <= 1 <= high for low, high in intervals) / 2000 < 0.975


@pytest.mark.parametrize("warmup, warned", [(0, True), (2, False)])
def test_compiling_in_the_timed_calls_is_reported(clock, warmup, warned):
    calls = itertools.count()

    def function():
        counters.count(kernels_compiled=int(next(calls) == 2))
        clock.sleep(1)

    assert ("1 kernel compiled" in str(tallow.timeit(function, warmup=warmup, repeat=5))) == warned


def test_an_exception_comes_through_unchanged():
    error = KeyError("mine")

    def failing():
        raise error

    for run in (lambda: tallow.timeit(failing), lambda: tallow.compare({"a": failing})):
        with pytest.raises(KeyError) as caught:
            run()
        assert caught.value is error


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda: tallow.timeit(3), "type int can't be called"),
        (lambda: tallow.timeit(int, repeat=0), "repeat is 0"),
        (lambda: tallow.timeit(int, warmup=1.5), "warmup is 1.5"),
        (lambda: tallow.timeit(int, seconds=float("nan")), "seconds is nan"),
        (lambda: tallow.timeit(lambda: (x for x in "ab")), "its work never ran"),
        (lambda: tallow.compare([int]), "nothing to compare"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(tallow.InputError, match=message):
        misuse()


def test_queued_work_is_inside_the_time(clock):
    def work(interrupt):
        threading.Event().wait(0.01)
        clock.sleep(7)

    def function():
        tallow.device("cpu").enqueue(work)

    assert tallow.timeit(function, warmup=0, repeat=2).min == pytest.approx(7)


def test_a_finished_result_is_no_work(model_file):
    model, feeds = tallow.load(model_file, threads=1), {"x": image()}
    pending = model.submit(feeds)
    assert "did no work" in str(tallow.timeit(lambda: pending, warmup=1, repeat=2))
    assert "did no work" not in str(tallow.timeit(lambda: model.submit(feeds), warmup=1, repeat=2))


@dataclasses.dataclass
class Holder:
    content: object


def test_other_libraries_arrays_are_forced_wherever_they_lie(clock, monkeypatch):
    class JaxArray:
        def block_until_ready(self):
            clock.sleep(1)

    class MlxArray:
        pass

    class TorchTensor:
        device = types.SimpleNamespace(type="xpu")

    mlx = types.SimpleNamespace(array=MlxArray, eval=lambda *arrays: clock.sleep(10 * len(arrays)))
    xpu = types.SimpleNamespace(synchronize=lambda device: clock.sleep(100))
    launched = []
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True, synchronize=lambda: launched and clock.sleep(launched.pop())
    )
    monkeypatch.setitem(sys.modules, "mlx.core", mlx)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=TorchTensor, xpu=xpu, cuda=cuda))
    timing = tallow.timeit(
        lambda: (
            launched.append(1000) or {"a": [JaxArray(), (MlxArray(), MlxArray())], "b": Holder(TorchTensor())}
        ),
        repeat=2,
    )
    assert timing.median == pytest.approx(1121) and timing.warnings == []
    kept = MlxArray()
    assert "did no work" in str(tallow.timeit(lambda: kept, repeat=2))


def drifting(clock, rng, milliseconds):
    """On a machine that gets slower, with jitter."""
    return lambda: clock.sleep(milliseconds / 1000 * (1 + clock.now / 2) * rng.uniform(0.9, 1.1))


def test_compare_tells_a_real_difference_from_noise_and_drift(clock):
    rng = random.Random(0)
    same = tallow.compare({name: drifting(clock, rng, 1) for name in "ab"})
    assert not same.is_real and "can't be told apart" in str(same)
    different = tallow.compare({"slow": drifting(clock, rng, 1.2), "quick": drifting(clock, rng, 1)})
    assert different.fastest == "quick" and different.is_real and "a real difference" in str(different)
    assert different.ratio("slow").low < 1.2 < different.ratio("slow").high
    assert not tallow.compare({"a": drifting(clock, rng, 1), "b": drifting(clock, rng, 9)}, repeat=3).is_real


def test_compare_waits_for_spinning_threads(clock):
    def spinner():
        clock.sleep(0.001)
        clock.spin_until = clock.now + 0.1

    def victim():
        clock.sleep(0.002 if clock.now < clock.spin_until else 0.001)

    assert tallow.compare({"spinner": spinner, "victim": victim})["victim"].max == pytest.approx(0.001)


def test_looking_through_a_plain_result_is_not_timed(clock):
    class SlowToRead(list):
        def __iter__(self):
            clock.sleep(1)
            return super().__iter__()

    assert tallow.timeit(lambda: clock.sleep(0.001) or SlowToRead([1]), repeat=2).max == pytest.approx(0.001)
