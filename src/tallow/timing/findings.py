"""What a colleague would say about a report."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tallow.driver.trace import Retrace, Site, Span
from tallow.timing.accounts import NANOSECOND, UNACCOUNTED, Step, Wait
from tallow.timing.wording import counted, duration, lines, place, rate

if TYPE_CHECKING:
    from tallow.timing.measurements import Measurements

Finding = tuple[float, str]  # The seconds that it concerns, and what to say.

_NOTABLE_SHARE, _MAX_FINDINGS, _MAX_NAMES, _MIN_PASSES = 0.1, 8, 3, 3
# A step is only called slow when it is far from both peaks, and long enough for rates to mean something.
_SLOW_SHARE_OF_PEAK, _MIN_JUDGED_SECONDS = 0.25, 20e-6


def find(report: Measurements) -> list[str]:
    """The weightiest first."""
    rules = (
        _one_off_costs,
        _reloading,
        _waits,
        _loops_that_read,
        _host_steps,
        _copies,
        _outside,
        _stalls,
        _kernels,
    )
    found = sorted((each for rule in rules for each in rule(report)), key=lambda each: -each[0])
    found[:0] = _retracing(report)
    if not report.steps and not report.waits:  # Work that was queued before the block is not recorded.
        found.insert(0, (0, "No kernel ran. A lazy tensor does no work until it is evaluated or read."))
    return [text for _, text in found[:_MAX_FINDINGS]]


def _is_notable(report: Measurements, seconds: float, share: float = _NOTABLE_SHARE) -> bool:
    return seconds > 0 and seconds >= share * report.wall


def _share(report: Measurements, seconds: float) -> str:
    return f"{seconds / report.wall:.0%} of this {'block' if report.outputs is None else 'call'}"


def _count(report: Measurements, phase: str) -> int:
    return sum(span.phase == phase for span in report._spans)


def _one_off_costs(report: Measurements) -> Iterator[Finding]:
    phases = report.phases
    if _is_notable(report, seconds := phases["compile"]):
        kernels = counted(_count(report, "compile"), "kernel")
        on_cpu = all(step.device == "cpu" for step in report.steps)
        until = ": they are kept on disk" if on_cpu else " in this process"
        yield seconds, f"{_share(report, seconds)} was compiling {kernels}; it won't recur{until}."
    planning = phases["plan"] - sum(span.end - span.begin for span in _retraces(report)) * NANOSECOND
    if _is_notable(report, seconds := planning + phases["cache load"] + phases["pack"]):
        work = "planning, loading cached kernels and packing weights"
        yield seconds, f"{_share(report, seconds)} was {work}, which a model does once after it is loaded."
    if _is_notable(report, seconds := phases["bind"]):
        sizes = counted(_count(report, "bind"), "new set")
        yield seconds, f"{_share(report, seconds)} was binding {sizes} of sizes; a size that recurs is free."
    if _is_notable(report, seconds := phases["allocation"]):
        yield seconds, f"{_share(report, seconds)} was allocating memory, which later calls reuse."


def _retraces(report: Measurements) -> list[Span]:
    return [span for span in report._spans if isinstance(span.detail, Retrace) and span.detail.reason]


def _retracing(report: Measurements) -> Iterator[Finding]:
    """Said however little it took, as the program expects a compiled function's Python not to run."""
    by_cause: dict[tuple[str, str], list[float]] = defaultdict(list)
    for span in _retraces(report):
        by_cause[span.detail.function, span.detail.reason].append((span.end - span.begin) * NANOSECOND)
    for (function, reason), times in by_cause.items():
        cost = f"{counted(len(times), 'time')}, for {duration(sum(times))}"
        yield sum(times), f"tallow.compile had to trace {function} again ({cost}), because {reason}."


def _reloading(report: Measurements) -> Iterator[Finding]:
    seconds, loads = report.phases["load"], _count(report, "load")
    if loads >= _MIN_PASSES:
        seconds += report.phases["plan"] + report.phases["pack"]
        cost = f"Models were loaded {loads} times, for {duration(seconds)} with their planning"
        yield seconds, f"{cost}; load each once, outside the loop."
    elif _is_notable(report, seconds):
        yield seconds, f"{_share(report, seconds)} was tallow.load."


def _waits(report: Measurements) -> Iterator[Finding]:
    if report.outputs is not None:  # A blocking call waits for its own work by design.
        if _is_notable(report, seconds := report.phases["queue wait"]):
            yield seconds, f"{_share(report, seconds)} was spent in the queue, not on its own steps."
        return
    by_site: dict[Site | None, list[Wait]] = defaultdict(list)
    for wait in report.waits:
        is_closing = 0 < report._closing - report._begin <= wait.begin / NANOSECOND
        by_site[None if is_closing else wait.site].append(wait)
    for site, waits in by_site.items():
        seconds = sum(wait.seconds for wait in waits)
        charged = {other for wait in waits for other in wait.charged}
        if not _is_notable(report, seconds) or charged == {site}:
            continue
        whose = f"by {lines(charged, in_file=site.file if site else None)}" if charged else "earlier"
        times = " in all" if len(waits) > 1 else ""
        full = ", because the queue was full" if all(wait.reason == "full queue" for wait in waits) else ""
        who = lines([site]) if site else "the end of the block"
        waited = f"{who[0].upper()}{who[1:]} waited {duration(seconds)}{times}"
        yield seconds, f"{waited} for work queued {whose}{full}."


def _loops_that_read(report: Measurements) -> Iterator[Finding]:
    """A line that again and again leaves the device with nothing to do, just after it was given more."""
    calls = sorted(report.calls, key=lambda call: call.made)
    made = [call.made for call in calls]
    busy_until = list(itertools.accumulate((call.end for call in calls), max))
    reads = [(wait.begin + wait.seconds, wait.site, wait.seconds) for wait in report.waits]
    if any(call.queued for call in calls):
        readbacks = (span for span in report._spans if span.phase == "readback")
        reads += [((span.end - report._begin) * NANOSECOND, span.site, 0.0) for span in readbacks]
    drained_after: dict[Site, set[int]] = defaultdict(set)
    waited: dict[Site, float] = defaultdict(float)
    for end, site, seconds in reads:
        earlier = bisect.bisect(made, end)
        if site and earlier and busy_until[earlier - 1] <= end + NANOSECOND:
            drained_after[site].add(earlier)
            waited[site] += seconds
    for site, passes in drained_after.items():
        if len(passes) >= _MIN_PASSES:
            loop = f"The loop at {lines([site])} reads back on every pass ({len(passes)} times)"
            cost = f"so it waits for the device ({duration(waited[site])}) and the device then waits for it"
            yield waited[site], f"{loop}, {cost}. Queue the next pass before reading this one."


def _names(steps: Iterable[Step]) -> str:
    slowest = sorted(steps, key=lambda step: -step.seconds)
    names = list(dict.fromkeys(step.name or place(step.site) or step.algorithm for step in slowest))
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def _host_steps(report: Measurements) -> Iterator[Finding]:
    if _is_notable(report, seconds := report.phases["host steps"]):
        steps = [step for step in report.steps if step.on_host]
        yield seconds, f"{_share(report, seconds)} ran in NumPy on the host: {_names(steps)}."


def _copies(report: Measurements) -> Iterator[Finding]:
    phases = report.phases
    if _is_notable(report, seconds := phases["upload"]):
        yield seconds, f"{_share(report, seconds)} was checking, converting or copying inputs."
    if _is_notable(report, seconds := phases["readback"]):
        yield seconds, f"{_share(report, seconds)} was copying results back."
    if _is_notable(report, seconds := phases["dispatch"], 2 * _NOTABLE_SHARE):
        advice = "the work is small beside the cost of a profiled call, so batch it or evaluate less often"
        yield seconds, f"{_share(report, seconds)} was Python handing work to the device: {advice}."


def _outside(report: Measurements) -> Iterator[Finding]:
    if report.outputs is None and _is_notable(report, seconds := report.phases[UNACCOUNTED], 0.3):
        what = "the program's own Python, which includes recording lazy operations"
        yield seconds, f"For {_share(report, seconds)} no device had work: that is {what}."


def _stalls(report: Measurements) -> Iterator[Finding]:
    if _is_notable(report, seconds := sum(step.stalled for step in report.steps), 0.03):
        cause = "another thread or program had their cores, or they were asleep"
        yield seconds, f"{_share(report, seconds)} was lost to workers that came late to a step: {cause}."


def _kernels(report: Measurements) -> Iterator[Finding]:
    if not _is_notable(report, report.phases["kernels"], 0.3):
        return
    kernels = [step for step in report.steps if not step.on_host and step.device in report.peaks]
    by_algorithm: dict[str, list[Step]] = defaultdict(list)
    by_reason: dict[str, list[Step]] = defaultdict(list)
    for step in kernels:
        by_algorithm[step.algorithm].append(step)
        for reason in step.declined:
            by_reason[reason].append(step)
    algorithm, steps = max(by_algorithm.items(), key=lambda item: _seconds(item[1]))
    seconds = _seconds(steps)
    flops, traffic = (
        sum(getattr(step, what) for step in steps) / seconds / 1e9 for what in ("flops", "traffic")
    )
    rates = f"at {rate(flops)} GFLOP/s and {rate(traffic)} GB/s"
    yield seconds, f"{_share(report, seconds)} was {counted(len(steps), 'step')} of {algorithm}, {rates}."

    for reason, steps in by_reason.items():
        if _is_notable(report, seconds := _seconds(steps)):
            yield seconds, f"{_share(report, seconds)} missed a faster path in {_names(steps)}: {reason}."
    slow = [step for step in kernels if _is_slow(report, step)]
    if _is_notable(report, seconds := _seconds(slow)):
        far = "reach under a quarter of both the arithmetic peak and the memory peak"
        yield seconds, f"{_share(report, seconds)} was in steps that {far}: {_names(slow)}."


def _seconds(steps: Iterable[Step]) -> float:
    return sum(step.seconds for step in steps)


def _is_slow(report: Measurements, step: Step) -> bool:
    peaks = report.peaks[step.device]
    is_far = max(step.gflops / peaks.gflops, step.gbytes / peaks.gbytes) < _SLOW_SHARE_OF_PEAK
    return is_far and step.seconds / step.calls >= _MIN_JUDGED_SECONDS
