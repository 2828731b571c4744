"""Descriptions of memory and allocators. Values are always in the CPU's memory, and come from one pool."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tallow.onnxruntime.options import OrtAllocatorType, OrtMemType


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_vendor_id: int = 0


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        """They tune an allocator that tallow does not have."""


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None = None) -> None:
    """Does nothing: all sessions share one pool already."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, options: Any, arena_cfg: OrtArenaCfg | None = None
) -> None:
    """Does nothing: all sessions share one pool already."""
