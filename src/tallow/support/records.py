"""A base for the many small immutable classes, of which any one model uses few."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

from tallow.support.forks import fork_safe_lock

_lock = fork_safe_lock()


@dataclass_transform(frozen_default=True)
class Record:
    """Subclasses act as frozen dataclasses with plain defaults, and share these methods.

    `dataclass` compiles methods for each class, which is a twentieth of a small model's start.
    """

    _field_defaults: ClassVar[dict[str, Any]]  # Of every field, in order.

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        if "_field_defaults" not in cls.__dict__:
            _find_fields(cls)
        return object.__new__(cls)

    def __init__(self, *fields: Any, **named: Any) -> None:
        own, defaults = self.__dict__, self._field_defaults
        own.update(zip(defaults, fields, strict=False))
        if len(fields) != len(defaults) or named:
            for name in list(defaults)[len(fields) :]:
                own[name] = named.pop(name, defaults[name])
                if own[name] is dataclasses.MISSING:
                    raise TypeError(f"{type(self).__name__} needs {name!r}")
            if named or len(fields) > len(defaults):
                raise TypeError(f"{type(self).__name__} takes {', '.join(defaults)}, once each")

    def _field_values(self) -> tuple[Any, ...]:
        return tuple(map(self.__dict__.__getitem__, self._field_defaults))

    def __eq__(self, other: Any) -> bool:
        return self._field_values() == other._field_values() if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._field_values())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={self.__dict__[name]!r}" for name in self._field_defaults)
        return f"{type(self).__qualname__}({fields})"

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")


def _find_fields(cls: Any) -> None:
    with _lock:
        for each in reversed(cls.__mro__):
            if issubclass(each, Record) and "_field_defaults" not in each.__dict__:
                each.__doc__ = each.__doc__ or each.__name__  # Or one is made from the signature, slowly.
                dataclasses.dataclass(init=False, repr=False, eq=False)(each)
                each._field_defaults = {field.name: field.default for field in dataclasses.fields(each)}
