"""Libraries that only some installations have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tallow.errors import TallowError


@contextlib.contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Goes around the imports of the libraries that `tallow[extra]` brings."""
    try:
        yield
    except ImportError as error:
        raise TallowError(
            f"{purpose} needs a library that can't be imported ({error})",
            remedy=f"install tallow again with its extra, as tallow[{extra}]",
        ) from error
