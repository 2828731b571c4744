"""Where the time went. A report is worked out when it is first read, so that making one costs nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Self

from tallow.driver import registry, trace
from tallow.errors import InputError
from tallow.support.forks import cached_property

if TYPE_CHECKING:
    from tallow.timing.accounts import Step, TimedCall, Wait
    from tallow.timing.peaks import Peaks


class Measurements:
    """A report's figures. All times are in seconds."""

    title = "profile"
    load: float | None = None  # What `tallow.load` spent on the explained model, before the call.
    outputs: dict[str, Any] | None = None  # Those of the explained call.
    _begin = _closing = _end = 0  # A block's queued work is waited for between the last two.
    _call: tuple[int, int, int] | None = None  # The explained call's thread, beginning and end.
    _only: object = None  # The tag of the explained call; other threads' calls are left out.

    def __init__(self) -> None:
        self._recording = trace.Recording()

    def __enter__(self) -> Self:
        if self._begin:
            raise InputError("this profile has been used", remedy="call tallow.profile() for each block")
        self._recording.__enter__()
        self._begin = perf_counter_ns()
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        self._closing = perf_counter_ns()
        try:
            if kind is None:
                registry.synchronize()
        finally:
            self._end = perf_counter_ns()
            self._recording.__exit__()

    @cached_property
    def _spans(self) -> list[trace.Span]:
        from tallow.timing import accounts

        self._check_finished()
        # A queued call reports when it is noticed, which may be long after it ran.
        spans = [span for span in self._recording.spans() if span.end >= self._begin]
        if self._call:
            thread, called, returned = self._call
            spans = [span for span in spans if accounts.outer_tag(span.tag) is self._only]
            around = (self._begin, called), (returned, self._end)
            spans += [trace.Span("profiling", "", *times, thread, None) for times in around]
        return accounts.settled(spans)

    def _check_finished(self) -> None:
        if not self._end:
            raise InputError("this profile has not finished", remedy="read it after its `with` block")

    @property
    def wall(self) -> float:
        self._check_finished()
        return (self._end - self._begin) * 1e-9

    @cached_property
    def phases(self) -> dict[str, float]:
        """They add up to `wall`. What no span covers is "unaccounted"."""
        from tallow.timing import accounts

        return accounts.split_phases(self._spans, self._begin, self._end)

    @cached_property
    def steps(self) -> list[Step]:
        from tallow.timing import accounts

        return list(accounts.sum_steps(self._spans).values())

    @cached_property
    def calls(self) -> list[TimedCall]:
        from tallow.timing import accounts

        return accounts.list_calls(self._spans, self._begin)

    @cached_property
    def waits(self) -> list[Wait]:
        from tallow.timing import accounts

        return accounts.list_waits(self._spans, self._begin)

    @property
    def by_name(self) -> dict[str, float]:
        """The steps' time by ONNX node, or by module path."""
        return self._charged(lambda step: step.name)

    @property
    def by_line(self) -> dict[str, float]:
        """The steps' time by the "file:line" that asked for them."""
        return self._charged(lambda step: f"{step.site.file}:{step.site.line}" if step.site else "")

    def _charged(self, account: Callable[[Step], str]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for step in self.steps:
            totals[account(step)] += step.seconds
        return dict(totals)

    def time_in(self, path: str) -> float:
        """The time of a module or node with all that is named under it, as "body.3.conv" is in "body.3"."""
        under = (f"{path}.", f"{path}/")
        return sum(step.seconds for step in self.steps if step.name == path or step.name.startswith(under))

    @cached_property
    def peaks(self) -> dict[str, Peaks]:
        """What each device that ran a kernel can do, measured now with as many threads as the steps used."""
        from tallow.timing.peaks import measured_peaks

        details = [span.detail for span in self._spans if span.phase == "kernels"]
        threads = max((detail.threads for detail in details), default=1)
        return {device: measured_peaks(device, threads) for device in {detail.device for detail in details}}
