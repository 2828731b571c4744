"""A schedule with its kernels compiled, and how it is bound to sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tallow.driver import pool
from tallow.driver.device import Executable, PlanOptions
from tallow.driver.weights import WeightStore
from tallow.errors import ShapeError
from tallow.ir.sizes import evaluator
from tallow.ops.interpreter import run_reference
from tallow.support import settings
from tallow.targets.cpu.executor import jit
from tallow.targets.cpu.executor.binding import CpuBinding, GuardedBinding
from tallow.targets.cpu.executor.bound_steps import BoundLayout, CpuPlan, jobs_in
from tallow.targets.cpu.executor.queue import Queue
from tallow.targets.cpu.executor.records import FIRST_ARRAY_BASE, TableRecord
from tallow.targets.cpu.executor.teams import Teams
from tallow.targets.cpu.executor.template import Template
from tallow.targets.cpu.executor.weights import Constants, copy_into
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.steps import KernelStep, Schedule

if TYPE_CHECKING:
    from tallow.targets.cpu.executor.growth import Growing, Growth

_MIN_WORDS_TO_GROW = 4096  # A smaller table is quick to bind and cheap to keep.
_MAX_JOBS = (1 << 31) - 1
_MAX_SIZE = 1 << 62
_SMALLER = "use a smaller batch or smaller inputs"


class Lowered(NamedTuple):
    """A plan as it is saved: all but the machine code and the packed weights."""

    schedule: Schedule
    template: Template
    isa: Isa


def _has_room(template: Template, values: np.ndarray, working_bytes: int) -> bool:
    outputs = zip(template.output_shapes, template.output_dtypes, strict=True)
    output_bytes = sum(math.prod(values[shape].tolist()) * dtype.itemsize for shape, dtype in outputs)
    return working_bytes + output_bytes <= settings.memory_limit()


class CpuExecutable(Executable):
    def __init__(
        self, lowered: Lowered, options: PlanOptions, teams: Teams, queue: Queue, store: WeightStore
    ) -> None:
        super().__init__()
        self._lowered = lowered
        schedule, template, isa = lowered
        self._guarded: Callable[[int], np.ndarray] | None = None
        if options.guard_pages:
            self._guarded = functools.partial(pool.guarded_bytes, at_end=options.guard_pages == "after")
        kernels = [step.kernel for step in schedule.steps if isinstance(step, KernelStep)]
        self._functions = np.array(jit.addresses_of(kernels, isa, options.threads), np.int64)
        constants = Constants(store, self._guarded)
        self.plan = CpuPlan(schedule, template, store, constants, teams, self._guarded)
        self._queue = queue
        self._threads = options.threads
        self._addresses = np.zeros(len(template.constants.listed), np.int64)
        bases_size = 8 * (FIRST_ARRAY_BASE + template.array_count)
        self._bases_size = bases_size + -bases_size % pool.ALIGNMENT
        self.can_grow = template.word_count >= _MIN_WORDS_TO_GROW and not (self._guarded or template.separate)
        self._growth: Growth | None = None
        self._growing: Growing | None = None
        self._recent_classes: list[set[int]] = []

    def _bind(self, sizes: tuple[int, ...]) -> CpuBinding:
        self._growing = None
        return (GuardedBinding if self._guarded else CpuBinding)(self.plan, self._lay_out(sizes), self._queue)

    def _bind_grown(self, sizes: tuple[int, ...], step: tuple[int, ...]) -> CpuBinding:
        if self._growth is None or self._growth.step != step:
            from tallow.targets.cpu.executor.growth import Growth

            self._growth, self._growing = Growth(self.plan, step), None
        layout = (self._growing and self._growing(sizes)) or self._lay_out(sizes, self._growth)
        # An output that has outgrown its size class leaves two blocks behind: a call's past and present.
        classes = {pool.size_class(math.prod(shape) * dtype.itemsize) for shape, dtype in set(layout.outputs)}
        for outgrown in set().union(*self._recent_classes) - classes:
            pool.host_pool.drop_spares(outgrown)
        self._recent_classes = [*self._recent_classes[-1:], classes]
        return CpuBinding(self.plan, layout, self._queue)

    def _lay_out(self, sizes: tuple[int, ...], growth: Growth | None = None) -> BoundLayout:
        template = self.plan.template
        try:
            listed = template.evaluate(*sizes)
            values = np.array(listed, np.int64)
            words = template.fill(values)
        except OverflowError:
            raise ShapeError("these inputs lead to sizes that overflow 64 bits", remedy=_SMALLER) from None
        jobs = jobs_in(words, int(words[TableRecord.STEPS]))
        highest = growth.with_room(values) if growth else values
        most_jobs = int(jobs.max(initial=1))
        threads = min(self._threads, most_jobs)
        scratch_sizes = highest[template.scratch_sizes]
        scratch_size = int(scratch_sizes[jobs > 0].max(initial=0))
        offsets, arena_size = template.arena.lay_out(highest[template.temporary_sizes].clip(0, _MAX_SIZE))
        shapes = [tuple([listed[index] for index in shape]) for shape in template.output_shapes]
        outputs = list(zip(shapes, template.output_dtypes, strict=True))
        separate_sizes = values[template.separate_sizes].tolist()

        others = sum(separate_sizes) + sum(highest[template.table_sizes].tolist())
        working_bytes = arena_size + scratch_size * threads + others
        if growth and not _has_room(template, highest, working_bytes):
            self._growing = None
            return self._lay_out(sizes)
        pool.check_fits(outputs, working_bytes)
        if most_jobs > _MAX_JOBS:
            raise ShapeError(f"these inputs split a step into {most_jobs:,} jobs", remedy=_SMALLER)

        words[template.function_words] = self._functions
        offsets = offsets + self._bases_size
        words[template.temporaries.words] += offsets[template.temporaries.which]
        words[TableRecord.SHARED], words[TableRecord.THREADS] = self.plan.teams.address, threads
        words[TableRecord.ARENA_SIZE], words[TableRecord.SCRATCH_SIZE] = (
            self._bases_size + arena_size,
            scratch_size,
        )
        self._place_constants(words, jobs)
        tables = self._place_tables(words, sizes)
        layout = BoundLayout(sizes, words, jobs, offsets, outputs, separate_sizes, scratch_sizes, tables)
        if growth:
            self._growing = growth.start(layout, values, highest)
        return layout

    def saved_form(self) -> Lowered:
        return self._lowered

    def pack_weights(self) -> None:
        with self._binding_lock:
            self.plan.constants.get(self.plan.template.constants.listed, self._threads)

    def _place_constants(self, words: np.ndarray, jobs: np.ndarray) -> None:
        uses, addresses = self.plan.template.constants, self._addresses
        absent = np.flatnonzero(uses.needed(jobs) & (addresses == 0))
        if len(absent):
            items = [uses.listed[index] for index in absent]
            addresses[absent] = list(map(pool.address_of, self.plan.constants.get(items, self._threads)))
        words[uses.words] += addresses[uses.which]

    def _place_tables(self, words: np.ndarray, sizes: tuple[int, ...]) -> dict:
        template, tables = self.plan.template, {}
        if self.plan.schedule.tables:
            evaluate = evaluator(dict(zip(template.variables, sizes, strict=True)))
            for buffer, (op, origin) in self.plan.schedule.tables.items():
                (table,) = run_reference(op.map_sizes(evaluate), [], origin)
                tables[buffer] = copy_into(self._guarded, table) if self._guarded else pool.dense(table)
            addresses = np.array(
                [pool.address_of(tables[buffer]) for buffer in template.tables.listed], np.int64
            )
            words[template.tables.words] += addresses[template.tables.which]
        return tables


class GuardedOnBothSides(Executable):
    """For tests of kernels. A buffer can only touch one guard page, so each call runs on two plans."""

    def __init__(self, before: CpuExecutable, after: CpuExecutable) -> None:
        super().__init__()
        self._before, self._after = before, after

    def saved_form(self) -> Lowered:
        return self._after.saved_form()

    def _bind(self, sizes: tuple[int, ...]) -> CpuBinding:
        binding = self._after._bind(sizes)
        assert isinstance(binding, GuardedBinding)
        binding.rehearsal = self._before._bind(sizes)
        return binding
