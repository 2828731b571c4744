"""A plan's steps at one set of sizes: their table, their reports, and those that Python runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import Arrays
from tallow.driver.weights import WeightStore
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import evaluator
from tallow.ops.interpreter import run_reference
from tallow.targets.cpu.executor import weights
from tallow.targets.cpu.executor.records import StepRecord, TableRecord
from tallow.targets.cpu.executor.teams import Teams
from tallow.targets.cpu.executor.template import Template
from tallow.targets.cpu.steps import HostStep, Schedule


class CpuPlan(NamedTuple):
    """What the bindings of one executable share."""

    schedule: Schedule
    template: Template
    store: WeightStore
    constants: weights.Constants
    teams: Teams
    guarded: Callable[[int], np.ndarray] | None


class BoundLayout(NamedTuple):
    """What follows from the sizes."""

    sizes: tuple[int, ...]
    words: np.ndarray  # The `Table` record.
    jobs: np.ndarray
    offsets: np.ndarray  # Of the temporaries, in the arena.
    outputs: list[tuple[tuple[int, ...], np.dtype]]
    separate_sizes: list[int]
    scratch_sizes: np.ndarray
    tables: dict[Buffer, np.ndarray]


def jobs_in(words: np.ndarray, steps: int) -> np.ndarray:
    first = TableRecord.SIZE + StepRecord.JOBS
    return words[first : first + steps * StepRecord.SIZE : StepRecord.SIZE]


class BoundSteps:
    def __init__(self, plan: CpuPlan, layout: BoundLayout) -> None:
        self.plan, self.layout, self.outputs = plan, layout, layout.outputs
        self.address = pool.address_of(layout.words)
        self._evaluate: Callable[[Any], Any] | None = None
        self._host_steps: dict[int, tuple] = {}
        self.trace_buffer: Any = None  # The ctypes type of a traced call's times.
        self._reports: list[tuple[trace.Phase, str, trace.StepReport]] | None = None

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
