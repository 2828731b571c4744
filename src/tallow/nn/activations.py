"""Activation layers. With `inplace`, reading the input again warns that it has not changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from tallow.lazy import functions, in_place, layers
from tallow.lazy.arguments import positive
from tallow.lazy.creation import Where
from tallow.lazy.tensors import Tensor
from tallow.nn.modules import Module
from tallow.nn.weights import Weights, or_fresh

# A class's own value of an attribute serves layers that were pickled without it.


class _Plain(Module):
    _function: ClassVar[Callable[..., Tensor]]
    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        result = type(self)._function(x)
        if self.inplace:
            in_place.mark(x, type(self).__name__)
        return result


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
    beta, threshold = 1.0, 20.0

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor) -> Tensor:
        return layers.softplus(x, self.beta, self.threshold)


class LeakyReLU(Module):
    inplace = False

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, x: Tensor) -> Tensor:
        return layers.leaky_relu(x, self.negative_slope, self.inplace)


class ELU(Module):
    inplace = False

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, x: Tensor) -> Tensor:
        return layers.elu(x, self.alpha, self.inplace)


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
