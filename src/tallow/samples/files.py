"""What must hold of a file before it is read."""

from __future__ import annotations

import os
from pathlib import Path

from tallow.errors import InputError


def check_readable(path: Path) -> None:
    """Opening a pipe or a device could wait for ever."""
    if not os.path.isfile(path):
        cause = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise InputError(f"{str(path)!r} {cause}", remedy="check the path")
