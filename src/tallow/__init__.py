"""A neural-network inference runtime in pure Python that generates its own kernels."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tallow.driver.counters import stats as stats
    from tallow.driver.device import Device as Device
    from tallow.driver.interrupt import CancelledError as CancelledError
    from tallow.driver.interrupt import TimedOutError as TimedOutError
    from tallow.driver.pending import Pending as Pending
    from tallow.driver.registry import clear_cache as clear_cache
    from tallow.driver.registry import default_device as default_device
    from tallow.driver.registry import device as device
    from tallow.driver.registry import devices as devices
    from tallow.driver.registry import memory as memory
    from tallow.driver.registry import set_default_device as set_default_device
    from tallow.driver.registry import synchronize as synchronize
    from tallow.ir.errors import DeviceError as DeviceError
    from tallow.ir.errors import InputError as InputError
    from tallow.ir.errors import ModelError as ModelError
    from tallow.ir.errors import ShapeError as ShapeError
    from tallow.ir.errors import TallowError as TallowError
    from tallow.loading import load as load
    from tallow.pytorch import from_torch as from_torch
    from tallow.runtime.model import Model as Model
    from tallow.timing.report import profile as profile
    from tallow.timing.timer import compare as compare
    from tallow.timing.timer import timeit as timeit

# The public names, by the module that is imported when one of them is first used.
_EXPORTS = {
    "tallow.driver.counters": "stats",
    "tallow.driver.device": "Device",
    "tallow.driver.interrupt": "CancelledError TimedOutError",
    "tallow.driver.pending": "Pending",
    "tallow.driver.registry": (
        "clear_cache default_device device devices memory set_default_device synchronize"
    ),
    "tallow.ir.errors": "DeviceError InputError ModelError ShapeError TallowError",
    "tallow.loading": "load",
    "tallow.pytorch": "from_torch",
    "tallow.runtime.model": "Model",
    "tallow.timing.report": "profile",
    "tallow.timing.timer": "compare timeit",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tallow' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
