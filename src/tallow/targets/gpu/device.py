"""A GPU as a device."""

from __future__ import annotations

import numpy as np

from tallow.driver.device import Executable, PlanOptions
from tallow.ir.graph import Graph
from tallow.targets.gpu import tuning
from tallow.targets.gpu.executor.arrays import GpuArray
from tallow.targets.gpu.executor.executable import GpuExecutable
from tallow.targets.gpu.executor.queued_device import QueuedDevice
from tallow.targets.gpu.profiles import Profile


class GpuDevice(QueuedDevice):
    """A back end adds its `description`, and how to open it."""

    def __init__(self, name: str, profile: Profile) -> None:
        super().__init__(name)
        self.profile = tuning.remembered(self.description, profile)

    def plan(self, graph: Graph, options: PlanOptions) -> Executable:
        return GpuExecutable(self, graph, options, self.profile)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return GpuArray(self, shape, dtype)

    def keep(self, array: np.ndarray) -> GpuArray:
        return GpuArray.of(self, array)

    def tune(self) -> list[str]:
        """Times the tile shapes on this GPU. Later plans, in any process, use the best."""
        self.profile, lines = tuning.measure(self, self.profile)
        return lines
