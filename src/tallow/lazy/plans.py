"""The `Function` for each structure of ops. It holds no tensor's data, and outlives the tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver.device import Device
from tallow.ir.graph import Graph
from tallow.ir.program import Stage
from tallow.lazy.derived import take_out_derived
from tallow.lazy.graphs import Structure, build_graph
from tallow.lazy.launches import Queued
from tallow.runtime.calls import Call
from tallow.runtime.function import Function
from tallow.runtime.planned import plan_options

Options = tuple[tuple[str, Any], ...]  # Keyword arguments for `plan_options`.


class _Contents(NamedTuple):
    """Of a tape."""

    arrays: list[Any]  # The leaves, the numbers and the sizes.
    writers: Sequence[Queued]  # The queued calls that write some of the leaves.
    shapes: list[tuple[int, ...]]  # Of the leaves.
    sizes: list[int]


class _TapeStage(Stage):
    """A structure's graph, for the sizes that broadcast and divide in one way."""

    def __init__(self, graph: Graph, device: Device) -> None:
        given = list(graph.inputs)
        self._derived, self._device = take_out_derived(graph), device
        read = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        self._kept = [index for index, value in enumerate(given) if value in read or not value.is_weight]
        graph.inputs = [given[index] for index in self._kept] + graph.inputs[len(given) :]
        super().__init__(graph, [str(position) for position in range(len(graph.outputs))])

    def inputs(self, values: Any) -> list[Any]:
        return self.feeds(values.arrays, values.writers)

    def feeds(self, arrays: list[Any], writers: Sequence[Queued]) -> list[Any]:
        feeds = [arrays[index] for index in self._kept]
        for derived in self._derived:
            array = derived.known(arrays)
            if array is None:
                for writer in writers:
                    writer.wait()
                array = derived.make(arrays, self._device)
            feeds.append(array)
        return feeds


class _TapeBuilder(NamedTuple):
    tape: Structure
    device: Device

    def structure(self, values: Any) -> None:
        return None

    def build(self, values: Any) -> Stage:
        return _TapeStage(build_graph(self.tape, values.shapes, values.sizes), self.device)


def function_for(
    entries: Sequence[tuple], outputs: Sequence[int], device: Device, options: Options = ()
) -> Function:
    key = (tuple(entries), tuple(outputs), options)
    function: Function | None = device.functions.get(key)
    if function is None:
        builder = _TapeBuilder(Structure(key[0], key[1]), device)
        function = device.functions.put(key, Function(builder, device, plan_options(**dict(options))))
    return function


def prepare(
    function: Function,
    leaves: list[Any],
    numbers: list[np.ndarray],
    sizes: list[int],
    writers: Sequence[Queued],
) -> tuple[Call, list[Any]]:
    """The call for a tape with these contents, and the arrays to feed it."""
    shapes = [array.shape for array in leaves]
    arrays = [*leaves, *numbers, np.array(sizes, np.int64)] if sizes else leaves + numbers
    call = function.calls.get(signature := (*shapes, *sizes))  # The dtypes are part of the structure.
    if call is None:
        call = function.prepare(_Contents(arrays, writers, shapes, sizes))
        call.output_types()  # Refuses what can't fit in memory.
        function.calls.put(signature, call)
    stage: Any = call.variant.stage
    return call, stage.feeds(arrays, writers)
