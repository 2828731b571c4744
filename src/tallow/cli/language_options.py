"""What the commands that take a language model share."""

from __future__ import annotations

import sys
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import click

from tallow.cli.terminal import byte_size, say
from tallow.formats import hub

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


def is_language_model(source: str) -> bool:
    if hub.is_hub_address(source):
        file = "/".join(source.split("/")[2:])
        return PurePosixPath(file).suffix in ("", ".gguf")
    path = Path(source)
    if path.is_dir() or path.suffix in (".gguf", ".safetensors", ".json"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as opened:  # Ollama's files have no suffix.
        return opened.read(4) == b"GGUF"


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
