"""Copies of a model's files that never change, whatever becomes of the originals.

A large one is a mapped file of our own, so its pages take no memory until they are read, nor after `release`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import operator
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from tallow.driver import kernel_cache, pool
from tallow.errors import ModelError
from tallow.support import parallel, settings, system
from tallow.support.forks import cached_property

MIN_MAPPED_BYTES = 1 << 20
# A file that changed more recently than this could change again and keep its timestamps.
SETTLED_SECONDS = 2.0
_CHUNK = 8 << 20  # Whole huge pages, so that the system can map the file in those.

Chunks = Callable[[], Iterable[memoryview]]


class Snapshot(mmap.mmap):
    digest: str  # Of the content, with its size.
    address: int
    span: slice  # Where the content lies in the pages.
    is_mapped = False
    is_cached = False  # Whether other processes can find it by its digest.

    @property
    def data(self) -> memoryview:
        return memoryview(self)[self.span].toreadonly()

    def use_huge_pages(self, offset: int, size: int, *, wanted: bool) -> None:
        """They are quicker to stream through, but one row of a table then makes a whole one resident."""
        if sys.platform == "linux":
            start = self.span.start + offset
            with contextlib.suppress(OSError, AttributeError):
                advice = mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE
                self.madvise(advice, start - start % system.PAGE, size + start % system.PAGE)

    def release(self) -> None:
        """Gives up the pages that have been read. They come back if they are read again."""
        if self.is_mapped and sys.platform != "win32":
            with contextlib.suppress(OSError):  # They are locked.
                self.madvise(mmap.MADV_DONTNEED)


class BorrowedFile(Snapshot):
    """The user's own file, for weights too large to copy twice. Read it only inside `reading`."""

    path: str
    file: IO[bytes]
    status: os.stat_result
    on_read: Callable[[int], Any] | None = None

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        """A file that has been met before, and whose stamp vouches for it, is not even read."""
        began, status = time.time(), os.fstat(self.file.fileno())
        digest = _noted_digest(status)
        if digest is None:
            is_settled = self.is_cached and _settle(self.file, status, began)
            digest = _digest(_read(self.file))
            if is_settled and _stamp(os.fstat(self.file.fileno())) == _stamp(status):
                _note(status, digest)
        self.check_unchanged()
        return digest

    def is_known(self) -> bool:
        """Whether `digest` need not read it."""
        return _noted_digest(self.status) is not None

    def check_unchanged(self) -> None:
        now = os.fstat(self.file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise ModelError(
                f"{self.path!r} has been overwritten since it was opened", remedy="load it again"
            )


def borrow(path: str | os.PathLike[str]) -> BorrowedFile:
    """What is packed from it is cached as if it were a copy. It must not be empty."""
    with contextlib.ExitStack() as opened:
        file = opened.enter_context(open(path, "rb"))
        status, (borrowed, start) = os.fstat(file.fileno()), system.map_file(BorrowedFile, file.fileno())
        weakref.finalize(borrowed, opened.pop_all().close).atexit = False
    borrowed.path, borrowed.file, borrowed.status = os.fspath(path), file, status
    borrowed.is_mapped, borrowed.is_cached = True, settings.caches_plans()
    _placed(borrowed, start, status.st_size)
    return borrowed


@contextlib.contextmanager
def reading(view: np.ndarray) -> Iterator[None]:
    """Raises if `view` lies in a borrowed file that has changed, before or while it is read."""
    file = holding(view)
    assert isinstance(file, BorrowedFile)
    file.check_unchanged()
    yield
    file.check_unchanged()
    file.release()
    if file.on_read:
        file.on_read(view.nbytes)


def holding(view: Any) -> Snapshot | None:
    """The snapshot that an array or a memoryview is a view of."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.obj if isinstance(view, memoryview) else view.base
    return view if isinstance(view, Snapshot) else None


def digest_of(data: memoryview) -> str:
    file = holding(data)
    return file.digest if file and len(file.data) == data.nbytes else _digest([data])


def _digest(chunks: Iterable[memoryview], write: Callable[[memoryview], object] = len) -> str:
    """It hands each chunk to `write` meanwhile."""
    hasher, size = hashlib.sha256(), 0
    for chunk in chunks:
        work: list[Any] = [functools.partial(write, chunk), functools.partial(hasher.update, chunk)]
        parallel.for_each(operator.call, work, 1 if write is len or chunk.nbytes < _CHUNK else 2)
        size += chunk.nbytes
    return f"{size}-{hasher.hexdigest()[:40]}"


def _read(file: IO[bytes]) -> Iterator[memoryview]:
    file.seek(0)
    room = np.empty(min(_CHUNK, os.fstat(file.fileno()).st_size), np.uint8).data
    while size := file.readinto(room):  # type: ignore[attr-defined]
        yield room[:size]


def _joined(parts: Sequence[np.ndarray]) -> Iterator[memoryview]:
    room, filled = np.empty(_CHUNK, np.uint8), 0
    for part in parts:
        while len(part):
            size = min(len(part), _CHUNK - filled)
            room[filled : filled + size], part, filled = part[:size], part[size:], filled + size
            if filled == _CHUNK:
                yield room.data
                filled = 0
    yield room[:filled].data


def _placed(snapshot: Snapshot, start: int, size: int) -> None:
    snapshot.span = slice(start, start + size)
    snapshot.address = pool.address_of(np.frombuffer(snapshot, np.uint8)) + start


def _finished(snapshot: Snapshot, digest: str, start: int, size: int) -> Snapshot:
    snapshot.digest = digest
    _placed(snapshot, start, size)
    return snapshot


def _mapped(file: IO[bytes], digest: str, *, is_cached: bool) -> Snapshot:
    (snapshot, start), size = system.map_file(Snapshot, file.fileno()), os.fstat(file.fileno()).st_size
    snapshot.is_mapped, snapshot.is_cached = True, is_cached
    _finished(snapshot, digest, start, size).use_huge_pages(0, size, wanted=False)
    return snapshot


def _in_memory(chunks: Chunks, size: int) -> memoryview:
    if not size:
        return memoryview(b"")
    snapshot = Snapshot(-1, size, access=mmap.ACCESS_COPY)
    digest = _digest(chunks(), snapshot.write)
    if size >= pool.MIN_POOLED:
        pool.host_pool.count(snapshot, size)
    return _finished(snapshot, digest, 0, snapshot.tell()).data


def _temporary(chunks: Chunks, size: int) -> memoryview:
    """In a file without a name, if there is room for one."""
    if size >= MIN_MAPPED_BYTES:
        import tempfile

        for folder in (kernel_cache.folder(), None):  # The system's own folder may be in memory.
            with contextlib.suppress(OSError, ValueError), tempfile.TemporaryFile(dir=folder) as file:
                if kernel_cache.has_room(folder or tempfile.gettempdir(), size):
                    digest = _digest(chunks(), file.write)
                    file.flush()
                    return _mapped(file, digest, is_cached=False).data
    return _in_memory(chunks, size)


def of_bytes(data: memoryview) -> memoryview:
    """Never cached: whoever holds a model in memory may have reasons to keep it out of files."""
    return _temporary(lambda: (data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)), len(data))


def of_parts(parts: Sequence[np.ndarray]) -> memoryview:
    """As `of_bytes`, of these bytes end to end."""
    return _temporary(functools.partial(_joined, parts), sum(map(len, parts)))


def of_file(file: IO[bytes], *, cache: bool = True) -> memoryview:
    """A file that has been met before, and whose stamp vouches for it, is not even read."""
    began, status = time.time(), os.fstat(file.fileno())
    chunks, size = functools.partial(_read, file), status.st_size
    if size < MIN_MAPPED_BYTES or not cache or not settings.caches_plans():
        return _temporary(chunks, size)
    digest = _noted_digest(status)
    if digest and (found := cached(digest)):
        return found.data
    is_settled = _settle(file, status, began)
    found = cached(_digest(chunks())) if kernel_cache.has_weights_of_size(size) else None
    found = found or _stored(chunks, size)
    if found and is_settled and _stamp(os.fstat(file.fileno())) == _stamp(status):
        _note(status, found.digest)
    return found.data if found else _temporary(chunks, size)


def _settle(file: IO[bytes], status: os.stat_result, now: float) -> bool:
    """Whether any later change to the file will show in its stamp."""
    if not system.records_changes(status) or status.st_ctime >= now - SETTLED_SECONDS:
        return False
    try:  # A write through a mapping changes the stamp only if it is the first since its page was saved.
        os.fsync(file.fileno())
    except OSError:
        return False
    return True


def store(parts: Sequence[np.ndarray]) -> Snapshot | None:
    """Puts these bytes in the cache, end to end."""
    return _stored(functools.partial(_joined, parts), sum(map(len, parts)))


def _stored(chunks: Chunks, size: int) -> Snapshot | None:
    try:
        path = kernel_cache.write_weights(size, lambda file: _digest(chunks(), file.write))
        if path is None:
            return None
        _note(path.stat(), path.stem)
    except OSError as error:
        kernel_cache.log("did not store", "weights", 0, str(error))
        return None
    return cached(path.stem)


def cached(digest: str) -> Snapshot | None:
    """None if it is absent or damaged. It is hashed unless its stamp vouches for it."""
    path = kernel_cache.folder() / (digest + kernel_cache.WEIGHTS)
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if not system.is_private(status):
                return None
            # Windows has no time of last change, so its stamps miss a write that set the time back.
            is_noted = not system.IS_WINDOWS and _noted_digest(status) == digest
            if not is_noted and _digest(_read(file)) != digest:
                return None
            if kernel_cache.touch(path, status):
                _note(os.fstat(file.fileno()), digest)
            elif not is_noted:
                _note(status, digest)
            return _mapped(file, digest, is_cached=True)
    except (OSError, ValueError):
        return None


def _stamp(status: os.stat_result) -> str:
    parts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "-".join(f"{part:x}" for part in parts)


def _note(status: os.stat_result, digest: str) -> None:
    if not system.records_changes(status):
        return
    kernel_cache.write(
        _stamp(status), "a file's digest", f"{digest} {time.time()}".encode(), kernel_cache.NOTE
    )


def _noted_digest(status: os.stat_result) -> str | None:
    try:
        digest, when = kernel_cache.read(_stamp(status), kernel_cache.NOTE).decode().split()
    except kernel_cache.Miss:
        return None
    # A crash can lose a file's content and keep its stamp, so a note holds until the machine restarts.
    return digest if 0 <= time.time() - float(when) < time.monotonic() else None
