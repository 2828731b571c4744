"""Compiled kernels and plans on disk, one file each, shared by concurrent processes.

The cache is disposable: whatever goes wrong with it only costs a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tallow.driver import settings, system

# A file is this line, a checksum of its key and the rest, a line that describes it, and the code.
_HEADER = b"tallow kernel 1\n"
# The kinds of entry. In place of code, an alias holds the key of a kernel, and a plan a pickle.
KERNEL, ALIAS, PLAN = ".kernel", ".kernel-alias", ".plan"
_PARTIAL = ".kernel-part"
_CHECKSUM_SIZE = 32
_TOUCH_AFTER_SECONDS = 3600
_written_since_trim: int | None = None
write_failures: list[str] = []  # Why, for each kernel that this process could not store.


class CacheEntry(NamedTuple):
    path: Path
    description: str
    size: int
    last_used: float  # Seconds since the epoch, to within an hour.


class Miss(Exception):
    """Its text says why a kernel must be compiled."""


def log(event: str, description: str, seconds: float, reason: str) -> None:
    if "kernels" in os.environ.get("TALLOW_LOG", "").split(","):
        print(f"tallow: {event} {description} in {seconds * 1e3:.1f} ms ({reason})", file=sys.stderr)


def folder() -> Path:
    chosen = os.environ.get("TALLOW_CACHE_DIR")
    return (Path(os.path.expanduser(chosen)) if chosen else system.cache_home() / "tallow") / "kernels"


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def read(key: str, kind: str = KERNEL) -> bytes:
    path = folder() / (key + kind)
    try:
        with open(path, "rb") as file:
            status, content = os.fstat(file.fileno()), file.read()
    except FileNotFoundError:
        raise Miss("not in the cache") from None
    except OSError as error:
        raise Miss(f"the cache can't be read: {error.strerror}") from None
    if not system.is_private(status):
        raise Miss("another user could have written the cached copy")
    body = content[len(_HEADER) + _CHECKSUM_SIZE :]
    if not content.startswith(_HEADER + _checksum(key, body)):
        raise Miss("the cached copy is damaged")
    if time.time() - status.st_mtime > _TOUCH_AFTER_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)
    return body.partition(b"\n")[2]


def write(key: str, description: str, code: bytes, kind: str = KERNEL) -> None:
    body = " ".join(description.split()).encode(errors="replace") + b"\n" + code
    partial = folder() / f"{key}.{os.getpid()}.{threading.get_ident()}{_PARTIAL}"
    try:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        # Readable, so that a cache warmed by root serves whoever is let into the folder.
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
            file.write(_HEADER + _checksum(key, body) + body)
        os.replace(partial, folder() / (key + kind))
    except OSError as error:
        if kind == KERNEL:
            write_failures.append(error.strerror or str(error))
            log("did not store", description, 0, str(error))
        _remove(partial)
    else:
        _trim_now_and_then(len(body))


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True


def _files() -> list[tuple[Path, os.stat_result]]:
    """Least recently used first, with what killed processes left half written."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            if path.suffix in (KERNEL, ALIAS, PLAN, _PARTIAL):
                with contextlib.suppress(OSError):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda pair: pair[1].st_mtime)


def _trim_now_and_then(written: int) -> None:
    """Listing the folder is slow, so it is trimmed with room to spare, and again when that is used up."""
    global _written_since_trim
    limit = settings.kernel_cache_limit()
    spare = limit // 8
    if _written_since_trim is not None and _written_since_trim + written <= spare:
        _written_since_trim += written
        return
    _written_since_trim = 0
    files = _files()
    excess = sum(status.st_size for _, status in files) - (limit - spare)
    for path, status in files:
        if excess <= 0:
            break
        began, description = time.perf_counter(), _description(path)
        if _remove(path) and path.suffix != ALIAS:
            log(
                "evicted",
                description,
                time.perf_counter() - began,
                f"the cache is limited to {limit:,} bytes",
            )
        excess -= status.st_size


def _description(path: Path) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_HEADER) + _CHECKSUM_SIZE).startswith(_HEADER):
            return file.readline().decode(errors="replace").strip()
    return "(damaged)"


def entries(kind: str = KERNEL) -> list[CacheEntry]:
    """Least recently used first."""
    return [
        CacheEntry(path, _description(path), status.st_size, status.st_mtime)
        for path, status in _files()
        if path.suffix == kind
    ]


def clear() -> int:
    """Deletes our own files, and nothing else in the folder. Returns how many were kernels."""
    return sum(_remove(path) and path.suffix == KERNEL for path, _ in _files())
