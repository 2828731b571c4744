"""Loading kernels without LLVM."""

import ctypes
import math
import os
import subprocess
import sys

import pytest

from tallow.targets.cpu import host
from tallow.targets.cpu.executor import compiler, elf
from tallow.targets.cpu.isa import chosen_isa

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not compiler.IS_X86, reason="for x86-64 Linux")


def called(source):
    code = compiler.object_code(source, chosen_isa())
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(compiler.link(code, "a test's"))
    return function(0.5), elf.image_of(code, compiler.SYMBOL) is not None


def test_constants_and_the_maths_library_are_found():
    source = """declare double @asinh(double)
    define double @kernel(double %x) { %y = call double @asinh(double %x)
      %z = fmul double %y, 3.25  ret double %z }"""
    assert called(source) == (math.asinh(0.5) * 3.25, True)


def test_writable_data_is_left_to_llvm():
    source = """@total = internal global double 2.0
    define double @kernel(double %x) { %y = load volatile double, ptr @total  %z = fadd double %x, %y
      store volatile double %z, ptr @total  ret double %z }"""
    assert called(source) == (2.5, False)


def test_a_warm_start_does_without_llvm(tmp_path):
    code = "import sys, tallow; print(tallow.tensor(1.0).sin().item(), 'llvmlite.binding' in sys.modules)"
    environment = os.environ | {"TALLOW_CACHE_DIR": str(tmp_path)}
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", code], env=environment).split() for _ in range(2)
    )
    assert (cold[1], warm[1], warm[0]) == (b"True", b"False", cold[0])


def test_the_note_of_a_cpu_is_not_read_by_another(monkeypatch, tmp_path):
    monkeypatch.setenv("TALLOW_CACHE_DIR", str(tmp_path))
    real = host.host.__wrapped__()
    monkeypatch.setattr(host, "ask_llvm", lambda: real._replace(cpu="another"))
    assert host.host.__wrapped__() == real
    monkeypatch.setitem(host.np._core._multiarray_umath.__cpu_features__, "SSE2", False)
    assert host.host.__wrapped__().cpu == "another"
