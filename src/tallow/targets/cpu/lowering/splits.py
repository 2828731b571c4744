"""How work is cut into jobs. These are plain functions of sizes, evaluated when sizes are bound.

No split changes the order of any sum, so results are the same at every thread count. Costs are in
cycles of a core that does one vector operation per cycle.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tallow.ir.sizes import Dim, call, product
from tallow.targets.cpu.parameters import Arguments

MIN_JOB = 6000  # Below this, handing work to another core costs more than it saves.
THREAD_CYCLES = 400  # What each thread that takes part adds to a step: a few cache lines between cores.
MAX_JOB = 50_000_000  # A timeout or Ctrl-C takes effect between jobs.
MAX_JOBS = 1 << 20
JOBS_PER_THREAD = 4  # Enough for a fast thread to take over from a slow one.
MEMORY_BYTES_PER_CYCLE = 6


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def decide(function: Callable[..., tuple[int, ...]], count: int, *arguments: Any) -> list[Dim]:
    """The `count` sizes that `function` will return."""
    result = call(function, *arguments)
    return [call(operator.getitem, result, index) for index in range(count)]


def job_count(cycles: int, threads: int) -> int:
    """A step gets no more threads than it has jobs."""
    quickest = math.isqrt(cycles // THREAD_CYCLES)  # So many threads minimise the work and its cost together.
    most = 1 if threads == 1 else threads * JOBS_PER_THREAD if threads <= quickest else quickest
    jobs = min(cycles // MIN_JOB, most)
    jobs = max(jobs, min(cycles // MAX_JOB, MAX_JOBS))
    return jobs - jobs % threads if jobs > threads else max(jobs, 1)


def expected_lag(threads: int) -> float:
    """The share of a job by which the slowest thread ends late. The more cores, the likelier a weak one."""
    return min(0.1 * (threads - 1), 0.5)


def _unit_jobs(units: int, unit_cycles: int, threads: int) -> int:
    return min(units, job_count(units * unit_cycles, threads)) if unit_cycles else 0


def grid(sizes: Sequence[Dim], unit_cycles: Dim, threads: int) -> tuple[Dim, Arguments]:
    """The job count and the arguments for `each_unit`. Units that cost nothing are not run."""
    jobs = call(_unit_jobs, product(sizes), unit_cycles, threads)
    return jobs, {"jobs": jobs, "sizes": list(sizes)}
