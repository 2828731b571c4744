"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from tallow.errors import InputError
from tallow.support import system


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe or a device, which a rename would destroy."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def rename_over(partial: Path, target: Path) -> None:
    """`os.replace`, with the cause that Windows hides behind "Access is denied"."""
    try:
        os.replace(partial, target)
    except PermissionError as error:
        if not (system.IS_WINDOWS and target.is_file() and os.access(target, os.W_OK)):
            raise
        cause = f"can't replace {str(target)!r}: it is open, in this program or another"
        remedy = "write to another name, or close it first; `nn.Weights` hold their file until deleted"
        raise InputError(f"{cause}, and Windows replaces no open file", remedy=remedy) from error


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
            rename_over(partial, target)
        finally:
            with contextlib.suppress(OSError):
                partial.chmod(0o600)  # Windows deletes no read-only file.
            partial.unlink(missing_ok=True)
    except OSError as error:
        cause = f"can't write {os.fspath(path)!r}: {error.strerror or error}"
        raise InputError(cause, remedy="choose a folder that exists, is writable and has room") from error
