"""The few calls that go past wgpu's Python layer, to the C API below it.

Each call through that layer gives up the GIL, and a busy main thread then keeps it for 5 ms. With three
calls for each step, a queued model would crawl. These keep the GIL, and are ten times cheaper too.
"""

from __future__ import annotations

import ctypes
from typing import Any

from wgpu.backends.wgpu_native import ffi, lib

_HANDLE, _U32 = ctypes.c_void_p, ctypes.c_uint32


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def _function(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(None, *parameters)(_address(getattr(lib, name)))


def handle(wrapper: Any) -> int:
    """It is valid for as long as `wrapper` lives."""
    return _address(wrapper._internal)


def nanoseconds_per_tick(queue: Any) -> float:
    return float(lib.wgpuQueueGetTimestampPeriod(queue._internal))


# Their errors surface when the command encoder is finished.
set_pipeline = _function("wgpuComputePassEncoderSetPipeline", _HANDLE, _HANDLE)
set_bind_group = _function(
    "wgpuComputePassEncoderSetBindGroup", _HANDLE, _U32, _HANDLE, ctypes.c_size_t, _HANDLE
)
dispatch = _function("wgpuComputePassEncoderDispatchWorkgroups", _HANDLE, _U32, _U32, _U32)
