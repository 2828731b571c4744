"""A schedule as a table of words with holes in it, so that binding is arithmetic on arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tallow.driver.arena import Arena, Lifetime
from tallow.driver.device import variables_of
from tallow.ir.graph import Graph
from tallow.ir.memory import Buffer, View
from tallow.ir.size_program import compile_sizes
from tallow.ir.sizes import Dim, Sym, evaluator
from tallow.targets.cpu.executor.records import ARENA_BASE, FIRST_ARRAY_BASE, StepRecord, TableRecord
from tallow.targets.cpu.kernel import NO_BASE
from tallow.targets.cpu.steps import Argument, HostStep, KernelStep, Packed, Schedule, Zeros

_SIZE_WITHOUT_HINT = 64


def _views(step: KernelStep | HostStep) -> Iterator[View]:
    operands = step.arguments if isinstance(step, KernelStep) else [*step.inputs, *step.outputs]
    return (operand for operand in operands if isinstance(operand, View))


class Uses:
    """Things whose addresses are known at bind time, and the words that each is added to."""

    def __init__(self) -> None:
        self.items: dict[Any, int] = {}
        self._uses: list[tuple[int, int, int]] = []

    def add(self, item: Any, word: int, step: int) -> None:
        self._uses.append((self.items.setdefault(item, len(self.items)), word, step))

    def finish(self) -> None:
        self.listed = list(self.items)
        self.which, self.words, self.steps = np.array(self._uses, np.intp).reshape(-1, 3).T.copy()
        self._uses = []

    def needed(self, jobs: np.ndarray) -> np.ndarray:
        """Whether a step with jobs uses each item."""
        needed = np.zeros(len(self.listed), bool)
        needed[self.which[jobs[self.steps] > 0]] = True
        return needed


class Template:
    """A call's arrays are its inputs, its outputs, the `separate` temporaries, and packed `frozen` inputs.

    Temporaries are separate if they hold Python objects, which bytes can't, or if told to `isolate`.
    A template holds no address, so another process can use it.
    """

    def __init__(self, graph: Graph, schedule: Schedule, *, isolate: bool) -> None:
        self._input_count, self._schedule = len(graph.inputs), schedule
        self._sizes: dict[Dim, int] = {}
        self.separate: dict[Buffer, np.dtype] = {}
        self.temporaries, self.constants, self.tables, self.frozen = Uses(), Uses(), Uses(), Uses()
        lives = self._find_temporaries(isolate)
        self._first_separate = len(graph.inputs) + len(graph.outputs)
        self._separate_positions = {
            buffer: self._first_separate + i for i, buffer in enumerate(self.separate)
        }
        self.temporaries.items = {buffer: index for index, buffer in enumerate(lives)}

        self._words: list[Dim] = [0] * (TableRecord.SIZE + len(schedule.steps) * StepRecord.SIZE)
        for index, step in enumerate(schedule.steps):
            self._add_step(index, step)
        for uses in (self.temporaries, self.constants, self.tables, self.frozen):
            uses.finish()
        self.array_count = self._first_separate + len(self.separate) + len(self.frozen.listed)
        self._words[TableRecord.STEPS], self._words[TableRecord.ARRAYS] = (
            len(schedule.steps),
            self.array_count,
        )

        kernel_steps = np.flatnonzero([isinstance(step, KernelStep) for step in schedule.steps])
        self.function_words = TableRecord.SIZE + kernel_steps * StepRecord.SIZE + StepRecord.FUNCTION

        holes = [at for at, word in enumerate(self._words) if isinstance(word, Sym)]
        self.holes = np.array(holes, np.intp)
        self.fillers = self._indices([self._words[at] for at in holes])
        self._blank = [0 if isinstance(word, Sym) else word for word in self._words]
        self._blank_array: np.ndarray | None = None
        self.temporary_sizes = self._indices([buffer.size for buffer in lives])
        self.separate_sizes = self._indices([buffer.size for buffer in self.separate])
        self.table_sizes = self._indices([buffer.size for buffer in schedule.tables])
        self.scratch_sizes = self._indices([getattr(step, "scratch", 0) for step in schedule.steps])
        self.output_shapes = [self._indices(value.shape).tolist() for value in graph.outputs]
        self.output_dtypes = [value.dtype for value in graph.outputs]
        self.variables, self.states = variables_of(graph), graph.states
        self.sizes, self.word_count = list(self._sizes), len(self._words)
        self.evaluate = compile_sizes(self.variables, self.sizes)
        del self._words, self._sizes

        hint = evaluator(
            {symbol: graph.facts.hints.get(symbol, _SIZE_WITHOUT_HINT) for symbol in self.variables}
        )
        self.arena = Arena([Lifetime(*life, hint(buffer.size)) for buffer, life in lives.items()])

    def _find_temporaries(self, isolate: bool) -> dict[Buffer, tuple[int, int]]:
        lives: dict[Buffer, tuple[int, int]] = {}
        for index, step in enumerate(self._schedule.steps):
            for view in _views(step):
                if view.buffer.kind != "temporary":
                    continue
                if view.dtype.hasobject or isolate:
                    self.separate[view.buffer] = view.dtype if view.dtype.hasobject else np.dtype(np.uint8)
                else:
                    lives[view.buffer] = lives.get(view.buffer, (index,))[0], index
        # What enters or leaves a loop must outlast every trip.
        for begin, end in self._schedule.loops.items():
            for step in self._schedule.steps[begin : end + 1]:
                for buffer in (view.buffer for view in _views(step) if view.buffer in lives):
                    first, last = lives[buffer]
                    if first <= begin or last >= end:
                        lives[buffer] = min(first, begin), max(last, end)
        return lives

    def _indices(self, sizes: Sequence[Dim]) -> np.ndarray:
        """Where each size will be in the result of `evaluate`."""
        plain = [size if isinstance(size, Sym) else int(size) for size in sizes]
        return np.array([self._sizes.setdefault(size, len(self._sizes)) for size in plain], np.intp)

    def array_position(self, buffer: Buffer) -> int | None:
        if buffer.kind == "input":
            return buffer.position
        if buffer.kind == "output":
            return self._input_count + buffer.position
        return self._separate_positions.get(buffer)

    def _add_step(self, index: int, step: KernelStep | HostStep) -> None:
        at = TableRecord.SIZE + index * StepRecord.SIZE
        if isinstance(step, HostStep):
            self._words[at + StepRecord.JOBS] = 1
            return
        self._words[at + StepRecord.ARGUMENTS], self._words[at + StepRecord.JOBS] = (
            len(self._words),
            step.jobs,
        )
        for argument in step.arguments:
            self._words += self._argument_words(argument, len(self._words) + 1, index)

    def _argument_words(self, argument: Argument, offset_word: int, step: int) -> list[Dim]:
        if isinstance(argument, Packed) and argument.view.buffer.kind == "input":
            self.frozen.add(argument, offset_word, step)
            position = self._first_separate + len(self.separate) + self.frozen.items[argument]
            return [FIRST_ARRAY_BASE + position, 0]
        if isinstance(argument, Packed | Zeros):
            self.constants.add(argument, offset_word, step)
            return [NO_BASE, 0]
        if not isinstance(argument, View):
            return [argument]
        buffer, offset = argument.buffer, argument.offset * argument.dtype.itemsize
        if (array := self.array_position(buffer)) is not None:
            return [FIRST_ARRAY_BASE + array, offset]
        if buffer.kind == "temporary":
            self.temporaries.add(buffer, offset_word, step)
            return [ARENA_BASE, offset]
        (self.tables if buffer in self._schedule.tables else self.constants).add(buffer, offset_word, step)
        return [NO_BASE, offset]

    def fill(self, values: np.ndarray) -> np.ndarray:
        """The table for the result of `evaluate`, still without addresses. It may raise OverflowError."""
        if self._blank_array is None:
            self._blank_array = np.array(self._blank, np.int64)
        words = self._blank_array.copy()
        words[self.holes] = values[self.fillers]
        return words
