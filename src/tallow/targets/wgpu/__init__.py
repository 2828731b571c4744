"""The GPU back end: WGSL shaders, run through wgpu on Metal, Vulkan or DirectX 12."""

from __future__ import annotations

from tallow.driver.device import Device


def find_devices() -> list[Device]:
    """Raises a DeviceError that says what to install if there is none."""
    from tallow.targets.wgpu.adapters import find_adapters

    found = find_adapters()
    from tallow.targets.wgpu.device import WgpuDevice  # It needs wgpu, which is now known to be there.

    return [WgpuDevice(f"gpu:{index}" if index else "gpu", adapter) for index, adapter in enumerate(found)]
