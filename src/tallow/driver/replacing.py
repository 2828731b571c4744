"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from tallow.ir.errors import InputError


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe or a device, which a rename would destroy."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write, which becomes `path` when the block ends. A pipe or a device is written in place."""
    try:
        if is_stream(path):
            yield Path(path)
            return
        target = Path(os.path.realpath(path))
        partial = target.parent / f".{os.urandom(8).hex()}.partial"
        partial.touch(exist_ok=False)
        try:
            mode = (target if target.exists() else partial).stat().st_mode
            yield partial
            partial.chmod(mode)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        cause = f"can't write {os.fspath(path)!r}: {error.strerror or error}"
        raise InputError(cause, remedy="choose a folder that exists, is writable and has room") from error
