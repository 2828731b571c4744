"""A model on the Hugging Face hub, with its external weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tallow.errors import ModelError
from tallow.formats.hub import local_path
from tallow.frontends.onnx.files import is_inside, open_source


def local_source(source: Any) -> Any:
    """A hub address becomes a path in the hub's cache. Other sources stay as they are."""
    return local_path(source, external_files)


def external_files(model: str | Path) -> list[str]:
    """The files in an ONNX model's folder that hold its weights. Any other kind of file has none."""
    from tallow.frontends.onnx.proto import external_locations

    try:
        return sorted(filter(is_inside, external_locations(open_source(model))))
    except ModelError:  # Whoever loads it says what is wrong.
        return []
