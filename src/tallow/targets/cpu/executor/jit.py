"""Turns kernels into machine code in this process, by way of the cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tallow.driver import counters, kernel_cache, system, trace
from tallow.ir.errors import DeviceError
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Kernel

TRIPLE = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

_X86_BASELINE = frozenset(["64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"])
_BEYOND_AVX2 = ("avx512", "avx10", "amx", "evex", "egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu")
_PACKAGE = Path(__file__).parents[3]
_GENERATOR_FOLDERS = (
    "ir",
    "targets/cpu",
    "targets/cpu/codegen",
    "targets/cpu/executor",
    "targets/cpu/kernels",
)
_SYMBOL = "kernel"
# The older linker, which Windows needs, may put constants out of a 32-bit offset's reach.
_MACHINE_OPTIONS = {"opt": 2} | (
    {"jit": True} if system.IS_WINDOWS else {"reloc": "pic", "codemodel": "small"}
)
_IMPORTED_AT = time.time()

_lock = system.fork_safe_lock()
system.hold_across_fork(_lock)  # LLVM has locks of its own.
_addresses: dict[tuple[type, str, str], int] = {}


@functools.cache
def cpu_and_features(isa: Isa) -> tuple[str, str]:
    """Code is tuned for this CPU, but keeps to the instructions of `isa`."""
    if not IS_X86 and isa.name == "generic":
        return "generic", ""
    try:
        present = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        return "generic", ""
    if IS_X86 and isa.name == "generic":
        present = {name: name in _X86_BASELINE for name in present}
    elif isa.name == "avx2":
        present = {name: has and not name.startswith(_BEYOND_AVX2) for name, has in present.items()}
    # Removals sort last, so that no addition brings back a feature that it implies.
    features = sorted(("+" if has else "-") + name for name, has in present.items())
    return llvm.get_host_cpu_name(), ",".join(features)


@functools.cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TRIPLE)


@functools.cache
def _machine(isa: Isa) -> Any:
    cpu, features = cpu_and_features(isa)
    return _target().create_target_machine(cpu, features, **_MACHINE_OPTIONS)


@functools.cache
def _linker() -> Any:
    _target()
    linker = llvm.create_lljit_compiler(use_jit_link=not system.IS_WINDOWS, suppress_errors=True)
    system.keep_forever(linker)
    return linker


def _module(source: str, isa: Isa) -> Any:
    # A context of its own takes the module's types and constants with it when it dies.
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = TRIPLE, str(_machine(isa).target_data)
    module.verify()
    return module


def assembly(kernel: Kernel, isa: Isa) -> str:
    """The kernel's machine code as text, for tuning."""
    with _lock:
        return str(_machine(isa).emit_assembly(_module(kernel.source(_SYMBOL, isa), isa)))


@functools.cache
def _sources_digest(*paths: str) -> str | None:
    """None if a source is missing or has changed under this process, as it then proves nothing."""
    digest = hashlib.sha256()
    try:
        for path in paths:
            with open(path, "rb") as file:
                if _IMPORTED_AT < os.fstat(file.fileno()).st_mtime <= time.time():
                    return None
                digest.update(file.read())
    except OSError:
        return None
    return digest.hexdigest() if paths else None


@functools.cache
def _generator_digest() -> str | None:
    paths = [str(path) for folder in _GENERATOR_FOLDERS for path in (_PACKAGE / folder).glob("*.py")]
    return _sources_digest(*sorted(paths))


def _key(content: object, isa: Isa) -> str:
    parts = (content, llvm.llvm_version_info, TRIPLE, cpu_and_features(isa), _MACHINE_OPTIONS)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _quick_key(kernel: Kernel, spec: str, isa: Isa) -> str | None:
    """Code is cached under its IR's key. This one, an alias of that, is known without generating any."""
    own_file = getattr(sys.modules.get(type(kernel).__module__), "__file__", None)
    digests = [_generator_digest(), _sources_digest(own_file or "")]
    if None in digests or " at 0x" in spec:  # An address means nothing to another process.
        return None
    return _key((spec, digests, isa, system.cache_sizes()), isa)


def _link(code: bytes, description: str) -> int:
    """Loads an object file. What it imports is only known from the linker's complaint."""
    imports: dict[str, int] = {}
    while True:
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(_SYMBOL)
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
            return int(linked[_SYMBOL])


def _read_by_alias(quick_key: str | None) -> bytes | None:
    if quick_key:
        with contextlib.suppress(kernel_cache.Miss):
            return kernel_cache.read(kernel_cache.read(quick_key, kernel_cache.ALIAS).decode())
    return None


def _build(kernel: Kernel, spec: str, isa: Isa, weight: int) -> int:
    description, began = f"{spec[:300]} for {isa.name}", time.perf_counter()
    try:
        with trace.span("cache load", kernel.name):
            quick_key = _quick_key(kernel, spec, isa)
            code = _read_by_alias(quick_key)
            if code is None:
                source = kernel.source(_SYMBOL, isa)
                key = _key(source, isa)
                if quick_key:
                    kernel_cache.write(quick_key, description, key.encode(), kernel_cache.ALIAS)
                code = kernel_cache.read(key)
            address = _link(code, description)
    except kernel_cache.Miss as miss:
        with trace.span("compile", kernel.name):
            code = _machine(isa).emit_object(_module(source, isa))
            address = _link(code, description)
            kernel_cache.write(key, description, code)
        seconds = time.perf_counter() - began
        counters.count(kernels_compiled=weight, compile_seconds=seconds)
        kernel_cache.log("compiled", description, seconds, str(miss))
    else:
        seconds = time.perf_counter() - began
        counters.count(kernels_loaded=weight, load_seconds=seconds)
        kernel_cache.log("loaded", description, seconds, "first use in this process")
    return address


def address_of(kernel: Kernel, isa: Isa, *, counted: bool = True) -> int:
    """Where the kernel's code is, for the rest of the process's life."""
    key = (type(kernel), repr(kernel), isa.name)
    if key not in _addresses:
        with _lock:
            if key not in _addresses:
                _addresses[key] = _build(kernel, key[1], isa, int(counted))
    return _addresses[key]
