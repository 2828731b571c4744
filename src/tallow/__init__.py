"""A neural-network inference runtime in pure Python that generates its own kernels."""

from __future__ import annotations

import importlib
import sys as _sys
from typing import TYPE_CHECKING, Any

from tallow import support as _support  # noqa: F401 (it notes the time)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tallow.driver.counters import stats as stats
    from tallow.driver.device import Device as Device
    from tallow.driver.pending import Pending as Pending
    from tallow.driver.registry import clear_cache as clear_cache
    from tallow.driver.registry import default_device as default_device
    from tallow.driver.registry import device as device
    from tallow.driver.registry import devices as devices
    from tallow.driver.registry import memory as memory
    from tallow.driver.registry import set_default_device as set_default_device
    from tallow.driver.registry import synchronize as synchronize
    from tallow.errors import CancelledError as CancelledError
    from tallow.errors import DeviceError as DeviceError
    from tallow.errors import InputError as InputError
    from tallow.errors import ModelError as ModelError
    from tallow.errors import ShapeError as ShapeError
    from tallow.errors import TallowError as TallowError
    from tallow.errors import TimedOutError as TimedOutError
    from tallow.lazy.compiled import compile as compile
    from tallow.lazy.creation import arange as arange
    from tallow.lazy.creation import async_eval as async_eval
    from tallow.lazy.creation import eval as eval
    from tallow.lazy.creation import full as full
    from tallow.lazy.creation import full_like as full_like
    from tallow.lazy.creation import ones as ones
    from tallow.lazy.creation import ones_like as ones_like
    from tallow.lazy.creation import randn as randn
    from tallow.lazy.creation import tensor as tensor
    from tallow.lazy.creation import zeros as zeros
    from tallow.lazy.creation import zeros_like as zeros_like
    from tallow.lazy.functions import abs as abs
    from tallow.lazy.functions import argmax as argmax
    from tallow.lazy.functions import argmin as argmin
    from tallow.lazy.functions import broadcast_to as broadcast_to
    from tallow.lazy.functions import clip as clip
    from tallow.lazy.functions import concat as concat
    from tallow.lazy.functions import cos as cos
    from tallow.lazy.functions import erf as erf
    from tallow.lazy.functions import exp as exp
    from tallow.lazy.functions import log as log
    from tallow.lazy.functions import log_softmax as log_softmax
    from tallow.lazy.functions import matmul as matmul
    from tallow.lazy.functions import max as max
    from tallow.lazy.functions import maximum as maximum
    from tallow.lazy.functions import mean as mean
    from tallow.lazy.functions import min as min
    from tallow.lazy.functions import minimum as minimum
    from tallow.lazy.functions import narrow as narrow
    from tallow.lazy.functions import permute as permute
    from tallow.lazy.functions import prod as prod
    from tallow.lazy.functions import relu as relu
    from tallow.lazy.functions import reshape as reshape
    from tallow.lazy.functions import rsqrt as rsqrt
    from tallow.lazy.functions import sigmoid as sigmoid
    from tallow.lazy.functions import sin as sin
    from tallow.lazy.functions import softmax as softmax
    from tallow.lazy.functions import sqrt as sqrt
    from tallow.lazy.functions import stack as stack
    from tallow.lazy.functions import std as std
    from tallow.lazy.functions import sum as sum
    from tallow.lazy.functions import take as take
    from tallow.lazy.functions import tanh as tanh
    from tallow.lazy.functions import tril as tril
    from tallow.lazy.functions import triu as triu
    from tallow.lazy.functions import var as var
    from tallow.lazy.functions import where as where
    from tallow.lazy.layers import adaptive_avg_pool2d as adaptive_avg_pool2d
    from tallow.lazy.layers import avg_pool2d as avg_pool2d
    from tallow.lazy.layers import conv1d as conv1d
    from tallow.lazy.layers import conv2d as conv2d
    from tallow.lazy.layers import conv_transpose2d as conv_transpose2d
    from tallow.lazy.layers import gelu as gelu
    from tallow.lazy.layers import interpolate as interpolate
    from tallow.lazy.layers import leaky_relu as leaky_relu
    from tallow.lazy.layers import max_pool2d as max_pool2d
    from tallow.lazy.layers import pad as pad
    from tallow.lazy.layers import silu as silu
    from tallow.lazy.tensors import Tensor as Tensor
    from tallow.model.from_torch import from_torch as from_torch
    from tallow.model.loading import load as load
    from tallow.model.model import Model as Model
    from tallow.timing.report import profile as profile
    from tallow.timing.timer import compare as compare
    from tallow.timing.timer import timeit as timeit

# The public names, by the module that is imported when one of them is first used.
_EXPORTS = {
    "tallow.driver.counters": "stats",
    "tallow.driver.device": "Device",
    "tallow.driver.pending": "Pending",
    "tallow.driver.registry": (
        "clear_cache default_device device devices memory set_default_device synchronize"
    ),
    "tallow.errors": "CancelledError DeviceError InputError ModelError ShapeError TallowError TimedOutError",
    "tallow.lazy.compiled": "compile",
    "tallow.lazy.creation": (
        "arange async_eval eval full full_like ones ones_like randn tensor zeros zeros_like"
    ),
    "tallow.lazy.functions": (
        "abs argmax argmin broadcast_to clip concat cos erf exp log log_softmax matmul max maximum mean min "
        "minimum narrow permute prod relu reshape rsqrt sigmoid sin softmax sqrt stack std sum take tanh "
        "tril triu var where"
    ),
    "tallow.lazy.layers": (
        "adaptive_avg_pool2d avg_pool2d conv1d conv2d conv_transpose2d gelu interpolate leaky_relu "
        "max_pool2d pad silu"
    ),
    "tallow.lazy.tensors": "Tensor",
    "tallow.model.loading": "load",
    "tallow.model.from_torch": "from_torch",
    "tallow.model.model": "Model",
    "tallow.timing.report": "profile",
    "tallow.timing.timer": "compare timeit",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

# Pickles from earlier releases name these modules.
_MOVED = {
    "tallow.loading": "tallow.model.loading",
    "tallow.runtime.model": "tallow.model.model",
    "tallow.ir.errors": "tallow.errors",
    "tallow.onnx": "tallow.frontends.onnx",
    "tallow.onnx.files": "tallow.frontends.onnx.files",
    "tallow.pytorch": "tallow.model.from_torch",
}


class _MovedModules:
    """The last finder that an import asks."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _MOVED:
            return None
        from importlib.util import spec_from_loader

        return spec_from_loader(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__getattr__ = importlib.import_module(_MOVED[module.__name__]).__getattribute__


_sys.meta_path.append(_MovedModules())

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in ("nn", "llm") and name not in _HOMES:
            raise AttributeError(f"module 'tallow' has no attribute {name!r}")
        importlib.import_module("tallow.support.forks")  # First, so that a fork waits for the imports below.
        if name not in _HOMES:
            return importlib.import_module(f"tallow.{name}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
