"""Normalisation layers."""

from __future__ import annotations

from tallow.ir.errors import InputError
from tallow.lazy import layers
from tallow.lazy.arguments import positive, shape_of
from tallow.lazy.layers import Sizes
from tallow.lazy.tensors import Tensor
from tallow.nn.modules import Module
from tallow.nn.weights import Weights, or_fresh


class _BatchNorm(Module):
    """Always uses its running statistics."""

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True,
        *, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.num_features, self.eps, weights = positive(num_features, "num_features"), eps, or_fresh(weights)
        self.weight = weights.get("weight", [num_features], 1) if affine else None
        self.bias = weights.get("bias", [num_features], 0) if affine else None
        self.running_mean = weights.get("running_mean", [num_features], 0)
        self.running_var = weights.get("running_var", [num_features], 1)

    def forward(self, x: Tensor) -> Tensor:
        return layers.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class BatchNorm1d(_BatchNorm):
    pass


class BatchNorm2d(_BatchNorm):
    pass


class LayerNorm(Module):
    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True,
        *, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.normalized_shape, self.eps, weights = shape_of(normalized_shape), eps, or_fresh(weights)
        self.weight = weights.get("weight", self.normalized_shape, 1) if elementwise_affine else None
        self.bias = weights.get("bias", self.normalized_shape, 0) if elementwise_affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return layers.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self, normalized_shape: Sizes, eps: float | None = None, elementwise_affine: bool = True,
        *, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.normalized_shape, self.eps = shape_of(normalized_shape), eps
        self.weight = (
            or_fresh(weights).get("weight", self.normalized_shape, 1) if elementwise_affine else None
        )

    def forward(self, x: Tensor) -> Tensor:
        return layers.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True,
        *, weights: Weights | None = None,
    ) -> None:  # fmt: skip
        self.num_groups = positive(num_groups, "num_groups")
        self.num_channels, self.eps, weights = positive(num_channels, "num_channels"), eps, or_fresh(weights)
        if num_channels % num_groups:
            cause = f"{num_channels} channels don't divide into {num_groups} groups"
            raise InputError(cause, remedy="make num_channels a multiple of num_groups")
        self.weight = weights.get("weight", [num_channels], 1) if affine else None
        self.bias = weights.get("bias", [num_channels], 0) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        return layers.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
