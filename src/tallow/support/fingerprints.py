"""Fingerprints of tallow's own source, so that a cache never serves what other code made."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Iterator

from tallow import support

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _files_under(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name == "__pycache__" or entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _files_under(entry.path)
        else:
            yield entry


def _is_newer_than_import(status: os.stat_result) -> bool:
    # An installer may set a file's modification time back, but not the time of its last change.
    return any(support.IMPORTED_AT < moment <= time.time() for moment in (status.st_mtime, status.st_ctime))


@functools.cache
def digest(path: str) -> bytes | None:
    """None if the file is missing or has changed under this process, as it then proves nothing."""
    try:
        with open(path, "rb", buffering=0) as file:
            content, status = file.read(), os.fstat(file.fileno())
    except OSError:
        return None
    return None if _is_newer_than_import(status) else hashlib.sha256(content).digest()


@functools.cache
def package_digest() -> str | None:
    """Of every file of the package, with its name. None where they are not on disk, as in a zip file."""
    try:
        digests = {file.path.removeprefix(_PACKAGE): digest(file.path) for file in _files_under(_PACKAGE)}
    except OSError:
        return None
    if f"{os.sep}__init__.py" not in digests or None in digests.values():
        return None
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def is_package_unchanged() -> bool:
    """Ask before storing under `package_digest`: a module imported after an edit is not what was hashed."""
    try:
        # Windows lists the times with the names, where `os.stat` would open every file.
        return not any(_is_newer_than_import(file.stat()) for file in _files_under(_PACKAGE))
    except OSError:
        return False
