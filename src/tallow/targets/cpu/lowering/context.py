"""The state of one lowering, and the unit that it works in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tallow.ir.errors import Origin
from tallow.ir.formula import Formula, identity
from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32
from tallow.ops.pointwise import Fused
from tallow.passes.layout import Layout
from tallow.passes.rewriting import Readers
from tallow.passes.strides import stored_bytes
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Kernel
from tallow.targets.cpu.steps import Argument, HostStep, KernelStep, Schedule, Work


class NoKernel(Exception):
    """Raised by a rule, before it emits anything, to have its node run as a host step."""


def core_of(op: Op) -> Op:
    return op.core if isinstance(op, Fused) else op


def require_dtype(dtype: np.dtype, allowed: Iterable[np.dtype] = (FLOAT32,)) -> None:
    if dtype not in allowed:
        raise NoKernel(f"this op has no kernel for {dtype}")


@dataclass
class Task:
    """A node, taken apart into its core and its epilogue, with the neighbours that its kernel absorbs."""

    node: Node
    inputs: tuple[Value, ...]
    epilogue: Formula
    operands: tuple[Value, ...]  # The epilogue's.
    output: Value
    origins: tuple[Origin, ...]
    upsampled: bool = False  # `inputs[0]` is to be read with every pixel doubled.
    pooled: bool = False  # `output` is the maximum of each 2x2 block of the node's result.

    @staticmethod
    def of(node: Node) -> Task:
        op = node.op
        arity, epilogue = (
            (op.arity, op.epilogue) if isinstance(op, Fused) else (len(node.inputs), identity(FLOAT32))
        )
        return Task(node, node.inputs[:arity], epilogue, node.inputs[arity:], node.outputs[0], node.origins)


class Context:
    def __init__(self, graph: Graph, isa: Isa, threads: int, winograd: bool, precision: str) -> None:
        self.isa, self.threads, self.winograd, self.precision = isa, threads, winograd, precision
        self.layout, self.readers = Layout(graph), Readers(graph)
        self.schedule = Schedule()
        self.task: Task | None = None  # Whom steps are charged to.
        self.copied: set[tuple[View, View]] = set()

    def _work(self, algorithm: str, views: Iterable[View], declined: Sequence[str], helper: bool) -> Work:
        work = Work(algorithm, self.task.origins if self.task else (), 0, sum(map(stored_bytes, views)))
        if self.task and not helper:
            node = self.task.node
            work.flops = node.op.flops(node.outputs[0].type, *(value.type for value in node.inputs))
            work.declined = node.declined
        work.declined += tuple(declined)
        return work

    def step(
        self,
        algorithm: str,
        kernel: Kernel,
        arguments: list[Argument],
        jobs: Dim,
        *,
        scratch: Dim = 0,
        touches: Iterable[View] | None = None,
        declined: Sequence[str] = (),
    ) -> None:
        """Adds the step that does the task's arithmetic or, if it names what it `touches`, one that helps it."""
        if jobs == 0:
            return
        helper = touches is not None
        if touches is None:
            assert self.task is not None
            touches = [self.layout[x] for x in (*self.task.inputs, *self.task.operands, self.task.output)]
        work = self._work(algorithm, touches, declined, helper)
        self.schedule.steps.append(KernelStep(kernel, arguments, jobs, work, scratch))

    def host_step(
        self, op: Op, inputs: list[View], outputs: list[View], reason: str, *, helper: bool = False
    ) -> None:
        work = self._work(f"{op.name} in NumPy", inputs + outputs, [reason], helper)
        self.schedule.steps.append(HostStep(op, inputs, outputs, work))


def strided(view: View, rank: int | None = None) -> list[Argument]:
    """The arguments of a `Strided` over the first `rank` axes."""
    return [view, *view.strides[:rank]]
