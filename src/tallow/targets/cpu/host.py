"""What LLVM knows of this CPU. Loading LLVM takes 25 ms and 40 MB, so a warm start reads a note of it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
import os
import sys
from typing import NamedTuple

import numpy as np

from tallow.driver import kernel_cache

_STEADY_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "flags")


class Host(NamedTuple):
    llvm_version: tuple[int, ...]
    triple: str
    cpu: str
    features: dict[str, bool]


def ask_llvm() -> Host:
    import llvmlite.binding as llvm

    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        features = {}
    return Host(tuple(llvm.llvm_version_info), llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _key() -> str | None:
    """All that LLVM's answer depends on. None where LLVM is needed anyway, to link."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return None
    import llvmlite

    try:
        with open("/proc/cpuinfo", "rb", buffering=0) as file:
            lines = file.read(1 << 13).decode().split("\n\n")[0].splitlines()
        # An emulator may hide features that the system lists. NumPy asks the CPU itself.
        seen = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    except (OSError, AttributeError):
        return None
    listed = [line for line in lines if line.startswith(_STEADY_FIELDS)]
    parts = listed, seen, llvmlite.__version__, llvmlite.__file__, sys.version
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40] if listed else None


@functools.cache
def host() -> Host:
    if key := _key():
        with contextlib.suppress(kernel_cache.Miss):
            return Host(*marshal.loads(kernel_cache.read(key, kernel_cache.NOTE)))
    found = ask_llvm()
    if key:
        kernel_cache.write(key, "this CPU's features", marshal.dumps(tuple(found)), kernel_cache.NOTE)
    return found
