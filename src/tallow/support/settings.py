"""Limits that the environment can change."""

from __future__ import annotations

import os
import re

from tallow.errors import InputError
from tallow.support import system

MAX_THREADS = 1024
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def _bytes(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    match = re.fullmatch(r"([0-9]+)\s*([KMGT]?)(?:I?B)?", text.upper())
    if not match:
        raise InputError(f"{variable} is {text!r}, which is not a size", remedy="write it like 512M or 4G")
    return int(match[1]) * _UNITS[match[2]]


def memory_limit() -> int:
    """The most that one call may allocate."""
    return _bytes("TALLOW_MEMORY_LIMIT", system.total_memory())


def pool_limit() -> int:
    """The most that the pool keeps for reuse."""
    return _bytes("TALLOW_POOL_LIMIT", min(1 << 30, system.total_memory() // 8))


def kernel_cache_limit() -> int:
    """For all that the cache on disk holds but weights."""
    return _bytes("TALLOW_CACHE_LIMIT", 256 << 20)


def cache_limit() -> int:
    """For the whole cache on disk."""
    return _bytes("TALLOW_CACHE_LIMIT", 16 << 30)


def caches_plans() -> bool:
    return os.environ.get("TALLOW_PLAN_CACHE", "").strip() != "0"


def guard_side() -> str | None:
    """The test mode in which that side of every buffer touches a page that faults."""
    side = os.environ.get("TALLOW_GUARD", "").strip().lower()
    if side not in ("", "after", "before", "both"):
        raise InputError(f"TALLOW_GUARD is {side!r}", remedy="set it to after, before or both, or unset it")
    return side or None


def thread_count(asked: int | None) -> int:
    """`asked`, or else TALLOW_THREADS, or else one for each physical core that this process may use."""
    text = os.environ.get("TALLOW_THREADS", "").strip() if asked is None else str(asked)
    if asked is None and not text:
        return min(system.core_count(), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise InputError(
            f"{'TALLOW_THREADS' if asked is None else 'threads'} is {text!r}",
            remedy=f"give a whole number from 1 to {MAX_THREADS}, or leave it out to use every core",
        )
    return int(text)
