#!/bin/sh
# Runs tests with kernels compiled to Mach-O for an Apple M1, on the emulated Arm Linux of test_aarch64.sh.
# That checks Apple's object format, calling convention and tuning, and none of macOS itself.
#
#   scripts/test_macos.sh [PYTEST ARGUMENTS]        by default the same tests as test_aarch64.sh
#   scripts/test_macos.sh python SCRIPT [ARGUMENTS]
set -eu
emulated=$(dirname "$0")/test_aarch64.sh
export QEMU_CPU=max,sve=off,pauth=off  # qemu has no M1, whose instructions go beyond a Neoverse N1's.

if [ "${1:-}" = python ]; then
    shift
    exec "$emulated" python -m mach_o "$@"
fi
PYTEST_ADDOPTS="-p mach_o ${PYTEST_ADDOPTS:-}" exec "$emulated" "$@"
