"""A report as JSON, as a Chrome trace, and as a web page."""

from __future__ import annotations

import html
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tallow.driver.trace import Site
from tallow.support.atomic_files import replacing
from tallow.timing import text
from tallow.timing.accounts import Step
from tallow.timing.findings import find
from tallow.timing.timeline import HOST, QUEUE_LANE, Lane, lay_out

if TYPE_CHECKING:
    from tallow.timing.measurements import Measurements

VERSION = 1
_PAGE_FOLDER = Path(__file__).parent / "page"
_MICROSECOND = 1000


def write_text(path: Path, content: str) -> None:
    with replacing(path) as partial:
        partial.write_text(content, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, data: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(data, indent=indent) + "\n")


def _site(site: Site | None) -> dict[str, Any] | None:
    return site._asdict() if site else None


def _step_data(step: Step) -> dict[str, Any]:
    return {
        "name": step.name,
        **step._asdict(),
        "origins": [origin._asdict() for origin in step.origins],
        "site": _site(step.site),
        "declined": list(step.declined),
        "gflops": step.gflops,
        "gbytes": step.gbytes,
    }


def report_data(report: Measurements) -> dict[str, Any]:
    return {
        "version": VERSION,
        "title": report.title,
        "wall": report.wall,
        "load": report.load,
        "phases": report.phases,
        "peaks": {device: peaks._asdict() for device, peaks in report.peaks.items()},
        "steps": [_step_data(step) for step in report.steps],
        "calls": [call._asdict() | {"site": _site(call.site)} for call in report.calls],
        "waits": [
            wait._asdict() | {"site": _site(wait.site), "charged": list(map(_site, wait.charged))}
            for wait in report.waits
        ],
        "findings": find(report),
    }


def chrome_trace(report: Measurements) -> dict[str, Any]:
    timeline = lay_out(report)
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "tallow"}}]
    tracks: dict[tuple[Lane, int], int] = {}

    def track(lane: Lane, row: int = 0) -> dict[str, int]:
        # The format lets the slices of a track nest but not cross, and only a host's are sure to nest.
        key = (lane, 0 if lane.kind == HOST else row)
        if key not in tracks:
            tracks[key] = len(tracks) + 1
            events.append({"ph": "M", "name": "thread_name", "args": {"name": lane.name}, **track(*key)})
        return {"pid": 1, "tid": tracks[key]}

    def add_slice(name: str, phase: str, begin: int, end: int, details: dict, where: dict) -> None:
        times = {"ts": begin / _MICROSECOND, "dur": (end - begin) / _MICROSECOND}
        events.append({"ph": "X", "name": name, "cat": phase, **times, "args": details, **where})

    for lane in timeline.lanes:
        track(lane)
    steps = [
        {"algorithm": step.algorithm, "for": list(map(str, step.origins)), "declined": list(step.declined)}
        for step in report.steps
    ]
    for bar in timeline.bars:
        details = steps[bar.step] if bar.step >= 0 else {"note": bar.note} if bar.note else {}
        add_slice(bar.label, bar.phase, bar.begin, bar.end, details, track(bar.lane, bar.row))
    for number, arrow in enumerate(timeline.arrows):
        # A flow must start inside a slice.
        add_slice("submit", "call", arrow.made, arrow.made + 1, {}, track(arrow.lane))
        flow = {"name": "submit", "cat": "call", "id": number}
        events.append({"ph": "s", "ts": arrow.made / _MICROSECOND, **flow, **track(arrow.lane)})
        events.append({"ph": "f", "bp": "e", "ts": arrow.begin / _MICROSECOND, **flow, **track(QUEUE_LANE)})
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": VERSION}}


def page(report: Measurements) -> str:
    timeline = lay_out(report)
    lanes = {lane: number for number, lane in enumerate(timeline.lanes)}
    words: dict[str, int] = {}

    def word(content: str) -> int:
        return words.setdefault(content, len(words))

    bars = [
        (
            lanes[bar.lane],
            bar.row,
            bar.begin,
            bar.end,
            word(bar.phase),
            word(bar.label),
            word(bar.note),
            bar.step,
        )
        for bar in timeline.bars
    ]
    data = report_data(report) | {
        "steps": [
            _step_data(step)
            | {
                "asker": asker,
                "ops": text.operations(step),
                "origins": list(map(str, step.origins)),
            }
            for step, asker in zip(report.steps, text.askers(report.steps), strict=True)
        ],
        "calls": [],
        "waits": [],
        "notes": text.peak_notes(report),
        "lanes": [lane.name for lane in lanes],
        "queue": lanes[QUEUE_LANE],
        "words": list(words),
        "bars": bars,
        "arrows": [(lanes[arrow.lane], arrow.made, arrow.begin) for arrow in timeline.arrows],
    }
    style, script, template = (
        (_PAGE_FOLDER / f"report.{kind}").read_text(encoding="utf-8") for kind in ("css", "js", "html")
    )
    # With no "<" in it, no name can end the script element. The data goes in last, so is never searched.
    escaped = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return template.replace("/*STYLE*/", style).replace("/*SCRIPT*/", script).replace("/*DATA*/", escaped)


def framed_page(report: Measurements) -> str:
    """For a notebook, whose own page the report's style and script must not touch."""
    style = "width: 100%; height: 720px; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page(report))}"></iframe>'
