"""A pytest plugin for machines where tallow's peers don't install: it skips just the tests that use one.

A test file that imports a missing peer gets a stand-in, whose first use skips the test, or the file if it
is still being imported. tallow itself sees that the peer is missing.
"""

import builtins
import importlib.util
from pathlib import Path

import pytest

_TESTS = Path(__file__).resolve().parents[2] / "tests"
_PEERS = (
    "huggingface_hub",
    "lightgbm",
    "onnxmltools",
    "onnxruntime",
    "skimage",
    "skl2onnx",
    "sklearn",
    "torch",
    "xgboost",
)
_ABSENT = {name for name in _PEERS if not importlib.util.find_spec(name)}
_real_import = builtins.__import__


class _StandIn:
    def __init__(self, peer):
        self._peer = peer

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):  # pytest looks over every global of a test file.
            raise AttributeError(name)
        pytest.skip(f"needs {self._peer}", allow_module_level=True)


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    peer = "torch" if name == "safetensors.torch" else name.partition(".")[0]
    if peer in _ABSENT and not level and Path((globals or {}).get("__file__", "")).is_relative_to(_TESTS):
        return _StandIn(peer)
    return _real_import(name, globals, locals, fromlist, level)


builtins.__import__ = _import
