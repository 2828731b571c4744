"""What a back end implements: a device plans a graph, a plan is bound to sizes, and a binding runs."""

from __future__ import annotations

import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import counters, pool, trace
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Ticket
from tallow.driver.weights import WeightStore
from tallow.ir.graph import Graph
from tallow.ir.sizes import Sym
from tallow.support import system
from tallow.support.forks import cached_property
from tallow.support.lru import Fifo, Lru

MAX_BINDINGS = 128  # For each plan.
MAX_SHARED_FUNCTIONS = 512
# A submit blocks while this many calls, or their arrays of this many bytes, are waiting.
MAX_QUEUED_CALLS, MAX_QUEUED_BYTES = 1024, 1 << 30

Arrays = Sequence[np.ndarray]


class PlanOptions(NamedTuple):
    threads: int
    winograd: bool = True
    precision: str = "f32"
    # For tests: an instruction set by name, and "after" or "before" to give every buffer memory of
    # its own with a guard page on that side. "both" runs each call once either way.
    isa: str | None = None
    guard_pages: str | None = None


def variables_of(graph: Graph) -> list[Sym]:
    """The variables among the sizes and elements of the graph's inputs, in the order that `bind` takes."""
    sizes = [
        size
        for value in graph.inputs
        for size in (*value.shape, *(() if value.elements is None else value.elements.flat))
    ]
    return list(dict.fromkeys(size for size in sizes if isinstance(size, Sym)))


class Binding(ABC):
    """A plan at one set of sizes. Any number of threads may run it at once.

    The caller vouches for the dtypes and shapes of all arrays. Inputs may have any strides. Arrays in
    `out` are dense and writable, and overlap neither the inputs nor each other, except that the output
    of a state is its input. The binding checks that itself.
    """

    outputs: list[tuple[tuple[int, ...], np.dtype]]  # Each one's shape and dtype.
    # Set if its sizes have been growing by this step on each call. Then nobody should keep it.
    step: tuple[int, ...] | None = None

    @abstractmethod
    def run(self, inputs: Arrays, out: Arrays | None = None, interrupt: Interrupt | None = None) -> Arrays:
        """The outputs, which are `out` or else new arrays."""

    def repeater(self, inputs: Arrays, out: Arrays) -> Callable[[], Arrays]:
        """`run` on these very arrays, any number of times. Only their contents may change in between."""
        return functools.partial(self.run, inputs, out)

    @abstractmethod
    def submit(self, inputs: Arrays, out: Arrays | None = None, after: Sequence[Ticket] = ()) -> Ticket:
        """Queues `run` without copying the inputs, or reading them before its turn."""


class Executable(ABC):
    """A planned graph, with all its kernels compiled."""

    can_grow = False  # Whether it has `_bind_grown`.

    def __init__(self) -> None:
        self._trend: tuple[tuple[int, ...], tuple[int, ...]] = (), ()  # The latest new sizes, and their step.
        self._bindings: Lru[Binding] = Lru(MAX_BINDINGS)
        self._binding_lock = system.fork_safe_lock()

    def bound(self, sizes: tuple[int, ...]) -> Binding | None:
        """The binding for `sizes` if it is at hand. This never waits."""
        return self._bindings.get(sizes)

    def bind(self, sizes: tuple[int, ...]) -> Binding:
        """`sizes` are the values of `variables_of(graph)`, and have passed the graph's guards."""
        binding = self._bindings.get(sizes)
        if binding is None:
            with self._binding_lock, trace.span("bind"):
                binding = self._bindings.get(sizes)
                if binding is None:
                    binding = self._bind_new(sizes)
                    counters.count(bindings=1)
        return binding

    def _bind_new(self, sizes: tuple[int, ...]) -> Binding:
        """Sizes that keep growing evenly, as a KV cache's do, will not come again."""
        latest, latest_step = self._trend
        step = tuple(map(operator.sub, sizes, latest))
        self._trend = sizes, step
        if self.can_grow and step == latest_step and any(step) and min(step) >= 0:
            binding = self._bind_grown(sizes, step)
            binding.step = step
            return binding
        return self._bindings.put(sizes, self._bind(sizes))

    def _bind_grown(self, sizes: tuple[int, ...], step: tuple[int, ...]) -> Binding:
        """For the sizes of the latest new binding, plus `step`."""
        raise NotImplementedError

    def pack_weights(self) -> None:  # noqa: B027
        """Packs for every algorithm that some size may choose, where binding would only pack for its own."""

    def saved_form(self) -> Any:
        """What `Device.restore` takes, for a device that has a `plan_identity`. It must pickle."""
        raise NotImplementedError

    @abstractmethod
    def _bind(self, sizes: tuple[int, ...]) -> Binding: ...


class Device(ABC):
    """Somewhere that models run. There is one object for each, from `tallow.device`."""

    name: str
    supports_state = False  # Whether its plans can update inputs in place.
    has_integer_kernels = False  # Whether a quantised network should run on its integers.
    recorded_ops = 0  # By its lazy tensors. It lets a timer tell that a function recorded work and ran none.

    @cached_property
    def functions(self) -> Fifo[Any]:
        """The runtime's functions that all lazy tensors here share, by their structure."""
        return Fifo(MAX_SHARED_FUNCTIONS)

    @cached_property
    def backlog(self) -> deque[weakref.ref[Ticket]]:
        """The latest calls that lazy tensors queued here before their values were asked for."""
        return deque()

    @cached_property
    def weights(self) -> WeightStore:
        return WeightStore()

    @property
    @abstractmethod
    def description(self) -> str:
        """The hardware, in a line."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for everything that was submitted. Errors stay with their own results."""

    @abstractmethod
    def plan(self, graph: Graph, options: PlanOptions) -> Executable:
        """Lowers an optimised graph and compiles its kernels."""

    @abstractmethod
    def enqueue(
        self, work: Callable[[Interrupt], Any], size: int = 0, after: Sequence[Ticket] = ()
    ) -> Ticket:
        """Queues Python that holds `size` bytes. It may run bindings, but must not wait for the queue."""

    def plan_identity(self, options: PlanOptions) -> Any:
        """Its repr is all that a plan depends on, beside graph and options. None if plans can't be saved."""
        return None

    def restore(self, saved: Any, options: PlanOptions) -> Executable:
        """The executable whose `saved_form` this is."""
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """Room on this device for an output: an ndarray or a `DeviceArray`."""
        return pool.empty(shape, dtype)

    def reserve(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """`empty` for state that fills slowly. Where it can, it takes memory only as that is written."""
        return self.empty(shape, dtype)

    def keep(self, array: Any) -> Any:
        """The form in which this device best keeps an array that will never change."""
        return array

    def tune(self) -> list[str]:
        """Times alternative kernels, keeps the best for later plans, and says what it chose."""
        return []

    def chosen(self) -> None:  # noqa: B027
        """Called whenever the device is asked for by name."""

    def idle_bytes(self) -> int:
        """Memory from the host pool that the device only holds for its next call."""
        return 0

    def release_idle(self) -> None:  # noqa: B027
        """Gives that memory back."""

    def __repr__(self) -> str:
        return f"tallow.device({self.name!r})"
