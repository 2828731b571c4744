"""Normalisation layers."""

from __future__ import annotations

from typing import ClassVar

from tallow.errors import InputError, ShapeError
from tallow.lazy import layers
from tallow.lazy.arguments import positive, shape_of
from tallow.lazy.creation import Where, as_tensor
from tallow.lazy.layers import Sizes
from tallow.lazy.tensors import Tensor
from tallow.nn.modules import Module
from tallow.nn.weights import Weights, or_fresh


class _BatchNorm(Module):
    """Always uses its running statistics."""

    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True,
        track_running_stats: bool = True, *, device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        layers.refuse_training(not track_running_stats, "track_running_stats=False")
        self.num_features, self.eps = positive(num_features, "num_features"), eps
        weights = or_fresh(weights, device)
        self.weight = weights.get("weight", [num_features], 1) if affine else None
        self.bias = weights.get("bias", [num_features], 0) if affine else None
        self.running_mean = weights.get("running_mean", [num_features], 0)
        self.running_var = weights.get("running_var", [num_features], 1)

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x)
        if x.ndim not in self._ranks:  # Convolutions take a sample without a batch axis, and pass it on.
            remedy = f"give it {' or '.join(map(str, self._ranks))}, with the batch first"
            raise ShapeError(f"the input of {type(self).__name__} has {x.ndim} axes", remedy=remedy)
        return layers.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class LayerNorm(Module):
    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True,
        *, device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.normalized_shape, self.eps = shape_of(normalized_shape), eps
        weights = or_fresh(weights, device)
        self.weight = weights.get("weight", self.normalized_shape, 1) if elementwise_affine else None
        self.bias = weights.get("bias", self.normalized_shape, 0) if elementwise_affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return layers.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self, normalized_shape: Sizes, eps: float | None = None, elementwise_affine: bool = True,
        *, device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.normalized_shape, self.eps = shape_of(normalized_shape), eps
        self.weight = (
            or_fresh(weights, device).get("weight", self.normalized_shape, 1) if elementwise_affine else None
        )

    def forward(self, x: Tensor) -> Tensor:
        return layers.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True,
        *, device: Where = None, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.num_groups = positive(num_groups, "num_groups")
        self.num_channels, self.eps = positive(num_channels, "num_channels"), eps
        weights = or_fresh(weights, device)
        if num_channels % num_groups:
            cause = f"{num_channels} channels don't divide into {num_groups} groups"
            raise InputError(cause, remedy="make num_channels a multiple of num_groups")
        self.weight = weights.get("weight", [num_channels], 1) if affine else None
        self.bias = weights.get("bias", [num_channels], 0) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        return layers.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
