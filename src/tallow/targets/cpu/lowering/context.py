"""The state of one lowering for the CPU."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tallow.ir.graph import Graph, Op
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Kernel
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import HostStep, KernelStep, Schedule, Work
from tallow.targets.shared.layout import Layout
from tallow.targets.shared.lowering import Lowering
from tallow.targets.shared.lowering import Task as Task
from tallow.targets.shared.lowering import core_of as core_of


class NoKernel(Exception):
    """Raised by a rule, before it emits anything, to have its node run as a host step."""


def require_dtype(dtype: np.dtype, allowed: Iterable[np.dtype] = (FLOAT32,)) -> None:
    if dtype not in allowed:
        raise NoKernel(f"this op has no kernel for {dtype}")


@dataclass
class Draft:
    """A kernel's step while later layers may still bear on it: by sharing its work, or taking it over."""

    kernel: Kernel
    arguments: Arguments
    jobs: Dim
    work: Work
    scratch: Dim
    target: Draft | None = field(default=None, compare=False, repr=False)  # A jump goes on after this step.

    def finish(self) -> KernelStep:
        return KernelStep.of(self.kernel, self.arguments, self.jobs, self.work, self.scratch)


class Context(Lowering):
    def __init__(
        self,
        graph: Graph,
        isa: Isa,
        threads: int,
        winograd: bool,
        precision: str,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(graph, layout)
        self.isa, self.threads, self.winograd, self.precision = isa, threads, winograd, precision
        self.steps: list[Draft | HostStep] = []
        # The Winograd steps that transform the same pixels in the same way.
        self.transformed: dict[Hashable, list[Draft]] = defaultdict(list)
        self.quantized: dict[Hashable, View] = {}  # Rows as products with packed weights read them.

    @abstractmethod
    def lower_body(
        self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View], unchanging: Iterable[Buffer] = ()
    ) -> Context:
        """Lowers an optimised graph in a context of its own, whose steps are for the caller to place."""

    def step(
        self,
        algorithm: str,
        kernel: Kernel,
        arguments: Arguments,
        jobs: Dim,
        *,
        scratch: Dim = 0,
        touches: Iterable[View] | None = None,
        declined: Sequence[str] = (),
    ) -> Draft | None:
        """Adds the step that does the task's arithmetic or, if it names what it `touches`, a helper."""
        if jobs == 0:
            return None
        helper = touches is not None
        if touches is None:
            assert self.task is not None
            touches = [self.layout[x] for x in (*self.task.inputs, *self.task.operands, self.task.output)]
        work = self.work(algorithm, touches, declined, helper)
        self.steps.append(draft := Draft(kernel, arguments, jobs, work, scratch))
        return draft

    def host_step(
        self, op: Op, inputs: list[View], outputs: list[View], reason: str, *, helper: bool = False
    ) -> None:
        work = self.work(f"{op.name} in NumPy", inputs + outputs, [reason], helper)
        self.steps.append(HostStep(op, inputs, outputs, work))

    def finish(self) -> Schedule:
        steps: list[Draft | HostStep] = []
        following: dict[int, int] = {}
        for step in self.steps:
            if isinstance(step, HostStep) or step.jobs != 0:
                steps.append(step)
            following[id(step)] = len(steps)
        loops = {}
        for position, step in enumerate(steps):
            if isinstance(step, Draft) and step.target:
                step.arguments["distance"] = distance = following[id(step.target)] - position - 1
                if distance < 0:
                    loops[position + distance] = position
        finished = [step.finish() if isinstance(step, Draft) else step for step in steps]
        return Schedule(finished, self.tables, loops)


def strided(view: View, rank: int | None = None) -> Arguments:
    """The arguments of a `Strided` over the first `rank` axes."""
    return {"start": view, "strides": view.strides[:rank]}
