"""What a kernel is, and how it is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tallow.errors import TallowError
from tallow.ops.movement import index_error
from tallow.support.records import Record
from tallow.targets.cpu.codegen.builder import I64, PTR, Builder, Val
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.parameters import Address, Arguments, Fields, Parameters, Size, flattened

# The first words of a call's `bases` table. The base addresses of its buffers follow.
FAULT, FAULT_INDEX, FAULT_LIMIT, JUMP, NO_BASE, FIRST_BASE = range(6)
NO_JOB = -1


class Job:
    """Inside `void kernel(i64 *arguments, ptr *bases, i64 job, ptr scratch, i64 previous)`.

    An argument is one word for a size, and two for an address: a position in `bases` and a byte
    offset. A bound plan thus holds no pointer to a call's memory, and calls can share it. `scratch`
    is the running thread's own, and aligned to 64 bytes. It holds what the job `previous` of the same
    step left there, or anything if that is NO_JOB. So small jobs, which share out evenly among cores
    of unequal speed, need not each repeat their preparations.
    """

    def __init__(self, symbol: str, isa: Isa, parameters: Parameters) -> None:
        self.k = Builder(symbol, [PTR, PTR, I64, PTR, I64])
        self.isa, self.k.has_avx512 = isa, isa.name == "avx512"
        words, bases, self.index, self.scratch, self.previous = self.k.parameters
        self._words, self._bases = words.pointing_to(I64), bases.pointing_to(I64)
        self._word_count = 0
        self.arguments = Fields(parameters, self._loader)

    def _loader(self, parameter: Size | Address) -> Callable[[], Val]:
        at = self._word_count
        self._word_count += 2 if isinstance(parameter, Address) else 1

        def load() -> Val:
            if not isinstance(parameter, Address):
                return self._words[at]
            base, offset = self._words[at], self._words[at + 1]
            return (self._bases[base] + offset).to(PTR).pointing_to(parameter.pointee)

        return load

    def report_bad_index(self, index: Val, limit: Val) -> None:
        """The call will raise. The step's other jobs still run, so skip the access and go on."""
        self._bases[FAULT_INDEX], self._bases[FAULT_LIMIT] = index, limit
        self._bases[FAULT] = 1

    def jump(self, distance: Val) -> None:
        """The walk will skip so many steps. A negative number goes back, counting from the next step."""
        self._bases[JUMP] = distance


class InnerJob(Job):
    """Lets one kernel emit another as a part of itself: the only job, on arguments that it has computed."""

    def __init__(self, outer: Job, kernel: Kernel, arguments: Arguments) -> None:
        self.k, self.isa, self.scratch, self._bases = outer.k, outer.isa, outer.scratch, outer._bases
        self.index, self.previous, parameters = outer.k.lift(0), outer.k.lift(NO_JOB), kernel.parameters()
        self._given = iter(flattened(kernel.name, parameters, arguments, _fits))
        self.arguments = Fields(parameters, self._loader)

    def _loader(self, parameter: Size | Address) -> Callable[[], Val]:
        value = self.k.lift(next(self._given))
        return lambda: value


def _fits(given: Any, parameter: Size | Address) -> bool:
    if isinstance(parameter, Address):
        return isinstance(given, Val) and (given.type, given.pointee) == (PTR, parameter.pointee)
    return isinstance(given, Val) and given.type == I64


class Kernel(Record):
    """Its fields are all that its code depends on, beside the ISA; `repr` is its key in the cache."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def parameters(self) -> Parameters:
        """What a step must give it, and `emit` finds in `job.arguments`."""
        raise NotImplementedError

    def emit(self, job: Job) -> None:
        raise NotImplementedError

    def fault(self, index: int, limit: int) -> TallowError:
        """The error for what a job gave to `report_bad_index`."""
        return index_error(index, limit)

    def source(self, symbol: str, isa: Isa) -> str:
        job = Job(symbol, isa, self.parameters())
        self.emit(job)
        return job.k.source()
