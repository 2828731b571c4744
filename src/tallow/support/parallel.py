"""Spreads one-off work that releases the GIL, such as compiling and packing, over threads."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from tallow.support.checkpoints import checkpoint

Item = TypeVar("Item")

_MAX_THREADS = 8  # The Python between the releases leaves no room for more.


def for_each(work: Callable[[Item], object], items: Iterable[Item], threads: int) -> None:
    """The caller takes the first item. An error, a timeout or Ctrl-C stops them all between items."""
    waiting = deque(items)
    errors: list[BaseException] = []

    def drain(taken: list[Item]) -> None:
        try:
            while not errors:
                try:
                    item = taken.pop() if taken else waiting.popleft()
                except IndexError:
                    return
                checkpoint()
                work(item)
        except BaseException as error:
            errors.append(error)

    helpers, first = [], [waiting.popleft()] if waiting else []
    try:
        with contextlib.suppress(RuntimeError):  # The system allows no more threads, or Python is ending.
            for _ in range(min(threads - 1, len(waiting), _MAX_THREADS - 1)):
                helper = threading.Thread(target=contextvars.copy_context().run, args=(drain, []))
                helper.start()
                helpers.append(helper)
        drain(first)
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
