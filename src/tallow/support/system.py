"""Everything that tallow asks of the operating system, for Linux, macOS and Windows."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import struct
import sys
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tallow.support.forks import after_fork as after_fork
from tallow.support.forks import fork_safe_lock as fork_safe_lock

HUGE_PAGE = 2 << 20
PAGE = mmap.PAGESIZE
IS_WINDOWS = sys.platform == "win32"
_READ_AND_EXECUTE = 5
_Map = TypeVar("_Map", bound=mmap.mmap)


@functools.cache
def _c_library() -> Any:
    return ctypes.CDLL("kernel32" if IS_WINDOWS else None)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# Processors and memory


def _cgroup_settings(controller: str, *names: str, root: Path = Path("/")) -> list[list[str]]:
    """The words in the files `names`, for each control group above this process that has them all."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError):
                found.append([word for name in names for word in (folder / name).read_text().split()])
    return found


def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many CPUs a container's quota pays for, if it has one."""
    settings = _cgroup_settings("cpu", "cpu.max", root=root)
    settings += _cgroup_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us", root=root)
    shares = [math.ceil(int(quota) / int(period)) for quota, period in settings if quota.isdigit()]
    return min(shares, default=None)


def _windows_affinity() -> int:
    """0 unless the process is confined, as a mask only spans one group of 64."""
    own, everyone = ctypes.c_size_t(), ctypes.c_size_t()
    _c_library().GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(own), ctypes.byref(everyone))
    return own.value if own.value != everyone.value else 0


def _allowed_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    if IS_WINDOWS and (mask := _windows_affinity()):
        return mask.bit_count()
    return os.cpu_count() or 1


def cpu_count() -> int:
    allowed = _allowed_cpus()
    return min(allowed, cpu_quota() or allowed)


def _linux_cores(cpus: frozenset[int], root: Path = Path("/")) -> int:
    cores, left = 0, set(cpus)
    while left:
        listing = root / f"sys/devices/system/cpu/cpu{left.pop()}/topology/thread_siblings_list"
        cores, left = cores + 1, left - _cpus_in(listing.read_text())
    return cores


def _windows_cores() -> int:
    """The records cover one group of up to 64 CPUs, and other groups are taken to be like it."""
    cores = [cpus for cpus, relationship, *_ in _windows_processor_fields() if relationship == 0]
    if mask := _windows_affinity():
        return sum(bool(core & mask) for core in cores)
    return _allowed_cpus() * len(cores) // max(sum(core.bit_count() for core in cores), 1)


@functools.cache
def _cores_among(cpus: frozenset[int]) -> int:
    reader = {"win32": _windows_cores, "darwin": lambda: _sysctl("hw.physicalcpu")}.get(sys.platform)
    try:
        return reader() if reader else _linux_cores(cpus)
    except (OSError, ValueError):
        return 0


def core_count() -> int:
    """`cpu_count` with a core's SMT siblings counted once, as they share its vector units."""
    cpus = cpu_count()
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return min(cpus, _cores_among(frozenset(allowed)) or cpus)


class CacheSizes(NamedTuple):
    """Bytes of data cache that one core can count on."""

    l1: int = 32 << 10
    l2: int = 512 << 10


def _cpus_in(listing: str) -> set[int]:
    spans = [part.partition("-") for part in listing.strip().split(",")]
    return {cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _linux_caches(root: Path) -> dict[int, int]:
    cpu, sizes = root / "sys/devices/system/cpu/cpu0", {}
    siblings = len(_cpus_in((cpu / "topology/thread_siblings_list").read_text()))
    for cache in (cpu / "cache").glob("index*"):
        if (cache / "type").read_text().strip() != "Instruction":
            cores = max(1, len(_cpus_in((cache / "shared_cpu_list").read_text())) // siblings)
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[int((cache / "level").read_text())] = (kibibytes << 10) // cores
    return sizes


def _sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if it has none by that name."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    _c_library().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return value.value


def _macos_caches() -> dict[int, int]:
    fast = "hw.perflevel0" if _sysctl("hw.perflevel0.l2cachesize") else "hw"
    l2 = _sysctl(f"{fast}.l2cachesize") // (_sysctl(f"{fast}.cpusperl2") or 1)
    return {1: _sysctl(f"{fast}.l1dcachesize"), 2: l2}


def _windows_processor_records() -> bytes:
    size = ctypes.c_uint32()
    _c_library().GetLogicalProcessorInformation(None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    _c_library().GetLogicalProcessorInformation(records, ctypes.byref(size))
    return records.raw


def _windows_processor_fields() -> list[tuple[int, ...]]:
    # SYSTEM_LOGICAL_PROCESSOR_INFORMATION starts with a mask of CPUs. Relationship 0 is a core and 2 a
    # cache, whose type 1 holds instructions.
    return list(struct.iter_unpack("<QI4xB3xII4x", _windows_processor_records()))


def _windows_caches() -> dict[int, int]:
    """Those of the first CPU, as on Linux. A hybrid chip's other cores have other caches."""
    records = _windows_processor_fields()
    cores = [cpus for cpus, relationship, *_ in records if relationship == 0]
    return {
        level: size // max(1, sum(bool(core & cpus) for core in cores))
        for cpus, relationship, level, size, kind in records
        if relationship == 2 and kind != 1 and cpus & 1
    }


@functools.cache
def cache_sizes(root: Path = Path("/")) -> CacheSizes:
    """A typical size stands in for any that the system does not tell, or tells beyond belief."""
    reader = {"win32": _windows_caches, "darwin": _macos_caches}.get(sys.platform)
    try:
        sizes = reader() if reader else _linux_caches(root)
    except (OSError, ValueError):
        sizes = {}
    l1, l2, typical = sizes.get(1, 0), sizes.get(2, 0), CacheSizes()
    return CacheSizes(
        l1 if 8 << 10 <= l1 <= 256 << 10 else typical.l1, l2 if 128 << 10 <= l2 <= 8 << 20 else typical.l2
    )


def arm_has_dot_product() -> bool:
    """Whether this 64-bit Arm CPU has `sdot`. LLVM's list of features leaves it out."""
    if sys.platform == "darwin":
        return bool(_sysctl("hw.optional.arm.FEAT_DotProd"))
    if sys.platform == "win32":
        return bool(_c_library().IsProcessorFeaturePresent(43))  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
    getauxval = getattr(_c_library(), "getauxval", None)
    return bool(getauxval and getauxval(ctypes.c_ulong(16)) & 1 << 20)  # AT_HWCAP, HWCAP_ASIMDDP


@functools.cache
def total_memory() -> int:
    """Bytes of physical memory, or a container's limit if that is lower."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the physical total.
        _c_library().GlobalMemoryStatusEx(status)
        return int(status[1])
    settings = _cgroup_settings("memory", "memory.max") + _cgroup_settings("memory", "memory.limit_in_bytes")
    limits = [int(limit) for (limit,) in settings if limit.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * PAGE, *limits])


def _map(size: int) -> tuple[mmap.mmap, int]:
    if sys.platform == "win32":
        pages = mmap.mmap(-1, size)
    else:  # Private, or a forked child would write into its parent's results.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return pages, ctypes.addressof(ctypes.c_char.from_buffer(pages))


def map_pages(size: int) -> tuple[mmap.mmap, int]:
    """Fresh memory and its address. It lasts as long as the first result, and costs nothing until touched."""
    if sys.platform != "linux" or size < HUGE_PAGE:
        return _map(size)
    pages, address = _map(size + HUGE_PAGE)
    with contextlib.suppress(OSError, AttributeError):  # A kernel, or a Python, built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages, address + -address % HUGE_PAGE


def map_small_pages(size: int) -> tuple[mmap.mmap, int]:
    pages, address = _map(size)
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages, address


def map_file(kind: type[_Map], descriptor: int) -> tuple[_Map, int]:
    """Read-only pages, and where the file starts in them: at a huge page, so that it can be mapped in those.

    They hold no descriptor, as a model may have more files than a process may open.
    """
    if sys.platform == "win32":
        return kind(descriptor, 0, access=mmap.ACCESS_READ), 0
    size, word = os.fstat(descriptor).st_size, ctypes.c_ssize_t
    pages = kind(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    start = address + -address % HUGE_PAGE
    place = ctypes.CFUNCTYPE(word, word, word, *[ctypes.c_int] * 3, word)(("mmap", _c_library()))
    if place(start, size, mmap.PROT_READ, mmap.MAP_SHARED | 0x10, descriptor, 0) != start:  # MAP_FIXED
        raise OSError("the file can't be mapped")
    return pages, start - address


def map_code(image: bytearray) -> int | None:
    """The lasting address of an executable copy, or None if that is forbidden. For x86 Linux."""
    pages, address = _map(len(image))
    pages[:] = image
    if _c_library().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(len(image)), _READ_AND_EXECUTE):
        return None
    keep_forever(pages)
    return address


def map_guarded_pages(size: int) -> tuple[mmap.mmap, int]:
    """Like `map_pages` for a multiple of PAGE, between two pages that fault when touched."""
    pages, address = _map(size + 2 * PAGE)
    for guard in (address, address + PAGE + size):
        where = ctypes.c_void_p(guard), ctypes.c_size_t(PAGE)
        if IS_WINDOWS:
            failed = not _c_library().VirtualProtect(*where, 1, ctypes.byref(ctypes.c_uint32()))
        else:
            failed = _c_library().mprotect(*where, 0)
        if failed:
            raise OSError("can't protect a guard page")
    return pages, address + PAGE


# Files


def cache_home() -> Path:
    if IS_WINDOWS:
        return Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local"))
    if sys.platform == "darwin":
        return Path(os.path.expanduser("~/Library/Caches"))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def records_changes(status: os.stat_result) -> bool:
    """Whether `st_ctime` is the time of the file's last change, which no program can set back.

    Windows and FAT give the time of creation, and images such as squashfs any whole second that they like.
    """
    return not IS_WINDOWS and status.st_ctime_ns % 10_000_000 != 0


def is_private(status: os.stat_result) -> bool:
    """Whether only this user, or the administrator, can have written a file."""
    if sys.platform == "win32":
        return True  # The profile folder's access list does this job.
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


# Threads and processes


class NativeCalls(NamedTuple):
    """What generated code calls without the GIL. All but the last two are addresses of C functions."""

    # CPython's own locks are semaphores with a timed wait, alike on every system.
    new_lock: int
    free_lock: int
    acquire: int  # (lock, microseconds or -1, 0) gives 1 on success.
    release: int
    give_way: int
    clock: int  # The clock of `time.perf_counter_ns`.
    clock_id: int  # For clock_gettime.
    clock_frequency: int  # For QueryPerformanceCounter; 0 elsewhere.


def native_calls() -> NativeCalls:
    names = ("allocate_lock", "free_lock", "acquire_lock_timed", "release_lock")
    locks = [_address(ctypes.pythonapi[f"PyThread_{name}"]) for name in names]
    library, frequency = _c_library(), ctypes.c_int64()
    if IS_WINDOWS:
        library.QueryPerformanceFrequency(ctypes.byref(frequency))
        others = [_address(library.SwitchToThread), _address(library.QueryPerformanceCounter), 0]
    else:
        clock_id = 8 if sys.platform == "darwin" else 1  # CLOCK_UPTIME_RAW, CLOCK_MONOTONIC
        others = [_address(library.sched_yield), _address(library.clock_gettime), clock_id]
    return NativeCalls._make([*locks, *others, frequency.value])


def new_native_lock() -> int:
    """A lock that is already taken, for a thread to sleep on. It is never freed."""
    calls = native_calls()
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(calls.new_lock)()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)(calls.acquire)(lock, 0, 0)
    return lock


def math_function(name: str) -> int:
    """The address of a function that LLVM calls in place of a missing instruction, or 0."""
    libraries = ["ucrtbase", "vcruntime140", "ntdll"] if IS_WINDOWS else [None, "libm.so.6", "libgcc_s.so.1"]
    for library in libraries:
        with contextlib.suppress(OSError, AttributeError):
            return _address(ctypes.CDLL(library)[name])
    return 0


def never_preempt() -> None:
    """From now on, waking this thread does not take the core from the thread that woke it. Linux only."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_forever(thing: object) -> None:
    """Parked threads use `thing` until the process ends, which is after Python has freed its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
