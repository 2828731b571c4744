"""The state of a lazy tensor, and the form in which an op is recorded."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from tallow.driver.device import Device

if TYPE_CHECKING:
    from tallow.lazy.launches import Evaluation, Queued
    from tallow.lazy.sites import Scope, Site

# `(build, *options)`. The op's value is `build(graph_builder, *options, *operands)`. Options are part
# of a plan's structure; a first option that is a string also names the op in reports.
Recipe: TypeAlias = tuple[Any, ...]
# A NumPy scalar reaches `build` as a value without axes, and an int as a size. Neither is structure.
Operand: TypeAlias = "Cell | np.generic | int | None"
Step: TypeAlias = "tuple[Recipe, tuple[Operand, ...], Site]"
Build = TypeVar("Build", bound=Callable[..., Any])

VIEWS: set[Callable[..., Any]] = set()
FILLS: set[Callable[..., Any]] = set()
ELEMENTWISE: set[Callable[..., Any]] = set()


def view(build: Build) -> Build:
    """Marks a recipe that only addresses the elements of its first operand anew."""
    VIEWS.add(build)
    return build


def fill(build: Build) -> Build:
    """Marks a recipe that is cheaper to repeat than to read from memory."""
    FILLS.add(build)
    return build


def keeps_shape(build: Build) -> Build:
    """Marks a recipe that takes operands of any one shape, and gives that shape."""
    ELEMENTWISE.add(build)
    return build


def kind_of(recipe: Recipe) -> str:
    return recipe[1] if len(recipe) > 1 and isinstance(recipe[1], str) else recipe[0].__name__


class Tracing:
    """What one trace by `tallow.compile` has learnt about the function."""

    def __init__(self, options: tuple[Any, ...]) -> None:
        self.options = options
        self.read_sizes = False
        self.unrepeatable = ""  # Why the trace holds for one call only, such as "draws random numbers".
        self.scopes: set[Scope] = set()  # Of the modules that it called.


current_tracing: ContextVar[Tracing | None] = ContextVar("tallow.current_tracing", default=None)


class Cell:
    """Has a `_step` that is still to run, or a `_deferred` call of a compiled function, or is `_stored`.

    Threads share cells without a lock: `_stored` is set before the other two are cleared, and is
    read after them. A stored array never changes.
    """

    __slots__ = (
        "__weakref__",
        "_deferred",
        "_depth",
        "_device",
        "_frozen",
        "_holder",
        "_overwritten",
        "_step",
        "_stored",
        "_tracing",
        "_type",
    )
    _holder: Scope  # Only set for a module's tensor.

    def __init__(
        self,
        type_: tuple[np.dtype, tuple[int, ...]],
        device: Device,
        stored: tuple[Any, Queued | None] | None = None,
        step: Step | None = None,
        depth: int = 0,
        tracing: Tracing | None = None,
    ) -> None:
        self._type, self._device = type_, device
        self._stored = stored  # The array, and the queued call that may still be writing it.
        self._step = step
        self._depth = depth  # The longest chain of steps that ends here.
        self._tracing = tracing  # Set if the value depends on an argument of a function being traced.
        self._deferred: tuple[Evaluation, int] | None = None
        self._frozen = False  # A weight: plans fix its shape, and keep it packed.
        self._overwritten = ""  # Names the call with `inplace=True` that PyTorch would have let change it.

    def _store(self, array: Any, queued: Queued | None) -> None:
        self._stored = array, queued
        self._step = self._deferred = None
        self._depth = 0
