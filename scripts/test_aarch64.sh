#!/bin/sh
# Runs tests on an emulated Arm CPU, which checks NEON's results and says nothing of its speed.
#
#   scripts/test_aarch64.sh [PYTEST ARGUMENTS]      by default the kernels, the executor and Model
#   scripts/test_aarch64.sh python [ARGUMENTS]      the emulated Python itself
#
# It needs x86-64 Linux with pip, micromamba and qemu-user-static. The first run installs an aarch64
# Python and its packages in .cache/aarch64, or in $AARCH64_DIR. $QEMU_CPU chooses the CPU:
# the default has the dot-product instructions, and cortex-a72 has not.
set -eu
cd "$(dirname "$0")/.."
home=${AARCH64_DIR:-$PWD/.cache/aarch64}
export QEMU_CPU="${QEMU_CPU:-neoverse-n1}"

if [ ! -e "$home/ready" ]; then
    micromamba create --yes --prefix "$home/python" --platform linux-aarch64 --channel conda-forge \
        python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
    # No onnxruntime, whose import crashes under qemu.
    python3 -m pip install --upgrade --target "$home/site" --python-version 3.11 --only-binary=:all: \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
        numpy llvmlite ml_dtypes onnx click filelock google-re2 pillow pyarrow pytest rich safetensors tifffile
    touch "$home/ready"
fi

# Python takes this launcher for its own executable, so the processes that tests start are emulated too.
launcher=$home/python/bin/emulated-python
cat > "$launcher.$$" <<END
#!/bin/sh
PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$PWD/src:$PWD/scripts/emulation:$home/site" exec qemu-aarch64-static \\
    -L "$home/python/aarch64-conda-linux-gnu/sysroot" -E LD_LIBRARY_PATH="$home/python/lib" \\
    -0 "$launcher" "$home/python/bin/python3.11" "\$@"
END
chmod +x "$launcher.$$"
mv "$launcher.$$" "$launcher"

if [ "${1:-}" = python ]; then
    shift
    exec "$launcher" "$@"
fi
[ $# -gt 0 ] || set -- tests/targets/cpu/kernels tests/targets/cpu/sequence tests/targets/cpu/integer tests/driver tests/support tests/targets/cpu/test_*.py tests/model/test_model.py
exec "$launcher" -m pytest -p absent_peers "$@"
