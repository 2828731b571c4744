"""A schedule as tables with holes in them, so that binding is arithmetic and touches no GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallow.driver.arena import Lifetime, assign_slots
from tallow.errors import DeviceError, Origin, TallowError
from tallow.ir.graph import Graph
from tallow.ir.size_program import compile_sizes
from tallow.ir.sizes import Dim, Sym, evaluator
from tallow.targets.gpu.codegen.builder import Bits
from tallow.targets.gpu.codegen.types import STORED
from tallow.targets.gpu.executor.memory import SMALLER, too_large
from tallow.targets.gpu.lowering.context import Schedule
from tallow.targets.gpu.profiles import Profile

_SIZE_WITHOUT_HINT = 64
_MAX_SIZE = (1 << 31) - 1


class Launch(NamedTuple):
    """The workgroups of a step from `first` to before `end`."""

    step: int
    first: int
    end: int
    seconds: float  # By estimate.
    flops: int
    traffic: int


class Batch(NamedTuple):
    """Launches that are submitted together."""

    launches: list[Launch]
    seconds: float


class BoundLayout(NamedTuple):
    """What follows from the sizes."""

    words: np.ndarray  # Every step's block.
    batches: list[Batch]
    arena: list[int]  # Bytes in each slot.
    others: list[int]  # The buffers in use that are not temporaries.


class _Places(NamedTuple):
    """Where a step's sizes are among the evaluated ones."""

    groups: int
    iterations: int
    flops: int
    traffic: int
    checked: set[int]


class Template:
    """Buffers are known by their index in `buffers`. Each slot of the arena is a buffer of its own."""

    def __init__(self, graph: Graph, schedule: Schedule, variables: Sequence[Sym], profile: Profile) -> None:
        self._schedule, self._profile = schedule, profile
        self._sizes: dict[Dim, int] = {0: 0}
        dtypes = {buffer: dtype for step in schedule.steps for buffer, dtype in step.kernel.buffers.items()}
        numbers = {buffer: number for number, buffer in enumerate(dtypes)}
        self.buffers = list(dtypes)
        self.uses = [[numbers[buffer] for buffer in step.kernel.buffers] for step in schedule.steps]
        halves = {
            buffer
            for step in schedule.steps
            for buffer, slot in zip(step.kernel.buffers, step.kernel.program.slots, strict=True)
            if slot.halves
        }
        stored = [
            buffer.size // dtype.itemsize * (2 if buffer in halves else STORED[dtype].itemsize)
            for buffer, dtype in dtypes.items()
        ]
        self._bytes = list(map(self._place, stored))

        self.blocks: list[tuple[int, int]] = []  # The offset and size of each step's words, in bytes.
        self._places: list[_Places] = []
        fillers: list[int] = []
        for step in schedule.steps:
            words = [
                0,
                step.groups,
                *(word.word if isinstance(word, Bits) else word for word in step.kernel.words),
            ]
            words += [0] * (-len(words) % 4)
            self.blocks.append((4 * len(fillers), 4 * len(words)))
            fillers += map(self._place, words)
            fillers += [0] * (-len(fillers) % (profile.limits.uniform_alignment // 4))
            checked = {
                self._place(word) for word in (step.groups, *step.kernel.words) if not isinstance(word, Bits)
            }
            flops, traffic = self._place(step.work.flops), self._place(step.work.traffic)
            self._places.append(
                _Places(
                    self._place(step.groups), self._place(step.kernel.iterations), flops, traffic, checked
                )
            )
        self._fillers = np.array(fillers, np.intp)
        self.uniform_bytes = 4 * len(fillers)
        self._evaluate = compile_sizes(variables, list(self._sizes))

        hint = evaluator({symbol: graph.facts.hints.get(symbol, _SIZE_WITHOUT_HINT) for symbol in variables})
        lives: dict[int, Lifetime] = {}
        for index, used in enumerate(self.uses):
            for number in used:
                if self.buffers[number].kind == "temporary":
                    life = lives.get(number) or Lifetime(index, index, hint(stored[number]))
                    lives[number] = life._replace(last=index)
        self.slots = dict(zip(lives, assign_slots(list(lives.values())), strict=True))

    def _place(self, size: Dim) -> int:
        return self._sizes.setdefault(size if isinstance(size, Sym) else int(size), len(self._sizes))

    def origin(self, step: int) -> Origin | None:
        return next(iter(self._schedule.steps[step].work.origins), None)

    def lay_out(self, sizes: Sequence[int]) -> BoundLayout:
        """Sizes that the adapter can't take raise."""
        values, limits = self._evaluate(*sizes), self._profile.limits
        huge = {place for place, value in enumerate(values) if abs(value) > _MAX_SIZE}
        launches, arena = [], [0] * (max(self.slots.values(), default=-1) + 1)
        others: dict[int, None] = {}
        for step, (groups, iterations, flops, traffic, checked) in enumerate(self._places):
            if values[groups] <= 0:
                continue
            for number in self.uses[step]:
                size = values[self._bytes[number]]
                if size > limits.binding_bytes:
                    raise self._blamed(too_large("a tensor", size, limits.binding_bytes), step)
                if number in self.slots:
                    arena[self.slots[number]] = max(arena[self.slots[number]], size)
                else:
                    others[number] = None
            if not huge.isdisjoint(checked) or values[groups] > limits.groups**2:
                raise self._blamed(
                    DeviceError("its sizes are too large for a GPU's 32 bits", remedy=SMALLER), step
                )
            if (needed := values[iterations]) > (allowed := limits.loop_iterations):
                cause = f"a loop of {needed:,} iterations is more than this driver's {allowed:,}"
                raise self._blamed(DeviceError(cause, remedy=SMALLER), step)
            seconds = self._profile.seconds(values[flops], values[traffic])
            launches.append(Launch(step, 0, values[groups], seconds, values[flops], values[traffic]))
        words = np.array([value & 0xFFFFFFFF for value in values], np.uint32)[self._fillers]
        return BoundLayout(words, _batched(launches, self._profile.batch_seconds), arena, list(others))

    def _blamed(self, error: TallowError, step: int) -> TallowError:
        error.origin = self.origin(step)
        return error


def _batched(launches: Sequence[Launch], max_seconds: float) -> list[Batch]:
    """A launch that takes too long by itself is cut into ranges of workgroups, each in a batch of its own."""
    batches: list[list[Launch]] = []
    room = 0.0
    for launch in launches:
        if launch.seconds > max_seconds:
            each, room = math.ceil(launch.end / math.ceil(launch.seconds / max_seconds)), 0
            batches += [
                [_piece(launch, first, min(first + each, launch.end))] for first in range(0, launch.end, each)
            ]
            continue
        if launch.seconds >= room:
            batches.append([])
            room = max_seconds
        batches[-1].append(launch)
        room -= launch.seconds
    return [Batch(batch, sum(launch.seconds for launch in batch)) for batch in batches]


def _piece(whole: Launch, first: int, end: int) -> Launch:
    share = (end - first) / whole.end
    return Launch(
        whole.step,
        first,
        end,
        whole.seconds * share,
        round(whole.flops * share),
        round(whole.traffic * share),
    )
