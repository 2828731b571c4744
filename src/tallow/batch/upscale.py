"""Upscaling files: one picture is decoded and others are encoded while the network runs."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tallow.batch.files import DiskFullError, whole_file
from tallow.batch.network import open_network
from tallow.batch.tiling import Tiler
from tallow.batch.work import Advance, Outcome
from tallow.errors import DeviceError, InputError, TallowError
from tallow.samples import suffixes
from tallow.samples.pictures.alpha import bled, enlarged_alpha
from tallow.samples.pictures.picture import Picture
from tallow.samples.pictures.reading import decoded_size, is_lossy, read_picture
from tallow.samples.pictures.writing import MAX_JPEG_EXIF, fitted, write_picture
from tallow.support import settings

_DECODED_AHEAD = 2
_COPIES = {"PNG": 1.0, "WEBP": 8.0}  # Of the result, alive while it is encoded.
_USUAL_COPIES = 2.4


@dataclass(frozen=True)
class Upscaling:
    model: str | None
    memory: int  # Half for the network's tiles, and half for whole pictures.
    device: str | None = None
    tile: int | None = None
    overlap: int | None = None
    quality: int = 95
    scratch: Path | None = None  # For outputs that are not finished.

    def start(self, threads: int | None) -> Upscaler:
        return Upscaler(self, threads)


class UpscaleTask(NamedTuple):
    source: Path
    output: Path

    @property
    def kind(self) -> str:
        return suffixes.PICTURES[self.output.suffix.lower()]

    def is_lossy(self) -> bool:
        """Whether the output has a quality to choose."""
        with contextlib.suppress(TallowError):  # The work will report it.
            return self.kind == "JPEG" or (self.kind == "WEBP" and is_lossy(self.source))
        return True


class _InFlight(NamedTuple):
    task: UpscaleTask
    size: int
    future: Future[Any]


class Upscaler:
    def __init__(self, job: Upscaling, threads: int | None) -> None:
        self._job, self._encoders = job, settings.thread_count(threads)
        network = open_network(job.model, job.device, threads)
        self.tiler, self._scale = Tiler(network, job.memory // 2, job.tile, job.overlap), network.scale

    def work(self, tasks: Iterable[UpscaleTask], advance: Advance) -> Iterator[Outcome]:
        reading: deque[_InFlight] = deque()
        writing: deque[_InFlight] = deque()
        room = self._job.memory // 2

        def step() -> Iterator[Outcome]:
            if reading and len(writing) <= self._encoders:
                task, size, decoded = reading.popleft()
                try:
                    written = pool.submit(self._write, task, self._enlarge(decoded.result(), advance))
                except (TallowError, MemoryError) as error:
                    yield _failure(task, error)
                else:
                    writing.append(_InFlight(task, size, written))
            elif writing:
                writing[0].future.exception()  # Waits.
            while writing and writing[0].future.done():
                task, size, written = writing.popleft()
                failure = written.exception()
                if failure:
                    yield _failure(task, failure)
                else:
                    warnings = filter(None, [self._excess(size), written.result()])
                    yield Outcome(str(task.source), "", "; ".join(warnings))

        pool = ThreadPoolExecutor(self._encoders + _DECODED_AHEAD, "tallow-pictures")
        try:
            for task in tasks:
                try:
                    size = self._size(task)
                except TallowError as error:
                    yield _failure(task, error)
                    continue
                while len(reading) >= _DECODED_AHEAD or (
                    (reading or writing) and size + sum(each.size for each in (*reading, *writing)) > room
                ):
                    yield from step()
                reading.append(_InFlight(task, size, pool.submit(self._read, task)))
            while reading or writing:
                yield from step()
        finally:
            pool.shutdown(cancel_futures=True)

    def _size(self, task: UpscaleTask) -> int:
        """The bytes that a picture holds on its way from file to file."""
        size = int(decoded_size(task.source) * (1 + self._scale**2 * _COPIES.get(task.kind, _USUAL_COPIES)))
        if size > (limit := settings.memory_limit()):
            cause = f"the picture and its result need {size >> 20:,} MB, and there are {limit >> 20:,} MB"
            raise InputError(cause, remedy="cut it in parts")
        return size

    def _excess(self, size: int) -> str:
        if size <= self._job.memory // 2:
            return ""
        return f"the picture and its result took {size >> 20:,} MB, more than their half of --memory"

    def _read(self, task: UpscaleTask) -> Picture:
        picture = fitted(read_picture(task.source), task.kind, self._scale)
        return (
            picture if picture.alpha is None else replace(picture, colour=bled(picture.colour, picture.alpha))
        )

    def _enlarge(self, picture: Picture, advance: Advance) -> Picture:
        return replace(picture, colour=self.tiler.enlarge(picture.colour, advance))

    def _write(self, task: UpscaleTask, picture: Picture) -> str:
        """Returns a warning, or nothing. The colour is large already."""
        scale, alpha, dpi = self._scale, picture.alpha, picture.dpi
        loses_exif = task.kind == "JPEG" and len(picture.exif) > MAX_JPEG_EXIF
        picture = replace(
            picture,
            alpha=None if alpha is None else enlarged_alpha(alpha, scale),
            dpi=dpi and (dpi[0] * scale, dpi[1] * scale),  # It prints at the same size.
            exif=b"" if loses_exif else picture.exif,
        )
        with whole_file(task.output, self._job.scratch) as file:
            write_picture(file, picture, task.kind, self._job.quality)
        return "its EXIF is left out, as JPEG holds 64 KB; PNG and WebP would keep it" if loses_exif else ""


def _failure(task: UpscaleTask, error: BaseException) -> Outcome:
    """Raises what would fail the files to come as well."""
    if isinstance(error, DiskFullError | DeviceError) or not isinstance(error, Exception):
        raise error
    return Outcome(str(task.source), str(error) or "out of memory")
