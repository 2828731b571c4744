"""A report laid out in lanes: the host's threads, the queue, and each worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tallow.driver.trace import Span
from tallow.timing import accounts
from tallow.timing.wording import duration, place

if TYPE_CHECKING:
    from tallow.timing.measurements import Measurements

HOST, QUEUE, WORKER = range(3)
_MIN_DISPATCH = 2000  # Nanoseconds. Shorter ones are the gaps between steps.


class Lane(NamedTuple):
    kind: int
    number: int
    name: str


class Bar(NamedTuple):
    lane: Lane
    begin: int  # Nanoseconds since the report began.
    end: int
    phase: str  # Or "call".
    label: str
    note: str = ""
    step: int = -1  # Its place in `Measurements.steps`.
    row: int = 0  # Bars of a lane that overlap are stacked.


class Arrow(NamedTuple):
    """From a submit on a host lane to the start of its work in the queue's."""

    lane: Lane
    made: int
    begin: int


class Timeline(NamedTuple):
    lanes: list[Lane]
    bars: list[Bar]  # By lane, and then by beginning.
    arrows: list[Arrow]


QUEUE_LANE = Lane(QUEUE, 0, "queue")


def lay_out(report: Measurements) -> Timeline:
    spans, zero = report._spans, report._begin
    queue_threads = {span.thread for span in spans if span.phase == "queued"}
    hosts: dict[int, Lane] = {}

    def lane_of(thread: int) -> Lane:
        if thread in queue_threads:
            return QUEUE_LANE
        return hosts.setdefault(thread, Lane(HOST, len(hosts), f"host {len(hosts) + 1}" if hosts else "host"))

    numbers = {key: number for number, key in enumerate(accounts.sum_steps(spans))}
    bars, arrows = [], []
    for span in spans:
        if accounts.is_step(span):
            bars += _step_bars(span, zero, numbers[accounts.step_key(span)])
        elif span.phase not in ("queued", "dispatch"):
            label = (
                f"{span.phase} at {place(span.site)}" if span.site else f"{span.phase} {span.name}".strip()
            )
            bars.append(
                Bar(lane_of(span.thread), span.begin - zero, span.end - zero, span.phase, label, span.name)
            )
    # Dispatch encloses most other work, so only what is left of it is drawn.
    for begin, end, span in accounts.innermost(spans, lambda span: span.thread):
        if span.phase == "dispatch" and end - begin >= _MIN_DISPATCH:
            bars.append(Bar(lane_of(span.thread), begin - zero, end - zero, span.phase, span.phase))
    for call in report.calls:
        made, begin, end = (round(time / accounts.NANOSECOND) for time in (call.made, call.begin, call.end))
        host, where = lane_of(call.thread), place(call.site)
        if call.queued:
            note = f"started {duration(call.begin - call.made)} after it was submitted"
            bars.append(Bar(QUEUE_LANE, begin, end, "call", f"call from {where}", note))
            arrows.append(Arrow(host, made, begin))
        else:
            bars.append(Bar(host, begin, end, "call", f"run at {where}", "a blocking call skips the queue"))
    lanes = {QUEUE_LANE, *(hosts.values() or [lane_of(-1)]), *(bar.lane for bar in bars)}
    return Timeline(sorted(lanes), _stacked(bars), arrows)


def _step_bars(span: Span, zero: int, number: int) -> list[Bar]:
    detail = span.detail
    shares = [(Lane(WORKER, worker, f"worker {worker}"), begin, end) for worker, begin, end in detail.workers]
    if detail.device != "cpu" or not shares:
        shares = [(Lane(WORKER, -1, detail.device), span.begin, span.end)]
    label = (detail.origins[0].name or detail.origins[0].kind) if detail.origins else detail.algorithm
    return [Bar(lane, begin - zero, end - zero, span.phase, label, "", number) for lane, begin, end in shares]


def _stacked(bars: list[Bar]) -> list[Bar]:
    stacked = []
    free_from: dict[Lane, list[int]] = {}
    for bar in sorted(bars, key=lambda bar: (bar.lane, bar.begin, -bar.end)):
        rows = free_from.setdefault(bar.lane, [])
        row = next((row for row, time in enumerate(rows) if time <= bar.begin), len(rows))
        rows[row : row + 1] = [bar.end]
        stacked.append(bar._replace(row=row))
    return stacked
