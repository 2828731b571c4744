"""Convolution layers."""

from __future__ import annotations

import math
from typing import ClassVar

from tallow.errors import InputError
from tallow.lazy import layers
from tallow.lazy.arguments import one_of, per_axis, positive
from tallow.lazy.creation import Where
from tallow.lazy.layers import Sizes
from tallow.lazy.recipes import layers as recipes
from tallow.lazy.tensors import Tensor
from tallow.nn.modules import Module
from tallow.nn.weights import Weights, or_fresh, uniform


class _Convolution(Module):
    _space: ClassVar[int]

    def _set_up(self, inputs: int, outputs: int, kernel_size: Sizes, groups: int) -> None:
        self.in_channels, self.out_channels = (
            positive(inputs, "in_channels"),
            positive(outputs, "out_channels"),
        )
        self.kernel_size = tuple(
            positive(size, "kernel_size") for size in per_axis(kernel_size, self._space, "kernel_size")
        )
        self.groups = positive(groups, "groups")
        if inputs % groups or outputs % groups:
            cause = f"{inputs} and {outputs} channels don't both divide into {groups} groups"
            raise InputError(cause, remedy="make both multiples of groups")

    def _take(self, weights: Weights, first: int, second: int, bias: bool) -> None:
        shape = first, second // self.groups, *self.kernel_size
        initial = uniform(math.prod(shape[1:]))
        self.weight = weights.get("weight", shape, initial)
        self.bias = weights.get("bias", [self.out_channels], initial) if bias else None


class _Forward(_Convolution):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, bias: bool = True,
        padding_mode: str = "zeros", *, device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self._set_up(in_channels, out_channels, kernel_size, groups)
        self.stride, self.padding, self.dilation, _ = layers.conv_geometry(
            self._space, stride, padding, dilation, groups
        )
        self.padding_mode = one_of(
            padding_mode, ("zeros", "reflect", "replicate", "circular"), "padding_mode"
        )
        self._take(or_fresh(weights, device), out_channels, in_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = layers.pad(x, self._widths(), self.padding_mode), 0
        geometry = layers.conv_geometry(self._space, self.stride, padding, self.dilation, self.groups)
        return layers.convolve((recipes.conv, f"conv{self._space}d", geometry), x, self.weight, self.bias)

    def _widths(self) -> list[int]:
        if self.padding == "same":
            totals = [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation, strict=True)]
        else:
            totals = [2 * amount for amount in self.padding]
        return [width for total in reversed(totals) for width in (total // 2, total - total // 2)]


class Conv1d(_Forward):
    _space = 1


class Conv2d(_Forward):
    _space = 2


class ConvTranspose2d(_Convolution):
    _space = 2

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0,
        output_padding: Sizes = 0, groups: int = 1, bias: bool = True, dilation: Sizes = 1,
        padding_mode: str = "zeros", *, device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        one_of(padding_mode, ("zeros",), "padding_mode")
        self._set_up(in_channels, out_channels, kernel_size, groups)
        self.stride, self.padding, self.output_padding, self.dilation = (
            stride,
            padding,
            output_padding,
            dilation,
        )
        self._take(or_fresh(weights, device), in_channels, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return layers.conv_transpose2d(x, self.weight, self.bias, *geometry)
