"""Finding an adapter, and what happens when it fails."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import small_models

import tallow
from tallow.targets.wgpu import adapters

ONES = np.ones((2, 3), np.float32)


def python(code, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done


def adapter(name, kind, backend, identity):
    info = {
        "device": name,
        "adapter_type": kind,
        "backend_type": backend,
        "vendor_id": 1,
        "device_id": identity,
    }
    return SimpleNamespace(info=info)


def test_hardware_comes_first_and_each_card_once():
    soft, built_in = adapter("soft", "CPU", "Vulkan", 0), adapter("built in", "IntegratedGPU", "Vulkan", 1)
    twins = [
        adapter("card", "DiscreteGPU", backend, 2)
        for backend in ("D3D12", "D3D12", "Vulkan", "Vulkan", "OpenGL")
    ]
    assert list(map(id, adapters.best_first([soft, built_in, *twins]))) == list(
        map(id, [*twins[2:4], built_in])
    )
    assert adapters.best_first([twins[-1], soft, soft]) == [soft]


def test_a_software_adapter_warns_once(spare_gpu):
    if not adapters.is_software(spare_gpu.adapter):
        pytest.skip("this GPU is hardware")
    with pytest.warns(RuntimeWarning, match="software adapter") as warned:
        spare_gpu.chosen()
        spare_gpu.chosen()
    assert len(warned) == 1


MISSING = """
import tallow
assert "gpu" not in [one.name for one in tallow.devices()]
try:
    tallow.device("gpu")
except tallow.DeviceError as error:
    print(error)
"""


def test_without_wgpu_the_error_names_the_extra():
    assert "tallow[gpu]" in python("import sys; sys.modules['wgpu'] = None" + MISSING).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Vulkan's drivers can be hidden")
def test_without_a_driver_the_error_names_one(tmp_path):
    nowhere = str(tmp_path / "none.json")
    assert "mesa-vulkan-drivers" in python(MISSING, VK_ICD_FILENAMES=nowhere, VK_DRIVER_FILES=nowhere).stdout


def test_running_out_of_memory_fails_one_call(spare_gpu, monkeypatch):
    import wgpu

    model, create = (
        tallow.load(small_models.sum_and_product(), spare_gpu),
        spare_gpu.session.gpu.create_buffer,
    )

    def limited(size, usage):
        if size > 1 << 20:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left")
        return create(size=size, usage=usage)

    monkeypatch.setattr(spare_gpu.session.gpu, "create_buffer", limited)
    large = np.ones((100_000, 3), np.float32)
    before, failing, after = (model.submit({"a": x, "b": x}) for x in (ONES, large, ONES))
    with pytest.raises(tallow.DeviceError, match=r"out of memory(.|\n)*smaller"):
        failing.result()
    assert before.result()["sum"].sum() == after.result()["sum"].sum() == 12


def test_a_lost_device_fails_its_calls_and_the_cpu_goes_on(spare_gpu):
    source, feeds = small_models.sum_and_product(), {"a": ONES, "b": ONES}
    model = tallow.load(source, spare_gpu)
    kept = model.run(feeds, on_device=True)["sum"]
    model.run(feeds)
    spare_gpu.session.gpu.destroy()
    for call in (lambda: model.submit(feeds).result(), lambda: model.run(feeds), kept.numpy):
        with pytest.raises(tallow.DeviceError, match=r"GPU was lost(.|\n)*device='cpu'"):
            call()
    assert tallow.load(source, "cpu", 1).run(feeds)["sum"].sum() == 12


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_exit_with_work_queued_is_clean():
    done = python("""
import os, sys, numpy as np, small_models, tallow
model = tallow.load(small_models.sum_and_product(), "gpu")
feeds = dict.fromkeys("ab", np.ones((9999, 3), np.float32))
for state in ("only found", "in use"):
    if not os.fork():
        try:
            model.run(feeds)
        except tallow.DeviceError as error:
            print(error)
        sys.exit()
    assert os.wait()[1] == 0
    model.submit(feeds).result()
queued = [model.submit(feeds) for _ in range(200)]
""")
    assert done.stdout.count("spawn") == 2 and "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_benchmark_prints_its_table():
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--repeat", "1", "--workloads", "tiny-cnn", "--torch", "cpu"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "| `tiny-cnn` |" in printed and "(eager" in printed
