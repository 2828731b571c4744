"""`tallow explain`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tallow
from tallow.cli import feeds, language_options, options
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
@language_options.quantize
@click.option(
    "--tokens",
    default=16,
    type=click.IntRange(1),
    show_default=True,
    help="A language model's prompt length.",
)
@click.option("--first", is_flag=True, help="Explain the first call, with its planning and compiling.")
@click.option("--all", "every_step", is_flag=True, help="List every step in a row of its own.")
@click.option("--html", metavar="FILE", help="Write the timeline as a self-contained page.")
@click.option("--trace", metavar="FILE", help="Write Chrome trace JSON, for Perfetto.")
@click.option("--json", "json_path", metavar="FILE", help="Write the report as JSON.")
def command(
    model: str,
    shapes: options.Shapes,
    archive: str | None,
    quantize: str | None,
    tokens: int,
    first: bool,
    every_step: bool,
    html: str | None,
    trace: str | None,
    json_path: str | None,
    **settings: Any,
) -> None:
    """Say where the time of a call goes.

    After the first call the model runs for up to a second, and the call of median length is explained.
    A language model's call is the step that decodes one token.
    """
    from tallow.batch.files import refuse_overwriting

    refuse_overwriting(
        map(Path, [model, archive or model]), map(Path, filter(None, [html, trace, json_path]))
    )
    if language_options.is_language_model(model):
        options.warn_of_given(("shapes", "archive", "precision", "first"), "it is for an ONNX model")
        lm = language_options.load(
            model, settings["device"], settings["threads"], quantize=quantize, context=tokens + 2
        )
        prompt = [position % lm.vocabulary_size for position in range(tokens)]
        lm.explain(prompt)  # The later ones find its prefix cached.
        report, count = _median_call(lambda: lm.explain(prompt))
        report.title = f"{lm.name}, one token after {tokens:,}, median of {count}"
    else:
        options.warn_of_given(("quantize", "tokens"), "it is for a language model")
        report = _explain_onnx(model, shapes, archive, first, settings)
    say(report.text(None if every_step else _MAX_STEPS))
    for path, save in ((html, report.save_html), (trace, report.save_trace), (json_path, report.save_json)):
        if path:
            save(path)


def _explain_onnx(
    model: str, shapes: options.Shapes, archive: str | None, first: bool, settings: dict[str, Any]
) -> Report:
    from tallow.timing.text import phase_lines

    loaded, name = tallow.load(model, **settings), os.path.basename(model)
    options.check_precision(settings["precision"], settings["device"])
    arrays = feeds.feeds_for(loaded.inputs, shapes, archive)
    report = loaded.explain(arrays)
    report.title = f"{name}, first call"
    if not first:
        say("\n".join(phase_lines(report)) + "\n")
        report, count = _median_call(lambda: loaded.explain(arrays))
        report.title = f"{name}, median of {count} later calls" if count > 1 else f"{name}, second call"
    return report


def _median_call(explain: Callable[[], Report]) -> tuple[Report, int]:
    reports: list[Report] = []
    deadline = time.monotonic() + _SECONDS
    while not reports or (len(reports) < _MAX_CALLS and time.monotonic() < deadline):
        reports.append(explain())
        reports[-1].outputs = {}  # So that the next call reuses their memory, as it would in a loop.
    return sorted(reports, key=lambda report: report.wall)[len(reports) // 2], len(reports)
