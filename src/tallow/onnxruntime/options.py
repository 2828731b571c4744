"""SessionOptions, RunOptions and their enums."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tallow.driver.interrupt import Interrupt
from tallow.onnxruntime import errors


class _Enum(enum.IntEnum):
    __str__ = enum.Enum.__str__


class GraphOptimizationLevel(_Enum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Enum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Enum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtAllocatorType(_Enum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(_Enum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration entry {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False)  # Slots make a misspelt option an error, as it is in onnxruntime.
class SessionOptions:
    """docs/onnxruntime.md says which of these take effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _files: dict[str, memoryview] = field(default_factory=dict, repr=False)
    _providers: list[tuple[str, Mapping[str, str]]] = field(default_factory=list, repr=False)

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        self._providers.append((provider_name, provider_options))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = size

    def register_custom_ops_library(self, path: str) -> None:
        """Does nothing. A model that uses one of the library's ops is refused when it is loaded."""

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            cause = f"there are {len(names)} names for {len(values)} initializers"
            raise errors.InvalidArgument(cause, remedy="give a name for each")
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            cause = f"there are {len(names)} names, {len(buffers)} buffers and {len(lengths)} lengths"
            raise errors.InvalidArgument(cause, remedy="give a name and a length for each buffer")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(memoryview(buffer).tobytes())[:length]


class RunOptions:
    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._terminate = False
        self._calls: set[Interrupt] = set()

    @property
    def terminate(self) -> bool:
        """Setting it stops the calls that were given these options, and refuses new ones."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = bool(value)
        if value:
            for interrupt in self._calls.copy():
                interrupt.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    @contextlib.contextmanager
    def _call(self) -> Iterator[Interrupt]:
        interrupt = Interrupt()
        self._calls.add(interrupt)
        try:
            if self._terminate:
                raise errors.Fail("the terminate flag is set", remedy="set RunOptions.terminate to False")
            yield interrupt
        finally:
            self._calls.discard(interrupt)
