"""Couples the probabilities of pairs of classes, a row at a time and in float64."""

from __future__ import annotations

from collections.abc import Callable

from tallow.ops.coupling import LEAST_ODDS, MAX_ROUNDS, TOLERANCE
from tallow.targets.cpu.codegen.builder import F32, F64, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters
from tallow.targets.cpu.parameters import SIZE, Address, Parameters


class Couple(Kernel):
    """Scratch holds the probabilities, their gradient, and the matrix of the quadratic form."""

    def parameters(self) -> Parameters:
        return {"odds": Address(), "result": Address(), "classes": SIZE, "grid": grid_parameters(1)}

    def emit(self, job: Job) -> None:
        k, a, p = job.k, job.arguments, job.scratch.pointing_to(F64)
        classes = a.classes
        gradient, q = p + classes, p + 2 * classes

        def fold(combine: Callable[[Val, Val], Val]) -> Val:
            with k.loop(0, classes, 1, [k.lift(0, F64)]) as each:
                each.carried = [combine(each.carried[0], each.index)]
            return each.carried[0]

        def dot(x: Val) -> Val:
            return fold(lambda total, j: total + x[j] * p[j])

        def is_unsettled(rounds: Val) -> Val:
            with k.loop(0, classes) as i:
                gradient[i.index] = dot(q + i.index * classes)
            mean = dot(gradient)
            error = fold(lambda most, j: extreme("max", most, k.intrinsic("fabs", gradient[j] - mean)))
            return ~(error < TOLERANCE / classes.to(F64)) & p[0].equals(p[0]) & (rounds < MAX_ROUNDS)

        def improve(rounds: Val) -> Val:
            with k.loop(0, classes) as i:
                line = q + i.index * classes
                change = (dot(gradient) - gradient[i.index]) / line[i.index]
                p[i.index] = p[i.index] + change
                with k.loop(0, classes) as j:
                    gradient[j.index] = (gradient[j.index] + change * line[j.index]) / (change + 1)
                    p[j.index] = p[j.index] / (change + 1)
            return rounds + 1

        with each_unit(job) as (row,):
            with k.loop(0, classes) as i:
                p[i.index], q[i.index * (classes + 1)] = 1 / classes.to(F64), 0.0
            with k.loop(0, classes, 1, [a.odds + row * (classes * (classes - 1) >> 1)]) as i:
                with k.loop(i.index + 1, classes, 1, i.carried) as j:
                    wins = k.min(1 - LEAST_ODDS, k.max(LEAST_ODDS, j.carried[0].load().to(F64)))
                    for own, other, loses in (i.index, j.index, 1 - wins), (j.index, i.index, wins):
                        q[own * classes + other] = -wins * (1 - wins)
                        q[own * (classes + 1)] = q[own * (classes + 1)] + loses * loses
                    j.carried = [j.carried[0] + 1]
                i.carried = j.carried
            k.repeat(k.lift(0), is_unsettled, improve)
            with k.loop(0, classes) as i:
                a.result[row * classes + i.index] = p[i.index].to(F32)
