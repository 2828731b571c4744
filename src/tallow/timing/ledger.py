"""Turns recorded spans into accounts: phases that add up to the wall time, steps, calls and waits."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tallow.driver.trace import CallTag, Renaming, Site, Span, StepReport
from tallow.ir.errors import Origin

PHASES = (
    "load",
    "plan",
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
)
UNACCOUNTED = "unaccounted"
NANOSECOND = 1e-9


class Step(NamedTuple):
    """One step of a plan, summed over the times that it ran for the same origins at the same size."""

    algorithm: str
    kernel: str
    origins: tuple[Origin, ...]  # The first is charged; the others were fused into it.
    site: Site | None  # The line that is charged.
    calls: int
    seconds: float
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


class Call(NamedTuple):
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


def with_own_origins(span: Span) -> Span:
    renaming = outer_tag(span.tag)
    if not (is_step(span) and isinstance(renaming, Renaming)):
        return span
    origins = tuple(dict.fromkeys(map(renaming.own, span.detail.origins)))
    return span._replace(detail=span.detail._replace(origins=origins))


def charged_site(span: Span) -> Site | None:
    """The line that wrote a step's operation or, for an ONNX node, the one that called the model."""
    origins = span.detail.origins
    if origins and origins[0].file:
        return Site(origins[0].file, origins[0].line)
    return span.tag.site if isinstance(span.tag, CallTag) else None


def split_phases(spans: Iterable[Span], begin: int, end: int) -> dict[str, float]:
    """Gives each instant to one phase: a running kernel, else the innermost work, else a wait."""
    ranks = {"kernels": 0, "queue wait": 2}
    waiting = sorted((span for span in spans if span.phase in PHASES), key=lambda span: -span.begin)
    totals = dict.fromkeys((*PHASES, UNACCOUNTED), 0)
    active: list[tuple[int, int, int, str]] = []
    now = begin
    while now < end:
        while waiting and waiting[-1].begin <= now:
            span = waiting.pop()
            heapq.heappush(active, (ranks.get(span.phase, 1), -span.begin, span.end, span.phase))
        while active and active[0][2] <= now:
            heapq.heappop(active)
        until, phase = active[0][2:] if active else (end, UNACCOUNTED)
        until = min(until, end, waiting[-1].begin if waiting else end)
        totals[phase] += until - now
        now = until
    return {phase: total * NANOSECOND for phase, total in totals.items()}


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
        seconds=sum(span.end - span.begin for span in group) * NANOSECOND,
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


def list_calls(spans: Iterable[Span], zero: int) -> list[Call]:
    calls = []
    for tag, group in by_call(spans).items():
        queued = next((span for span in group if span.phase == "queued"), None)
        times = (group[0].begin, queued.end if queued else group[0].begin, max(span.end for span in group))
        made, begin, end = ((time - zero) * NANOSECOND for time in times)
        seconds = sum(span.end - span.begin for span in filter(is_step, group)) * NANOSECOND
        calls.append(Call(tag.site, tag.thread, queued is not None, made, begin, end, seconds))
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
        if span.phase == "queue wait":
            during = steps[bisect.bisect(ended_by, span.begin) : bisect.bisect(begins, span.end)]
            waits.append(wait(span.site, span.begin, span.end, span.name, during))
    # Reading a lazy tensor may run its work on the spot. To the program that is a wait like any other.
    for tag, group in by_call(spans).items():
        if isinstance(tag.outer, Renaming) and all(map(is_step, group)):
            waits.append(wait(tag.site, group[0].begin, group[-1].end, "result", group))
    return sorted(waits, key=lambda each: each.begin)
