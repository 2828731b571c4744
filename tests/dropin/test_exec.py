import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from tallow.onnxruntime.supplied.transformers.io_binding_helper import TypeHelper

TALLOW = [sys.executable, "-c", "from tallow.cli import main; main()"]
SCRIPT = """
import multiprocessing, sys

def whose():
    import onnxruntime
    return onnxruntime.__name__

if __name__ == "__main__":
    print(sys.argv[1:], "numpy" in sys.modules, whose())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(whose))
    sys.exit(7)
"""


def run(*line, **options):
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)


def test_a_script_and_its_children_get_tallow(tmp_path):
    (tmp_path / "client.py").write_text(SCRIPT)
    done = run(*TALLOW, "exec", "client.py", "--help", "-m", "a b", "*.py", cwd=tmp_path)
    assert done.stdout.splitlines() == [
        "['--help', '-m', 'a b', '*.py'] False tallow.onnxruntime",
        "tallow.onnxruntime",
    ]
    assert done.returncode == 7


def test_a_module_runs_and_the_users_sitecustomize_still_does(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    (tmp_path / "client.py").write_text(
        "import sys, sitecustomize, onnxruntime as o; print(sys.argv[1:], sitecustomize.MARK, o.__name__)"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = run(*TALLOW, "exec", "-m", "client", "-h", env={**os.environ, "PYTHONPATH": path})
    assert done.stdout == "['-h'] mine tallow.onnxruntime\n"


def test_a_flag_that_would_leave_onnxruntime_in_place_is_refused():
    done = run(*TALLOW, "exec", "-I", "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (1, "") and "-I" in done.stderr


def test_install_needs_no_real_onnxruntime(path):
    script = """
import importlib.metadata, importlib.util, sys
import numpy, tallow.onnxruntime
session = tallow.onnxruntime.InferenceSession(sys.argv[1])
sys.path[:] = [entry for entry in sys.path if "-packages" not in entry]
assert importlib.util.find_spec("onnxruntime") is None
tallow.onnxruntime.install()
assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime") == "1.32.0"
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import onnxruntime.capi._pybind_state as C
import onnxruntime
assert onnxruntime is tallow.onnxruntime and isinstance(session, C.InferenceSession)
assert issubclass(InvalidArgument, tallow.TallowError)
assert importlib.util.find_spec("onnxruntime.quantization") is None and not hasattr(onnxruntime, "tools")
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type) is numpy.float32
"""
    done = run(sys.executable, "-W", "error", "-c", script, path)
    assert done.returncode == 0, done.stderr


def test_install_warns_when_it_comes_too_late():
    script = (
        "import onnxruntime, tallow.onnxruntime as t; t.install(); import onnxruntime as o; print(o is t)"
    )
    done = run(sys.executable, "-c", script)
    assert done.stdout == "True\n" and "already been imported" in done.stderr


@pytest.mark.parametrize("name", ["float", "double", "float16", "bool", "int8", "uint8", "int32", "int64"])
def test_the_supplied_type_helper_matches_the_real_one(name):
    from onnxruntime.transformers.io_binding_helper import TypeHelper as Real

    name = f"tensor({name})"
    assert np.dtype(TypeHelper.ort_type_to_numpy_type(name)) == Real.ort_type_to_numpy_type(name)
    assert TypeHelper.ort_type_to_torch_type(name) is Real.ort_type_to_torch_type(name)


def test_the_installed_tool_packages_run_on_tallow(save, tmp_path):
    model = onnx.load(save("g (float[n, 32] x) => (float[n, 8] y) { y = MatMul(x, w) }"))
    weights = np.random.default_rng(0).standard_normal((32, 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    script = """
import importlib.util, sys, numpy as np
sys.modules["torch"] = None  # The tools do without, and it takes seconds to import.
folders = [importlib.util.find_spec("onnxruntime").submodule_search_locations[0]]
from onnxruntime import quantization
import onnxruntime, onnxruntime.transformers.onnx_model, onnxruntime.backend
from onnxruntime.datasets import get_example
from onnxruntime.capi import build_and_package_info
folders.append(importlib.util.find_spec("onnxruntime").submodule_search_locations[0])
assert folders == [sys.argv[1]] * 2, folders  # Where onnxruntime_genai looks for the C library.

x = np.linspace(-1, 1, 96, dtype=np.float32).reshape(3, 32)

class Reader(quantization.CalibrationDataReader):
    batches = iter([{"x": x}])
    def get_next(self):
        return next(self.batches, None)

quantization.quant_pre_process("model.onnx", "ready.onnx", skip_symbolic_shape=True)
quantization.quantize_static("ready.onnx", "int8.onnx", Reader())
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
assert callable(quantize_matmul_4bits) and onnxruntime.InferenceSession.__module__.startswith("tallow")
exact, rounded = (onnxruntime.backend.prepare(name).run(x)[0] for name in ("model.onnx", "int8.onnx"))
assert 0 < np.abs(exact - rounded).max() < 0.02 * np.abs(exact).max()
"""
    done = run(*TALLOW, "exec", "-c", script, onnxruntime.__path__[0], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
