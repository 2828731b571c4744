"""Runs a job's tasks under a progress bar, and says how it went."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tallow.batch.work import Advance, JobPlan, Outcome, Worker
from tallow.cli.terminal import printable, say

SOME_FAILED = 3
_NAMED_STRAYS = 3


@contextlib.contextmanager
def progress_bar(total: int) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        yield lambda files: None
        return
    from rich import console, progress

    columns: list[progress.ProgressColumn | str] = [
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "left",
    ]
    # A minute may see only one picture, so the speed is taken over longer.
    with progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=900,
    ) as bar:
        task = bar.add_task("", total=total)
        bar.advance(task, 0)
        yield lambda files: bar.advance(task, files)


def mention_strays(strays: list[str]) -> None:
    if strays:
        more = f" and {len(strays) - _NAMED_STRAYS:,} more" if len(strays) > _NAMED_STRAYS else ""
        say(printable(f"ignoring files of other kinds: {', '.join(strays[:_NAMED_STRAYS])}{more}"), err=True)


def run_job(
    plan: JobPlan, start: Callable[[int | None], Worker], here: Worker, ray: str | None, threads: int | None
) -> None:
    """`start` makes a worker like `here` on another machine."""
    began, written, failed = time.perf_counter(), 0, 0
    with progress_bar(plan.to_do) as advance:
        outcomes: Iterator[Outcome]
        if ray and plan.tasks:
            from tallow.batch.cluster import work_on_cluster

            outcomes = work_on_cluster(ray, start, threads, plan, advance)
        else:
            outcomes = here.work(plan.tasks, advance)
        for outcome in outcomes:
            if outcome.error:
                say(f"skipped {printable(outcome.source)}: {outcome.error}", err=True)
                advance(1)
            elif outcome.warning:
                say(f"warning: {printable(outcome.source)}: {outcome.warning}", err=True)
            failed, written = failed + bool(outcome.error), written + (not outcome.error)
    counts = [f"{written:,} done in {time.perf_counter() - began:.1f} s"]
    counts += [f"{plan.done:,} done before"] * bool(plan.done) + [f"{failed:,} skipped"] * bool(failed)
    say(", ".join(counts))
    if failed:
        sys.exit(SOME_FAILED)
