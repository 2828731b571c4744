"""The CPU's queue: one thread that takes calls in order, and only needs the GIL for the unusual ones."""

from __future__ import annotations

import _thread
import atexit
import contextvars
import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from tallow.driver import trace
from tallow.driver.device import MAX_QUEUED_BYTES, MAX_QUEUED_CALLS
from tallow.driver.interrupt import Interrupt, cancelled_error
from tallow.driver.pending import WAIT_SLICE_SECONDS, Ticket
from tallow.errors import DeviceError
from tallow.support import system
from tallow.targets.cpu.executor import ring
from tallow.targets.cpu.executor.call import NativeCall
from tallow.targets.cpu.executor.records import FOREVER, Controls, QueueEntry, Ring, Sleeper, new_record
from tallow.targets.cpu.executor.teams import Teams

Work = Callable[[Interrupt], Any]
_Entry = ctypes.c_int64 * QueueEntry.SIZE


class QueuedCall(Ticket):
    """With a `call` it runs natively, and `work` is only the way out if that can't start."""

    def __init__(
        self, queue: Queue, work: Work, size: int, after: Sequence[Ticket], call: NativeCall | None
    ) -> None:
        super().__init__(after)
        self.queue, self.size, self.call = queue, size, call
        self.work: Work | None = work
        self.submitted = time.perf_counter_ns() if trace.listeners else 0
        self.context = contextvars.copy_context()
        if self.submitted:
            self.context.run(trace.tag.set, self.tag)
        self.words = words = _Entry()
        if call:
            words[Controls.CANCEL] = ctypes.addressof(self.interrupt.flag)
            call.interrupt, words[Controls.TRACE] = self.interrupt, call.begin_trace()
            words[Controls.SLICE] = words[Controls.PATIENCE] = FOREVER
            words[QueueEntry.TABLE], words[QueueEntry.ARRAYS] = call.binding.address, call.handle

    def is_finished(self) -> bool:
        return bool(self.words[QueueEntry.WAITER] == QueueEntry.FINISHED)

    def wait(self, seconds: float) -> bool:
        if not self.is_finished() and not self.queue.sleep_on(self, seconds):
            return False
        self.queue.retire()
        return True

    def finish_in_python(self, status: int) -> None:
        """On the queue's thread: whatever native code could not do."""
        try:
            if not (self.call and self.call.resume(status)):
                self.interrupt.check()
                self.inherit_failure()
                if self.work and not self.error:
                    self.value = self.context.run(self.work, self.interrupt)
        except BaseException as error:
            self.error = error

    def inherit_failure(self) -> None:
        for earlier in self.after:
            failure = cancelled_error() if earlier.interrupt.flag.value else earlier.error
            if failure:
                self.error = failure
                return

    def retire(self, thread: int) -> None:
        """Lets go of everything but the result."""
        self.inherit_failure()
        call, self.call, self.work, self.after = self.call, None, None, ()
        if self.error or self.interrupt.flag.value:
            self.value = None
        if self.submitted:
            trace.report(
                trace.Span("queued", "", self.submitted, self.words[QueueEntry.BEGAN], thread, self.tag)
            )
            if call:
                call.report(thread, self.tag)


class Queue:
    def __init__(self, teams: Callable[[], Teams]) -> None:
        self._teams = teams
        self._lock = system.fork_safe_lock()
        self._reset()
        system.after_fork(self._after_fork)
        atexit.register(self._abandon)

    def _reset(self) -> None:
        self._words = new_record(Ring.ENTRIES + MAX_QUEUED_CALLS)
        self._words[Ring.CAPACITY] = MAX_QUEUED_CALLS
        self._address = ctypes.addressof(self._words)
        system.keep_forever(self._words)
        self._calls: dict[int, QueuedCall] = {}  # By their number, from `_retired` on.
        self._retired = self._bytes = 0
        self._thread: int | None = None
        self._server: threading.Thread | None = None
        self._started = threading.Event()
        self._post: Callable[[int, int], Any] = self._post_before_start
        self._await: Callable[..., int] | None = None

    def post(
        self,
        work: Work,
        size: int,
        after: Sequence[Ticket],
        call: NativeCall | None = None,
        value: Any = None,
    ) -> Ticket:
        """`value` is the result if `call` runs natively; otherwise `work` returns it."""
        ticket = QueuedCall(self, work, size, after, call)
        ticket.value = value
        while True:
            with self._lock:
                self.retire()
                number = self._words[Ring.POSTED]
                waiting = number - self._retired
                if not waiting or (waiting < MAX_QUEUED_CALLS and self._bytes + size <= MAX_QUEUED_BYTES):
                    if self._thread is None:
                        self._start()
                    # In this order a Ctrl-C between any two lines loses nothing but this call.
                    self._calls[number] = ticket
                    self._bytes = self._bytes + size if waiting else size
                    self._post(self._address, ctypes.addressof(ticket.words))
                    return ticket
                oldest = self._calls[self._retired]
            with trace.span("queue wait", "full queue"):
                oldest.wait(WAIT_SLICE_SECONDS)

    def retire(self) -> None:
        with self._lock:
            while (ticket := self._calls.get(self._retired)) and ticket.is_finished():
                self._retired, self._bytes = self._retired + 1, self._bytes - ticket.size
                del self._calls[self._retired - 1]
                ticket.retire(self._thread or 0)

    def synchronize(self) -> None:
        if last := self._calls.get(self._words[Ring.POSTED] - 1):
            last.wait_until(math.inf)
        self.retire()

    def sleep_on(self, ticket: QueuedCall, seconds: float) -> bool:
        if self._await is None:
            self._started.wait(seconds)
        elif seconds > 0:
            self._await(self._words[Ring.SHARED], ticket.words, math.ceil(seconds * 1e6))
        return ticket.is_finished()

    # The queue's thread. It compiles its own code, so that not even the first submit waits for that.

    def _start(self) -> None:
        try:
            # `Thread.start` waits for the new thread, and then for milliseconds to get the GIL back.
            self._thread = _thread.start_new_thread(self._serve, ())
        except RuntimeError as error:
            raise DeviceError(
                f"can't start the queue: {error}", remedy="use run() in place of submit()"
            ) from None

    def _post_before_start(self, address: int, entry: int) -> None:
        self._words[Ring.ENTRIES + self._words[Ring.POSTED] % MAX_QUEUED_CALLS] = entry
        self._words[Ring.POSTED] += 1

    def _serve(self) -> None:
        with self._lock:
            if self._server is not None:  # Ctrl-C lost the news that one had been started.
                return
            self._server = threading.current_thread()
        self._server.name = "tallow queue"
        system.never_preempt()  # Or a submit with no core idle would stand still for a time slice.
        try:
            self._words[Ring.SHARED] = self._teams().address
            self._words[Ring.SLEEPER + Sleeper.LOCK] = system.new_native_lock()
            serve, post = ring.Serve().function(), ring.Post().function(keep_gil=True)
            await_ = ring.Await().function()
        except Exception as error:
            self._fail_all(error)
            return
        with self._lock:
            self._post, self._await = post, await_
        self._started.set()
        status = ring.IDLE
        while True:
            status = serve(self._address, int(status != ring.IDLE))
            if status == ring.IDLE:
                self.retire()
            else:
                self._calls[self._words[Ring.SERVED]].finish_in_python(status)

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            for ticket in self._calls.values():
                if not ticket.is_finished():
                    ticket.error, ticket.words[QueueEntry.WAITER] = error, QueueEntry.FINISHED
                ticket.inherit_failure()
            self._reset()

    def _after_fork(self) -> None:
        cause = "this call was still queued when the process forked"
        self._fail_all(
            DeviceError(cause, remedy="wait for it before forking, or submit it again in the child")
        )

    def _abandon(self) -> None:
        """At exit: nothing may be running when Python frees the arrays."""
        for ticket in list(self._calls.values()):
            if not ticket.is_finished():
                ticket.interrupt.cancel()
        self.synchronize()
