"""What lowering hands to the executor: a list of steps whose sizes are still symbolic."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tallow.ir.errors import Origin
from tallow.ir.graph import Op
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim
from tallow.targets.cpu.kernel import Kernel
from tallow.targets.shared.steps import Packed as Packed
from tallow.targets.shared.steps import Work as Work


class Zeros(NamedTuple):
    """The address of at least `size` bytes of zeros, which nothing writes to."""

    size: int


# A `View` is passed as the address of its first element; its sizes and strides are arguments of their own.
# So is a `Packed`, which is aligned to 64 bytes.
Argument = Dim | View | Packed | Zeros


@dataclass
class KernelStep:
    """Runs `kernel` for each job in `range(jobs)`, in any order and on any threads.

    A step with no jobs is left out of a binding, and its weights are not packed: that is how one of
    several algorithms is chosen by size. Neighbouring jobs touch neighbouring memory.
    """

    kernel: Kernel
    arguments: list[Argument]
    jobs: Dim
    work: Work
    scratch: Dim = 0  # Bytes for each thread.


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
