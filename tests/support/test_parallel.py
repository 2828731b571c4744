import threading

import pytest

import tallow
from tallow.driver import interrupt
from tallow.support import parallel
from tallow.support.checkpoints import checking
from tallow.targets.cpu.executor import compiler, walker
from tallow.targets.cpu.isa import ISAS


def test_items_are_done_once_and_side_by_side():
    meeting, done = threading.Barrier(3, timeout=120), []
    parallel.for_each(lambda item: done.append((item, meeting.wait())), range(9), 3)
    assert sorted(item for item, _ in done) == list(range(9))


def test_an_error_on_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        parallel.for_each(lambda item: 1 / (item - 7), range(20), 3)


def test_a_cancelled_call_stops_between_items():
    call, done = interrupt.Interrupt(), []
    with pytest.raises(tallow.CancelledError), checking(call.check):
        parallel.for_each(lambda item: (done.append(item), call.cancel()), range(20), 1)
    assert done == [0]


def test_llvm_emits_the_same_code_on_several_threads_without_its_lock():
    isa, codes = ISAS["generic"], set()
    source = walker.Start().source(compiler.SYMBOL, isa)
    compiler.prepare()
    parallel.for_each(lambda _: codes.add(compiler.object_code(source, isa)), range(12), 4)
    with compiler._machine_and_module(source, isa) as (machine, module):
        assert codes == {machine.emit_object(module)}
    with compiler._machine_and_module(source, isa) as (machine, module):
        assert compiler._emit_unlocked(machine, module) in codes
