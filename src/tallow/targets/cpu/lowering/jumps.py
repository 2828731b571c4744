"""Puts steps in a loop or behind a condition. A jump names the step after which the walk goes on."""

from __future__ import annotations

from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.targets.cpu.kernels.jumps import CountTrips, Jump
from tallow.targets.cpu.lowering.context import Context, Draft


def _add(context: Context, name: str, kernel: CountTrips | Jump, jobs: Dim, **arguments: object) -> Draft:
    context.steps.append(draft := Draft(kernel, arguments, jobs, context.work(name, (), (), True), 0))
    return draft


def begin_loop(
    context: Context,
    counter: View,
    most: Dim,
    limit: View | None = None,
    condition: View | None = None,
    chosen: Dim = 1,
) -> Draft:
    """At sizes where `chosen` is 0, the steps inside run once and `counter` is not set."""
    kernel = CountTrips(True, limit is not None, condition is not None)
    return _add(context, "loop", kernel, chosen, counter=counter, most=most, limit=limit, condition=condition)


def end_loop(context: Context, begin: Draft, condition: View | None = None) -> None:
    kernel = CountTrips(False, begin.arguments["limit"] is not None, condition is not None)
    end = _add(context, "loop", kernel, begin.jobs, **(begin.arguments | {"condition": condition}))
    begin.target, end.target = end, begin


def skip(context: Context, unless: View | None = None) -> Draft:
    """A jump forward, to wherever it is made to `land`."""
    return _add(context, "branch", Jump(unless is not None), 1, condition=unless)


def land(context: Context, jump: Draft) -> None:
    jump.target = _add(context, "branch", Jump(False), 0)  # A mark, which is dropped for having no jobs.
