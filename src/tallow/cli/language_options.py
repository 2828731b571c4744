"""What `tallow chat` and `tallow serve` share."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from tallow.cli.terminal import byte_size, say

if TYPE_CHECKING:
    from tallow.llm import LanguageModel

context = click.option(
    "--context",
    type=int,
    metavar="TOKENS",
    help="The KV cache's size.  [default: up to 16,384]",
)
quantize = click.option(
    "--quantize", type=click.Choice(["q8_0", "q4_0"]), help="Convert float weights, for speed and memory."
)


def load(model: str, device: str | None, threads: int | None, **options: Any) -> LanguageModel:
    """Shows its progress on standard error, as the hub does for a download."""
    from tallow import llm

    shown = ""

    def show(line: str) -> None:
        nonlocal shown
        if sys.stderr.isatty():
            click.echo(f"\r{line.ljust(len(shown))}\r{line}", err=True, nl=False)
            shown = line

    def progress(what: str, done: int, total: int) -> None:
        show(f"{what} {done / max(total, 1):.0%} of {byte_size(total)}")

    say(f"loading {model}", err=True)
    try:
        return llm.load(model, device, threads, progress=progress, **options)
    finally:
        show("")
