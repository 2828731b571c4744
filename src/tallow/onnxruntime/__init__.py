"""onnxruntime's Python interface on tallow: `import tallow.onnxruntime as ort`."""

from __future__ import annotations

import tallow
from tallow.onnxruntime import capi as capi
from tallow.onnxruntime.binding import IOBinding
from tallow.onnxruntime.metadata import ModelMetadata, NodeArg
from tallow.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtMemType,
    RunOptions,
    SessionOptions,
)
from tallow.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tallow.onnxruntime.session import InferenceSession
from tallow.onnxruntime.values import OrtDevice, OrtValue
from tallow.standin import VERSION, install

__version__ = VERSION
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtDevice",
    "OrtMemType",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"tallow {tallow.__version__}, with the interface of onnxruntime {VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: tallow logs only what TALLOW_LOG asks for."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: tallow logs only what TALLOW_LOG asks for."""


def disable_telemetry_events() -> None:
    """Does nothing: tallow has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: tallow has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Does nothing: tallow needs none of these libraries."""
