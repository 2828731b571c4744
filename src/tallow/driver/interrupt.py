"""How a call is stopped early."""

from __future__ import annotations

import ctypes
import math
import numbers
import time

from tallow.errors import CancelledError, InputError, TimedOutError


def deadline_after(timeout: float | None) -> float:
    """A time on the clock of `time.monotonic`; infinite without a timeout."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise InputError(f"timeout is {timeout!r}", remedy="give a number of seconds, or None for no limit")
    return time.monotonic() + timeout


def cancelled_error() -> CancelledError:
    return CancelledError("the call was cancelled", remedy="submit it again if its result is needed")


class Interrupt:
    """One call's deadline, and its cancel flag, which native code reads between jobs."""

    __slots__ = ("deadline", "flag", "timeout")

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout, self.deadline, self.flag = timeout, deadline_after(timeout), ctypes.c_int64()

    def cancel(self) -> None:
        self.flag.value = 1

    def check(self) -> None:
        if self.flag.value:
            raise cancelled_error()
        if time.monotonic() > self.deadline:
            raise TimedOutError(
                f"the call did not finish within {self.timeout:g} s",
                remedy="raise the timeout or use smaller inputs; a first call also plans and compiles",
            )
