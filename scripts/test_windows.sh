#!/bin/bash
# Runs tests on Windows's CPython under wine: its calling convention, object format, paths and file locks.
#
#   scripts/test_windows.sh [PYTEST ARGUMENTS]      by default the whole suite
#   scripts/test_windows.sh python [ARGUMENTS]      that Python itself
#
# It needs x86-64 Linux with pip, micromamba, wine, unshare and ip. The first run installs a Windows
# Python and its packages in .cache/windows, or in $WINDOWS_DIR.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$(realpath -m "${WINDOWS_DIR:-.cache/windows}")

export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH="Z:$home/python;Z:$home/python/Library/bin"
# NumPy needs Microsoft's ucrtbase. The others would ask for downloads, edit menus or open a debugger.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=;winemenubuilder.exe=d;winedbg.exe=d"
export PYTHONPATH="Z:$PWD/src;Z:$PWD/scripts/emulation"
export KMP_AFFINITY=disabled  # PyTorch's OpenMP would ask for NUMA nodes, which wine lacks.
export ORT_DISABLE_TELEMETRY=1
export LC_ALL=C.UTF-8  # How wine spells Windows's file names on this disk.

# Wine gets no network but loopback. Python starts only if all three streams are pipes.
offline() {
    true | unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@" 2>&1 | cat
}

install() {
    env -u PYTHONPATH python3 -m pip install --upgrade --no-compile --target "$home/python/Lib/site-packages" \
        --platform win_amd64 --python-version 3.11 --only-binary=:all: "$@"
}

if [ ! -e "$home/ready" ]; then
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --prefix "$home/python" --platform win-64 \
        --channel conda-forge python=3.11
    # Later safetensors call functions that wine 8 lacks.
    install click colorama filelock fsspec google-re2 huggingface_hub jinja2 lightgbm llvmlite ml_dtypes \
        networkx numpy onnx onnxmltools onnxruntime pillow pyarrow pytest rich safetensors==0.4.2 \
        scikit-image skl2onnx sympy tifffile xgboost-cpu
    install --no-deps torch==2.13.0  # pip would go by this system, and ask for Linux's CUDA packages.
    offline sh -c 'wineboot --init && wine winecfg -v win10'
    touch "$home/ready"
fi

if [ "${1:-}" = python ]; then
    shift
    offline wine "$home/python/python.exe" "$@"
else
    # Under wine 8, PyTorch corrupts the heap when it raises errors, with or without tallow.
    offline wine "$home/python/python.exe" -m pytest -p quiet_onnxruntime "$@" \
        --deselect tests/model/test_feeds.py::test_torch_tensors_are_taken_and_filled \
        --deselect tests/nn/test_argument_ranges.py
fi
