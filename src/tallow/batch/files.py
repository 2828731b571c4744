"""Writing files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tallow.errors import InputError, TallowError
from tallow.support.atomic_files import is_stream, rename_over

PARTIAL = ".partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFullError(TallowError):
    """Ends a job, where another error would only skip a file."""


@contextlib.contextmanager
def whole_file(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """A file that becomes `path` when the block ends. Until then it lies in `scratch`, or beside `path`."""
    if is_stream(path):
        with writing(path), io.BytesIO() as whole:
            yield whole
            path.write_bytes(whole.getvalue())
        return
    prefix = f".tallow-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}-"
    partial = (scratch or path.parent) / f"{prefix}{os.urandom(6).hex()}{PARTIAL}"
    try:
        with writing(path):
            if not scratch:
                for left_by_a_kill in path.parent.glob(f"{prefix}*{PARTIAL}"):
                    left_by_a_kill.unlink(missing_ok=True)
            partial.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            rename_over(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except OSError as error:
        cause = f"can't write {str(path)!r}: {error.strerror or error}"
        if error.errno in _NO_ROOM:
            raise DiskFullError(cause, remedy="make room, and run the same command again") from error
        raise InputError(cause, remedy="choose another place for the output") from error


def stamp(path: Path) -> str:
    """Text that changes when the file does. It is empty if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


def refuse_overwriting(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Raises if an output is one of the inputs, under whatever name or link."""
    existing = {identity: path for path in outputs if (identity := _identity(path))}
    for path in inputs if existing else ():
        if _identity(path) in existing:
            cause = f"the output would overwrite the input {str(path)!r}"
            raise InputError(cause, remedy="choose another place for the output")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
