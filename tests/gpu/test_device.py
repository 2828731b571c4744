"""Finding a GPU, its limits, and what happens when it fails."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import small_models
from kernel_checks import conv, images, whole

import tallow
from gpu.checks import Check
from tallow.ops.builder import constant
from tallow.ops.movement import Gather
from tallow.targets.gpu.tiles import Tile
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


def test_it_is_one_object_and_listed(gpu):
    assert tallow.device("gpu") is tallow.device("gpu:0") is gpu in tallow.devices()
    assert tallow.load(small_models.sum_and_product(), "gpu").device is gpu
    with pytest.raises(tallow.DeviceError, match="'cpu', 'gpu'"):
        tallow.device("gpu:99")


def test_a_software_adapter_warns_once(spare_gpu):
    if not adapters.is_software(spare_gpu.adapter):
        pytest.skip("this GPU is hardware")
    with pytest.warns(RuntimeWarning, match="software adapter") as warned:
        spare_gpu.chosen()
        spare_gpu.chosen()
    assert len(warned) == 1


MISSING = """
import tallow
assert [one.name for one in tallow.devices()] == ["cpu"]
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


def test_more_workgroups_than_one_dimension_holds():
    check = Check(lambda g, x: g.transpose(x, (0, 2, 1)), ("n", "a", "b")).at(n=65537, a=1, b=2)
    assert check.steps[0].jobs > 65535


def test_an_activation_beyond_one_binding_is_refused(pretend):
    pretend(binding_bytes=1 << 16)
    model = tallow.load(small_models.classifier(), "gpu")
    with pytest.raises(tallow.DeviceError, match=r"Conv_a.*takes 92,416 bytes.*65,536(.|\n)*tiles"):
        model.run({"x": small_models.image(1, 40, 40)})
    x = small_models.image()
    np.testing.assert_allclose(model.run({"x": x})["y"], small_models.classify(x), atol=1e-5)


def test_weights_beyond_one_binding_stay_on_the_cpu(pretend):
    pretend(binding_bytes=1 << 10)
    table = constant(whole(100, 8))
    check = Check(
        lambda g, at: g.pointwise(abs, g.apply(Gather(0), table, at)), (5,), dtypes=["i8"], crosses=True
    )
    assert [step.device for step in check.at().steps] == ["cpu", "cpu", "gpu"]
    assert "its weights take 3,200 bytes" in check.steps[0].declined[0]


@pytest.mark.parametrize("count, device", [(6, "gpu"), (9, "cpu")])
def test_no_shader_binds_more_buffers_than_allowed(pretend, count, device):
    pretend(buffers=8)
    check = Check(lambda g, *x: g.pointwise(lambda *x: sum(x[1:], x[0]), *x), *[(7,)] * count, crosses=True)
    assert {step.device for step in check.at().steps} == {device}


def test_long_work_is_cut_into_command_buffers(gpu, pretend):
    def submissions():
        check = Check(lambda g, x: conv(g, conv(g, x, 4, groups=4), 4, groups=4), images(4))
        check.at(n=2, h=40, w=50)
        inputs, before = check.inputs(n=2, h=40, w=50), gpu.session.stream.submissions
        return check.runner.run(*inputs)[0], gpu.session.stream.submissions - before

    whole_result, count = submissions()
    assert count == 1
    pretend("software", batch_seconds=5e-5)  # Less than one step takes.
    cut_result, count = submissions()
    assert count > 4 and np.array_equal(cut_result, whole_result)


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
def test_the_benchmark_prints_both_tables():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--repeat", "1", "--workloads", "tiny-cnn"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"| {row}" in printed for row in ("matmul", "3x3 convolution", "`tiny-cnn`"))


def test_tuning_is_remembered(spare_gpu, monkeypatch, tmp_path):
    from tallow.targets.gpu import tuning

    monkeypatch.setenv("TALLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_TRIAL_SECONDS", 0)
    untuned = spare_gpu.profile._replace(tiles=((Tile(8, 4, 4, 1, 4), 0.5), (Tile(16, 4, 4, 2, 4), 0.5)))
    spare_gpu.profile = untuned
    assert len(spare_gpu.tune()) == 3 and max(speed for _, speed in spare_gpu.profile.tiles) == 1
    assert tuning.remembered(spare_gpu.description, untuned) == spare_gpu.profile
    for entry in tmp_path.rglob("*.kernel"):
        entry.write_bytes(entry.read_bytes()[:-3])
    assert tuning.remembered(spare_gpu.description, untuned) == untuned
