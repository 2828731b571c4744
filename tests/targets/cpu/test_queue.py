import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from toy_schedules import Below, chain, executable, ramp, run_python, step, vector

import tallow
from tallow import Pending
from tallow.driver import trace
from tallow.driver.device import MAX_QUEUED_BYTES, MAX_QUEUED_CALLS


def submit(binding, x, **arguments):
    return Pending(binding.submit([x], **arguments), lambda outputs: outputs[0])


@contextlib.contextmanager
def held_queue(size=0):
    gate = threading.Event()
    tallow.device("cpu").enqueue(lambda interrupt: gate.wait(), size)
    try:
        yield gate
    finally:
        gate.set()
        tallow.synchronize()


@pytest.fixture
def add3():
    return executable(chain(3)).bind((5,))


def test_calls_run_in_order_and_can_feed_each_other(add3):
    x = ramp(5)
    for turn in range(MAX_QUEUED_CALLS + 50):
        out = np.empty(5, np.float32)
        # A reversed view can't be read natively, so Python's entries mix with the others.
        last, x = submit(add3, x[::-1] if turn in (7, 500) else x, out=[out]), out
    assert_array_equal(last.result(), ramp(5) + 3 * (MAX_QUEUED_CALLS + 50))


def test_a_result_can_be_polled_and_waited_for_again(add3):
    with held_queue():
        pending = submit(add3, ramp(5))
        assert not pending.done()
        for timeout in (0, 0.01):
            with pytest.raises(TimeoutError):
                pending.result(timeout)
    assert pending.done() and not pending.cancel()
    assert_array_equal(pending.result(0), ramp(5) + 3)


def test_a_cancelled_call_is_skipped_and_fails_its_readers(add3):
    out = np.zeros(5, np.float32)
    with held_queue():
        first = submit(add3, ramp(5), out=[out])
        reader, other = submit(add3, out, after=[first._ticket]), submit(add3, ramp(5))
        assert first.cancel() and first.done()
    for pending in (first, reader):
        with pytest.raises(tallow.CancelledError):
            pending.result()
    assert not out.any()
    assert_array_equal(other.result(), ramp(5) + 3)


def test_cancel_stops_a_running_call():
    out = np.zeros(2, np.float32)
    pending = submit(executable(chain(2000, delay=10**7)).bind((2,)), ramp(2), out=[out])
    time.sleep(0.02)
    assert pending.cancel()
    tallow.synchronize()
    assert not out.any()


def test_an_error_surfaces_at_its_result_and_at_its_readers(add3):
    failing, out = executable([step(Below(4), vector("input", 0), vector("output", 0))]).bind((5,)), ramp(5)
    bad = submit(failing, ramp(5), out=[out])
    reader, good = submit(add3, out, after=[bad._ticket]), submit(add3, ramp(5))
    tallow.synchronize()
    for pending in (reader, bad):
        with pytest.raises(tallow.InputError, match="index 4"):
            pending.result()
    assert_array_equal(good.result(), ramp(5) + 3)


@pytest.mark.skipif(sys.platform == "win32", reason="calls usleep")
def test_the_queue_advances_while_the_caller_keeps_the_gil():
    binding = executable(chain(3, delay=10**5)).bind((5,))
    submit(binding, ramp(5)).result()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        waiting = [submit(binding, ramp(5)) for _ in range(20)]
        for _ in range(5000):
            if not waiting[-1].done():
                ctypes.PyDLL(None).usleep(1000)
        assert waiting[-1].done()
    finally:
        sys.setswitchinterval(interval)


def test_a_full_queue_blocks_and_says_so(add3):
    spans = []
    with held_queue(MAX_QUEUED_BYTES) as gate, trace.listening(spans.append):
        threading.Timer(0.02, gate.set).start()
        pending = submit(add3, ramp(5))
        assert gate.is_set()
        pending.result()
    assert {("queue wait", "full queue"), ("queued", ""), ("kernels", "Add")} <= {span[:2] for span in spans}


def test_spans_carry_the_tag_of_their_submit(add3):
    spans = []
    with trace.listening(spans.append), held_queue():
        for name, x in [("native", ramp(5)), ("python", ramp(10)[::2])]:
            token = trace.tag.set(name)
            submit(add3, x)
            trace.tag.reset(token)
    assert [span.tag for span in spans if span.phase == "kernels"].count("native") == 3
    assert [span.tag for span in spans if span.phase == "kernels"].count("python") == 3


def test_a_finished_call_lets_go_of_its_inputs(add3):
    x = ramp(5)
    alive, pending = weakref.ref(x), submit(add3, x)
    del x
    pending.result()
    assert alive() is None


def test_many_threads_submit_cancel_and_wait():
    plan = executable(chain(4, delay=50))
    shared = submit(executable(chain(50, delay=10**5)).bind((2,)), ramp(2))

    def work(seed):
        assert_array_equal(shared.result(), ramp(2) + 50)
        rng = np.random.default_rng(seed)
        for n in rng.integers(1, 60, 200).tolist():
            pending = submit(plan.bind((n,)), ramp(n))
            if n % 5 or not pending.cancel():
                assert_array_equal(pending.result(), ramp(n) + 4)

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(work, range(4)))
    tallow.synchronize()


def test_results_can_be_awaited_without_blocking_the_loop(add3):
    async def main(gate):
        doomed = submit(add3, ramp(5))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(doomed, 0.01)
        assert doomed.cancelled()
        asyncio.get_running_loop().call_later(0.01, gate.set)
        return await asyncio.gather(*[submit(add3, ramp(5) + i) for i in range(3)])

    with held_queue() as gate:
        assert_array_equal(asyncio.run(main(gate)), [ramp(5) + 3 + i for i in range(3)])


def test_ctrl_c_interrupts_a_wait(add3):
    with held_queue():
        pending = submit(add3, ramp(5))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
            pending.result()
    assert_array_equal(pending.result(), ramp(5) + 3)


def test_exit_with_work_in_flight_is_clean():
    done = run_python("""
        import threading, time
        slow = executable(chain(2000, delay=10**7)).bind((2,))
        threading.Thread(target=slow.run, args=([ramp(2)],), daemon=True).start()
        for _ in range(20):
            slow.submit([ramp(2)])
        time.sleep(0.1)
    """)
    assert done.stderr == ""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_compiles_and_submits():
    run_python("""
        n = 100_000
        binding = executable(chain(3)).bind((n,))
        mine = Pending(binding.submit([ramp(n)]), list).result()[0]
        stuck = Pending(executable(chain(2000, delay=10**7)).bind((2,)).submit([ramp(2)]), list)
        if os.fork() == 0:
            mine[:] = 0
            assert (binding.run([ramp(n)])[0] == ramp(n) + 3).all()
            fresh = executable([step(Unary("fabs"), vector("input", 0), vector("output", 0))]).bind((4,))
            assert (Pending(fresh.submit([-ramp(4)]), list).result()[0] == ramp(4)).all()
            try:
                stuck.result()
            except tallow.DeviceError:
                sys.exit(42)
            sys.exit(1)
        stuck.cancel()
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 42
        assert (mine == ramp(n) + 3).all()
    """)
