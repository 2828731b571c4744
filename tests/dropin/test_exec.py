import os
import subprocess
import sys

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
    done = run(*TALLOW, "exec", "client.py", "--help", "-m", "a b", cwd=tmp_path)
    assert done.stdout.splitlines() == [
        "['--help', '-m', 'a b'] False tallow.onnxruntime",
        "tallow.onnxruntime",
    ]
    assert done.returncode == 7


def test_a_module_runs_and_the_users_sitecustomize_still_does(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    (tmp_path / "client.py").write_text(
        "import sys, sitecustomize, onnxruntime as o; print(sys.argv[1:], sitecustomize.MARK, o.__name__)"
    )
    done = run(*TALLOW, "exec", "-m", "client", "-h", env={**os.environ, "PYTHONPATH": str(tmp_path)})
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
assert importlib.util.find_spec("onnxruntime.quantization") is None
"""
    done = run(sys.executable, "-W", "error", "-c", script, path)
    assert done.returncode == 0, done.stderr


def test_install_warns_when_it_comes_too_late():
    script = (
        "import onnxruntime, tallow.onnxruntime as t; t.install(); import onnxruntime as o; print(o is t)"
    )
    done = run(sys.executable, "-c", script)
    assert done.stdout == "True\n" and "already been imported" in done.stderr
