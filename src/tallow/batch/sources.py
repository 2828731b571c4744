"""Finding a job's input files."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tallow.errors import InputError


class InputFile(NamedTuple):
    path: str  # Absolute; a job knows a file by it.
    name: str  # Its place inside the folder that it was found in.


class Listing(NamedTuple):
    sources: list[InputFile]  # In an order that does not depend on the file system.
    strays: list[str]  # Files of other kinds.


def find_sources(given: Sequence[Path], suffixes: Collection[str], out: Path) -> Listing:
    """Named files count whatever their suffix. Folders are searched, but for `out` and hidden ones."""
    names: dict[str, str] = {}
    strays = []
    for path in given:
        if not os.path.lexists(path):
            raise InputError(f"{str(path)!r} does not exist", remedy="check the path")
        if not path.is_dir():
            names.setdefault(str(path.parent.resolve() / path.name), path.name)
            continue
        folder = path.resolve()
        if folder == out.resolve():
            raise InputError(f"{str(out)!r} is both input and output", remedy="choose another output folder")
        skipped = len(os.path.join(folder.parent if len(given) > 1 else folder, ""))
        for file in _walk(str(folder), {str(out.resolve())}):
            if os.path.splitext(file)[1].lower() in suffixes or os.path.isdir(file):
                names.setdefault(file, file[skipped:])
            else:
                strays.append(file[skipped:])
    if not names:
        where = ", ".join(repr(str(path)) for path in given)
        raise InputError(f"there is nothing to read in {where}", remedy=f"give {', '.join(suffixes)} files")
    return Listing([InputFile(*pair) for pair in sorted(names.items())], strays)


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """A folder that can't be listed is yielded itself, to be reported like any file that can't be read."""
    real = os.path.realpath(folder)
    if real in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as listing:
            entries = sorted((each.is_symlink(), each.path, os.path.isdir(each)) for each in listing)
    except OSError:
        yield folder
        return
    for _, path, is_folder in entries:
        if not os.path.basename(path).startswith("."):
            yield from _walk(path, seen) if is_folder else [path]
