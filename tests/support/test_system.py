"""What macOS, Windows and Arm CPUs report, played back on any machine."""

import platform
import struct
import sys
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from tallow.support import settings, system
from tallow.targets.cpu import isa
from tallow.targets.cpu.executor import compiler
from tallow.targets.cpu.host import ask_llvm
from tallow.targets.cpu.kernels import dots


def windows_core(cpus, l1, l2=0):
    core = struct.pack("<QI20x", cpus, 0)
    caches = windows_cache(cpus, 1, l1, kind=2) + windows_cache(cpus, 1, 64, kind=1)
    return core + caches + (windows_cache(cpus, 2, l2) if l2 else b"")


def windows_cache(cpus, level, kibibytes, kind=0):
    return struct.pack("<QI4xBBHII4x", cpus, 2, level, 8, 64, kibibytes << 10, kind)


FAST_CORES = windows_core(0b11, 48, 1280) + windows_core(0b1100, 48, 1280)


def cluster(first):
    cores = b"".join(windows_core(1 << cpu, 32) for cpu in range(first, first + 4))
    return cores + windows_cache(0b1111 << first, 2, 2048)


@pytest.mark.parametrize(
    "records, l1, l2",
    [(FAST_CORES + cluster(4), 48, 1280), (cluster(4) + FAST_CORES, 48, 1280), (cluster(0), 32, 512)],
    ids=["hybrid", "hybrid in another order", "shared"],
)
def test_windows_caches_are_the_first_cores_share(monkeypatch, records, l1, l2):
    monkeypatch.setattr(system, "_windows_processor_records", lambda: records)
    assert system._windows_caches() == {1: l1 << 10, 2: l2 << 10}


@pytest.mark.parametrize("cpus, cores", [(range(8), 6), ([0, 1], 1), ([1, 2, 7], 3)])
def test_smt_siblings_count_as_one_core(monkeypatch, tmp_path, cpus, cores):
    for cpu, siblings in enumerate(["0-1", "0-1", "2,3", "2,3", "4", "5", "6", "7"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings + "\n")
    assert system._linux_cores(frozenset(cpus), tmp_path) == cores

    monkeypatch.setattr(system, "_windows_processor_records", lambda: FAST_CORES + cluster(4))
    monkeypatch.setattr(system, "_allowed_cpus", lambda: len(cpus))
    monkeypatch.setattr(system, "_windows_affinity", lambda: sum(1 << cpu for cpu in cpus) % 255)
    assert system._windows_cores() == cores


@pytest.mark.parametrize("cpus, cores, threads", [(16, 8, 8), (3, 8, 3), (4, 0, 4)])
def test_the_default_is_a_thread_for_each_core_within_the_quota(monkeypatch, cpus, cores, threads):
    monkeypatch.delenv("TALLOW_THREADS", raising=False)
    monkeypatch.setattr(system, "cpu_count", lambda: cpus)
    monkeypatch.setattr(system, "_cores_among", lambda allowed: cores)
    assert settings.thread_count(None) == threads


@pytest.mark.parametrize("has", [False, True])
@pytest.mark.parametrize("name", ["linux", "darwin", "win32"])
def test_the_system_is_asked_for_arms_dot_product(monkeypatch, name, has):
    def sysctlbyname(key, value, *rest):
        value._obj.value = has and key == b"hw.optional.arm.FEAT_DotProd"

    library = SimpleNamespace(
        getauxval=lambda key: {16: 0x119FFF if has else 0x8FF}[key.value],  # Neoverse N1, Cortex-A72.
        sysctlbyname=sysctlbyname,
        IsProcessorFeaturePresent=lambda feature: has and feature == 43,
    )
    with monkeypatch.context() as patch:
        patch.setattr(system, "_c_library", lambda: library)
        patch.setattr(sys, "platform", name)
        patch.setattr(llvm, "get_process_triple", lambda: "arm64-unknown-unknown")
        patch.setattr(llvm, "get_host_cpu_features", dict)
        patch.setattr(isa, "host", ask_llvm)
        features = isa.host_features.__wrapped__()
    assert features == ({"neon", "dotprod"} if has else {"neon"})


@pytest.mark.skipif(platform.machine().lower() not in ("aarch64", "arm64"), reason="needs an Arm CPU")
def test_integer_products_use_sdot_where_the_cpu_has_it():
    neon, has = isa.ISAS["neon"], system.arm_has_dot_product()
    assert dots.best_dot(neon) == ("sdot" if has else "portable")
    assert ("+dotprod" in compiler.cpu_and_features(neon)[1]) == has
