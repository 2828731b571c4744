"""Time to the first result and peak memory, beside onnxruntime: `python benchmarks/startup.py MODEL.onnx...`.

MODEL.npz holds the inputs, as `workloads.py` writes them. tallow starts once with an empty kernel cache
and once with the cache that this left. Each figure is the best of several processes, which take turns.
Ratios are tallow's over onnxruntime's, so lower is better.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

FIRST_RESULT = """
import resource, sys, numpy, {module} as ort
results = ort.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
numpy.save(sys.argv[3], results[0])
if sys.platform == "linux":  # There, getrusage also counts the parent's memory from before the exec.
    print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024)
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
IMPORT = "import numpy, time; began = time.perf_counter(); import tallow; print(time.perf_counter() - began)"
MODULES = {
    "onnxruntime": "onnxruntime",
    "tallow, cold": "tallow.onnxruntime",
    "tallow, warm": "tallow.onnxruntime",
}


class Start(NamedTuple):
    seconds: float
    peak_bytes: int


def python(code: str, *arguments: Path, **settings: str) -> str:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | settings
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment, text=True)


def one_round(model: Path) -> dict[str, Start]:
    starts = {}
    with tempfile.TemporaryDirectory() as folder:
        expected, output = None, Path(folder, "output.npy")
        for name, module in MODULES.items():
            began = time.perf_counter()
            code = FIRST_RESULT.format(module=module)
            peak = python(code, model, model.with_suffix(".npz"), output, TALLOW_CACHE_DIR=folder)
            starts[name] = Start(time.perf_counter() - began, int(peak))
            expected = np.load(output) if expected is None else expected
            np.testing.assert_allclose(np.load(output), expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    return starts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"import tallow adds {min(float(python(IMPORT)) for _ in range(3)) * 1e3:.1f} ms to NumPy's import")
    for model in arguments.models:
        rounds = [one_round(model) for _ in range(arguments.rounds)]
        best = {name: min(starts[name] for starts in rounds) for name in MODULES}
        peer = best["onnxruntime"]
        for name, (seconds, peak) in best.items():
            timing = f"{seconds:6.2f} s {seconds / peer.seconds:5.2f}x"
            print(f"{model.stem:12}{name:14}{timing}{peak / 2**20:8.0f} MiB {peak / peer.peak_bytes:5.2f}x")


if __name__ == "__main__":
    main()
