"""Fingerprints of tallow's own source, so that a cache never serves what other code made."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Iterable

import tallow

_PACKAGE = os.path.dirname(tallow.__file__)


def digest_now(paths: Iterable[str]) -> str | None:
    """None if a source is missing or has changed under this process, as it then proves nothing."""
    digests = []
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                content = file.read()
                if tallow._IMPORTED_AT < os.fstat(file.fileno()).st_mtime <= time.time():
                    return None
                digests.append(hashlib.sha256(content).digest())
    except OSError:
        return None
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else None


@functools.cache
def digest(*paths: str) -> str | None:
    return digest_now(paths)


@functools.cache
def files_under(*folders: str) -> tuple[str, ...]:
    """The modules in these folders of the package, and in theirs."""
    found: list[str] = []
    for folder in folders:
        for parent, children, names in os.walk(os.path.join(_PACKAGE, folder)):
            children[:] = [child for child in children if child != "__pycache__"]
            found += [os.path.join(parent, name) for name in names if name.endswith(".py")]
    return tuple(sorted(found))
