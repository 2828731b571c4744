"""Real-ESRGAN's two networks, with their sizes read from a checkpoint's keys and shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tallow
from tallow import nn
from tallow.errors import ModelError

_SLOPE = 0.2
_RESIDUAL_SCALE = 0.2
_UNSHUFFLED = {1: 1, 3: 1, 4: 2, 12: 2, 16: 4, 48: 4}  # By the first layer's input channels.
_REMEDY = "give a Real-ESRGAN checkpoint (RRDBNet or SRVGGNetCompact), or export this network to ONNX"


def _channels(weights: nn.Weights) -> tuple[int, int]:
    """In and out."""
    shape = weights.shape("weight")
    if len(shape) != 4 or shape[2:] != (3, 3):
        raise ModelError(f"the checkpoint has {list(shape)} in place of a 3x3 convolution", remedy=_REMEDY)
    return shape[1], shape[0]


def _convolution(weights: nn.Weights) -> nn.Conv2d:
    return nn.Conv2d(*_channels(weights), 3, padding=1, weights=weights)


def _count(weights: nn.Weights, key: str) -> int:
    return next(number for number in itertools.count() if key.format(number) not in weights)


def _leaky(x: tallow.Tensor) -> tallow.Tensor:
    return nn.functional.leaky_relu(x, _SLOPE)


class DenseBlock(nn.Module):
    def __init__(self, weights: nn.Weights) -> None:
        super().__init__()
        self.growing = [_convolution(weights / f"conv{number}") for number in range(1, 5)]
        self.conv5 = _convolution(weights / "conv5")

    def forward(self, x: tallow.Tensor) -> tallow.Tensor:
        parts = [x]
        for convolution in self.growing:
            parts.append(_leaky(convolution(tallow.concat(parts, axis=1))))
        return self.conv5(tallow.concat(parts, axis=1)) * _RESIDUAL_SCALE + x


class RRDB(nn.Module):
    def __init__(self, weights: nn.Weights) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(DenseBlock(weights / f"rdb{number}") for number in (1, 2, 3)))

    def forward(self, x: tallow.Tensor) -> tallow.Tensor:
        return self.blocks(x) * _RESIDUAL_SCALE + x


class RRDBNet(nn.Module):
    """Always enlarges four times. The 2x and 1x networks first fold pixels into channels."""

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__()
        folded, _ = _channels(weights / "conv_first")
        if folded not in _UNSHUFFLED:
            raise ModelError(f"the checkpoint's network takes {folded} channels", remedy=_REMEDY)
        self.fold = _UNSHUFFLED[folded]
        self.channels = folded // self.fold**2
        blocks = _count(weights, "body.{}.rdb1.conv1.weight")
        self.conv_first = _convolution(weights / "conv_first")
        self.body = nn.Sequential(*(RRDB(weights / "body" / number) for number in range(blocks)))
        self.conv_body = _convolution(weights / "conv_body")
        self.enlarging = [_convolution(weights / name) for name in ("conv_up1", "conv_up2")]
        self.conv_hr = _convolution(weights / "conv_hr")
        self.conv_last = _convolution(weights / "conv_last")

    def forward(self, x: tallow.Tensor) -> tallow.Tensor:
        x = self.conv_first(nn.functional.pixel_unshuffle(x, self.fold) if self.fold > 1 else x)
        x = self.conv_body(self.body(x)) + x
        for convolution in self.enlarging:
            x = _leaky(convolution(tallow.interpolate(x, scale_factor=2, mode="nearest")))
        return self.conv_last(_leaky(self.conv_hr(x)))


class CompactNet(nn.Module):
    """SRVGGNetCompact: convolutions with PReLU between them add detail to the nearest-pixel enlargement."""

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__()
        body, length = weights / "body", _count(weights, "body.{}.weight")
        if length < 3 or length % 2 == 0:
            cause = "the checkpoint has no PReLU weights, and does not say which activation it uses"
            raise ModelError(cause, remedy=_REMEDY)
        layers = [
            nn.PReLU(math.prod((body / at).shape("weight")), weights=body / at)
            if at % 2
            else _convolution(body / at)
            for at in range(length)
        ]
        self.channels, subpixels = _channels(body / 0)[0], _channels(body / (length - 1))[1]
        self.scale = math.isqrt(subpixels // max(1, self.channels))
        if self.channels not in (1, 3) or self.channels * self.scale**2 != subpixels:
            raise ModelError(
                f"the checkpoint turns {self.channels} channels into {subpixels}", remedy=_REMEDY
            )
        self.body = nn.Sequential(*layers, nn.PixelShuffle(self.scale))

    def forward(self, x: tallow.Tensor) -> tallow.Tensor:
        return self.body(x) + tallow.interpolate(x, scale_factor=self.scale, mode="nearest")


def open_checkpoint(
    path: Path, device: str | None, threads: int | None
) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    """A function from batch to batch, and the channels that it takes."""
    weights = nn.Weights.open(path, device=device)
    keys = list(weights.keys())
    network: RRDBNet | CompactNet
    if "conv_first.weight" in weights and "body.0.rdb1.conv1.weight" in weights:
        network = RRDBNet(weights)
    elif "body.0.weight" in weights:
        network = CompactNet(weights)
    else:
        raise ModelError(f"{str(path)!r} holds another network, with keys like {keys[:3]}", remedy=_REMEDY)
    # A variant with more layers would load, and give a wrong picture.
    if unused := weights.unused():
        cause = f"{str(path)!r} holds tensors that {type(network).__name__} lacks, like {unused[:3]}"
        raise ModelError(cause, remedy=_REMEDY)
    compiled = tallow.compile(network, threads=threads)
    return lambda batch: compiled(tallow.tensor(batch, device=device)).numpy(), network.channels
