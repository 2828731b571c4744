"""Runs a bare graph on positional arrays, for self-tests and measurements."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallow.driver import registry
from tallow.driver.device import Device
from tallow.driver.pending import Pending
from tallow.errors import InputError
from tallow.ir.graph import Graph
from tallow.ir.program import Stage
from tallow.runtime.function import Function
from tallow.runtime.planned import plan_options


class _OnlyStage(Stage):
    """Its own builder, which can make no other."""

    def inputs(self, values: Any) -> list[Any]:
        return list(values)

    def structure(self, values: Any) -> int:
        return len(values)

    def build(self, values: Any) -> Stage:
        given = ", ".join(f"{array.dtype}{list(array.shape)}" for array in values)
        taken = ", ".join(str(value.type) for value in self.graph.inputs)
        cause = f"a graph built for ({taken}) does not hold for ({given})"
        raise InputError(cause, remedy="build the graph for these arrays")


class GraphRunner:
    """`options` are those of `PlanOptions`. The graph is planned on first use, and is left unchanged."""

    def __init__(
        self, graph: Graph, device: str | Device | None = None, threads: int | None = None, **options: Any
    ) -> None:
        self.graph, self.device = graph, registry.device(device)
        stage = _OnlyStage(graph, [str(position) for position in range(len(graph.outputs))])
        self.function = Function(stage, self.device, plan_options(threads, **options))
        self.function.variants.add(stage, len(graph.inputs))

    def run(self, *arrays: Any) -> list[np.ndarray]:
        return list(self.function.prepare(arrays).run(arrays))

    def submit(self, *arrays: Any) -> Pending[list[np.ndarray]]:
        """The arrays are not copied, so nothing but earlier calls may change them."""
        return Pending(self.function.prepare(arrays).submit(arrays), list)
