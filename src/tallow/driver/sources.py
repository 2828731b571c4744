"""Fingerprints of tallow's own source, so that a cache never serves what other code made."""

from __future__ import annotations

import functools
import hashlib
import os
import time

import tallow

_PACKAGE = os.path.dirname(tallow.__file__)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            content, modified = file.read(), os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
    return None if tallow._IMPORTED_AT < modified <= time.time() else hashlib.sha256(content).digest()


_read_once = functools.cache(_read)


@functools.cache
def digest(*paths: str) -> str | None:
    """None if a source is missing or has changed under this process, as it then proves nothing."""
    digests = list(map(_read_once, paths))
    return hashlib.sha256(b"".join(filter(None, digests))).hexdigest() if digests and all(digests) else None


def are_unchanged(*paths: str) -> bool:
    return all(_read(path) == _read_once(path) for path in paths)


@functools.cache
def files_under(*folders: str) -> tuple[str, ...]:
    """The modules in these folders of the package, and in theirs."""
    found: list[str] = []
    for folder in folders:
        for parent, children, names in os.walk(os.path.join(_PACKAGE, folder)):
            children[:] = [child for child in children if child != "__pycache__"]
            found += [os.path.join(parent, name) for name in names if name.endswith(".py")]
    return tuple(sorted(found))
