"""Checkpoints with Real-ESRGAN's keys, against the same networks written in PyTorch."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional
from user_files import cli, photo


def convolutions(channels, seed=0):
    random, state = torch.Generator().manual_seed(seed), {}
    for name, (before, after) in channels.items():
        state[f"{name}.weight"] = torch.randn(after, before, 3, 3, generator=random) / (3 * before**0.5)
        state[f"{name}.bias"] = torch.rand(after, generator=random) / 2
    return state


def rrdb_state(taken=3, width=16, growth=8):
    channels = dict.fromkeys(["conv_body", "conv_up1", "conv_up2", "conv_hr"], (width, width))
    channels |= {"conv_first": (taken, width), "conv_last": (width, 3)}
    for name in (f"body.{block}.rdb{dense}" for block in (0, 1) for dense in (1, 2, 3)):
        channels |= {
            f"{name}.conv{n + 1}": (width + n * growth, growth if n < 4 else width) for n in range(5)
        }
    return convolutions(channels)


def compact_state(scale):
    state = convolutions({"body.0": (3, 16), "body.2": (16, 16), "body.4": (16, 3 * scale**2)})
    state["body.4.weight"] /= 8
    return state | {f"body.{n}.weight": torch.linspace(-0.2, 0.4 * n, 16) for n in (1, 3)}


def reference(state, x):
    def conv(name, x):
        return functional.conv2d(x, state[f"{name}.weight"].float(), state[f"{name}.bias"].float(), padding=1)

    def leaky(x):
        return functional.leaky_relu(x, 0.2)

    if "conv_first.weight" not in state:
        y, last = x, max(int(key.split(".")[1]) for key in state)
        for n in range(last + 1):
            y = functional.prelu(y, state[f"body.{n}.weight"].float()) if n % 2 else conv(f"body.{n}", y)
        scale = round((y.shape[1] / 3) ** 0.5)
        return functional.pixel_shuffle(y, scale) + functional.interpolate(x, scale_factor=scale)
    x = first = conv(
        "conv_first", functional.pixel_unshuffle(x, round((state["conv_first.weight"].shape[1] / 3) ** 0.5))
    )
    for block in range(sum(key.endswith("rdb1.conv1.bias") for key in state)):
        y = x
        for name in (f"body.{block}.rdb{dense}" for dense in (1, 2, 3)):
            joined = y
            for n in range(1, 5):
                joined = torch.cat([joined, leaky(conv(f"{name}.conv{n}", joined))], 1)
            y = y + 0.2 * conv(f"{name}.conv5", joined)
        x = x + 0.2 * y
    x = first + conv("conv_body", x)
    for name in ("conv_up1", "conv_up2"):
        x = leaky(conv(name, functional.interpolate(x, scale_factor=2)))
    return conv("conv_last", leaky(conv("conv_hr", x)))


def levels(state, pixels):
    x = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    return reference(state, x)[0].permute(1, 2, 0).clamp(0, 1).numpy() * 255


@pytest.mark.parametrize(
    "state, file, scale",
    [
        (rrdb_state(), "m.pth", 4),
        (rrdb_state(12), "m.safetensors", 2),
        (rrdb_state(48), "m.PTH", 1),
        (compact_state(4), "m.pth", 4),
        ({key: value.half() for key, value in compact_state(3).items()}, "m.safetensors", 3),
    ],
)
def test_a_checkpoint_gives_what_pytorch_gives(state, file, scale):
    save_file(state, file) if file.endswith("tensors") else torch.save({"params_ema": state}, file)
    pixels = photo(18, 23)
    Image.fromarray(pixels).save("a.png")
    cli("upscale", "a.png", "-o", "b.png", "--model", file)
    fold = 4 // scale if "conv_first.weight" in state else 1
    padded = np.pad(pixels, ((0, -18 % fold), (0, -23 % fold), (0, 0)), "reflect")
    expected = levels(state, padded)[: 18 * scale, : 23 * scale]
    assert ((expected > 0) & (expected < 255)).mean() > 0.25
    np.testing.assert_allclose(np.asarray(Image.open("b.png")), expected, atol=0.55)


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


@pytest.mark.parametrize(
    "state, cause",
    [
        ({"fc.weight": torch.ones(2, 2)}, "another network"),
        (without(rrdb_state(), "conv_hr.bias"), "conv_hr.bias"),
        (without(rrdb_state(), "conv_up2.weight"), "conv_up2.weight"),
        (rrdb_state() | convolutions({"conv_up3": (16, 16)}), "conv_up3"),
        (rrdb_state(5), "takes 5 channels"),
        (without(compact_state(2), "body.1.weight", "body.3.weight"), "no PReLU"),
        (compact_state(2) | convolutions({"body.4": (16, 7)}), "3 channels into 7"),
        (compact_state(2) | convolutions({"body.2": (9, 16)}), "channels"),
    ],
)
def test_other_checkpoints_are_refused(state, cause):
    torch.save(state, "m.pth")
    Image.fromarray(photo(4, 4)).save("a.png")
    assert cause in cli("upscale", "a.png", "-o", "b.png", "--model", "m.pth", status=1)
