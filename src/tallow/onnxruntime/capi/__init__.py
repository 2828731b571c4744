"""The inner modules of onnxruntime that clients import from."""

from types import ModuleType

from tallow.onnxruntime.capi import _pybind_state as _pybind_state
from tallow.onnxruntime.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from tallow.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
from tallow.support import onnxruntime_hook


def __getattr__(name: str) -> ModuleType:
    return onnxruntime_hook.borrowed(__name__, name, ("build_and_package_info", "onnxruntime_validation"))
