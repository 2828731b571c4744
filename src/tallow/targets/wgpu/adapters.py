"""Finds the machine's adapters, and says what kind each is."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from tallow.errors import DeviceError, TallowError
from tallow.support import extras
from tallow.targets.gpu.profiles import PROFILES, Limits, Profile

HALVES, SUBGROUPS = "shader-f16", "subgroup"
_BACKENDS = ("Metal", "Vulkan", "D3D12")  # Best first. OpenGL's compute shaders are not enough.
_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_MAX_BINDING = (1 << 31) - 16  # Shaders count elements in 31 bits, and some drivers bytes.
_LAVAPIPE_LOOP_ITERATIONS = 65_000


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def best_first(found: list[Any]) -> list[Any]:
    """Each GPU once, through its best API. Software adapters count only where there is nothing else."""

    def rank(adapter: Any) -> tuple[int, int]:
        kind, backend = adapter.info["adapter_type"], adapter.info["backend_type"]
        return _KINDS.index(kind if kind in _KINDS else "Unknown"), _BACKENDS.index(backend)

    usable = sorted((one for one in found if one.info["backend_type"] in _BACKENDS), key=rank)
    backends: dict[tuple[Any, Any], str] = {}  # Two cards of one model are two adapters of one API.
    distinct = [
        one
        for one in usable
        if backends.setdefault((one.info["vendor_id"], one.info["device_id"]), one.info["backend_type"])
        == one.info["backend_type"]
    ]
    return [one for one in distinct if not is_software(one)] or distinct[:1]


def find_adapters() -> list[Any]:
    try:
        with extras.needs("gpu", "the GPU back end"):
            import wgpu
            from wgpu.backends.wgpu_native.extras import set_instance_extras
    except TallowError as missing:
        raise DeviceError(missing.cause, remedy=missing.remedy) from missing
    except (OSError, RuntimeError) as error:  # Its native library is absent, or not for this system.
        remedy = "install wgpu again, from a wheel for this system, or use device='cpu'"
        raise DeviceError(f"wgpu's library can't be loaded: {error}", remedy=remedy) from error
    # Probing OpenGL is slow, and noisy without a display. This raises if the program already uses wgpu.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    if adapters := best_first(wgpu.gpu.enumerate_adapters_sync()):
        return adapters
    driver = "a Vulkan driver (on Debian and Ubuntu: libvulkan1, and mesa-vulkan-drivers or the vendor's own)"
    driver = driver if sys.platform == "linux" else "a current driver for the GPU"
    remedy = f"install {driver}, or use device='cpu'"
    raise DeviceError("no GPU was found through Metal, Vulkan or DirectX 12", remedy=remedy)


def profile_of(adapter: Any) -> Profile:
    info, offered = adapter.info, adapter.limits
    if is_software(adapter):
        kind = "software"
    elif info["adapter_type"] == "DiscreteGPU":
        kind = "discrete"
    else:
        kind = "apple" if "apple" in info["device"].lower() else "integrated"
    largest = min(offered["max-storage-buffer-binding-size"], offered["max-buffer-size"], _MAX_BINDING)
    limits = Limits(
        binding_bytes=largest - largest % 16,
        buffers=offered["max-storage-buffers-per-shader-stage"],
        shared_bytes=offered["max-compute-workgroup-storage-size"],
        groups=offered["max-compute-workgroups-per-dimension"],
        uniform_alignment=offered["min-uniform-buffer-offset-alignment"],
        has_halves=HALVES in adapter.features,
        has_subgroups=SUBGROUPS in adapter.features,
    )
    if "llvmpipe" in info["device"]:
        limits = limits._replace(loop_iterations=_LAVAPIPE_LOOP_ITERATIONS)
    return PROFILES[kind]._replace(limits=limits)
