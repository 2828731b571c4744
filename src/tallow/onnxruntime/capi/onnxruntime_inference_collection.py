# ruff: noqa: F401
from tallow.onnxruntime.binding import IOBinding
from tallow.onnxruntime.session import InferenceSession
from tallow.onnxruntime.values import OrtDevice, OrtValue

Session = InferenceSession
