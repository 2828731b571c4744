# ruff: noqa: F401
from tallow.onnxruntime.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from tallow.onnxruntime.metadata import ModelMetadata, NodeArg
from tallow.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtMemType,
    RunOptions,
    SessionOptions,
)
from tallow.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tallow.onnxruntime.session import InferenceSession
from tallow.onnxruntime.values import OrtDevice, OrtValue
