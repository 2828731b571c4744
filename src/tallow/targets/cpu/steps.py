"""What lowering hands to the executor: a list of steps whose sizes are still symbolic."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tallow.errors import Origin
from tallow.ir.graph import Op
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim, Sym
from tallow.support.records import Record
from tallow.targets.cpu.kernel import Kernel
from tallow.targets.cpu.parameters import Address, Arguments, Size, flattened
from tallow.targets.shared.steps import Packed as Packed
from tallow.targets.shared.steps import Work as Work


class Zeros(NamedTuple):
    """The address of at least `size` bytes of zeros, which nothing writes to."""

    size: int


# A `View` is passed as the address of its first element; its sizes and strides are arguments of their own.
# So is a `Packed`, which is aligned to 64 bytes.
Argument = Dim | View | Packed | Zeros


def _fits(given: Any, parameter: Size | Address) -> bool:
    if not isinstance(parameter, Address):
        return isinstance(given, (Sym, int, np.integer))
    if not isinstance(given, View):
        return isinstance(given, (Packed, Zeros))
    pointee, dtype = parameter.pointee, given.dtype
    return 8 * dtype.itemsize == pointee.bits and (pointee.kind != "f" or dtype.kind == "f")


class KernelStep(Record):
    """Runs `kernel` for each job in `range(jobs)`, in any order and on any threads.

    A step with no jobs is left out of a binding, and its weights are not packed: that is how one of
    several algorithms is chosen by size. Neighbouring jobs touch neighbouring memory.
    """

    kernel: Kernel
    arguments: tuple[Argument, ...]  # In the order of the kernel's parameters.
    jobs: Dim
    work: Work
    scratch: Dim = 0  # Bytes for each thread.

    @staticmethod
    def of(kernel: Kernel, arguments: Arguments, jobs: Dim, work: Work, scratch: Dim = 0) -> KernelStep:
        """The way to make one. It checks the arguments' names, counts and types."""
        flat = flattened(kernel.name, kernel.parameters(), arguments, _fits)
        return KernelStep(kernel, tuple(flat), jobs, work, scratch)


@dataclass
class HostStep:
    """Runs the op's NumPy reference and stores its results in `outputs`."""

    op: Op
    inputs: list[View]
    outputs: list[View]
    work: Work


@dataclass
class Schedule:
    """A lowered graph. Once its steps have run, every "output" buffer is filled."""

    steps: list[KernelStep | HostStep] = field(default_factory=list)
    # Buffers of kind "constant" without a value: each holds the result of an op without inputs, which
    # is computed once per binding.
    tables: dict[Buffer, tuple[Op, Origin | None]] = field(default_factory=dict)
    # The position of the step that begins each loop, and of the one that ends it. Inner loops come first.
    loops: dict[int, int] = field(default_factory=dict)
