"""onnxruntime's Python interface on tallow: `import tallow.onnxruntime as ort`."""

from __future__ import annotations

from types import ModuleType

from tallow.onnxruntime import capi as capi
from tallow.onnxruntime.binding import IOBinding
from tallow.onnxruntime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from tallow.onnxruntime.memory import (
    OrtArenaCfg,
    OrtMemoryInfo,
    create_and_register_allocator,
    create_and_register_allocator_v2,
)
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
from tallow.support import onnxruntime_hook
from tallow.support.onnxruntime_hook import VERSION, install

__version__ = version = VERSION
package_name, cuda_version = onnxruntime_hook.NAME, ""
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


def __getattr__(name: str) -> ModuleType:
    return onnxruntime_hook.borrowed(
        __name__, name, ("backend", "datasets", "quantization", "tools", "transformers")
    )
