"""A GPU's queue: one thread that records and submits calls in order, so that a submit only has to post."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tallow.driver import trace
from tallow.driver.device import MAX_QUEUED_BYTES, MAX_QUEUED_CALLS
from tallow.driver.interrupt import Interrupt, cancelled_error
from tallow.driver.pending import WAIT_SLICE_SECONDS, Ticket
from tallow.errors import DeviceError
from tallow.support import system
from tallow.targets.gpu.executor.session import Session
from tallow.targets.gpu.executor.stream import Finish

# Starts a call, and either raises or sees to it that the second argument is called when it has finished.
Start = Callable[[Interrupt, Finish], None]


class QueuedCall(Ticket):
    def __init__(self, size: int, after: Sequence[Ticket]) -> None:
        super().__init__(after)
        self.size, self.submitted = size, time.perf_counter_ns()
        self.finished = threading.Event()

    def is_finished(self) -> bool:
        return self.finished.is_set()

    def wait(self, seconds: float) -> bool:
        return self.finished.wait(seconds)

    def earlier_failure(self) -> BaseException | None:
        failures = (cancelled_error() if one.interrupt.flag.value else one.error for one in self.after)
        return next(filter(None, failures), None)


class Queue:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._reset()
        system.after_fork(self._after_fork)
        atexit.register(self._abandon)

    def _reset(self) -> None:
        self._changed = threading.Condition(system.fork_safe_lock())
        self._waiting: deque[tuple[QueuedCall, Start, contextvars.Context]] = deque()
        self._unfinished: dict[QueuedCall, None] = {}
        self._bytes = 0
        self._thread: threading.Thread | None = None

    def post(self, start: Start, size: int, after: Sequence[Ticket], value: Any = None) -> Ticket:
        ticket = QueuedCall(size, after)
        ticket.value = value
        return self._post(ticket, start)

    def post_python(self, work: Callable[[Interrupt], Any], size: int, after: Sequence[Ticket]) -> Ticket:
        ticket = QueuedCall(size, after)

        def start(interrupt: Interrupt, finish: Finish) -> None:
            self._settle()  # Earlier results need not wait for whatever this does.
            if failure := ticket.earlier_failure():
                raise failure
            ticket.value = work(interrupt)
            finish(None)

        return self._post(ticket, start)

    def _post(self, ticket: QueuedCall, start: Start) -> Ticket:
        self._session.check()
        with self._changed:
            while self._unfinished and (
                len(self._unfinished) >= MAX_QUEUED_CALLS or self._bytes + ticket.size > MAX_QUEUED_BYTES
            ):
                with trace.span("queue wait", "full queue"):
                    self._changed.wait(WAIT_SLICE_SECONDS)
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="tallow gpu queue", daemon=True)
                thread.start()
                self._thread = thread
            self._waiting.append((ticket, start, contextvars.copy_context()))
            self._unfinished[ticket] = None
            self._bytes += ticket.size
            self._changed.notify_all()
        return ticket

    def synchronize(self) -> None:
        """On the queue's own thread, every earlier call has been submitted already."""
        if threading.current_thread() is not self._thread:
            with self._changed:
                tickets = list(self._unfinished)
            for ticket in reversed(tickets):
                ticket.wait_until(math.inf)

    def _serve(self) -> None:
        while True:
            if not self._waiting:
                self._settle()
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                ticket, start, context = self._waiting.popleft()
            context.run(self._begin, ticket, start)
            del ticket, start, context  # They hold the call's arrays.

    def _settle(self) -> None:
        # A failure here has already reached the calls that it concerns.
        with contextlib.suppress(DeviceError), self._session.held() as stream:
            stream.settle()

    def _begin(self, ticket: QueuedCall, start: Start) -> None:
        trace.tag.set(ticket.tag)
        if trace.listeners:
            now, thread = time.perf_counter_ns(), threading.get_ident()
            trace.report(trace.Span("queued", "", ticket.submitted, now, thread, ticket.tag))
        try:
            for earlier in ticket.after:
                if not isinstance(earlier, QueuedCall):  # It is another device's.
                    earlier.wait_until(math.inf)
            if failure := ticket.earlier_failure():
                raise failure
            ticket.interrupt.check()
            start(ticket.interrupt, lambda error: self._finish(ticket, error))
        except BaseException as error:
            self._finish(ticket, error)

    def _finish(self, ticket: QueuedCall, error: BaseException | None) -> None:
        with self._changed:
            if ticket in self._unfinished:
                ticket.error, ticket.after = ticket.earlier_failure() or error, ()
                if ticket.error or ticket.interrupt.flag.value:
                    ticket.value = None
                del self._unfinished[ticket]
                self._bytes -= ticket.size
                ticket.finished.set()
                self._changed.notify_all()

    def _after_fork(self) -> None:
        cause = "this call was still queued when the process forked"
        for ticket in self._unfinished:
            ticket.error, ticket.finished = (
                DeviceError(cause, remedy="wait for it before forking"),
                threading.Event(),
            )
            ticket.finished.set()
        self._reset()

    def _abandon(self) -> None:
        """At exit: no thread may be inside the driver when it is unloaded."""
        for ticket in list(self._unfinished):
            ticket.interrupt.cancel()
        self.synchronize()
        self._settle()
