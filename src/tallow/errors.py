"""The errors that tallow raises. Each names its cause and a remedy."""

from __future__ import annotations

from typing import Any, NamedTuple


class Origin(NamedTuple):
    """Who asked for some work: an ONNX node, or a line of source inside a module."""

    name: str  # The ONNX node's name, or the module's path.
    kind: str  # "Conv", "matmul", ...
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        if self.file:
            module = f" in {self.name}" if self.name else ""
            return f"{self.kind}{module} at {self.file}:{self.line}"
        return f"node {self.name!r} ({self.kind})"


class TallowError(Exception):
    """The base of every error that tallow raises."""

    def __init__(self, cause: str, *, remedy: str = "", origin: Origin | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.origin = cause, remedy, origin

    def __str__(self) -> str:
        where = f"{self.origin}: " if self.origin else ""
        return where + self.cause + (f"\nTo fix: {self.remedy}" if self.remedy else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause,), self.__dict__


class ModelError(TallowError):
    """The model is damaged, or uses something that tallow does not implement."""


class InputError(TallowError):
    """An argument, or an array given to a model, is not one that it can take."""


class ShapeError(InputError):
    """Sizes do not fit the operation that they reach."""


class DeviceError(TallowError):
    """A device is missing, out of memory or lost."""


class CancelledError(TallowError):
    """The call was cancelled before it finished."""


class TimedOutError(TallowError, TimeoutError):
    """A call, or a wait for one, took longer than its `timeout`."""


def over_limit(what: str, limit: int) -> ModelError:
    return ModelError(
        f"{what}, over tallow's limit of {limit:,}",
        remedy="check that the file is not damaged, or split the model",
    )
