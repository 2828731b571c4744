"""wgpu's buffers."""

from __future__ import annotations

from typing import Any

import wgpu

from tallow.targets.gpu.executor.memory import DeviceMemory, Slab, Usage, out_of_memory

_FLAGS = wgpu.BufferUsage
_USAGES: dict[Usage, int] = {
    "storage": _FLAGS.STORAGE | _FLAGS.COPY_SRC | _FLAGS.COPY_DST,
    "staging": _FLAGS.MAP_READ | _FLAGS.COPY_DST,
    "uniform": _FLAGS.UNIFORM | _FLAGS.COPY_DST,
    "queries": _FLAGS.QUERY_RESOLVE | _FLAGS.COPY_SRC,
}


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, wgpu.GPUOutOfMemoryError) or "out of memory" in text or "enough memory" in text


class WgpuMemory(DeviceMemory):
    def __init__(self, gpu: Any, binding_bytes: int) -> None:
        super().__init__(binding_bytes)
        self._gpu = gpu

    def _create(self, size: int, usage: Usage) -> Any:
        try:
            return self._gpu.create_buffer(size=size, usage=_USAGES[usage])
        except wgpu.GPUError as error:
            if is_out_of_memory(error):
                raise out_of_memory(" ".join(str(error).split())) from error
            raise

    def _free_buffer(self, slab: Slab) -> None:
        slab.buffer.destroy()  # Bind groups may still name it, and would keep its memory.
