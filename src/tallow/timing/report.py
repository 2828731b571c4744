"""A report, and the forms in which it is shown."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from tallow.driver import trace
from tallow.support.forks import cached_property
from tallow.timing.measurements import Measurements

if TYPE_CHECKING:
    pass


class Report(Measurements):
    """What `model.explain` returns, and `with tallow.profile()` fills. All times are in seconds."""

    @cached_property
    def findings(self) -> list[str]:
        from tallow.timing.findings import find

        return find(self)

    def text(self, most_steps: int | None = 20) -> str:
        """Beyond `most_steps`, repeated steps share a row, and only the slowest rows are listed."""
        from tallow.timing.text import report_text

        return report_text(self, most_steps)

    def to_dict(self) -> dict[str, Any]:
        from tallow.timing.export import report_data

        return report_data(self)

    def save_json(self, path: str | os.PathLike) -> None:
        from tallow.timing.export import write_json

        write_json(Path(path), self.to_dict(), indent=1)

    def save_trace(self, path: str | os.PathLike) -> None:
        """Writes the timeline in Chrome's trace format, which Perfetto opens."""
        from tallow.timing.export import chrome_trace, write_json

        write_json(Path(path), chrome_trace(self))

    def save_html(self, path: str | os.PathLike) -> None:
        """Writes the timeline and the tables as one page that needs no other file."""
        from tallow.timing.export import page, write_text

        write_text(Path(path), page(self))

    def _repr_html_(self) -> str | None:
        from tallow.timing.export import framed_page

        return framed_page(self) if self._end else None

    def __repr__(self) -> str:
        return self.text() if self._end else "<profile, not finished>"


def profile() -> Report:
    """`with tallow.profile() as p:` records every thread's calls, and waits at its end for queued work."""
    return Report()


def explained(run: Callable[..., dict[str, Any]], arguments: tuple, load: float | None) -> Report:
    begin = perf_counter_ns()
    report = Report()
    report.title, report.load, report._only, report._begin = "one call", load, object(), begin
    token = trace.tag.set(report._only)
    try:
        with report._recording:
            called = perf_counter_ns()
            report.outputs = run(*arguments)
            returned = perf_counter_ns()
    finally:
        trace.tag.reset(token)
    report._call, report._end = (get_ident(), called, returned), perf_counter_ns()
    return report
