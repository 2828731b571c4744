"""Keeps long float32 sums accurate.

Adding n like terms one after another errs by up to n * 1.5e-8 of the sum. So a long sum is taken in runs
that each start from zero, and where there are many runs, their totals are added in float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tallow.ir.sizes import Dim
from tallow.targets.cpu.codegen.builder import F32, F64, Operand, Val

MAX_RUN = 512  # Terms that are added one after another.
MAX_FLOAT32_RUNS = 32
WIDE_RUN = 128  # Beside float64. It leaves room for what a model does with the sum, such as a softmax.

Body = Callable[[Operand, Val, list[Val]], list[Val]]


class Summation(NamedTuple):
    """How a loop of additions is cut into runs. The default leaves it whole."""

    run: int = 0  # In iterations.
    wide: bool = False  # Whether runs are added in float64.

    @staticmethod
    def of(iterations: Dim, terms_each: int = 1, max_run: int = MAX_RUN) -> Summation:
        run, wide_run = (max(terms // max(terms_each, 1), 1) for terms in (max_run, WIDE_RUN))
        if not isinstance(iterations, int) or iterations > run * MAX_FLOAT32_RUNS // 2:
            return Summation(wide_run, wide=True)
        if iterations <= run:
            return Summation()
        # Halving the runs halves the error, and costs about 3%. Layers of the usual depths are spared that.
        return Summation(run if iterations <= 4 * run else max(run // 2, 1))

    def add_up(
        self, count: Val, body: Body, totals: Sequence[Val], state: Sequence[Val] = (), step: int = 1
    ) -> list[Val]:
        """`body(start, stop, [*state, *totals])` loops over a part of `range(0, count, step)`.

        It returns the state and the totals after that part, and so does this for the whole range.
        """
        k, run, carry = count.k, self.run * step, F64 if self.wide else F32

        def whole() -> list[Val]:
            return body(0, count, [*state, *totals])

        def in_runs() -> list[Val]:
            zeros, kept = [k.lift(0, total.type) for total in totals], len(state)
            with k.loop(0, count, run, [*state, *(x.to(carry) for x in totals)], nonempty=True) as part:
                after = body(part.index, k.min(part.index + run, count), [*part.carried[:kept], *zeros])
                pairs = zip(part.carried[kept:], after[kept:], strict=True)
                part.carried = [*after[:kept], *(earlier + x.to(carry) for earlier, x in pairs)]
            return [*part.carried[:kept], *(x.to(F32) for x in part.carried[kept:])]

        if self.wide:  # The length may be the call's, and a short one should not pay for float64.
            return k.either(count <= run, whole, in_runs)
        return in_runs() if run else whole()
