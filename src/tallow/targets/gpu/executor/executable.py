"""A graph planned for a GPU, its bindings, and their calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import Arrays, Binding, Executable, PlanOptions, variables_of
from tallow.driver.device_arrays import DeviceArray
from tallow.driver.interrupt import Interrupt, cancelled_error
from tallow.driver.pending import Ticket
from tallow.driver.state import outputs_with_state
from tallow.errors import TallowError
from tallow.ir.graph import Graph
from tallow.ir.size_program import compile_sizes
from tallow.ir.types import TensorType
from tallow.ops.attention import Attention
from tallow.passes.decompose import decompose
from tallow.passes.fuse_epilogues import fuse_epilogues
from tallow.passes.fuse_pointwise import fuse_pointwise
from tallow.targets.gpu.executor.arrays import GpuArray
from tallow.targets.gpu.executor.queued_device import QueuedDevice
from tallow.targets.gpu.executor.segments import Bound, CpuSegment, GpuSegment, Run
from tallow.targets.gpu.executor.stream import Finish, Stream
from tallow.targets.gpu.lowering import RULES
from tallow.targets.gpu.lowering.products import attention_block
from tallow.targets.gpu.partition import partition
from tallow.targets.gpu.profiles import Limits, Profile


def _decompose(graph: Graph, limits: Limits) -> None:
    fusable = all(
        attention_block(node.inputs, limits) for node in graph.nodes if isinstance(node.op, Attention)
    )
    if decompose(graph, [op for op in RULES if fusable or op is not Attention]):
        for fuse in (fuse_pointwise, fuse_epilogues):
            fuse(graph)
            graph.prune()


class GpuExecutable(Executable):
    def __init__(self, device: QueuedDevice, graph: Graph, options: PlanOptions, profile: Profile) -> None:
        super().__init__()
        variables = variables_of(graph)
        _decompose(graph, profile.limits)
        self.device, self.frozen = device, [value.is_weight for value in graph.inputs]
        self.routes: list[tuple[list[int], list[int]]] = []
        self.states, self.in_place = dict(graph.states), set[int]()  # The latter, by their inputs.
        self._segments: list[GpuSegment | CpuSegment] = []
        types: dict[int, TensorType] = {}
        for part, reasons, reads, writes in partition(graph, profile.limits):
            self.routes.append((reads, writes))
            self.in_place.update(reads[source] for source in part.states)
            types.update(zip(writes, (value.type for value in part.outputs), strict=True))
            self._segments.append(
                CpuSegment(part, variables, options, reasons)
                if reasons
                else GpuSegment(device, part, variables, options, profile)
            )
        self._types, self._output_count = [types[number] for number in sorted(types)], len(graph.outputs)
        self._sizes = compile_sizes(variables, [size for type_ in self._types for size in type_.shape])

    def _bind(self, sizes: tuple[int, ...]) -> GpuBinding:
        flat = iter(self._sizes(*sizes))
        results = [(tuple(next(flat) for _ in type_.shape), type_.dtype) for type_ in self._types]
        pool.check_fits(results)
        segments = [segment.bind(sizes) for segment in self._segments]
        pool.check_fits(results, max((segment.working_bytes for segment in segments), default=0))
        return GpuBinding(self, segments, results, self._output_count)


class GpuBinding(Binding):
    """Inputs and `out` may be ndarrays or this device's arrays."""

    def __init__(
        self,
        plan: GpuExecutable,
        segments: list[Bound],
        results: list[tuple[tuple[int, ...], np.dtype]],
        count: int,
    ) -> None:
        """`results` are the types of the `count` outputs, and then of what segments pass on."""
        self._device, self._frozen, self._routes = plan.device, plan.frozen, plan.routes
        self._states, self._in_place = plan.states, plan.in_place
        self._segments, self._results, self.outputs = segments, results, results[:count]

    def run(self, inputs: Arrays, out: Arrays | None = None, interrupt: Interrupt | None = None) -> Arrays:
        if not trace.listeners:
            return self._run(inputs, out, interrupt)
        token = trace.tag.set(trace.call_tag())
        try:
            return self._run(inputs, out, interrupt)
        finally:
            trace.tag.reset(token)

    def _run(self, inputs: Arrays, out: Arrays | None, interrupt: Interrupt | None) -> Arrays:
        outputs = self._outputs(inputs, out)
        errors: list[BaseException | None] = []
        if any(isinstance(array, GpuArray) and array.is_unwritten for array in inputs):
            self._device.synchronize()
        with self._device.session.held(interrupt) as stream:
            conclude = self._start(stream, inputs, outputs, interrupt or Interrupt(), errors.append)
            try:
                stream.settle()
            except KeyboardInterrupt:
                conclude(cancelled_error())
                raise
        if errors[0]:
            raise errors[0]
        if interrupt:
            interrupt.check()
        return outputs

    def submit(self, inputs: Arrays, out: Arrays | None = None, after: Sequence[Ticket] = ()) -> Ticket:
        outputs = self._outputs(inputs, out)

        def start(interrupt: Interrupt, finish: Finish) -> None:
            with self._device.session.held(interrupt) as stream:
                self._start(stream, inputs, outputs, interrupt, finish)
                stream.settle() if trace.listeners else stream.flush()

        size = sum(math.prod(array.shape) * array.dtype.itemsize for array in (*inputs, *outputs))
        return self._device.queue.post(start, size, after, outputs)

    def _outputs(self, inputs: Arrays, out: Arrays | None) -> Arrays:
        if self._states:
            return outputs_with_state(self._states, inputs, out, self.outputs)
        if out:
            return out
        with trace.span("allocation", "outputs"):
            return [pool.empty(shape, dtype) for shape, dtype in self.outputs]

    def _start(
        self,
        stream: Stream,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        interrupt: Interrupt,
        finish: Finish,
    ) -> Finish:
        """Records the call. The stream keeps its arrays, and calls `finish` with its error or None."""
        device, checks = self._device, list[Callable[[], None]]()
        results = [GpuArray(device, shape, dtype) for shape, dtype in self._results]
        for position, target in enumerate(outputs):
            if isinstance(target, DeviceArray) and position not in self._states.values():
                results[position] = GpuArray.of(device, target)

        def conclude(error: BaseException | None) -> None:
            try:
                for check in () if error else (*(array.check for array in fed), *checks):
                    check()
            except TallowError as found:
                error = found
            for array in results:
                array.error = error
            finish(error)

        try:
            fed = [
                GpuArray.of_frozen(device, array) if frozen else GpuArray.of(device, array)
                for array, frozen in zip(inputs, self._frozen, strict=True)
            ]
            arrays = fed + results
            for source, position in self._states.items():
                fed[source].is_lasting = fed[source] is inputs[source]
                if fed[source].is_unwritten:  # As on the host, new state may hold anything.
                    fed[source].allocate()
                if source in self._in_place:
                    arrays[len(fed) + position] = fed[source]
            for array in fed:
                array.check()
            for segment, (reads, writes) in zip(self._segments, self._routes, strict=True):
                interrupt.check()
                segment.run(
                    Run(stream, [arrays[n] for n in reads], [arrays[n] for n in writes], interrupt, checks)
                )
            for result, target in zip(arrays[len(fed) :], outputs, strict=False):
                if isinstance(target, GpuArray):  # Another array only where state was copied.
                    target.lease, target.host = result.lease, result.host
                else:
                    result.read(stream, target)
        except BaseException as error:
            conclude(device.session.translated(error))
            raise
        stream.when_done(conclude)
        return conclude
