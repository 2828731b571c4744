"""How times, counts and places are written."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable

from tallow.driver.trace import Site

_MAX_FILES = 3


def duration(seconds: float) -> str:
    """Three significant digits."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if abs(seconds) >= 0.9995 * size:
            count = seconds / size
            return f"{count:.{0 if abs(count) >= 99.95 else 1 if abs(count) >= 9.995 else 2}f} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def rate(billions: float) -> str:
    return f"{billions:.0f}" if billions >= 10 else f"{billions:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def place(site: Site | None) -> str:
    return f"{os.path.basename(site.file)}:{site.line}" if site else ""


def lines(sites: Iterable[Site | None], *, in_file: str | None = None) -> str:
    """Such as "lines 12 to 38 of net.py". The name of `in_file` goes without saying."""
    parts = []
    for file, group in itertools.groupby(sorted(set(filter(None, sites))), lambda site: site.file):
        first, *rest = (site.line for site in group)
        span = f"lines {first} {'and' if len(rest) == 1 else 'to'} {rest[-1]}" if rest else f"line {first}"
        parts.append(span if file == in_file else f"{span} of {os.path.basename(file)}")
    if len(parts) > _MAX_FILES:
        parts[_MAX_FILES:] = ["others"]
    return " and ".join(parts) or "a line"
