"""Turns recorded spans into accounts: phases that add up to the wall time, steps, calls and waits."""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tallow.driver.trace import CallTag, Renaming, Site, Span, StepReport
from tallow.errors import Origin

PHASES = (
    "load",
    "plan",
    "tune",
    "compile",
    "cache load",
    "bind",
    "pack",
    "allocation",
    "dispatch",
    "upload",
    "queue wait",
    "kernels",
    "host steps",
    "readback",
    "profiling",
)
UNACCOUNTED = "unaccounted"
NANOSECOND = 1e-9

_Stretch = tuple[int, int, Span]  # A part of a span.


class Step(NamedTuple):
    """One step of a plan, summed over the times that it ran for the same origins at the same size."""

    algorithm: str
    kernel: str
    origins: tuple[Origin, ...]  # The first is charged; the others were fused into it.
    site: Site | None  # The line that is charged.
    calls: int
    seconds: float
    stalled: float  # Beyond `seconds`, because a worker was asleep or had no core.
    flops: int  # By the textbook algorithm, so Winograd can exceed the peak.
    traffic: int  # Bytes read and written, each counted once.
    declined: tuple[str, ...]
    on_host: bool
    device: str
    jobs: int

    @property
    def name(self) -> str:
        return self.origins[0].name if self.origins else ""

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbytes(self) -> float:
        return self.traffic / self.seconds / 1e9 if self.seconds else 0.0


class TimedCall(NamedTuple):
    """One piece of work that was handed to a device. Times are seconds since the report began."""

    site: Site | None
    thread: int
    queued: bool
    made: float
    begin: float
    end: float
    seconds: float  # In its steps.


class Wait(NamedTuple):
    """A line that stood still while work was done."""

    site: Site | None
    begin: float
    seconds: float
    reason: str
    charged: tuple[Site, ...]  # The lines that asked for what ran meanwhile.


def is_step(span: Span) -> bool:
    return isinstance(span.detail, StepReport)


def outer_tag(tag: Any) -> Any:
    return tag.outer if isinstance(tag, CallTag) else tag


def settled(spans: Sequence[Span]) -> list[Span]:
    """In order of their beginnings, with every step described and charged to its own call's origins."""
    return sorted(
        map(_with_own_origins, _with_stages_as_steps(spans)), key=lambda span: (span.begin, -span.end)
    )


def _with_stages_as_steps(spans: Sequence[Span]) -> Sequence[Span]:
    """Python between two graphs, such as NonZero or a Loop, is a step too: for the time outside its body."""
    own: dict[int, list[tuple[int, int, int]]] = {
        id(span): [] for span in spans if span.phase == "host steps" and not is_step(span)
    }
    if not own:
        return spans
    for begin, end, span in innermost(spans, lambda span: span.thread):
        if id(span) in own:
            own[id(span)].append((0, begin, end))

    def as_step(span: Span) -> Span:
        origins, algorithm = (span.detail,) if span.detail else (), f"{span.name or 'stage'} on the host"
        return span._replace(detail=StepReport(0, algorithm, origins, 0, 0, (), 1, tuple(own[id(span)])))

    return [as_step(span) if id(span) in own else span for span in spans]


def _own_time(step: Span) -> float:
    if step.phase == "host steps" and step.detail.workers:
        return sum(end - begin for _, begin, end in step.detail.workers)
    return step.end - step.begin - _stall(step)


def _stall(step: Span) -> float:
    """What a step lost to workers that came late or never. That is the machine's doing and not the step's."""
    workers, threads = step.detail.workers, step.detail.threads
    if threads <= 1 or step.phase != "kernels":
        return 0
    lateness = sorted(begin - step.begin for _, begin, _ in workers) + [step.end - step.begin] * threads
    return sum(lateness[:threads]) / threads


def _with_own_origins(span: Span) -> Span:
    if not is_step(span):
        return span
    origins, renaming = span.detail.origins, outer_tag(span.tag)
    if isinstance(renaming, Renaming):
        origins = tuple(dict.fromkeys(map(renaming.own, origins)))
    # A pad or a resize may be folded into the front of a convolution, but is not what takes the time.
    origins = tuple(sorted(origins, key=lambda origin: not _is_heavy(origin.kind)))
    return (
        span
        if origins == span.detail.origins
        else span._replace(detail=span.detail._replace(origins=origins))
    )


@functools.cache
def _is_heavy(kind: str) -> bool:
    return any(word in kind.lower() for word in ("conv", "matmul", "gemm", "linear", "einsum", "attention"))


def charged_site(span: Span) -> Site | None:
    """The line that wrote a step's operation or, for an ONNX node, the one that called the model."""
    origins = span.detail.origins
    if origins and origins[0].file:
        return Site(origins[0].file, origins[0].line)
    return span.tag.site if isinstance(span.tag, CallTag) else span.site


def split_phases(spans: Iterable[Span], begin: int, end: int) -> dict[str, float]:
    """Gives each instant to one phase: a running kernel, else the latest work of any thread, else a wait."""
    # A thread that waits is not doing the work of the spans around its wait.
    parts = innermost(spans, lambda span: None if span.phase == "kernels" else span.thread)
    ranks = {"kernels": 0, "queue wait": 2}
    totals = dict.fromkeys(PHASES, 0)
    for first, last, span in _foremost(parts, lambda span: (ranks.get(span.phase, 1), -span.begin)):
        totals[span.phase] += max(0, min(last, end) - max(first, begin))
    totals[UNACCOUNTED] = end - begin - sum(totals.values())
    return {phase: total * NANOSECOND for phase, total in totals.items()}


def innermost(spans: Iterable[Span], lane: Callable[[Span], object]) -> list[_Stretch]:
    lanes: dict[object, list[_Stretch]] = defaultdict(list)
    for span in spans:
        if span.phase in PHASES:
            lanes[lane(span)].append((span.begin, span.end, span))
    return [part for own in lanes.values() for part in _foremost(own, lambda span: -span.begin)]


def _foremost(stretches: Iterable[_Stretch], rank: Callable[[Span], Any]) -> Iterator[_Stretch]:
    """Stretches that don't overlap: at each instant, that of the span with the lowest rank."""
    coming = sorted(stretches, key=lambda stretch: -stretch[0])
    active: list[tuple[Any, int, int, Span]] = []
    now = 0
    while coming or active:
        now = now if active else coming[-1][0]
        while coming and coming[-1][0] <= now:
            _, end, span = coming.pop()
            heapq.heappush(active, (rank(span), end, len(coming), span))
        _, end, _, span = active[0]
        if end <= now:
            heapq.heappop(active)
            continue
        begin, now = now, min(end, coming[-1][0]) if coming else end
        yield begin, now, span


def step_key(span: Span) -> tuple:
    return span.name, span.detail[:5], span.detail.device, charged_site(span)


def sum_steps(spans: Iterable[Span]) -> dict[tuple, Step]:
    """By `step_key`, in the order in which they first ran."""
    groups: dict[tuple, list[Span]] = {}
    for span in filter(is_step, spans):
        groups.setdefault(step_key(span), []).append(span)
    return {key: _summed(group) for key, group in groups.items()}


def _summed(group: Sequence[Span]) -> Step:
    first, calls = group[0], len(group)
    detail: StepReport = first.detail
    return Step(
        algorithm=detail.algorithm,
        kernel=first.name,
        origins=detail.origins,
        site=charged_site(first),
        calls=calls,
        seconds=sum(map(_own_time, group)) * NANOSECOND,
        stalled=sum(map(_stall, group)) * NANOSECOND,
        flops=int(detail.flops) * calls,
        traffic=int(detail.traffic) * calls,
        declined=detail.declined,
        on_host=first.phase == "host steps",
        device=detail.device,
        jobs=int(detail.jobs),
    )


def by_call(spans: Iterable[Span]) -> dict[CallTag, list[Span]]:
    """Each call's steps, and its time in the queue."""
    groups: dict[CallTag, list[Span]] = {}
    for span in spans:
        if isinstance(span.tag, CallTag) and (is_step(span) or span.phase == "queued"):
            groups.setdefault(span.tag, []).append(span)
    return groups


def list_calls(spans: Iterable[Span], zero: int) -> list[TimedCall]:
    calls = []
    for tag, group in by_call(spans).items():
        queued = next((span for span in group if span.phase == "queued"), None)
        times = (group[0].begin, queued.end if queued else group[0].begin, max(span.end for span in group))
        made, begin, end = ((time - zero) * NANOSECOND for time in times)
        seconds = sum(map(_own_time, filter(is_step, group))) * NANOSECOND
        calls.append(TimedCall(tag.site, tag.thread, queued is not None, made, begin, end, seconds))
    return calls


def list_waits(spans: Sequence[Span], zero: int) -> list[Wait]:
    """`spans` are in order of their beginnings."""
    steps = list(filter(is_step, spans))
    ended_by = list(itertools.accumulate((step.end for step in steps), max))
    begins = [step.begin for step in steps]

    def wait(site: Site | None, begin: int, end: int, reason: str, during: Iterable[Span]) -> Wait:
        charged = tuple(sorted(set(filter(None, map(charged_site, during)))))
        return Wait(site, (begin - zero) * NANOSECOND, (end - begin) * NANOSECOND, reason, charged)

    waits = []
    for span in spans:
        if span.phase == "queue wait" and span.site:
            during = steps[bisect.bisect(ended_by, span.begin) : bisect.bisect(begins, span.end)]
            waits.append(wait(span.site, span.begin, span.end, span.name, during))
    # Reading a lazy tensor may run its work on the spot. To the program that is a wait like any other.
    for tag, group in by_call(spans).items():
        if isinstance(tag.outer, Renaming) and all(is_step(s) and s.thread == tag.thread for s in group):
            waits.append(wait(tag.site, group[0].begin, group[-1].end, "result", group))
    return sorted(waits, key=lambda each: each.begin)
