"""The result of a queued call."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Generator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from tallow.driver import trace
from tallow.driver.interrupt import Interrupt, cancelled_error, deadline_after
from tallow.errors import TallowError, TimedOutError

Result = TypeVar("Result")

# Waits come back to Python this often, for Ctrl-C.
WAIT_SLICE_SECONDS = 0.1

# Set around a submit, it completes that call's error before any later call inherits it.
on_failure: ContextVar[Callable[[TallowError], None] | None] = ContextVar("tallow.on_failure", default=None)


class Ticket:
    """A place in a device's queue. The device sets `value` or `error` before `wait` first gives True."""

    def __init__(self, after: Sequence[Ticket] = ()) -> None:
        self.interrupt = Interrupt()
        self.value: Any = None
        self._error: BaseException | None = None
        self._on_failure = on_failure.get()
        self.after = after  # Earlier calls whose outputs this one reads. It fails if one of them does.
        self.tag = trace.call_tag() if trace.listeners else trace.tag.get()

    @property
    def error(self) -> BaseException | None:
        return self._error

    @error.setter
    def error(self, error: BaseException | None) -> None:
        """A traceback holds the call's arrays and this ticket, in a cycle. Only a bug's is worth that."""
        if isinstance(error, TallowError):
            if self._on_failure:
                self._on_failure(error)
            chain: list[BaseException] = [error]
            for link in chain:
                link.__traceback__ = None
                chain += {link.__cause__, link.__context__} - {None, *chain}  # type: ignore[arg-type]
        self._error = error

    def is_finished(self) -> bool:
        raise NotImplementedError

    def wait(self, seconds: float) -> bool:
        """Whether the call finished within `seconds`."""
        raise NotImplementedError

    def wait_until(self, deadline: float) -> bool:
        if self.is_finished():
            return self.wait(0)
        with trace.span("queue wait", "result", self.tag):
            while not self.wait(max(0, min(WAIT_SLICE_SECONDS, deadline - time.monotonic()))):
                if time.monotonic() >= deadline:
                    return False
        return True


def _to_raise(error: BaseException) -> BaseException:
    """A copy, as the traceback that raising adds would lead back to the ticket."""
    if not isinstance(error, TallowError):
        return error
    raised = copy.copy(error)
    raised.__cause__ = error.__cause__
    return raised


class Pending(Generic[Result]):
    """A call that was submitted. Poll it with `done`, wait with `result`, or await it."""

    def __init__(self, ticket: Ticket, present: Callable[[Any], Result]) -> None:
        self._ticket, self._present = ticket, present

    def done(self) -> bool:
        """Whether `result` would return, or raise, without waiting."""
        return self.cancelled() or self._ticket.is_finished()

    def cancel(self) -> bool:
        """Skips the call, or stops it part way. False if it has already finished."""
        if not self._ticket.is_finished():
            self._ticket.interrupt.cancel()
        return self.cancelled()

    def cancelled(self) -> bool:
        return bool(self._ticket.interrupt.flag.value)

    def result(self, timeout: float | None = None) -> Result:
        """The outputs, or the call's error. After a timeout the call goes on, and can be waited for again."""
        ticket, deadline = self._ticket, deadline_after(timeout)
        if not self.cancelled() and not ticket.wait_until(deadline):
            cause = f"the result was not ready within {timeout:g} s"
            raise TimedOutError(cause, remedy="wait for it again, or cancel it")
        if self.cancelled():
            raise cancelled_error()
        if ticket.error:
            raise _to_raise(ticket.error)
        return self._present(ticket.value)

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio

        try:
            while not self.done():
                waiting = asyncio.get_running_loop().run_in_executor(
                    None, self._ticket.wait, WAIT_SLICE_SECONDS
                )
                yield from waiting.__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.result()

    def __repr__(self) -> str:
        return f"<Pending: {'cancelled' if self.cancelled() else 'done' if self.done() else 'queued'}>"
