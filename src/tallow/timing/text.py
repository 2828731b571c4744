"""A report as plain text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tallow.timing.accounts import UNACCOUNTED, Step
from tallow.timing.findings import find
from tallow.timing.wording import counted, duration, place, rate

if TYPE_CHECKING:
    from tallow.timing.measurements import Measurements
    from tallow.timing.peaks import Peaks

_WIDEST_NAME, _MAX_LINES, _BAR = 40, 12, 30
_ADDITIVE = "calls", "seconds", "stalled", "flops", "traffic"


def printable(text: object) -> str:
    """Names come from strangers' files: control characters are written as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def table(rows: Iterable[Sequence[object]], alignments: str) -> list[str]:
    """`alignments` has a "<" or a ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = list(zip(alignments, widths, strict=True))
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, (side, width) in zip(row, formats, strict=True)).rstrip()
        for row in cells
    ]


def report_text(report: Measurements, most_steps: int | None) -> str:
    sections = [phase_lines(report)]
    if report.steps:
        sections += [
            _grouped(report, "algorithm", lambda step: step.algorithm),
            _steps(report, most_steps),
            _grouped(report, "line", lambda step: place(step.site)),
            peak_notes(report),
        ]
    sections.append([f"* {printable(finding)}" for finding in find(report)])
    return "\n\n".join("\n".join(section) for section in sections if section)


def phase_lines(report: Measurements) -> list[str]:
    loading = "" if report.load is None else f" (loading it took {duration(report.load)} before that)"
    rows = [
        (
            f"  {phase}",
            duration(seconds),
            f"{seconds / report.wall:.1%}",
            "#" * round(_BAR * seconds / report.wall),
        )
        for phase, seconds in report.phases.items()
        if seconds or phase == UNACCOUNTED
    ]
    return [f"{printable(report.title)}: {duration(report.wall)}{loading}", *table(rows, "<>><")]


def askers(steps: Sequence[Step]) -> list[str]:
    """The node or module that each step is charged to, and its line unless that is the same for all."""
    lines_differ = len({step.site for step in steps}) > 1
    return [
        f"{step.name} {place(step.site) if lines_differ or not step.name else ''}".strip() for step in steps
    ]


def _shortened(name: str) -> str:
    return name if len(name) <= _WIDEST_NAME else "..." + name[3 - _WIDEST_NAME :]


def operations(step: Step) -> str:
    kinds = list(dict.fromkeys(origin.kind for origin in step.origins))
    return "+".join(kinds)


def _without_repeats(steps: list[tuple[int, Step]]) -> list[tuple[int, Step]]:
    """Steps that do the same work at the same size, as a network's layers do, are added to the first."""
    firsts: dict[tuple, tuple[int, Step]] = {}
    for number, step in steps:
        size = step.flops // step.calls, step.traffic // step.calls
        key = step.algorithm, operations(step), size, step.declined, step.device
        if key in firsts:
            number, first = firsts[key]
            step = first._replace(**{name: getattr(first, name) + getattr(step, name) for name in _ADDITIVE})
        firsts[key] = number, step
    return list(firsts.values())


def _steps(report: Measurements, most: int | None) -> list[str]:
    steps, names = list(enumerate(report.steps)), askers(report.steps)
    if most is not None and len(steps) > most:
        steps = _without_repeats(steps)
    shown = sorted(sorted(steps, key=lambda pair: -pair[1].seconds)[:most], key=lambda pair: pair[0])
    total = sum(step.seconds for _, step in steps) or 1
    reasons: dict[str, int] = {}
    rows = [("#", "for", "ops", "algorithm", "time", "share", "GFLOP/s", "peak", "GB/s", "peak", "")]
    for number, step in shown:
        peaks = report.peaks.get(step.device)
        notes = [f"x{step.calls}"] * (step.calls > 1)
        remarks = [*step.declined, *(_why_over_peak(step, peaks) if peaks else ())]
        notes += [f"[{reasons.setdefault(reason, len(reasons) + 1)}]" for reason in remarks]
        rows.append(
            (
                str(number),
                _shortened(names[number]),
                _shortened(operations(step)),
                step.algorithm,
                duration(step.seconds),
                f"{step.seconds / total:.1%}",
                f"{step.gflops:.1f}",
                f"{step.gflops / peaks.gflops:.0%}" if peaks else "",
                f"{step.gbytes:.1f}",
                f"{step.gbytes / peaks.gbytes:.0%}" if peaks else "",
                " ".join(notes),
            )
        )
    text = table(rows, "><<<>>>>>><")
    if hidden := len(steps) - len(shown):
        rest = total - sum(step.seconds for _, step in shown)
        text.append(f"and {counted(hidden, 'quicker row')}, {duration(rest)} in all")
    if (stalled := sum(step.stalled for _, step in steps)) > 0.001 * total:
        text.append(f"and {duration(stalled)} lost to late workers, which no step is charged with")
    return text + [f"[{number}] {printable(reason)}" for reason, number in reasons.items()]


def _why_over_peak(step: Step, peaks: Peaks) -> Iterator[str]:
    if step.gflops > peaks.gflops and "winograd" in step.algorithm.lower():
        yield "over 100%: operations are counted as for a direct sum, and Winograd multiplies less"
    if step.gbytes > peaks.gbytes:
        yield "over 100%: the peak in GB/s is main memory's, and this step's data is in cache"


def _grouped(report: Measurements, heading: str, account: Callable[[Step], str]) -> list[str]:
    groups: dict[str, list[Step]] = defaultdict(list)
    for step in report.steps:
        groups[account(step)].append(step)
    if not 1 < len(groups) < len(report.steps):
        return []
    totals = {name: sum(step.seconds for step in steps) or 1e-9 for name, steps in groups.items()}
    rows = [(heading, "steps", "time", "share", "GFLOP/s", "GB/s")]
    for name in sorted(totals, key=lambda name: -totals[name])[:_MAX_LINES]:
        seconds, steps = totals[name], groups[name]
        flops, traffic = sum(step.flops for step in steps), sum(step.traffic for step in steps)
        share = f"{seconds / sum(totals.values()):.1%}"
        rates = f"{flops / seconds / 1e9:.1f}", f"{traffic / seconds / 1e9:.1f}"
        rows.append((name, str(len(steps)), duration(seconds), share, *rates))
    return table(rows, "<>>>>>")


def peak_notes(report: Measurements) -> list[str]:
    notes = []
    for device, peaks in report.peaks.items():
        threads = f" on {counted(peaks.threads, 'thread')}" if device == "cpu" else ""
        notes.append(
            f"Measured peaks of {device}{threads}: {rate(peaks.gflops)} GFLOP/s, {rate(peaks.gbytes)} GB/s."
        )
    details = [span.detail for span in report._spans if span.phase == "kernels"]
    clocks = dict.fromkeys((detail.device, detail.clock) for detail in details if detail.clock)
    return notes + [f"Steps on {device} were timed by {clock}." for device, clock in clocks]
