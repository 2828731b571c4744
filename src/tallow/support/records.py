"""A base for the many small immutable classes, of which any one model uses few."""

from __future__ import annotations

import dataclasses
from typing import Any, Self, dataclass_transform

from tallow.support.forks import fork_safe_lock

_lock = fork_safe_lock()


@dataclass_transform(frozen_default=True)
class Record:
    """Subclasses become frozen dataclasses on first use.

    Decorating one takes half a millisecond, which for every op and kernel is a tenth of a warm start.
    """

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        if "_is_finished" not in cls.__dict__:
            _finish(cls)
        return object.__new__(cls)

    def __init_subclass__(cls) -> None:
        for base in cls.__bases__:
            if base is not Record and issubclass(base, Record):
                _finish(base)


def _finish(cls: Any) -> None:
    with _lock:
        if "__dataclass_fields__" not in cls.__dict__:
            cls.__doc__ = cls.__doc__ or cls.__name__  # Or one is made from the signature, slowly.
            dataclasses.dataclass(frozen=True)(cls)
        cls._is_finished = True
