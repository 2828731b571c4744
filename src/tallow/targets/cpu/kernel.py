"""What a kernel is, and how it is called."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir.frozen import Frozen
from tallow.targets.cpu.codegen.builder import F32, I64, PTR, Builder, Type, Val
from tallow.targets.cpu.isa import Isa

# The first words of a call's `bases` table. The base addresses of its buffers follow.
FAULT, FAULT_INDEX, FAULT_LIMIT, NO_BASE, FIRST_BASE = range(5)


class Job:
    """Inside `void kernel(i64 *arguments, ptr *bases, i64 job, ptr scratch)`.

    An argument is one word for a size, and two for an address: a position in `bases` and a byte
    offset. A bound plan thus holds no pointer to a call's memory, and calls can share it. `scratch`
    is the running thread's own, aligned to 64 bytes and of unspecified content.
    """

    def __init__(self, symbol: str, isa: Isa) -> None:
        self.k = Builder(symbol, [PTR, PTR, I64, PTR])
        self.isa = isa
        arguments, bases, self.index, self.scratch = self.k.parameters
        self._arguments, self._bases = arguments.pointing_to(I64), bases.pointing_to(I64)
        self._taken = 0

    def size(self) -> Val:
        """The next argument. Kernels take their arguments in the order that steps list them."""
        self._taken += 1
        return self._arguments[self._taken - 1]

    def sizes(self, count: int) -> list[Val]:
        return [self.size() for _ in range(count)]

    def address(self, pointee: Type = F32) -> Val:
        base, offset = self.sizes(2)
        return (self._bases[base] + offset).to(PTR).pointing_to(pointee)

    def report_bad_index(self, index: Val, limit: Val) -> None:
        """The call will raise. The step's other jobs still run, so skip the access and go on."""
        self._bases[FAULT_INDEX], self._bases[FAULT_LIMIT] = index, limit
        self._bases[FAULT] = 1


class InnerJob(Job):
    """Lets one kernel emit another as a part of itself: the only job, on arguments that it has computed."""

    def __init__(self, outer: Job, arguments: Sequence[Val | int]) -> None:
        self.k, self.isa, self.scratch, self._bases = outer.k, outer.isa, outer.scratch, outer._bases
        self.index, self._given = outer.k.lift(0), iter(arguments)

    def size(self) -> Val:
        return self.k.lift(next(self._given))

    def address(self, pointee: Type = F32) -> Val:
        return self.size().pointing_to(pointee)


class Kernel(Frozen):
    """Its fields are all that its code depends on, beside the ISA; `repr` is its key in the cache."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def emit(self, job: Job) -> None:
        raise NotImplementedError

    def source(self, symbol: str, isa: Isa) -> str:
        job = Job(symbol, isa)
        self.emit(job)
        return job.k.source()
