import functools
import importlib.machinery
import importlib.util
import os
from types import ModuleType
from typing import Any

from tallow.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
from tallow.support import onnxruntime_hook


@functools.cache
def _native() -> ModuleType | None:
    """The installed onnxruntime's extension, under a name that displaces nothing."""
    folders = [os.path.join(folder, "capi") for folder in onnxruntime_hook.real_folders()]
    spec = importlib.machinery.PathFinder.find_spec(f"{__name__}.onnxruntime_pybind11_state", folders)
    if not spec or not spec.loader:
        return None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def __getattr__(name: str) -> Any:
    """The quantisation tools round weights with native functions, which run no model."""
    if name.startswith("quantize_") and onnxruntime_hook.is_installed() and (native := _native()):
        return getattr(native, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
