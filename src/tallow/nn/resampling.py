"""Layers that pool, resize or rearrange."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tallow.lazy import layers
from tallow.lazy.creation import as_tensor
from tallow.lazy.layers import Sizes
from tallow.lazy.tensors import Tensor
from tallow.nn.modules import Module


@dataclass(eq=False)
class MaxPool2d(Module):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    ceil_mode: bool = field(default=False, kw_only=True)

    def forward(self, x: Tensor) -> Tensor:
        return layers.max_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


@dataclass(eq=False)
class AvgPool2d(Module):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return layers.avg_pool2d(x, *window, self.ceil_mode, self.count_include_pad)


@dataclass(eq=False)
class AdaptiveAvgPool2d(Module):
    output_size: int | Sequence[int | None]

    def forward(self, x: Tensor) -> Tensor:
        return layers.adaptive_avg_pool2d(x, self.output_size)


@dataclass(eq=False)
class Upsample(Module):
    size: Sizes | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None

    def forward(self, x: Tensor) -> Tensor:
        return layers.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


@dataclass(eq=False)
class PixelShuffle(Module):
    upscale_factor: int

    def forward(self, x: Tensor) -> Tensor:
        return layers.pixel_shuffle(x, self.upscale_factor)


@dataclass(eq=False)
class PixelUnshuffle(Module):
    downscale_factor: int

    def forward(self, x: Tensor) -> Tensor:
        return layers.pixel_unshuffle(x, self.downscale_factor)


@dataclass(eq=False)
class Flatten(Module):
    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return as_tensor(x).flatten(self.start_dim, self.end_dim)
