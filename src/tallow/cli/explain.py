"""`tallow explain`."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tallow
from tallow.cli import feeds, options
from tallow.cli.terminal import say

if TYPE_CHECKING:
    from tallow.timing.report import Report

_MAX_CALLS, _SECONDS, _MAX_STEPS = 51, 1.0, 20


@click.command("explain")
@options.model
@options.shape
@feeds.inputs
@options.device
@options.threads
@click.option("--precision", default="f32", metavar="f32|bf16|f16", help="As in tallow.load.")
@click.option("--first", is_flag=True, help="Explain the first call, with its planning and compiling.")
@click.option("--all", "every_step", is_flag=True, help="List every step in a row of its own.")
@click.option("--html", metavar="FILE", help="Write the timeline as a self-contained page.")
@click.option("--trace", metavar="FILE", help="Write Chrome trace JSON, for Perfetto.")
@click.option("--json", "json_path", metavar="FILE", help="Write the report as JSON.")
def command(
    model: str,
    shapes: options.Shapes,
    archive: str | None,
    first: bool,
    every_step: bool,
    html: str | None,
    trace: str | None,
    json_path: str | None,
    **settings: Any,
) -> None:
    """Say where the time of a call goes.

    After the first call the model runs for up to a second, and the call of median length is explained.
    """
    from tallow.batch.files import refuse_overwriting
    from tallow.timing.text import phase_lines

    refuse_overwriting(
        map(Path, [model, archive or model]), map(Path, filter(None, [html, trace, json_path]))
    )
    loaded, name = tallow.load(model, **settings), os.path.basename(model)
    options.check_precision(settings["precision"], settings["device"])
    arrays = feeds.feeds_for(loaded.inputs, shapes, archive)
    report = loaded.explain(arrays)
    report.title = f"{name}, first call"
    if not first:
        say("\n".join(phase_lines(report)) + "\n")
        report, count = _median_call(loaded, arrays)
        report.title = f"{name}, median of {count} later calls" if count > 1 else f"{name}, second call"
    say(report.text(None if every_step else _MAX_STEPS))
    for path, save in ((html, report.save_html), (trace, report.save_trace), (json_path, report.save_json)):
        if path:
            save(path)


def _median_call(model: tallow.Model, arrays: dict[str, Any]) -> tuple[Report, int]:
    reports: list[Report] = []
    deadline = time.monotonic() + _SECONDS
    while not reports or (len(reports) < _MAX_CALLS and time.monotonic() < deadline):
        reports.append(model.explain(arrays))
        reports[-1].outputs = {}  # So that the next call reuses their memory, as it would in a loop.
    return sorted(reports, key=lambda report: report.wall)[len(reports) // 2], len(reports)
