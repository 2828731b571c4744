import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from toy_schedules import (
    Add,
    Below,
    N,
    Unary,
    XToY,
    chain,
    constant,
    executable,
    ramp,
    run_python,
    step,
    vector,
)

import tallow
from tallow.driver import trace
from tallow.driver.device import MAX_BINDINGS
from tallow.driver.interrupt import Interrupt
from tallow.ir.graph import Value
from tallow.ir.sizes import maximum, minimum
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.host import HostOp, Table
from tallow.targets.cpu.executor import call, compiler, jit
from tallow.targets.cpu.isa import ISAS, available_isas
from tallow.targets.cpu.lowering import splits
from tallow.targets.cpu.steps import HostStep, Packed, Work, Zeros

X, Y = vector("input", 0), vector("output", 0)


def run(plan, x, **arguments):
    return plan.bind((len(x),)).run([x], **arguments)[0]


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_job_runs_exactly_once(threads):
    # Adding in place shows a job that ran twice, as well as one that never ran.
    steps = [step(Add(), X, Zeros(4), Y, 0)] + [step(Add(), Y, constant(1), Y, 20)] * 30
    plan = executable(steps, threads)
    for n in [0, 1, 2, 3, 5, 64, 1009] * 20:
        assert_array_equal(run(plan, ramp(n)), ramp(n) + 30)


def test_64_threads_run_every_job_once_also_from_sleep():
    run_python("""
        import time
        from tallow.targets.cpu.steps import Zeros
        X, Y = vector("input", 0), vector("output", 0)
        plan = executable([step(Add(), X, Zeros(4), Y, 0)] + [step(Add(), Y, constant(1), Y, 200)] * 10, 64)
        for n in [1009, 64, 5, 63, 65, 22, 256, 2] * 3:
            assert (plan.bind((n,)).run([ramp(n)])[0] == ramp(n) + 10).all()
            time.sleep(0.005 * (n % 2))
    """)


def test_sleepers_deep_in_the_tree_are_woken_for_a_long_step():
    run_python("""
        import time
        from tallow.driver import trace
        from tallow.targets.cpu.steps import Zeros
        X, Y = vector("input", 0), vector("output", 0)
        binding = executable([step(Add(), X, Zeros(4), Y, 2_000_000)], 64).bind((256,))
        binding.run([ramp(256)])
        spans = []
        for _ in range(10):
            time.sleep(0.05)
            with trace.listening(spans.append):
                binding.run([ramp(256)])
            workers = {w for span in spans if span.phase == "kernels" for w, *_ in span.detail.workers}
            if max(workers) > 20:  # The first three levels have 21 seats.
                break
        assert max(workers) > 20, sorted(workers)
    """)


def test_small_steps_get_fewer_threads_and_large_ones_several_jobs_each():
    counts = [splits.job_count(cycles, 64) for cycles in (5_000, 60_000, 400_000, 10**7)]
    assert counts == [1, 10, 31, 64 * splits.JOBS_PER_THREAD]


def test_calls_side_by_side_keep_their_own_memory():
    plans = [executable(chain(12, delay=30), threads) for threads in (1, 2, 3)]

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(150):
            x = ramp(int(rng.integers(1, 400))) + seed
            assert_array_equal(run(plans[rng.integers(3)], x), x + 12)

    with ThreadPoolExecutor(5) as workers:
        list(workers.map(work, range(5)))


def test_awkward_arrays_are_read_correctly():
    plan = executable(chain(2))
    unaligned = np.frombuffer(b"\0" + ramp(9).tobytes(), np.float32, offset=1)
    for x in [
        ramp(18)[::2],
        ramp(9)[::-1],
        unaligned,
        np.broadcast_to(np.float32(3), 9),
        ramp(9).view(np.recarray),
    ]:
        assert_array_equal(run(plan, x), np.asarray(x) + 2)


def test_plain_addresses_work_where_the_array_layout_is_unknown():
    run_python("""
        from tallow.targets.cpu.executor import array_layout
        array_layout.find_layout = array_layout.ArrayLayout
        binding = executable(chain(3)).bind((9,))
        assert not binding.plan.teams.reads_arrays
        assert (binding.run([ramp(18)[::2]])[0] == 2 * ramp(9) + 3).all()
        assert (Pending(binding.submit([ramp(9)]), list).result()[0] == ramp(9) + 3).all()
    """)


def test_only_the_chosen_algorithm_is_packed_and_no_size_compiles():
    packed = []

    def scaled(array, factor):
        packed.append(factor)
        return array * factor

    w, is_large = constant(1), minimum(maximum(N - 9, 0), 1)
    plan = executable(
        [
            step(Add(), X, Packed(w, scaled, (2,)), Y, 0, jobs=N * (1 - is_large)),
            step(Add(), X, Packed(w, scaled, (3,)), Y, 0, jobs=N * is_large),
            step(Below(123), X, Y, jobs=0),
        ]
    )
    before = tallow.stats()
    for n, added, factors in [(4, 2, [2]), (5, 2, [2]), (20, 3, [2, 3]), (21, 3, [2, 3])]:
        assert_array_equal(run(plan, ramp(n)), ramp(n) + added)
        assert packed == factors
    after = tallow.stats()
    assert (after.kernels_compiled, after.kernels_loaded) == (before.kernels_compiled, before.kernels_loaded)


def test_a_frozen_input_is_packed_once_for_as_long_as_it_lives():
    weights = tallow.device("cpu").weights
    one = TensorType(FLOAT32, (1,))
    value = Value(one)
    value.is_weight = True
    w = Packed(vector("input", 1, size=1, value=value), np.negative)
    binding = executable([step(Add(), X, w, Y, 0)], inputs=[TensorType(FLOAT32, (N,)), one]).bind((3,))
    packs, kept = tallow.stats().weights_packed, len(weights._kept)
    for number in range(5):
        fed = np.full(1, number, np.float32)
        for _ in range(3):
            assert_array_equal(binding.run([ramp(3), fed])[0], ramp(3) - number)
    del fed
    gc.collect()
    assert (tallow.stats().weights_packed, len(weights._kept)) == (packs + 5, kept)


def test_host_steps_and_tables_lie_between_kernels():
    def host(function, source, target):
        op = HostOp("host", function, (TensorType(target.dtype, (N,)),))
        return HostStep(op, [source], [target], Work("host", ()))

    table, text = vector("constant", size=1), vector("temporary", dtype=np.dtype(object))
    a, b = vector("temporary"), vector("temporary")
    steps = [
        step(Add(), X, table, a, 0),
        host(lambda x: np.array([f"{int(i)}0" for i in x], object), a, text),
        host(lambda x: np.array([float(i) for i in x]), text, b),
        step(Add(), b, constant(1), Y, 0),
    ]
    plan = executable(steps, tables={table.buffer: (Table(float, (N,), FLOAT32, (1,)), None)})
    for n in (0, 3, 50, 3):
        assert_array_equal(run(plan, ramp(n)), (ramp(n) + n) * 10 + 1)


def test_a_fault_stops_the_walk_and_names_the_step():
    t = vector("temporary")
    plan = executable([step(Below(7), X, t, name="lookup"), step(Add(), t, constant(1), Y, 0)])
    out = np.zeros(8, np.float32)
    with pytest.raises(tallow.InputError, match=r"'lookup'.*index 7 is out of range for an axis of size 7"):
        run(plan, ramp(8), out=[out])
    assert not out.any()
    assert_array_equal(run(plan, ramp(7)), ramp(7) + 1)


@pytest.mark.parametrize("n", [1 << 45, 1 << 61, 1 << 70])
def test_huge_sizes_are_refused_before_allocating(n):
    plan, peak = executable(chain(4)), tallow.memory().peak
    with pytest.raises(tallow.TallowError, match="smaller"):
        plan.bind((n,))
    assert tallow.memory().peak == peak


def test_the_memory_limit_can_be_set(monkeypatch):
    monkeypatch.setenv("TALLOW_MEMORY_LIMIT", "1M")
    with pytest.raises(tallow.DeviceError, match="limit is 1,048,576"):
        executable(chain(4)).bind((100_000,))


def test_bindings_are_bounded_and_the_recent_ones_stay():
    plan = executable(chain(1))
    favourite = plan.bind((0,))
    for n in range(1, 2 * MAX_BINDINGS):
        plan.bind((n,))
        assert plan.bind((0,)) is favourite
    assert plan.bound((1,)) is None


@pytest.mark.parametrize("threads", [1, 2])
def test_denormals_are_flushed_inside_the_walk_only(threads):
    tiny = np.full(4000, 1e-40, np.float32)
    assert not run(executable([step(Add(), X, Zeros(4), Y, 100)], threads), tiny).view(np.int32).any()
    assert (tiny + tiny).view(np.int32).all()


def test_a_timeout_stops_a_call_and_frees_its_team():
    out = np.zeros(2, np.float32)
    with pytest.raises(tallow.TimedOutError):
        run(executable(chain(2000, delay=10**7)), ramp(2), out=[out], interrupt=Interrupt(0.02))
    assert not out.any()
    assert_teams_are_free()


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_one_long_step_is_stopped_between_its_jobs(threads):
    binding, x = executable(chain(1, delay=10**7), threads).bind((100_000,)), ramp(100_000)
    out = np.zeros_like(x)
    with pytest.raises(tallow.TimedOutError):
        binding.run([x], [out], Interrupt(0.02))
    ticket = binding.submit([x], [out])
    threading.Timer(0.02, ticket.interrupt.cancel).start()
    tallow.synchronize()
    assert (out == 0).sum() > len(x) // 2
    assert_teams_are_free()
    assert_array_equal(run(executable(chain(2), threads), ramp(9)), ramp(9) + 2)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_step_that_pauses_after_every_job_still_runs_each_once(threads, monkeypatch):
    pauses = []
    monkeypatch.setattr(call.NativeCall, "_pauses", lambda self: pauses.append(1) or (0, 0))
    plan = executable([step(Add(), X, Zeros(4), Y, 0)] + [step(Add(), Y, constant(1), Y, 3000)] * 5, threads)
    for n in (1, 2, 3, 7, 200):
        assert_array_equal(run(plan, ramp(n), interrupt=Interrupt()), ramp(n) + 5)
    assert len(pauses) > (1000 if threads == 1 else 30)


def assert_teams_are_free():
    assert not any(crew.words[0] for crew in tallow.device("cpu").teams()._crews)


def test_ctrl_c_interrupts_a_long_call():
    binding, out = executable(chain(2000, delay=10**7)).bind((2,)), np.zeros(2, np.float32)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        binding.run([ramp(2)], [out])
    assert not out.any()
    assert_teams_are_free()


def test_the_trace_shows_each_step_and_worker_on_the_python_clock():
    from time import perf_counter_ns

    binding, spans = executable([*chain(3, delay=1000), step(Below(0), X, Y, jobs=0)]).bind((50,)), []
    with trace.listening(spans.append):
        clock = perf_counter_ns()
        binding.run([ramp(50)])
        finished = perf_counter_ns()
    steps = [span for span in spans if span.phase == "kernels"]
    assert [span.detail.origins[0].name for span in steps] == ["add0", "add1", "add2"]
    for span in steps:
        assert (span.detail.flops, span.detail.jobs) == (50, 50)
        assert all(clock <= span.begin <= b <= e <= span.end <= finished for _, b, e in span.detail.workers)
        clock = span.end


@pytest.mark.parametrize("isa", [isa.name for isa in available_isas()])
def test_calls_into_the_math_library_resolve(isa):
    x = ramp(5) * 0.7
    for name, reference in [("floor", np.floor), ("sin", np.sin)]:
        np.testing.assert_allclose(run(executable([step(Unary(name), X, Y)], isa=isa), x), reference(x), 1e-6)


class Wide(XToY):
    def emit(self, job):
        x = job.arguments.x
        x.store(job.k.fma(x.load(16), (x + 16).load(16), 1.0))


@pytest.mark.skipif(not compiler.IS_X86, reason="about x86's registers")
def test_code_keeps_to_its_instruction_set():
    widest = {"avx512": "%zmm", "avx2": "%ymm", "generic": "%xmm"}
    for isa in available_isas():
        text = jit.assembly(Wide(), ISAS[isa.name])
        assert next(name for name in widest.values() if name in text) == widest[isa.name]
        assert ("vfmadd" in text) == (isa.name != "generic")


@pytest.mark.skipif(sys.platform == "win32", reason="reads the signal that ended a process")
@pytest.mark.parametrize("guard_pages, offset, scratch", [("both", 1, 64), ("both", -1, 64), ("after", 0, 0)])
def test_guard_pages_catch_a_stray_access(guard_pages, offset, scratch):
    assert_array_equal(run(executable(chain(3), guard_pages=guard_pages), ramp(5)), ramp(5) + 3)
    with pytest.raises(subprocess.CalledProcessError) as stopped:
        run_python(f"""
            t = vector("temporary")._replace(offset={offset})
            steps = [step(Add(), vector("input", 0), constant(1), t, 0, scratch={scratch}), *chain(1)]
            executable(steps, guard_pages={guard_pages!r}).bind((5,)).run([ramp(5)])
        """)
    assert -stopped.value.returncode in (signal.SIGSEGV, signal.SIGBUS)
