"""Makes `fork` safe while other threads use tallow. It lies in `ir` because every layer has locks.

A child has only the thread that forked, so what another thread held would stay locked there, and half
done. A fork therefore waits until it holds all of tallow's locks, and no other thread imports for tallow.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

MAX_FORK_DELAY = 60  # Seconds. A lock that is still held then is opened in the child as it is.
_RETRY_SECONDS = 0.001
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_registering: Any = threading.RLock()
_forking = threading.local()  # Its `held` are the locks that this thread took in order to fork.


def fork_safe_lock(make: Callable[[], Any] = threading.RLock) -> Any:
    """A lock that no other thread holds at a fork. Don't hold one while waiting for the program's own code.

    `with fork_safe_lock():` only keeps forks out, as round a library that has locks of its own.
    """
    with _registering:
        _locks.add(lock := make())
    return lock


def after_fork(reset: Callable[[], None]) -> None:
    """For what a child must forget, such as threads. The locks are open by then."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's computes under a lock."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            self.lock = fork_safe_lock()


def _imports_for_tallow(frame: FrameType | None) -> bool:
    """Python locks a module while it is imported, and does not open that lock in a child."""
    is_importing = False
    while frame:
        code = frame.f_code
        if code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break  # Further out is at most `tallow exec`, which runs a whole program.
        is_importing |= code.co_filename.startswith("<frozen importlib")
        if code.co_filename.startswith(_PACKAGE) and (is_importing or code.co_name == "<module>"):
            return True
        frame = frame.f_back
    return False


def _try_to_hold_all() -> bool:
    """Without blocking, so that the order in which threads take them does not matter."""
    if not _registering.acquire(blocking=False):
        return False
    _forking.held.append(_registering)
    for lock in list(_locks):
        if not lock.acquire(blocking=False):
            return False
        _forking.held.append(lock)
    own = threading.get_ident()
    return not any(_imports_for_tallow(top) for thread, top in sys._current_frames().items() if thread != own)


def _before_fork() -> None:
    _forking.held, deadline = [], time.monotonic() + MAX_FORK_DELAY
    while not _try_to_hold_all() and time.monotonic() < deadline:
        _let_go()
        time.sleep(_RETRY_SECONDS)


def _let_go() -> None:
    held = getattr(_forking, "held", [])  # This module may have been imported in the middle of a fork.
    while held:
        held.pop().release()


def _in_child() -> None:
    _let_go()
    for lock in (_registering, *_locks):
        if not (hasattr(lock, "_is_owned") and lock._is_owned()):
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_let_go, after_in_child=_in_child)
