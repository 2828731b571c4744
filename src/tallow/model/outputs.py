"""What calling a model with several outputs returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from tallow.runtime.values import unknown_name


class Outputs(tuple):
    """The outputs in the model's order. Each is also an item and an attribute under its name."""

    _by_name: dict[str, Any]

    def __new__(cls, by_name: Mapping[str, Any]) -> Self:
        made = super().__new__(cls, by_name.values())
        made._by_name = dict(by_name)
        return made

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self._by_name:
            raise unknown_name("output", key, list(self._by_name))
        return self._by_name[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self._by_name:
            raise AttributeError(f"the model has no output called {name!r}")
        return self._by_name[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Outputs, (self._by_name,)

    def _asdict(self) -> dict[str, Any]:
        return dict(self._by_name)
