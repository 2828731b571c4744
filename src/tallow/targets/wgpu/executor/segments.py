"""The two kinds of segment: one that records dispatches, and one that crosses to the CPU back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tallow.driver import counters, pool, registry, trace
from tallow.driver.device import PlanOptions, variables_of
from tallow.driver.interrupt import Interrupt
from tallow.ir.graph import Graph, Value
from tallow.ir.memory import Buffer
from tallow.ir.size_program import compile_sizes
from tallow.ir.sizes import Sym, evaluator
from tallow.ir.types import INT64, TensorType
from tallow.ops.interpreter import run_reference
from tallow.ops.movement import index_error
from tallow.targets.shared.steps import Packed
from tallow.targets.wgpu.executor import native
from tallow.targets.wgpu.executor.arrays import GpuArray
from tallow.targets.wgpu.executor.memory import UNIFORM, Lease, Slab
from tallow.targets.wgpu.executor.stream import Stream
from tallow.targets.wgpu.executor.template import Launch, Layout, Template, pieces
from tallow.targets.wgpu.lowering import lower
from tallow.targets.wgpu.profiles import Profile
from tallow.targets.wgpu.shaders.lookup import FAULT_WORDS
from tallow.targets.wgpu.wgsl.types import UINT32

if TYPE_CHECKING:
    from tallow.targets.wgpu.device import GpuDevice

_MOST_BIND_GROUPS = 4  # For each step. Calls in flight take turns with a few sets of buffers.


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
        device: GpuDevice,
        graph: Graph,
        variables: Sequence[Sym],
        options: PlanOptions,
        profile: Profile,
    ) -> None:
        self._device, self._session, self._variables = device, device.session, variables
        self._profile, self._poisons = profile, bool(options.guard)
        self._schedule = lower(graph, self._profile, winograd=options.winograd)
        self._template = Template(graph, self._schedule, variables, self._profile)
        self._pipelines = self._session.pipelines(
            [step.source for step in self._schedule.steps], options.threads
        )
        self._constants: dict[Any, GpuArray] = {}
        # Bind groups name one uniform buffer, so they serve every size. It holds one layout at a time.
        self._uniforms: Lease | None = None
        self._loaded: Layout | None = None
        self._bind_groups: list[dict[tuple[Slab, ...], tuple[Any, int]]] = [{} for _ in self._pipelines]

    def bind(self, sizes: tuple[int, ...]) -> Bound:
        layout, tables = self._template.lay_out(sizes), {}
        evaluate = evaluator(dict(zip(self._variables, sizes, strict=True)))
        for buffer in map(self._template.buffers.__getitem__, layout.others):
            if buffer in self._schedule.tables:
                op, origin = self._schedule.tables[buffer]
                tables[buffer] = GpuArray.of(
                    self._device, run_reference(op.map_sizes(evaluate), [], origin)[0]
                )
        return Bound(lambda call: self._run(layout, tables, call), sum(layout.arena))

    def _run(self, layout: Layout, tables: dict[Buffer, GpuArray], call: Run) -> None:
        template, stream = self._template, call.stream
        faults = GpuArray.of(self._device, np.zeros(FAULT_WORDS, UINT32))
        arrays = {n: self._array(template.buffers[n], tables, faults, call) for n in layout.others}
        written = [array.allocate() for array in call.outputs]
        slabs = {number: array.slab() for number, array in arrays.items()}
        arena = self._session.memory.arena(layout.arena)
        slabs.update((number, arena[slot]) for number, slot in template.slots.items())
        if self._poisons:  # A test mode, in which reading what nothing wrote gives NaN.
            for slab, size in [
                *zip(arena, layout.arena, strict=True),
                *((slab, slab.size) for slab in written),
            ]:
                stream.write(slab, np.full(size // 4, 0xFFFFFFFF, UINT32))
        with trace.span("dispatch", "record"):
            if self._uniforms is None:
                self._uniforms = self._session.memory.take(template.uniform_bytes, UNIFORM, lasting=True)
            if self._loaded is not layout:
                self._loaded = None
                stream.write(self._uniforms.slab, layout.words)
                self._loaded = layout
            self._record(layout, slabs, self._uniforms.slab, call)
        if faults.lease:
            faults.host = None
            faults.read(stream)
            call.checks.append(lambda: self._raise_fault(faults))

    def _array(self, buffer: Buffer, tables: dict[Buffer, GpuArray], faults: GpuArray, call: Run) -> GpuArray:
        if buffer.kind != "constant":
            return (call.inputs if buffer.kind == "input" else call.outputs)[buffer.position]
        if packed := self._schedule.packed.get(buffer):
            return self._packed(packed, call)
        if buffer.value is None:
            return tables.get(buffer, faults)
        if buffer.value not in self._constants:
            with trace.span("pack", "fold"):
                self._constants[buffer.value] = self._weights(buffer.value.data)
        return self._constants[buffer.value]

    def _weights(self, data: np.ndarray) -> GpuArray:
        array = GpuArray.of(self._device, data)
        array.is_lasting = True
        array.slab()
        return array

    def _packed(self, packed: Packed, call: Run) -> GpuArray:
        """A frozen input's packed forms stay with its array, for every plan that packs alike."""
        view, value = packed.view, packed.view.buffer.value
        assert value is not None
        fed = None if value.is_constant else call.inputs[view.buffer.position]
        known: dict = fed.packed if fed else self._constants
        key = (None if fed else value, *view[1:], packed.pack, packed.options)
        if key not in known:
            call.interrupt.check()
            with trace.span("pack", packed.pack.__name__):
                data = fed.on_host(call.stream) if fed else value.data
                known[key] = self._weights(packed.pack(view.read_from(pool.dense(data)), *packed.options))
            counters.count(weights_packed=1)
        return known[key]

    def _bind_group(self, step: int, slabs: tuple[Slab, ...], uniforms: Slab) -> int:
        known = self._bind_groups[step]
        if slabs not in known:
            with trace.span("bind", "bind group"):
                offset, size = self._template.blocks[step]
                resources = [{"buffer": uniforms.buffer, "offset": offset, "size": size}]
                resources += [{"buffer": slab.buffer} for slab in slabs]
                group = self._session.gpu.create_bind_group(
                    layout=self._pipelines[step].layout,
                    entries=[{"binding": at, "resource": resource} for at, resource in enumerate(resources)],
                )
            if len(known) == _MOST_BIND_GROUPS:
                del known[next(iter(known))]
            known[slabs] = group, native.handle(group)
        return known[slabs][1]

    def _record(self, layout: Layout, slabs: dict[int, Slab], uniforms: Slab, call: Run) -> None:
        stream, template, budget = call.stream, self._template, self._profile.batch_seconds
        clock = self._device.clock if trace.listeners else None
        if clock:
            clock.reset()
            stream.settle()

        def submit() -> None:
            call.interrupt.check()
            clock.collect() if clock else stream.flush()

        for launch in layout.launches:
            step, groups, seconds = launch[:3]
            pipeline = self._pipelines[step].handle
            group = self._bind_group(step, tuple([slabs[number] for number in template.uses[step]]), uniforms)
            ranges = pieces(launch, budget) if seconds > budget else ((0, groups),)
            for first, end in ranges:
                if stream.seconds and (stream.seconds + seconds > budget or (clock and clock.is_full)):
                    submit()
                if len(ranges) > 1:
                    self._loaded = None
                    stream.write(uniforms, np.array([first, end], UINT32), template.blocks[step][0])
                if clock:
                    clock.start(*self._report(launch, (end - first) / groups))
                stream.dispatch(pipeline, group, end - first, seconds / len(ranges))
        if clock:
            submit()

    def _report(self, launch: Launch, share: float) -> tuple[str, trace.StepReport]:
        step = self._schedule.steps[launch.step]
        work, amounts = step.work, (round(launch.flops * share), round(launch.traffic * share))
        return step.source.name, trace.StepReport(
            launch.step,
            work.algorithm,
            work.origins,
            *amounts,
            work.declined,
            launch.groups,
            (),
            self._device.name,
        )

    def _raise_fault(self, faults: GpuArray) -> None:
        assert faults.host is not None
        taken, _, _, size, step = faults.host.tolist()
        if taken:
            error = index_error(int(faults.host[1:3].copy().view(INT64)[0]), size)
            error.origin = self._template.origin(step)
            raise error
