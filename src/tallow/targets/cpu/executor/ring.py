"""The generated code of the queue, which goes from one call to the next without the GIL."""

from __future__ import annotations

from typing import Any

from tallow.targets.cpu.codegen.builder import I64, Operand, Val
from tallow.targets.cpu.executor.records import QueueEntry, Ring, Shared, Status
from tallow.targets.cpu.executor.routine import Native, Routine, record
from tallow.targets.cpu.executor.walker import IDLE_BUSY, IDLE_POLITE

IDLE = -1  # What Serve returns when it has had nothing to do for a while.
_IDLE_MICROSECONDS = 1_000_000
_POLL_MICROSECONDS = 1000


def _slot(ring: Val, number: Val) -> Val:
    return ring + Ring.ENTRIES + number % ring[Ring.CAPACITY]


def _finish(k: Native, ring: Val, entry: Val) -> None:
    """Python may free the entry as soon as it is marked."""
    k.add(ring + Ring.SERVED, 1)
    waiter = k.swap(entry + QueueEntry.WAITER, QueueEntry.FINISHED)
    with k.when(waiter.differs(0)):
        k.invoke(k.shared[Shared.RELEASE], waiter)


class Serve(Routine):
    """Runs entries until one needs Python, and returns its Status.

    With its second argument set, it first marks the entry that it last came back with as finished.
    """

    arity = 2

    def body(self, k: Native, *parameters: Any) -> Operand:
        ring, resumed = record(parameters[0]), parameters[1]
        k.shared = record(ring[Ring.SHARED])
        with k.when(resumed.differs(0)):
            _finish(k, ring, record(_slot(ring, ring[Ring.SERVED])[0]))

        def ready() -> Val:
            return k.read(ring + Ring.POSTED) > ring[Ring.SERVED]

        with k.forever([resumed]) as loop:
            called, has_worked = k.new_label(), loop.carried[0].differs(0)
            with k.forever():
                k.spin(ready, called, IDLE_BUSY, IDLE_POLITE)
                began = k.now()
                k.sleep(ring + Ring.SLEEPER, ready, k.select(has_worked, _IDLE_MICROSECONDS, -1))
                k.exit_if(ready(), called)
                k.leave_if(k.now() - began >= _IDLE_MICROSECONDS * 1000, IDLE)
            k.end_at(called)
            entry = record(_slot(ring, ring[Ring.SERVED])[0])
            entry[QueueEntry.BEGAN] = k.now()
            k.leave_if(entry[QueueEntry.TABLE].equals(0), Status.NEEDS_PYTHON)
            status = k.invoke(
                k.shared[Shared.START], entry[QueueEntry.TABLE], entry[QueueEntry.ARRAYS], entry
            )
            k.leave_if(status.differs(Status.DONE), status)
            _finish(k, ring, entry)
            loop.carried = [k.lift(1)]
        return IDLE


class Post(Routine):
    """Adds an entry to a ring that has room, for one thread at a time."""

    arity = 2

    def body(self, k: Native, *parameters: Any) -> Operand:
        ring, entry = record(parameters[0]), parameters[1]
        k.shared = record(ring[Ring.SHARED])
        _slot(ring, ring[Ring.POSTED]).store(entry)
        k.add(ring + Ring.POSTED, 1)
        k.wake(ring + Ring.SLEEPER)
        return 0


class Await(Routine):
    """(shared, entry, microseconds) gives 1 if the entry has finished, and may give 0 early."""

    arity = 3

    def body(self, k: Native, *parameters: Any) -> Operand:
        k.shared, waiter = record(parameters[0]), record(parameters[1]) + QueueEntry.WAITER
        microseconds = parameters[2]

        def finished() -> Val:
            return k.read(waiter).equals(QueueEntry.FINISHED)

        k.leave_if(finished() | microseconds.equals(0), finished().to(I64))
        lock = k.invoke(k.shared[Shared.NEW_LOCK])
        k.leave_if(lock.equals(0), 0)
        k.acquire(lock, 0)

        def be_woken() -> None:
            with k.when(~k.acquire(lock, microseconds)):
                with k.when(~k.replace(waiter, lock, 0)):  # Too late to withdraw: the release is coming.
                    k.acquire(lock)

        def poll() -> None:
            with k.when(~finished()):
                k.acquire(lock, k.min(microseconds, _POLL_MICROSECONDS))

        # An entry has room for one waiter's lock; any others poll.
        k.either(k.replace(waiter, 0, lock), be_woken, poll)
        k.invoke(k.shared[Shared.RELEASE], lock)
        k.invoke(k.shared[Shared.FREE_LOCK], lock)
        return finished().to(I64)
