"""Gives kernels their addresses in this process, by way of the cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from tallow.driver import counters, kernel_cache, trace
from tallow.support import fingerprints, parallel, system
from tallow.support.checkpoints import checkpoint
from tallow.targets.cpu.executor import compiler
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Kernel

Name = tuple[type, str, str]  # A kernel's type, its repr and its ISA.

_lock = system.fork_safe_lock()
_addresses: dict[Name, int] = {}


class _Missing(NamedTuple):
    """A kernel that has to be compiled."""

    kernel: Kernel
    name: Name
    source: str
    reason: str


class _Alias(NamedTuple):
    """One that has still to be stored."""

    quick_key: str
    description: str
    key: str


def assembly(kernel: Kernel, isa: Isa) -> str:
    """The kernel's machine code as text, for tuning."""
    with _lock:
        return compiler.assembly(kernel.source(compiler.SYMBOL, isa), isa)


def _key(content: object, isa: Isa) -> str:
    return hashlib.sha256(repr((content, compiler.identity(isa))).encode()).hexdigest()[:40]


def _quick_key(kernel: Kernel, spec: str, isa: Isa) -> str | None:
    """Code is cached under its IR's key. This one, an alias of that, is known without generating any."""
    own_file = getattr(sys.modules.get(type(kernel).__module__), "__file__", None)
    digests = [fingerprints.package_digest(), fingerprints.digest(own_file or "")]
    if None in digests or " at 0x" in spec:  # An address means nothing to another process.
        return None
    return _key((spec, digests, isa, system.cache_sizes()), isa)


def _described(name: Name) -> str:
    return f"{name[1][:300]} for {name[2]}"


def _counts(kernel: Kernel) -> bool:
    """The executor's own routines are no kernels to a user."""
    return getattr(kernel, "counted", True)


def _cached_code(kernel: Kernel, name: Name, isa: Isa, aliases: list[_Alias]) -> bytes | _Missing:
    if quick_key := _quick_key(kernel, name[1], isa):
        with contextlib.suppress(kernel_cache.Miss):
            return kernel_cache.read(kernel_cache.read(quick_key, kernel_cache.ALIAS).decode())
    source = kernel.source(compiler.SYMBOL, isa)
    key = _key(source, isa)
    if quick_key:
        aliases.append(_Alias(quick_key, _described(name), key))
    try:
        return kernel_cache.read(key)
    except kernel_cache.Miss as miss:
        return _Missing(kernel, name, source, str(miss))


def _load(kernel: Kernel, name: Name, isa: Isa, aliases: list[_Alias]) -> _Missing | None:
    checkpoint()
    began = time.perf_counter()
    with trace.span("cache load", kernel.name):
        code = _cached_code(kernel, name, isa, aliases)
        if isinstance(code, _Missing):
            counters.count(compile_seconds=time.perf_counter() - began)
            return code
        _addresses[name] = compiler.link(code, _described(name))
    seconds = time.perf_counter() - began
    counters.count(kernels_loaded=_counts(kernel), load_seconds=seconds)
    kernel_cache.log("loaded", _described(name), seconds, "first use in this process")
    return None


def _compile(missing: _Missing, isa: Isa) -> None:
    description, began = _described(missing.name), time.perf_counter()
    with trace.span("compile", missing.kernel.name):
        code = compiler.object_code(missing.source, isa)
        _addresses[missing.name] = compiler.link(code, description)
        kernel_cache.write(_key(missing.source, isa), description, code)
    counters.count(kernels_compiled=_counts(missing.kernel))
    kernel_cache.log("compiled", description, time.perf_counter() - began, missing.reason)


def _store(aliases: list[_Alias]) -> None:
    with trace.span("cache load", "aliases"):
        if fingerprints.is_package_unchanged():
            for quick_key, description, key in aliases:
                kernel_cache.write(quick_key, description, key.encode(), kernel_cache.ALIAS)


def addresses_of(kernels: Sequence[Kernel], isa: Isa, threads: int = 1) -> list[int]:
    """Where each kernel's code is, for the rest of the process's life."""
    names = [(type(kernel), repr(kernel), isa.name) for kernel in kernels]
    if new := {name: kernel for name, kernel in zip(names, kernels, strict=True) if name not in _addresses}:
        with _lock:
            aliases: list[_Alias] = []
            tried = [_load(each, name, isa, aliases) for name, each in new.items() if name not in _addresses]
            if aliases:
                _store(aliases)
            if longest_first := sorted(filter(None, tried), key=lambda missing: -len(missing.source)):
                began = time.perf_counter()
                with trace.span("compile", "loading LLVM"):
                    compiler.prepare()
                parallel.for_each(functools.partial(_compile, isa=isa), longest_first, threads)
                counters.count(compile_seconds=time.perf_counter() - began)
    return [_addresses[name] for name in names]
