"""A GPU as a device."""

from __future__ import annotations

import contextlib

import numpy as np

from tallow.driver import trace
from tallow.driver.device import Executable, PlanOptions
from tallow.errors import DeviceError
from tallow.ir.graph import Graph
from tallow.support import system
from tallow.targets.gpu import tuning
from tallow.targets.gpu.executor.arrays import GpuArray
from tallow.targets.gpu.executor.executable import GpuExecutable
from tallow.targets.gpu.executor.queued_device import QueuedDevice
from tallow.targets.gpu.profiles import Profile

_FIRST_TUNING_SECONDS = 1.25


class GpuDevice(QueuedDevice):
    """A back end adds its `description`, and how to open it."""

    supports_state = True

    def __init__(self, name: str, profile: Profile, *, is_hardware: bool) -> None:
        super().__init__(name)
        tuned = tuning.remembered(self.description, profile)
        self.profile, self._owes_tuning = tuned or profile, is_hardware and not tuned
        self._tuning = system.fork_safe_lock()

    def tune_once(self) -> None:
        """Quickly, and only where the rates of a real GPU are still guesses."""
        with self._tuning:
            if self._owes_tuning:
                # A plan that fails for the same reason will say so.
                with trace.whole_span("tune", "gpu tiles"), contextlib.suppress(DeviceError):
                    self.profile, _ = tuning.measure(self, self.profile, _FIRST_TUNING_SECONDS)
                self._owes_tuning = False

    def plan(self, graph: Graph, options: PlanOptions) -> Executable:
        self.tune_once()
        return GpuExecutable(self, graph, options, self.profile)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return GpuArray(self, shape, dtype)

    def keep(self, array: np.ndarray) -> GpuArray:
        return GpuArray.of(self, array)

    def tune(self) -> list[str]:
        """Times the tile shapes on this GPU. Later plans, in any process, use the best."""
        self.profile, lines = tuning.measure(self, self.profile)
        self._owes_tuning = False
        return lines
