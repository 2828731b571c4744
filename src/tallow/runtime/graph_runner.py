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


class _Signature(NamedTuple):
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
        self._signatures: Lru[_Signature] = Lru(MOST_BINDINGS)

    def _signature(self, arrays: Arrays) -> _Signature:
        key: list[Any] = [(array.shape, array.dtype) for array in arrays]
        fits = len(arrays) == len(self.graph.inputs)
        if self._watched and fits:
            key += [arrays[index].tobytes() for index in self._watched]
        if known := self._signatures.get(tuple(key)):
            return known
        sizes = self._planned.sizes_for(arrays) if fits else None
        if sizes is None:
            given = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
            taken = ", ".join(str(value.type) for value in self.graph.inputs)
            cause = f"a graph built for ({taken}) does not hold for ({given})"
            raise GraphMismatchError(cause, remedy="build the graph for these arrays")
        flat = iter(self._output_sizes(*sizes))
        outputs = [(tuple(next(flat) for _ in value.shape), value.dtype) for value in self.graph.outputs]
        pool.check_fits(outputs)
        return self._signatures.put(tuple(key), _Signature(sizes, outputs))

    def run(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Reads the arrays now, in place: queued calls that write them must be done."""
        return list(self._planned.bind(self._signature(arrays).sizes).run(arrays))

    def submit(self, *arrays: np.ndarray, after: Sequence[Pending] = ()) -> QueuedOutputs:
        """Queues a call. The arrays are not copied, so nothing but earlier calls may change them.

        `after` lists the calls whose outputs are among the arrays; if one fails, this one does too.
        An input whose elements decide a shape is read at once.
        """
        sizes, types = self._signature(arrays)
        outputs = [pool.empty(shape, dtype) for shape, dtype in types]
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
