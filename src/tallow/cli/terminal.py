"""Printing. Names come from strangers' files, and must not be able to drive the terminal."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Sequence

import click


def printable(text: object) -> str:
    """One line, with control characters, direction overrides and undecodable bytes written as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def say(text: object = "", *, err: bool = False) -> None:
    """Prints any number of lines, each made `printable`."""
    click.echo("\n".join(map(printable, str(text).split("\n"))), err=err)


def complain(text: object) -> None:
    say(f"error: {text}", err=True)


def warn(text: object) -> None:
    say(f"warning: {printable(text)}", err=True)


def escape_unencodable_output() -> None:
    """Redirected output has the system's code page on Windows, which lacks most of the world's letters."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Standard error does this by itself.
        sys.stdout.reconfigure(errors="backslashreplace")


def say_table(rows: Iterable[Sequence[object]], *, indent: str = "", right: Sequence[int] = ()) -> None:
    """Prints aligned columns; those numbered in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [(cell.rjust if at in right else cell.ljust)(widths[at]) for at, cell in enumerate(row)]
        click.echo((indent + "  ".join(padded)).rstrip())


def byte_size(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
