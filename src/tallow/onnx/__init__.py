"""ONNX files to programs. The differences between opsets end here."""

from __future__ import annotations

from typing import Any

from tallow.onnx.description import Description, describe
from tallow.onnx.files import open_source
from tallow.onnx.program import OnnxProgram
from tallow.onnx.proto import Metadata, read_model
from tallow.onnx.resolve import Resolver

__all__ = ["Description", "Metadata", "OnnxProgram", "describe", "open_program"]


def open_program(source: Any) -> OnnxProgram:
    """`source` is a path, bytes or a ModelProto. All that can't be imported is refused at once."""
    source = open_source(source)
    model = read_model(source)
    resolver = Resolver(model.functions)
    body = resolver.model(model)
    resolver.raise_refusals()
    return OnnxProgram(body, model.metadata, source)
