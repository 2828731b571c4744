"""Runs a bare graph on positional arrays. Lazy tensors and the tests of kernels are built on this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import pool, registry
from tallow.driver.device import MOST_BINDINGS, Arrays, Device
from tallow.driver.interrupt import Interrupt
from tallow.driver.lru import Lru
from tallow.driver.pending import Pending, Ticket
from tallow.driver.state import outputs_with_state
from tallow.ir.errors import InputError
from tallow.ir.graph import Graph
from tallow.ir.size_program import compile_sizes
from tallow.runtime.planned import PlannedGraph, plan_options


class GraphMismatchError(InputError):
    """The graph's input types or assumptions are not those of the arrays: build one for them."""


class QueuedOutputs(Pending[list[np.ndarray]]):
    """`arrays` exist at once. Until the call is done they are only for later calls that come `after` it."""

    def __init__(self, ticket: Ticket, arrays: list[np.ndarray]) -> None:
        super().__init__(ticket, list)
        self.arrays = arrays


class Match(NamedTuple):
    """What the graph makes of arrays of certain dtypes and shapes."""

    sizes: tuple[int, ...]
    outputs: list[tuple[tuple[int, ...], np.dtype]]


class GraphRunner:
    """`options` are those of `PlanOptions`. The graph is planned on first use, and is left unchanged."""

    def __init__(
        self, graph: Graph, device: str | Device | None = None, threads: int | None = None, **options: Any
    ) -> None:
        self.graph, self.device = graph, registry.device(device)
        self._planned = PlannedGraph(graph, self.device, plan_options(threads, **options))
        sizes = [size for value in graph.outputs for size in value.shape]
        self._output_sizes = compile_sizes(self._planned.variables, sizes)
        self._watched = [index for index, value in enumerate(graph.inputs) if value.elements is not None]
        self._matches: Lru[Match] = Lru(MOST_BINDINGS)

    def match(self, arrays: Sequence[Any]) -> Match | None:
        """None if the graph is not for such arrays. Sizes that no graph could take raise."""
        if len(arrays) != len(self.graph.inputs):
            return None
        key: list[Any] = [(array.shape, array.dtype) for array in arrays]
        key += [np.asarray(arrays[index]).tobytes() for index in self._watched]
        if known := self._matches.get(tuple(key)):
            return known
        sizes = self._planned.sizes_for(arrays)
        if sizes is None:
            return None
        flat = iter(self._output_sizes(*sizes))
        outputs = [(tuple(next(flat) for _ in value.shape), value.dtype) for value in self.graph.outputs]
        pool.check_fits(outputs)
        return self._matches.put(tuple(key), Match(sizes, outputs))

    def _required_match(self, arrays: Sequence[Any]) -> Match:
        if match := self.match(arrays):
            return match
        given = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
        taken = ", ".join(str(value.type) for value in self.graph.inputs)
        cause = f"a graph built for ({taken}) does not hold for ({given})"
        raise GraphMismatchError(cause, remedy="build the graph for these arrays")

    def run(self, *arrays: Any, match: Match | None = None) -> list[np.ndarray]:
        """Reads the arrays now, in place: queued calls that write them must be done.

        A caller who gives a `match` vouches that it is these arrays' own: nothing else is checked.
        """
        return list(self._planned.bind((match or self._required_match(arrays)).sizes).run(arrays))

    def submit(
        self, *arrays: Any, after: Sequence[Pending] = (), match: Match | None = None
    ) -> QueuedOutputs:
        """Queues a call. The arrays are not copied, so nothing but earlier calls may change them.

        `after` lists the calls whose outputs are among the arrays; if one fails, this one does too.
        An input whose elements decide a shape is read at once.
        """
        sizes, types = match or self._required_match(arrays)
        if self.graph.states:
            outputs = list(outputs_with_state(self.graph.states, arrays, None, types))
        else:
            outputs = [self.device.empty(shape, dtype) for shape, dtype in types]
        earlier = [pending._ticket for pending in after]
        if binding := self._planned.bound(sizes):
            return QueuedOutputs(binding.submit(arrays, outputs, earlier), outputs)

        def work(interrupt: Interrupt) -> Arrays:
            return self._planned.bind(sizes, None, interrupt).run(arrays, outputs, interrupt)

        size = sum(array.nbytes for array in (*arrays, *outputs))
        return QueuedOutputs(self.device.enqueue(work, size, earlier), outputs)

    def warm(self) -> None:
        """Plans the graph and compiles its kernels."""
        self._planned.executable()
