"""The process's devices, one object each."""

from __future__ import annotations

import contextlib
import copyreg
import importlib

from tallow.driver.device import Device
from tallow.driver.pool import Memory, host_pool
from tallow.errors import DeviceError
from tallow.support import system

# Each module has `find_devices() -> list[Device]`, best first, and is imported on first use.
# One that finds none raises a DeviceError that says why.
BACK_ENDS = {"cpu": "tallow.targets.cpu.device", "gpu": "tallow.targets.wgpu"}

_found: dict[str, list[Device]] = {}
_lock = system.fork_safe_lock()
_default: Device | None = None


def _devices_of(kind: str) -> list[Device]:
    if kind not in _found:
        with _lock:
            if kind not in _found:
                found = importlib.import_module(BACK_ENDS[kind]).find_devices()
                for one in found:
                    copyreg.pickle(type(one), lambda pickled: (device, (pickled.name,)))
                _found[kind] = found
    return _found[kind]


def device(name: str | Device | None = None) -> Device:
    """The device called `name`, which is the same object every time. None is the default device."""
    if isinstance(name, Device):
        return name
    if name is None:
        return default_device()
    kind, colon, number = str(name).partition(":")
    if kind in BACK_ENDS and (not colon or number.isdecimal()):
        found, index = _devices_of(kind), int(number or 0)
        if index < len(found):
            found[index].chosen()
            return found[index]
    names = ", ".join(repr(known.name) for known in devices())
    raise DeviceError(f"there is no device called {name!r}", remedy=f"use one of {names}")


def devices() -> list[Device]:
    """Every device that this machine has."""
    found: list[Device] = []
    for kind in BACK_ENDS:
        with contextlib.suppress(DeviceError):
            found += _devices_of(kind)
    return found


def default_device() -> Device:
    """Where work goes when no device is named: the CPU, unless `set_default_device` chose another."""
    return _default or device("cpu")


def set_default_device(name: str | Device) -> None:
    global _default
    _default = device(name)


def _in_use() -> list[Device]:
    return [one for found in list(_found.values()) for one in found]


def synchronize() -> None:
    """Waits for the queued work of every device."""
    for one in _in_use():
        one.synchronize()


def recorded_ops() -> int:
    """How many lazy operations this process has recorded."""
    return sum(one.recorded_ops for one in _in_use())


def memory() -> Memory:
    """Bytes of large buffers that are in use, kept for reuse, and the most ever in use."""
    active, cached, peak = host_pool.memory()
    idle = min(active, sum(one.idle_bytes() for one in _in_use()))
    return Memory(active - idle, cached + idle, peak)


def clear_cache() -> None:
    """Returns the memory that was kept for reuse to the system. Kernels and plans stay."""
    for one in _in_use():
        one.release_idle()
    host_pool.clear()
