"""Steps that tell the walker where to go on. Each has a single job."""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import I64, U8
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.parameters import SIZE, Address, Parameters


class Jump(Kernel):
    """Skips `distance` steps; with a condition, only if that is false."""

    conditional: bool

    def parameters(self) -> Parameters:
        return {"distance": SIZE, "condition": Address(U8) if self.conditional else None}

    def emit(self, job: Job) -> None:
        a = job.arguments
        job.jump(
            job.k.select(a.condition.load().equals(0), a.distance, 0) if self.conditional else a.distance
        )


class CountTrips(Kernel):
    """Stands at either end of a loop. The `first` skips the loop if it has no trip; the other repeats it."""

    first: bool
    limited: bool = False  # Whether a tensor bounds the trips, besides `most`.
    conditional: bool = False

    def parameters(self) -> Parameters:
        return {
            "distance": SIZE,
            "counter": Address(I64),
            "most": SIZE,
            "limit": Address(I64) if self.limited else None,
            "condition": Address(U8) if self.conditional else None,
        }

    def emit(self, job: Job) -> None:
        k, a = job.k, job.arguments
        trips = k.lift(0) if self.first else a.counter.load() + 1
        a.counter.store(trips)
        goes_on = trips < (k.min(a.most, a.limit.load()) if self.limited else a.most)
        if self.conditional:
            goes_on = goes_on & a.condition.load().differs(0)
        job.jump(k.select(~goes_on if self.first else goes_on, a.distance, 0))
