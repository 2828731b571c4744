"""Lets long work in Python stop when its call does, without knowing of calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


@contextmanager
def checking(check: Callable[[], None] | None) -> Iterator[None]:
    """Checkpoints inside the block call `check`, which raises if the work should stop."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def checkpoint() -> None:
    if check := _check.get():
        check()


def stoppable(items: Iterable[T]) -> Iterator[T]:
    """`items`, with a checkpoint before each."""
    for item in items:
        checkpoint()
        yield item
