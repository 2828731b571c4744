"""`tallow exec` puts this folder on PYTHONPATH, so that child processes get tallow too."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        # A child may be another Python, which has no tallow.
        if importlib.util.find_spec("tallow"):
            importlib.import_module("tallow.support.onnxruntime_hook").install()
    finally:
        hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
        if hidden and hidden.loader:
            sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
            hidden.loader.exec_module(module)


_start()
