"""Activation layers. `inplace` is taken so that PyTorch code runs unchanged; it means nothing here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from tallow.lazy import functions, layers
from tallow.lazy.arguments import positive
from tallow.lazy.creation import Where
from tallow.lazy.tensors import Tensor
from tallow.nn.modules import Module
from tallow.nn.weights import Weights, or_fresh


class _Plain(Module):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        return type(self)._function(x)


class ReLU(_Plain):
    _function = functions.relu


class ReLU6(_Plain):
    _function = layers.relu6


class SiLU(_Plain):
    _function = layers.silu


class Mish(_Plain):
    _function = layers.mish


class Sigmoid(_Plain):
    _function = functions.sigmoid


class Tanh(_Plain):
    _function = functions.tanh


class Hardswish(_Plain):
    _function = layers.hardswish


class Hardsigmoid(_Plain):
    _function = layers.hardsigmoid


class Softplus(Module):
    def forward(self, x: Tensor) -> Tensor:
        return layers.softplus(x)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return layers.leaky_relu(x, self.negative_slope)


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return layers.elu(x, self.alpha)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return layers.gelu(x, self.approximate)


class PReLU(Module):
    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        *,
        device: Where = None,
        weights: Weights | None = None,
    ) -> None:
        self.num_parameters = positive(num_parameters, "num_parameters")
        self.weight = or_fresh(weights, device).get("weight", [num_parameters], init)

    def forward(self, x: Tensor) -> Tensor:
        return layers.prelu(x, self.weight)


class Softmax(Module):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return layers.softmax(x, self.dim)


class LogSoftmax(Softmax):
    def forward(self, x: Tensor) -> Tensor:
        return layers.log_softmax(x, self.dim)


class Identity(Module):
    def __init__(self, *ignored: Any, **also_ignored: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Dropout(Identity):
    """Passes its input on, as dropout does outside training."""
