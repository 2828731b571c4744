"""Counts of the costly things that this process has done."""

from __future__ import annotations

import dataclasses

from tallow.support import system


@dataclasses.dataclass(frozen=True)
class Stats:
    """Totals since the process began."""

    kernels_compiled: int = 0
    kernels_loaded: int = 0  # From the cache on disk.
    compile_seconds: float = 0.0
    load_seconds: float = 0.0
    plans: int = 0
    plans_loaded: int = 0  # From the cache on disk; they don't count as `plans`.
    bindings: int = 0
    weights_packed: int = 0


_totals = dataclasses.asdict(Stats())
_lock = system.fork_safe_lock()


def count(**amounts: float) -> None:
    with _lock:
        for name, amount in amounts.items():
            _totals[name] += amount


def stats() -> Stats:
    """What has been compiled, loaded, planned and bound since the process began."""
    with _lock:
        return Stats(**_totals)
