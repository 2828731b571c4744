"""The plans for each structure of ops. They hold no tensor's data, and outlive the tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.driver.device import MOST_BINDINGS, Device
from tallow.driver.lru import Lru
from tallow.lazy.derived import take_out_derived
from tallow.lazy.graphs import Structure, build_graph
from tallow.ops.host import HostOp
from tallow.ops.movement import Gather
from tallow.runtime.graph_runner import GraphRunner, Match

MOST_STRUCTURES = 512
MOST_VARIANTS = 32

Options = tuple[tuple[str, Any], ...]  # Keyword arguments for a GraphRunner.


class Variant:
    """A structure's graph, for the sizes that broadcast and divide in one way."""

    def __init__(self, plans: Plans, shapes: Sequence[tuple[int, ...]], sizes: Sequence[int]) -> None:
        graph = build_graph(plans.structure, shapes, sizes)
        given = list(graph.inputs)
        self._derived, self.device = take_out_derived(graph), plans.device
        read = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        self._kept = [index for index, value in enumerate(given) if value in read or not value.frozen]
        graph.inputs = [given[index] for index in self._kept] + graph.inputs[len(given) :]
        self.checks_data = any(isinstance(node.op, Gather | HostOp) for node in graph.nodes)
        self.is_on_host = plans.device.name == "cpu"
        self.has_run = False
        self.runner = GraphRunner(graph, plans.device, **dict(plans.options))

    def feeds(self, arrays: list[Any], writers: Sequence[Any]) -> list[Any]:
        """The graph's inputs, from the tape's. `writers` are the queued calls that write some of them."""
        feeds = [arrays[index] for index in self._kept]
        for derived in self._derived:
            array = derived.known(arrays)
            if array is None:
                for writer in writers:
                    writer.wait()
                array = derived.make(arrays, self.device)
            feeds.append(array)
        return feeds


class Route(NamedTuple):
    variant: Variant
    match: Match


class Plans:
    def __init__(self, structure: Structure, device: Device, options: Options) -> None:
        self.structure, self.device, self.options = structure, device, options
        self._variants: list[Variant] = []
        self._routes: Lru[Route] = Lru(MOST_BINDINGS)

    def route(
        self, leaves: list[Any], numbers: list[np.ndarray], sizes: list[int], writers: Sequence[Any]
    ) -> tuple[Route, list[Any]]:
        """The way to run a tape with these contents, and the arrays to feed it."""
        shapes = [array.shape for array in leaves]
        arrays = [*leaves, *numbers, np.array(sizes, np.int64)] if sizes else leaves + numbers
        key = (*shapes, *sizes)
        if route := self._routes.get(key):
            return route, route.variant.feeds(arrays, writers)
        for variant in self._variants:
            feeds = variant.feeds(arrays, writers)
            if match := variant.runner.match(feeds):
                return self._routes.put(key, Route(variant, match)), feeds
        with trace.span("plan", "tensor ops"):
            variant = Variant(self, shapes, sizes)
        self._variants = [variant, *self._variants[: MOST_VARIANTS - 1]]
        feeds = variant.feeds(arrays, writers)
        match = variant.runner.match(feeds)
        assert match, "a graph holds for the sizes that it was built for"
        return self._routes.put(key, Route(variant, match)), feeds


# Large structures are slow to hash, and an Lru would hash them twice.
_plans: dict[tuple, Plans] = {}


def plans_for(
    entries: Sequence[tuple], outputs: Sequence[int], device: Device, options: Options = ()
) -> Plans:
    key = (tuple(entries), tuple(outputs), device, options)
    plans = _plans.get(key)
    if plans is None:
        plans = _plans[key] = Plans(Structure(key[0], key[1]), device, options)
        for oldest in list(_plans)[:-MOST_STRUCTURES]:
            _plans.pop(oldest, None)
    return plans
