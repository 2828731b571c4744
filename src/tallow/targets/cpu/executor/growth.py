"""Rebinds quickly for a decoder, whose sizes grow by the same step on every call.

Each token pushes Python out of the CPU's caches, so a whole binding would take a sixth of a small model's
time. One is laid out with room to grow, and the next ones only change the words that the step affects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.driver import pool
from tallow.ir.size_program import compile_sizes
from tallow.ir.sizes import Atom, Sym, evaluator
from tallow.ops.interpreter import run_reference
from tallow.targets.cpu.executor.bound_steps import BoundLayout, CpuPlan, jobs_in

Growing = Callable[[tuple[int, ...]], BoundLayout | None]  # None for sizes that have run out of room.


def _dependence_on(variables: set[Atom | None]) -> Callable[[Any], bool]:
    @functools.cache
    def atom_depends(atom: Atom) -> bool:
        return atom in variables or depends(atom.arguments)

    def depends(size: Any) -> bool:
        if isinstance(size, Sym):
            return any(atom_depends(atom) for atoms in size.terms for atom in atoms)
        return type(size) is tuple and any(map(depends, size))

    return depends


class Growth:
    """The part of a plan that changes when `step` is added to its variables."""

    def __init__(self, plan: CpuPlan, step: tuple[int, ...]) -> None:
        template, self.step, self._variables = plan.template, step, plan.template.variables
        depends = _dependence_on(
            {each.atom for each, more in zip(self._variables, step, strict=True) if more}
        )
        self._moving = [at for at, size in enumerate(template.sizes) if depends(size)]
        self._evaluate = compile_sizes(self._variables, [template.sizes[at] for at in self._moving])
        ranks = np.full(len(template.sizes), -1)
        ranks[self._moving] = range(len(self._moving))
        moves = ranks[template.fillers] >= 0
        self._holes, self._fillers = template.holes[moves], ranks[template.fillers[moves]]

        # These decide how much memory a call takes, and which steps run.
        job_words = jobs_in(np.arange(template.word_count), len(plan.schedule.steps))
        limited = [template.temporary_sizes, template.scratch_sizes, template.table_sizes]
        limited += [template.fillers[np.isin(template.holes, job_words)], *template.output_shapes]
        self._limited = sorted({int(ranks[at]) for part in limited for at in part} - {-1})
        kinds = list(zip(map(tuple, template.output_shapes), template.output_dtypes, strict=True))
        self._kinds = list(dict.fromkeys(kinds))
        self._kind_of_output = list(map(self._kinds.index, kinds))
        uses = template.tables
        self._tables = [
            (buffer, op, origin, uses.words[uses.which == uses.items.get(buffer, -1)])
            for buffer, (op, origin) in plan.schedule.tables.items()
            if depends(tuple(vars(op).values()))
        ]

    def with_room(self, values: np.ndarray) -> np.ndarray:
        """The template's `values`, as high as they may get before the layout must change."""
        highest = values.copy()
        highest[self._moving] += values[self._moving].clip(0, 1 << 60) // 4
        return highest

    def start(self, layout: BoundLayout, values: np.ndarray, highest: np.ndarray) -> Growing:
        limits = [(at, int(values[self._moving[at]]), int(highest[self._moving[at]])) for at in self._limited]
        return functools.partial(self._grown, layout, values.tolist(), values[self._moving], limits)

    def _grown(
        self,
        first: BoundLayout,
        values: list[int],
        moving: np.ndarray,
        limits: Sequence[tuple[int, int, int]],
        sizes: tuple[int, ...],
    ) -> BoundLayout | None:
        moved = self._evaluate(*sizes)
        if (
            not all(low <= moved[at] <= high for at, low, high in limits)
            or max(map(abs, moved), default=0) >> 62
        ):
            return None
        words, tables, values = first.words.copy(), dict(first.tables), values.copy()
        words[self._holes] += (np.array(moved, np.int64) - moving)[self._fillers]
        evaluate = evaluator(dict(zip(self._variables, sizes, strict=True)))
        for buffer, op, origin, uses in self._tables:
            tables[buffer] = pool.dense(run_reference(op.map_sizes(evaluate), [], origin)[0])
            words[uses] += pool.address_of(tables[buffer]) - pool.address_of(first.tables[buffer])
        for at, value in zip(self._moving, moved, strict=True):
            values[at] = value
        kinds = [(tuple([values[at] for at in shape]), dtype) for shape, dtype in self._kinds]
        outputs = [kinds[at] for at in self._kind_of_output]
        return first._replace(
            sizes=sizes, words=words, jobs=jobs_in(words, len(first.jobs)), outputs=outputs, tables=tables
        )
