import importlib.util
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tallow
from tallow.support import settings, system


def test_there_is_one_object_per_device():
    cpu = tallow.device("cpu")
    with ThreadPoolExecutor(4) as workers:
        assert all(found is cpu for found in workers.map(tallow.device, ["cpu", "cpu:0", cpu, None]))
    assert pickle.loads(pickle.dumps(cpu)) is cpu
    assert cpu in tallow.devices() and tallow.default_device() is cpu


@pytest.mark.parametrize("name", ["tpu", "cpu:1", "cpu:x", "", 3])
def test_an_unknown_device_lists_the_known(name):
    with pytest.raises(tallow.DeviceError, match="'cpu'"):
        tallow.set_default_device(name)


@pytest.mark.skipif(not importlib.util.find_spec("wgpu"), reason="needs wgpu")
def test_a_gpu_library_that_does_not_load_leaves_the_other_devices(tmp_path):
    (library := tmp_path / "library").write_text("not machine code")
    code = "import tallow; print(tallow.devices()[0].name); tallow.device('gpu')"
    variables = {**os.environ, "WGPU_LIB_PATH": str(library)}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert done.stdout.split() == ["cpu"]
    assert "DeviceError: wgpu's library can't be loaded" in done.stderr


def test_thread_counts(monkeypatch):
    monkeypatch.setenv("TALLOW_THREADS", "5")
    assert (settings.thread_count(None), settings.thread_count(3)) == (5, 3)
    for bad in (0, -1, 1.5, True, 10**6):
        with pytest.raises(tallow.InputError, match="threads is"):
            settings.thread_count(bad)
    monkeypatch.setenv("TALLOW_THREADS", "many")
    with pytest.raises(tallow.InputError, match="TALLOW_THREADS"):
        settings.thread_count(None)


@pytest.mark.parametrize(
    "groups, files, quota",
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        (
            "4:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_cpu_quota_is_read(tmp_path, groups, files, quota):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.cpu_quota(tmp_path) == quota


def test_cache_sizes_are_a_cores_share(tmp_path):
    assert system.cache_sizes.__wrapped__(tmp_path)[0] >= 8 << 10
    if sys.platform != "linux":
        return
    assert system.cache_sizes.__wrapped__(tmp_path) == system.CacheSizes()
    cpu = tmp_path / "sys/devices/system/cpu/cpu0"
    caches = [
        ("1", "Data", "48K", "0,8"),
        ("1", "Instruction", "32K", "0,8"),
        ("2", "Unified", "4096K", "0-3,8-11"),
    ]
    files = {"topology/thread_siblings_list": "0,8"}
    for index, cache in enumerate(caches):
        names = ("level", "type", "size", "shared_cpu_list")
        files |= {f"cache/index{index}/{name}": text for name, text in zip(names, cache, strict=True)}
    for name, text in files.items():
        (cpu / name).parent.mkdir(parents=True, exist_ok=True)
        (cpu / name).write_text(text + "\n")
    assert system.cache_sizes.__wrapped__(tmp_path) == (48 << 10, 1 << 20)


def test_importing_tallow_loads_nothing_heavy():
    code = "import sys, tallow; print(sorted({'llvmlite', 'onnx', 'ml_dtypes', 'rich'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
    assert all(getattr(tallow, name) for name in tallow.__all__)
