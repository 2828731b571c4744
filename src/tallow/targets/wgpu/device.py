"""An adapter as a device."""

from __future__ import annotations

import warnings
from typing import Any

from tallow.targets.gpu.device import GpuDevice
from tallow.targets.wgpu import adapters
from tallow.targets.wgpu.session import WgpuSession


class WgpuDevice(GpuDevice):
    def __init__(self, name: str, adapter: Any) -> None:
        self.adapter, self._owes_warning = adapter, adapters.is_software(adapter)
        super().__init__(name, adapters.profile_of(adapter), is_hardware=not self._owes_warning)

    @property
    def description(self) -> str:
        info = self.adapter.info
        is_software = adapters.is_software(self.adapter)
        kind = "software" if is_software else info["adapter_type"].removesuffix("GPU").lower()
        return ", ".join(filter(None, [info["device"], kind, info["backend_type"], info["description"]]))

    def chosen(self) -> None:
        if self._owes_warning:
            self._owes_warning = False
            message = (
                f"no hardware GPU was found, so {self.name!r} is the software adapter "
                f"{self.adapter.info['device']}, which is far slower than device='cpu'"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _new_session(self) -> WgpuSession:
        return WgpuSession(self.adapter, self.profile.limits)
