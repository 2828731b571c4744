"""LLVM's part: from IR to object code for this CPU, and from object code to an address.

LLVM is imported where it is used, since a warm start may do without it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tallow.errors import DeviceError
from tallow.support import system
from tallow.targets.cpu.executor import elf
from tallow.targets.cpu.host import host
from tallow.targets.cpu.isa import Isa, host_features

TRIPLE = host().triple
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
SYMBOL = "kernel"

_X86_BASELINE = frozenset(["64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"])
_BEYOND_AVX2 = ("avx512", "avx10", "amx", "evex", "egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu")
# The older linker, which Windows needs, may put constants out of a 32-bit offset's reach.
_PLACEMENT = {"jit": True} if system.IS_WINDOWS else {"reloc": "pic", "codemodel": "small"}
_MACHINE_OPTIONS = {"opt": 2, **_PLACEMENT}

_idle_machines: dict[str, list[Any]] = defaultdict(list)


@functools.cache
def cpu_and_features(isa: Isa) -> tuple[str, str]:
    """Code is tuned for this CPU, but keeps to the instructions of `isa`."""
    if not IS_X86 and isa.name == "generic":
        return "generic", ""
    present = dict(host().features)
    if IS_X86 and isa.name == "generic":
        present = {name: name in _X86_BASELINE for name in present}
    elif isa.name == "avx2":
        present = {name: has and not name.startswith(_BEYOND_AVX2) for name, has in present.items()}
    elif isa.name == "neon":  # The CPU's name may be one that LLVM does not know.
        present |= dict.fromkeys(host_features(), True)
    # Removals sort last, so that no addition brings back a feature that it implies.
    features = sorted(("+" if has else "-") + name for name, has in present.items())
    return host().cpu, ",".join(features)


def identity(isa: Isa) -> tuple[Any, ...]:
    """All that object code depends on, beside its IR."""
    return host().llvm_version, TRIPLE, cpu_and_features(isa), _MACHINE_OPTIONS


@functools.cache
def _target() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(TRIPLE)


@contextlib.contextmanager
def _machine_and_module(source: str, isa: Isa) -> Iterator[tuple[Any, Any]]:
    """Both are the calling thread's alone."""
    import llvmlite.binding as llvm

    idle = _idle_machines[isa.name]
    try:
        machine = idle.pop()
    except IndexError:
        machine = _target().create_target_machine(*cpu_and_features(isa), **_MACHINE_OPTIONS)
    # A context of its own takes the module's types and constants with it when it dies.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = TRIPLE, str(machine.target_data)
        module.verify()
        yield machine, module
    idle.append(machine)


def _emit_unlocked(machine: Any, module: Any) -> bytes | None:
    """llvmlite locks every call, though LLVM needs no lock for separate contexts and machines.

    None if this fails or llvmlite's insides have changed, which leaves the job to its public call.
    """
    import llvmlite.binding as llvm

    library = llvm.ffi.lib
    try:
        emit = library.LLVMPY_TargetMachineEmitToMemory._cfn
        with llvm.ffi.OutputString() as complaint:
            buffer = emit(machine, module, 1, complaint)
    except (AttributeError, TypeError, ctypes.ArgumentError):
        return None
    if not buffer:
        return None
    code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def object_code(source: str, isa: Isa) -> bytes:
    """Threads may call this side by side."""
    with _machine_and_module(source, isa) as (machine, module):
        return _emit_unlocked(machine, module) or bytes(machine.emit_object(module))


def assembly(source: str, isa: Isa) -> str:
    with _machine_and_module(source, isa) as (machine, module):
        return str(machine.emit_assembly(module))


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    _target()
    linker = llvm.create_lljit_compiler(use_jit_link=not system.IS_WINDOWS, suppress_errors=True)
    system.keep_forever(linker)
    return linker


def prepare() -> None:
    """To be called under a lock, before threads compile and link side by side."""
    _linker()


def link(code: bytes, description: str) -> int:
    """Loads an object file. What it imports is only known to LLVM's linker from its complaint."""
    if address := elf.load(code, SYMBOL):
        return address
    import llvmlite.binding as llvm

    imports: dict[str, int] = {}
    while True:
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(SYMBOL)
        for name, address in imports.items():
            library.import_symbol(name, address)
        try:
            linked = library.link(_linker(), os.urandom(8).hex())
        except RuntimeError as error:
            names = {name.decode() for name in re.findall(rb"(?<=\0)\w{3,}(?=\0)", code)} - set(imports)
            found = {name: address for name in names if (address := system.math_function(name))}
            if not found:
                cause = f"can't link the kernel {description}: {error}"
                raise DeviceError(cause, remedy="report this; another TALLOW_ISA may avoid it") from error
            imports.update(found)
        else:
            system.keep_forever(linked)
            return int(linked[SYMBOL])
