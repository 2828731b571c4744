"""Rotary position embeddings."""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import Parameters, named_sizes


class RotatePairs(Kernel):
    """Tensors are `Strided` over `rank` axes, and dense along the features."""

    rank: int
    interleaved: bool

    def parameters(self) -> Parameters:
        tensors = dict.fromkeys(("x", "cos", "sin", "result"), Strided.parameters(self.rank))
        return {**tensors, **named_sizes("pairs", "size"), "grid": grid_parameters(self.rank)}

    def emit(self, job: Job) -> None:
        k, a, lanes = job.k, job.arguments, job.isa.lanes
        tensors, pairs, size = list(map(Strided, (a.x, a.cos, a.sin, a.result))), a.pairs, a.size
        with each_unit(job) as place:
            x, cos, sin, result = (tensor.at(*place) for tensor in tensors)

            def turned(first: Val, second: Val, at: Val, mask: Val | None) -> tuple[Val, Val]:
                c, s = (cos + at).load(lanes, mask), (sin + at).load(lanes, mask)
                return first * c - second * s, first * s + second * c

            def halves(at: Val, mask: Val | None) -> None:
                first, second = turned(
                    (x + at).load(lanes, mask), (x + pairs + at).load(lanes, mask), at, mask
                )
                (result + at).store(first, mask)
                (result + pairs + at).store(second, mask)

            def neighbours(at: Val, mask: Val | None) -> None:
                doubled = None if mask is None else k.first_lanes((pairs - at) * 2, 2 * lanes)
                both = (x + at * 2).load(2 * lanes, doubled)
                even, odd = (k.shuffle(both, both, range(start, 2 * lanes, 2)) for start in (0, 1))
                woven = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
                (result + at * 2).store(k.shuffle(*turned(even, odd, at, mask), woven), doubled)

            k.sweep(0, pairs, lanes, neighbours if self.interleaved else halves)
            k.sweep(
                pairs * 2, size, lanes, lambda at, mask: (result + at).store((x + at).load(lanes, mask), mask)
            )
