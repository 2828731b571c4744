"""ONNX files to programs. The differences between opsets end here.

The importer itself is loaded on first use, since a start from a saved plan needs none of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tallow.frontends.onnx.files import open_source
from tallow.frontends.onnx.metadata import Description, Metadata

if TYPE_CHECKING:
    from tallow.frontends.onnx.program import OnnxProgram

__all__ = ["Description", "Metadata", "describe", "open_program"]


def open_program(source: Any) -> OnnxProgram:
    """`source` is a path, bytes or a ModelProto. All that can't be imported is refused at once."""
    from tallow.frontends.onnx.program import read_program

    return read_program(open_source(source))


def describe(source: Any) -> Description:
    """What a model holds, whether or not tallow can run it."""
    from tallow.frontends.onnx.description import read_description

    return read_description(open_source(source))
