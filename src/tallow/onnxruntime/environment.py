"""The functions that concern the whole process."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import tallow
from tallow.support.onnxruntime_hook import VERSION


@dataclass
class _Defaults:
    """What sessions that are made from now on start with."""

    seed: int | None = None
    threads: int = 0


DEFAULTS = _Defaults()


def set_seed(seed: int) -> None:
    """Sessions that are made after this draw the same series for the same seed."""
    DEFAULTS.seed = operator.index(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """For sessions whose `use_per_session_threads` is off."""
    DEFAULTS.threads = operator.index(intra_op_num_threads)


def has_collective_ops() -> bool:
    return False


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"tallow {tallow.__version__}, with the interface of onnxruntime {VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: tallow logs only what TALLOW_LOG asks for."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: tallow logs only what TALLOW_LOG asks for."""


def disable_telemetry_events() -> None:
    """Does nothing: tallow has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: tallow has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Does nothing: tallow needs none of these libraries."""
