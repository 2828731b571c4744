"""The two kinds of segment: one that records dispatches, and one that crosses to the CPU back end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tallow.driver import registry, trace
from tallow.driver.device import PlanOptions, variables_of
from tallow.driver.interrupt import Interrupt
from tallow.driver.weights import elements_of
from tallow.ir.graph import Graph, Value
from tallow.ir.memory import Buffer
from tallow.ir.size_program import compile_sizes
from tallow.ir.sizes import Sym, evaluator
from tallow.ir.types import INT64, TensorType
from tallow.ops.interpreter import run_reference
from tallow.ops.movement import index_error
from tallow.support.lru import Lru
from tallow.targets.gpu.codegen.types import UINT32
from tallow.targets.gpu.executor.arrays import GpuArray
from tallow.targets.gpu.executor.clocks import TimedStep
from tallow.targets.gpu.executor.memory import Slab
from tallow.targets.gpu.executor.queued_device import QueuedDevice
from tallow.targets.gpu.executor.stream import Stream
from tallow.targets.gpu.executor.template import BoundLayout, Launch, Template
from tallow.targets.gpu.kernels.lookup import FAULT_WORDS
from tallow.targets.gpu.lowering import lower
from tallow.targets.gpu.profiles import Profile

_MAX_RECORDINGS = 4  # For each binding. Calls in flight take turns with a few sets of buffers.


class Run(NamedTuple):
    """One segment's part in one call."""

    stream: Stream
    inputs: list[GpuArray]
    outputs: list[GpuArray]
    interrupt: Interrupt
    checks: list[Callable[[], None]]  # Each raises if the GPU met bad data. They run once it has finished.


class Bound(NamedTuple):
    run: Callable[[Run], None]
    working_bytes: int


class _Binding:
    """What a GPU segment keeps for one set of sizes."""

    def __init__(self, layout: BoundLayout, tables: dict[Buffer, GpuArray]) -> None:
        self.layout, self.tables = layout, tables
        self.fixed: dict[int, Slab] = {}  # The buffers that are the same in every call,
        self.varying = layout.others  # and the others.
        self.recordings: Lru[list[Callable[[], None]]] = Lru(_MAX_RECORDINGS)  # By the slabs that they use.


class CpuSegment:
    def __init__(
        self, graph: Graph, variables: Sequence[Sym], options: PlanOptions, reasons: tuple[str, ...]
    ) -> None:
        origins = tuple(dict.fromkeys(origin for node in graph.nodes for origin in node.origins))
        declined = tuple(f"not on the GPU: {reason}" for reason in reasons)
        self._crossing = trace.StepReport(-1, "crossing to the CPU", origins, 0, 0, declined, 1, ())
        # The segment's inputs need not show the sizes that its own follow from, so one more lists them.
        sizes = Value(TensorType(INT64, (len(variables),)), "sizes")
        sizes.elements = np.array(variables, object)
        graph = Graph([*graph.inputs, sizes], graph.nodes, graph.outputs, graph.facts)
        self._own_sizes = compile_sizes(variables, variables_of(graph))
        self._executable = registry.device("cpu").plan(graph, options)

    def bind(self, sizes: tuple[int, ...]) -> Bound:
        binding, listed = self._executable.bind(tuple(self._own_sizes(*sizes))), np.array(sizes, INT64)

        def run(call: Run) -> None:
            traffic = sum(array.nbytes for array in call.inputs if array.host is None)
            with trace.span("readback", "crossing", self._crossing._replace(traffic=traffic)):
                for array in call.inputs:
                    array.read(call.stream)
                call.stream.settle()
            for check in call.checks:
                check()
            for array in call.inputs:
                array.check()
            hosts = [array.on_host(call.stream) for array in call.inputs]
            for array, result in zip(
                call.outputs, binding.run([*hosts, listed], None, call.interrupt), strict=True
            ):
                array.host = result

        return Bound(run, 0)


class GpuSegment:
    def __init__(
        self,
        device: QueuedDevice,
        graph: Graph,
        variables: Sequence[Sym],
        options: PlanOptions,
        profile: Profile,
    ) -> None:
        self._device, self._session, self._variables = device, device.session, variables
        self._profile, self._poisons = profile, bool(options.guard_pages)
        self._schedule = lower(graph, self._profile, winograd=options.winograd, precision=options.precision)
        self._states = set(graph.states.values())
        self._template = Template(graph, self._schedule, variables, self._profile)
        programs = [step.kernel.program for step in self._schedule.steps]
        self._launcher = self._session.launcher(
            self._template, self._session.compiled(programs, options.threads)
        )
        self._constants: dict[Buffer, GpuArray] = {}

    def bind(self, sizes: tuple[int, ...]) -> Bound:
        layout, tables = self._template.lay_out(sizes), {}
        evaluate = evaluator(dict(zip(self._variables, sizes, strict=True)))
        for buffer in map(self._template.buffers.__getitem__, layout.others):
            if buffer in self._schedule.tables:
                op, origin = self._schedule.tables[buffer]
                tables[buffer] = GpuArray.of(
                    self._device, run_reference(op.map_sizes(evaluate), [], origin)[0]
                )
        return Bound(functools.partial(self._run, _Binding(layout, tables)), sum(layout.arena))

    def _run(self, binding: _Binding, call: Run) -> None:
        template, stream, layout = self._template, call.stream, binding.layout
        faults = GpuArray.of(self._device, np.zeros(FAULT_WORDS, UINT32))
        arrays = {n: self._array(template.buffers[n], binding.tables, faults, call) for n in binding.varying}
        written = [array.allocate() for at, array in enumerate(call.outputs) if at not in self._states]
        for position in self._states:
            call.outputs[position].as_state()
        slabs = {number: array.slab() for number, array in arrays.items()}
        if binding.varying is layout.others:
            binding.fixed = {n: slabs.pop(n) for n in layout.others if self._is_fixed(template.buffers[n])}
            binding.varying = list(slabs)
        arena = self._session.memory.arena(layout.arena)
        if self._poisons:  # A test mode, in which reading what nothing wrote gives NaN.
            for slab, size in [
                *zip(arena, layout.arena, strict=True),
                *((slab, slab.size) for slab in written),
            ]:
                stream.write(slab, np.full(-(-size // 4), 0xFFFFFFFF, UINT32))
        with trace.span("dispatch", "record"):
            self._record(binding, slabs, arena, call)
        if faults.lease:
            faults.host = None
            faults.read(stream)
            call.checks.append(lambda: self._raise_fault(faults))

    def _is_fixed(self, buffer: Buffer) -> bool:
        if packed := self._schedule.packed.get(buffer):
            buffer = packed.view.buffer
        return buffer.kind == "constant" and buffer is not self._schedule.faults

    def _array(self, buffer: Buffer, tables: dict[Buffer, GpuArray], faults: GpuArray, call: Run) -> GpuArray:
        if buffer.kind != "constant":
            return (call.inputs if buffer.kind == "input" else call.outputs)[buffer.position]
        packed = self._schedule.packed.get(buffer)
        if packed is None and buffer.value is None:
            return tables.get(buffer, faults)
        store = self._device.weights
        if packed and packed.view.buffer.kind == "input":
            fed = call.inputs[packed.view.buffer.position]
            if known := store.kept(packed.layout, fed):
                return known
            call.interrupt.check()
            return store.keep(self._weights(packed.of(fed.on_host(call.stream))), packed.layout, fed)
        if buffer not in self._constants:
            call.interrupt.check()
            made = store.constants([packed or buffer], lambda item: self._weights(elements_of(item)))
            self._constants[buffer] = made[0]
        return self._constants[buffer]

    def _weights(self, data: np.ndarray) -> GpuArray:
        array = GpuArray.of(self._device, data)
        array.is_lasting = True
        array.slab()
        return array

    def _record(self, binding: _Binding, varying: dict[int, Slab], arena: list[Slab], call: Run) -> None:
        stream, layout, key = call.stream, binding.layout, (*varying.values(), *arena)
        recordings = None if trace.is_heard() else binding.recordings.get(key)
        if recordings is None:
            slabs = (
                varying
                | binding.fixed
                | {number: arena[slot] for number, slot in self._template.slots.items()}
            )
            if trace.is_heard():
                return self._record_timed(layout, slabs, call)
            recordings = [self._launcher.recording(layout, batch.launches, slabs) for batch in layout.batches]
            binding.recordings.put(key, recordings)
        for index, (batch, record) in enumerate(zip(layout.batches, recordings, strict=True)):
            if index or (stream.seconds and stream.seconds + batch.seconds > self._profile.batch_seconds):
                call.interrupt.check()
                stream.flush()
            record()
            stream.note_work(batch.seconds)

    def _record_timed(self, layout: BoundLayout, slabs: dict[int, Slab], call: Run) -> None:
        call.stream.settle()
        for batch in layout.batches:
            steps = [
                TimedStep(self._launcher.recording(layout, [one], slabs), one.seconds, *self._report(one))
                for one in batch.launches
            ]
            self._device.clock.time(steps, call.interrupt)

    def _report(self, launch: Launch) -> tuple[str, trace.StepReport]:
        kernel, _, work = self._schedule.steps[launch.step]
        amounts, jobs = (launch.flops, launch.traffic), launch.end - launch.first
        return kernel.program.name, trace.StepReport(
            launch.step, work.algorithm, work.origins, *amounts, work.declined, jobs, (), self._device.name
        )

    def _raise_fault(self, faults: GpuArray) -> None:
        assert faults.host is not None
        taken, _, _, size, step = faults.host.tolist()
        if taken:
            error = index_error(int(faults.host[1:3].copy().view(INT64)[0]), size)
            error.origin = self._template.origin(step)
            raise error
