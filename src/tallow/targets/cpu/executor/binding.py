"""A plan at one set of sizes, and Python's part in running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import Arrays, Binding
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Ticket
from tallow.driver.state import outputs_with_state
from tallow.driver.weights import WeightStore
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import evaluator
from tallow.ops.interpreter import run_reference
from tallow.targets.cpu.executor import weights
from tallow.targets.cpu.executor.call import Call
from tallow.targets.cpu.executor.queue import Queue
from tallow.targets.cpu.executor.teams import Teams
from tallow.targets.cpu.executor.template import Template
from tallow.targets.cpu.steps import HostStep, Schedule


class Plan(NamedTuple):
    """What the bindings of one executable share."""

    schedule: Schedule
    template: Template
    store: WeightStore
    constants: weights.Constants
    teams: Teams
    queue: Queue
    guarded: Callable[[int], np.ndarray] | None


class Layout(NamedTuple):
    """What follows from the sizes."""

    sizes: tuple[int, ...]
    words: np.ndarray  # The `Table` record.
    jobs: np.ndarray
    offsets: np.ndarray  # Of the temporaries, in the arena.
    outputs: list[tuple[tuple[int, ...], np.dtype]]
    separate_sizes: list[int]
    scratch_sizes: np.ndarray
    tables: dict[Buffer, np.ndarray]


class CpuBinding(Binding):
    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.plan, self.layout, self.outputs = plan, layout, layout.outputs
        self.address = pool.address_of(layout.words)
        self._start, self._states = plan.teams.start, plan.template.states
        self._makers = [(pool.allocator(shape, dtype), shape, dtype) for shape, dtype in layout.outputs]
        self._frozen: weights.FrozenForms | None = None
        if listed := plan.template.frozen.listed:
            needed = plan.template.frozen.needed(layout.jobs).tolist()
            uses = [use if is_needed else None for use, is_needed in zip(listed, needed, strict=True)]
            self._frozen = weights.FrozenForms(plan.store, uses, plan.guarded)
        self._is_plain = plan.teams.reads_arrays and not layout.separate_sizes and bool(layout.outputs)
        self._evaluate: Callable[[Any], Any] | None = None
        self._host_steps: dict[int, tuple] = {}
        self.trace_buffer: Any = None  # The ctypes type of a traced call's times.
        self._reports: list[tuple[trace.Phase, str, trace.StepReport]] | None = None

    def run(self, inputs: Arrays, out: Arrays | None = None, interrupt: Interrupt | None = None) -> Arrays:
        if self._states:
            out = outputs_with_state(self._states, inputs, out, self.outputs)
        if interrupt or trace.listeners or not self._is_plain:
            return self._run_attended(inputs, out, interrupt)
        outputs = out or [make(shape, dtype) for make, shape, dtype in self._makers]
        arrays = (*inputs, *outputs, *self._packed(inputs)) if self._frozen else (*inputs, *outputs)
        try:
            status = self._start(self.address, id(arrays), None)
            if status and not Call(self, arrays).carry_on(status):
                self._run_attended(inputs, outputs, None)
        except BaseException:
            self.plan.teams.release(id(arrays))
            raise
        return outputs

    def _run_attended(self, inputs: Arrays, out: Arrays | None, interrupt: Interrupt | None) -> Arrays:
        with trace.span("dispatch"):
            outputs = out or self._new_outputs()
            with trace.span("upload"):
                readable = [pool.dense(array) for array in inputs]
            packed = self._packed(inputs)
            if outputs:
                Call(self, (*readable, *outputs, *self._new_separate(), *packed), interrupt).run()
        return outputs

    def _packed(self, inputs: Arrays) -> weights.Forms:
        return (self._frozen and self._frozen.find(inputs, pack=True)) or ()

    def _new_outputs(self) -> list[np.ndarray]:
        with trace.span("allocation", "outputs"):
            return [make(shape, dtype) for make, shape, dtype in self._makers]

    def _new_separate(self) -> list[np.ndarray]:
        pairs = zip(self.layout.separate_sizes, self.plan.template.separate.values(), strict=True)
        allocate = self.plan.guarded or pool.aligned_bytes
        return [
            np.empty(size // dtype.itemsize, dtype) if dtype.hasobject else allocate(size)
            for size, dtype in pairs
        ]

    def submit(self, inputs: Arrays, out: Arrays | None = None, after: Sequence[Ticket] = ()) -> Ticket:
        if self._states:
            out = outputs_with_state(self._states, inputs, out, self.outputs)
        outputs = out or self._new_outputs()
        size = sum([array.nbytes for array in (*inputs, *outputs)])
        packed = self._frozen.find(inputs, pack=False) if self._frozen else ()

        def in_python(interrupt: Interrupt) -> Arrays:
            return self.run(inputs, outputs, interrupt)

        if packed is None or not self._is_plain or self.plan.guarded:
            return self.plan.queue.post(in_python, size, after)
        return self.plan.queue.post(in_python, size, after, Call(self, (*inputs, *outputs, *packed)), outputs)

    def evaluate(self, size: Any) -> Any:
        if self._evaluate is None:
            self._evaluate = evaluator(
                dict(zip(self.plan.template.variables, self.layout.sizes, strict=True))
            )
        return self._evaluate(size)

    def step_reports(self) -> list[tuple[trace.Phase, str, trace.StepReport]]:
        """Each step's phase, name, and report without its workers."""
        if self._reports is None:
            reports: list[tuple[trace.Phase, str, trace.StepReport]] = []
            for index, step in enumerate(self.plan.schedule.steps):
                work, jobs = step.work, int(self.layout.jobs[index])
                flops, traffic = self.evaluate((work.flops, work.traffic))
                detail = trace.StepReport(
                    index, work.algorithm, work.origins, flops, traffic, work.declined, jobs, ()
                )
                if isinstance(step, HostStep):
                    reports.append(("host steps", step.op.name, detail))
                else:
                    reports.append(("kernels", step.kernel.name, detail))
            self._reports = reports
        return self._reports

    def run_host_step(self, index: int, arrays: Arrays, arena: np.ndarray) -> None:
        step = self.plan.schedule.steps[index]
        assert isinstance(step, HostStep)
        if index not in self._host_steps:
            inputs, outputs = (
                [View(view.buffer, view.dtype, *self.evaluate(view[2:])) for view in views]
                for views in (step.inputs, step.outputs)
            )
            self._host_steps[index] = step.op.map_sizes(self.evaluate), inputs, outputs
        op, inputs, outputs = self._host_steps[index]
        operands = [view.read_from(self._memory(view.buffer, arrays, arena)) for view in inputs]
        results = run_reference(op, operands, next(iter(step.work.origins), None))
        for view, result in zip(outputs, results, strict=True):
            view.read_from(self._memory(view.buffer, arrays, arena))[...] = result

    def _memory(self, buffer: Buffer, arrays: Arrays, arena: np.ndarray) -> np.ndarray:
        template = self.plan.template
        if (position := template.array_position(buffer)) is not None:
            return arrays[position]
        if buffer.kind == "temporary":
            start = self.layout.offsets[template.temporaries.items[buffer]]
            return arena[start : start + self.evaluate(buffer.size)]
        if buffer in self.layout.tables:
            return self.layout.tables[buffer]
        return self.plan.constants.get([buffer])[0]


class GuardedBinding(CpuBinding):
    """For tests of kernels: every buffer, and each step's scratch, lies against a page that faults."""

    rehearsal: Binding | None = None  # Runs first, and its results are dropped.

    def run(self, inputs: Arrays, out: Arrays | None = None, interrupt: Interrupt | None = None) -> Arrays:
        if self._states:
            out = outputs_with_state(self._states, inputs, out, self.outputs)
        if self.rehearsal:
            spare = [array.copy() if at in self._states else array for at, array in enumerate(inputs)]
            self.rehearsal.run(spare, None, interrupt)
        allocate = self.plan.guarded
        assert allocate is not None
        inputs = [array if array.dtype.hasobject else weights.copy_into(allocate, array) for array in inputs]
        outputs = out or self._new_outputs()
        guarded = [
            array if array.dtype.hasobject else allocate(array.nbytes).view(array.dtype).reshape(array.shape)
            for array in outputs
        ]
        for source, target in self._states.items():
            guarded[target] = inputs[source]
        self._run_attended(inputs, guarded, interrupt)
        for array, result in zip(outputs, guarded, strict=True):
            array[...] = result
        return outputs
