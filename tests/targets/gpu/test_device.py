"""A GPU's limits, its submissions and its tuning."""

import numpy as np
import pytest
import small_models
from kernel_checks import conv, images, whole

import tallow
from tallow.ops.builder import constant
from tallow.ops.movement import Gather
from tallow.targets.gpu.tiles import Tile
from targets.gpu.checks import Check


def test_it_is_one_object_and_listed(gpu):
    assert tallow.device(gpu.name) is tallow.device(f"{gpu.name}:0") is gpu in tallow.devices()
    assert tallow.load(small_models.sum_and_product(), gpu.name).device is gpu
    with pytest.raises(tallow.DeviceError, match=f"'cpu', .*'{gpu.name}'"):
        tallow.device(f"{gpu.name}:99")


def test_more_workgroups_than_one_dimension_holds():
    check = Check(lambda g, x: g.transpose(x, (0, 2, 1)), ("n", "a", "b")).at(n=65537, a=1, b=2)
    assert check.steps[0].jobs > 65535


def test_an_activation_beyond_one_binding_is_refused(gpu, pretend):
    pretend(binding_bytes=1 << 16)
    model = tallow.load(small_models.classifier(), gpu)
    with pytest.raises(tallow.DeviceError, match=r"Conv_a.*takes 92,416 bytes.*65,536(.|\n)*tiles"):
        model.run({"x": small_models.image(1, 40, 40)})
    x = small_models.image()
    np.testing.assert_allclose(model.run({"x": x})["y"], small_models.classify(x), atol=1e-5)


def test_weights_that_cannot_be_cut_to_fit_a_binding_stay_on_the_cpu(gpu, pretend):
    pretend(binding_bytes=1 << 10)
    table = constant(whole(8, 100))
    check = Check(
        lambda g, at: g.pointwise(abs, g.apply(Gather(0), table, at)), (2,), dtypes=["i8"], crosses=True
    )
    assert [step.device for step in check.at().steps] == ["cpu", "cpu", gpu.name]
    assert "its weights take 1,600 bytes" in check.steps[0].declined[0]


@pytest.mark.parametrize("count, fits", [(6, True), (9, False)])
def test_no_shader_binds_more_buffers_than_allowed(gpu, pretend, count, fits):
    pretend(buffers=8)
    check = Check(lambda g, *x: g.pointwise(lambda *x: sum(x[1:], x[0]), *x), *[(7,)] * count, crosses=True)
    assert {step.device for step in check.at().steps} == {gpu.name if fits else "cpu"}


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
    assert tuning.remembered(spare_gpu.description, untuned) is None


def test_hardware_is_tuned_on_first_use_in_a_phase_of_its_own(spare_gpu, monkeypatch, tmp_path):
    from tallow.targets.gpu import device, tuning
    from tallow.targets.wgpu import adapters

    monkeypatch.setenv("TALLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device, "_FIRST_TUNING_SECONDS", 0)  # So one tile is timed.
    guess = adapters.profile_of(spare_gpu.adapter)
    monkeypatch.setattr(adapters, "profile_of", lambda adapter: guess)
    monkeypatch.setattr(adapters, "is_software", lambda adapter: False)

    def first_use():
        gpu = type(spare_gpu)(spare_gpu.name, spare_gpu.adapter)
        with tallow.profile() as report:
            (tallow.tensor([1.0, 2.0], device=gpu) + 1).numpy()
        assert [step.algorithm for step in report.steps] == ["pointwise"]
        return gpu, report.phases["tune"]

    (gpu, first), (again, second) = first_use(), first_use()
    assert first > 0 == second
    assert guess != gpu.profile == again.profile == tuning.remembered(gpu.description, guess)
