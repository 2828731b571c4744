"""The inner modules of onnxruntime that clients import from."""

from tallow.onnxruntime.capi import _pybind_state as _pybind_state
from tallow.onnxruntime.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from tallow.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
