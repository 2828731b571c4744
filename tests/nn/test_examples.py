import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import tallow
from tallow import nn

torch = pytest.importorskip("torch")
torch_networks = pytest.importorskip("torch_networks")
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def picture(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (13, 18, 3), np.uint8)).save(
        tmp_path / "in.png"
    )
    return tmp_path / "in.png"


def lively(weights):
    """Fresh weights shrink what passes through them, which would hide mistakes in early layers."""
    return {
        key: torch.from_numpy(value.numpy()) * (2 if value.ndim == 4 else 1) for key, value in weights.items()
    }


def test_rrdbnet_matches_pytorch(tmp_path, picture, run_example):
    RRDBNet, fresh = example("rrdbnet").RRDBNet, nn.Weights.fresh(0)
    RRDBNet(fresh, blocks=2)
    state = lively(fresh)
    torch.save({"params_ema": state}, tmp_path / "x4.pth")
    network = RRDBNet(nn.Weights.open(tmp_path / "x4.pth"), blocks=2)
    assert network.state_dict().keys() == state.keys()
    x = np.asarray(Image.open(picture), np.float32).transpose(2, 0, 1)[None] / 255
    expected = torch_networks.rrdbnet(state, torch.from_numpy(x)).numpy()
    assert expected.std() > 0.1
    for function in (network, tallow.compile(network)):
        assert_allclose(function(tallow.tensor(x)).numpy(), expected, rtol=0, atol=1e-4)

    run_example("rrdbnet", tmp_path / "x4.pth", picture, tmp_path / "out.png")
    levels = expected[0].transpose(1, 2, 0).clip(0, 1) * 255
    assert_allclose(np.asarray(Image.open(tmp_path / "out.png")), levels, rtol=0, atol=0.53)


def small_resnet():
    """timm's keys, with one plain block and then bottlenecks."""
    shapes = {"conv1": (16, 3, 7), "layer1.0.conv1": (16, 16, 3), "layer1.0.conv2": (16, 16, 3)}
    for block in ("layer2.0", "layer3.0", "layer4.0"):
        sizes = {"conv1": 1, "conv2": 3, "conv3": 1, "downsample.0": 1}
        shapes |= {f"{block}.{name}": (16, 16, size) for name, size in sizes.items()}
    torch.manual_seed(0)
    state = {"fc.weight": torch.randn(10, 16) / 4, "fc.bias": torch.randn(10)}
    for conv, (outputs, inputs, size) in shapes.items():
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        state[f"{conv}.weight"] = torch.randn(outputs, inputs, size, size) / (size * inputs**0.5)
        state |= {f"{norm}.{name}": torch.rand(outputs) + 0.5 for name in ("weight", "running_var")}
        state |= {f"{norm}.{name}": torch.randn(outputs) / 4 for name in ("bias", "running_mean")}
    return state


def check_resnet(path, size):
    from safetensors.torch import load_file

    weights, x = nn.Weights.open(path), tallow.randn(2, 3, size, size, seed=0)
    network = example("resnet").ResNet(weights)
    assert not weights.unused()
    expected = torch_networks.resnet(load_file(path), torch.from_dlpack(x)).numpy()
    assert_allclose(tallow.compile(network)(x).numpy(), expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_resnet_matches_pytorch(tmp_path, picture, run_example):
    nn.Weights(small_resnet()).save(tmp_path / "model.safetensors")
    check_resnet(tmp_path / "model.safetensors", 65)
    assert run_example("resnet", picture, "--weights", tmp_path / "model.safetensors").count("class ") == 5


@pytest.mark.slow
@pytest.mark.parametrize("depth", [18, 50])
def test_timms_resnets_see_a_cat(depth, tmp_path, run_example):
    from huggingface_hub import hf_hub_download
    from skimage import data

    path = hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")
    check_resnet(path, 224)
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    printed = run_example("resnet", tmp_path / "cat.png", "--weights", path)
    assert printed.startswith(("class 281", "class 282", "class 285"))  # Tabby, tiger and Egyptian cats.


def test_the_frame_loop_goes_on_while_the_device_is_stuck():
    gate, opened, drawn = threading.Event(), [], []

    def draw(picture):
        drawn.append(picture)
        if len(drawn) == 1:
            tallow.synchronize()
            tallow.device("cpu").enqueue(lambda _: opened.append(gate.wait(60)))
        elif len(drawn) == 6:
            gate.set()
            tallow.synchronize()

    frame_loop = example("frame_loop")
    report = frame_loop.run(tallow.compile(lambda x: x * 2), 7, 8, draw)
    assert opened == [True] and report.results == 2
    for picture, frame in zip(drawn, [0, 0, 0, 0, 0, 0, 1], strict=True):
        assert (picture == frame_loop.camera(frame, 8) * 2).all()


def test_the_frame_loop_runs(run_example):
    assert run_example("frame_loop", "--frames", 3, "--size", 16).startswith("3 frames showed")
