"""An opened adapter."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import wgpu

from tallow.driver import counters, kernel_cache
from tallow.errors import DeviceError
from tallow.targets.gpu.codegen.program import KernelCode
from tallow.targets.gpu.executor.memory import out_of_memory
from tallow.targets.gpu.executor.session import Session
from tallow.targets.gpu.executor.template import Template
from tallow.targets.gpu.profiles import Limits
from tallow.targets.wgpu import native, wgsl
from tallow.targets.wgpu.adapters import HALVES, SUBGROUPS
from tallow.targets.wgpu.launcher import Pipeline, WgpuLauncher
from tallow.targets.wgpu.memory import WgpuMemory, is_out_of_memory
from tallow.targets.wgpu.stream import WgpuStream
from tallow.targets.wgpu.timestamps import TimestampQueries

TIMESTAMPS = "timestamp-query"


class WgpuSession(Session):
    stream: WgpuStream

    def __init__(self, adapter: Any, limits: Limits) -> None:
        try:
            # Without required limits we get all that the adapter offers.
            features = adapter.features & {TIMESTAMPS, HALVES, SUBGROUPS}
            self.gpu = adapter.request_device_sync(required_features=list(features))
        except (wgpu.GPUError, RuntimeError) as error:
            cause = f"the GPU can't be opened: {error}"
            raise DeviceError(cause, remedy="update its driver, or use device='cpu'") from error
        memory = WgpuMemory(self.gpu, limits.binding_bytes)
        super().__init__(memory, WgpuStream(self.gpu, memory))
        self._max_groups = limits.groups

    def launcher(self, template: Template, kernels: Sequence[Pipeline]) -> WgpuLauncher:
        return WgpuLauncher(self.gpu, self.memory, self.stream, template, kernels, self._max_groups)

    def timestamps(self) -> TimestampQueries | None:
        return (
            TimestampQueries(self.gpu, self.memory, self.stream) if TIMESTAMPS in self.gpu.features else None
        )

    def translated(self, error: BaseException) -> BaseException:
        if not _is_wgpus(error):
            return error
        detail = " ".join(str(error).split())
        if is_out_of_memory(error):
            return out_of_memory(detail)
        if isinstance(error, wgpu.GPUError) and "lost" not in detail.lower():
            return DeviceError(
                f"the GPU refused a command: {detail}", remedy="report this, and use device='cpu'"
            )
        return self._lost(detail)

    def _compile(self, program: KernelCode) -> Pipeline:
        began, gpu = time.perf_counter(), self.gpu
        kinds = ["uniform", *("storage" if slot.written else "read-only-storage" for slot in program.slots)]
        group = gpu.create_bind_group_layout(
            entries=[
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for binding, kind in enumerate(kinds)
            ]
        )
        built = gpu.create_compute_pipeline(
            label=program.name,
            layout=gpu.create_pipeline_layout(bind_group_layouts=[group]),
            compute={"module": gpu.create_shader_module(label=program.name, code=wgsl.render(program))},
        )
        counters.count(kernels_compiled=1)
        kernel_cache.log(
            "compiled", f"gpu {program.name}", time.perf_counter() - began, "new in this process"
        )
        return Pipeline(built, native.handle(built), group)


def _is_wgpus(error: BaseException) -> bool:
    is_failed_wait = type(error) is RuntimeError and str(error).startswith(
        ("Could not map", "Queue work done")
    )
    return is_failed_wait or isinstance(error, wgpu.GPUError)
