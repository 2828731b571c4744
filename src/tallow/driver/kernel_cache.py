"""Compiled kernels, plans and weights on disk, one file each, shared by concurrent processes.

The cache is disposable: whatever goes wrong with it only costs a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from tallow.support import settings, system

# A file is this line, a checksum of its key and the rest, a line that describes it, and the code.
_HEADER = b"tallow kernel 1\n"
# The kinds of entry. In place of code, an alias holds the key of a kernel, and a plan a pickle.
KERNEL, ALIAS, PLAN = ".kernel", ".kernel-alias", ".plan"
NOTE = ".note"  # What is known of some file of weights.
WEIGHTS = ".weights"  # Bare bytes, to be mapped. Its name is its size and its checksum.
_PARTIAL, _PARTIAL_WEIGHTS = ".kernel-part", ".weights-part"
_LARGE = WEIGHTS, _PARTIAL_WEIGHTS
_MIN_FREE_BYTES = 1 << 30  # Weights leave this much of the disk to others.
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
    touch(path, status)
    return body.partition(b"\n")[2]


def touch(path: Path, status: os.stat_result) -> bool:
    """Marks an entry as used. False if that changed nothing."""
    if time.time() - status.st_mtime > _TOUCH_AFTER_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)
            return True
    return False


def _create(path: Path) -> IO[bytes]:
    folder().mkdir(0o700, parents=True, exist_ok=True)
    # Readable, so that a cache warmed by root serves whoever is let into the folder.
    return open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o644))


def write(key: str, description: str, code: bytes, kind: str = KERNEL) -> None:
    body = " ".join(description.split()).encode(errors="replace") + b"\n" + code
    partial = folder() / f"{key}.{os.getpid()}.{threading.get_ident()}{_PARTIAL}"
    try:
        with _create(partial) as file:
            file.write(_HEADER + _checksum(key, body) + body)
        os.replace(partial, folder() / (key + kind))
    except OSError as error:
        if kind == KERNEL:
            write_failures.append(error.strerror or str(error))
            log("did not store", description, 0, str(error))
        _remove(partial)
    else:
        _trim_now_and_then(len(body))


def has_room(place: Path | str, size: int) -> bool:
    import shutil

    return shutil.disk_usage(place).free > size + _MIN_FREE_BYTES


def write_weights(size: int, fill: Callable[[IO[bytes]], str]) -> Path | None:
    """`fill` writes `size` bytes and gives their name. None if they don't fit; it may raise OSError."""
    # Were a model and its packed form not to fit together, each would push out the other at every start.
    if size > settings.cache_limit() * 2 // 5:
        return None
    partial = folder() / f"{os.getpid()}.{threading.get_ident()}.{time.time_ns()}{_PARTIAL_WEIGHTS}"
    try:
        _trim(size)
        with _create(partial) as file:
            if not has_room(folder(), size):
                return None
            path = folder() / (fill(file) + WEIGHTS)
        os.replace(partial, path)
    finally:
        _remove(partial)
    _trim()  # Another process may have counted on the same room.
    return path


def has_weights_of_size(size: int) -> bool:
    return any(folder().glob(f"{size}-*{WEIGHTS}"))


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
            if path.suffix in (KERNEL, ALIAS, PLAN, NOTE, _PARTIAL, *_LARGE):
                with contextlib.suppress(OSError):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda pair: pair[1].st_mtime)


def _trim_now_and_then(written: int) -> None:
    """Listing the folder is slow, so it is trimmed with room to spare, and again when that is used up."""
    global _written_since_trim
    spare = settings.kernel_cache_limit() // 8
    if _written_since_trim is not None and _written_since_trim + written <= spare:
        _written_since_trim += written
    else:
        _trim()


def _trim(coming: int = 0) -> None:
    """Weights get the room that is left, less what is `coming`, so they never push out a kernel."""
    global _written_since_trim
    _written_since_trim, files = 0, _files()
    limit, whole = settings.kernel_cache_limit(), settings.cache_limit()
    used = _evict([file for file in files if file[0].suffix not in _LARGE], limit - limit // 8, limit)
    _evict([file for file in files if file[0].suffix in _LARGE], whole - limit // 8 - used - coming, whole)


def _evict(files: list[tuple[Path, os.stat_result]], room: int, limit: int) -> int:
    """Returns the size of those that stay."""
    used = sum(status.st_size for _, status in files)
    for path, status in files:
        if used <= room:
            break
        began, description = time.perf_counter(), _description(path)
        if _remove(path) and path.suffix not in (ALIAS, NOTE):
            log(
                "evicted",
                description,
                time.perf_counter() - began,
                f"the cache is limited to {limit:,} bytes",
            )
        used -= status.st_size
    return used


def _description(path: Path) -> str:
    if path.suffix in _LARGE:
        return "weights"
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
