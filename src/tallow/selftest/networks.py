"""Networks with seeded weights, written once for tallow and PyTorch, whose functions are alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Layer = Callable[[Any], Any]


class Layers:
    """`functional` is a library's `nn.functional`, and `parameter` makes one of its tensors from an array."""

    def __init__(
        self, functional: Any, concat: Callable[..., Any], parameter: Callable[[np.ndarray], Any]
    ) -> None:
        self.functional, self.concat, self._parameter = functional, concat, parameter
        self._random = np.random.default_rng(0)

    def _weights(self, shape: tuple[int, ...], gain: float) -> tuple[Any, Any]:
        weight = self._random.standard_normal(shape, np.float32) * math.sqrt(gain / math.prod(shape[1:]))
        return self._parameter(weight), self._parameter(
            self._random.standard_normal(shape[0], np.float32) / 100
        )

    def conv(self, inputs: int, outputs: int, size: int = 3, stride: int = 1, gain: float = 2) -> Layer:
        weights = self._weights((outputs, inputs, size, size), gain)
        return lambda x: self.functional.conv2d(x, *weights, stride, size // 2)

    def linear(self, inputs: int, outputs: int) -> Layer:
        weights = self._weights((outputs, inputs), 1)
        return lambda x: self.functional.linear(x, *weights)


def _chain(*layers: Layer) -> Layer:
    def run(x: Any) -> Any:
        for layer in layers:
            x = layer(x)
        return x

    return run


def _real_esrgan(net: Layers, blocks: int) -> Layer:
    def leaky(inputs: int, outputs: int) -> Layer:
        return _chain(net.conv(inputs, outputs), lambda x: net.functional.leaky_relu(x, 0.2))

    def residual(branch: Layer, scale: float) -> Layer:
        return lambda x: branch(x) * scale + x

    def dense_block() -> Layer:
        growing, last = [leaky(64 + 32 * index, 32) for index in range(4)], net.conv(192, 64, gain=0.5)

        def run(x: Any) -> Any:
            parts = [x]
            for layer in growing:
                parts.append(layer(net.concat(parts, 1) if parts[1:] else x))
            return last(net.concat(parts, 1))

        return residual(run, 0.2)

    def doubled(x: Any) -> Any:
        return net.functional.interpolate(x, scale_factor=2)

    body = [residual(_chain(*(dense_block() for _ in range(3))), 0.2) for _ in range(blocks)]
    trunk = residual(_chain(*body, net.conv(64, 64)), 1)
    return _chain(
        net.conv(3, 64), trunk, doubled, leaky(64, 64), doubled, leaky(64, 64), leaky(64, 64), net.conv(64, 3)
    )


def _resnet(net: Layers, depths: tuple[int, ...]) -> Layer:
    """With its batch norms folded into the convolutions."""
    relu = net.functional.relu

    def block(inputs: int, width: int, stride: int) -> Layer:
        narrow = _chain(net.conv(inputs, width, 1), relu, net.conv(width, width, 3, stride), relu)
        branch = _chain(narrow, net.conv(width, 4 * width, 1, gain=0.2))
        skip = _chain() if inputs == 4 * width else net.conv(inputs, 4 * width, 1, stride)
        return lambda x: relu(branch(x) + skip(x))

    layers, channels = [net.conv(3, 64, 7, 2), relu, lambda x: net.functional.max_pool2d(x, 3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            layers.append(block(channels, 64 << stage, 2 if stage and not index else 1))
            channels = 256 << stage
    return _chain(*layers, lambda x: x.mean((2, 3)), net.linear(channels, 1000))


def _transformer(net: Layers, layers: int, width: int) -> Layer:
    functional = net.functional

    def block() -> Layer:
        projections, joined = [net.linear(width, width) for _ in range(3)], net.linear(width, width)
        feed_forward = _chain(net.linear(width, 4 * width), functional.gelu, net.linear(4 * width, width))

        def run(x: Any) -> Any:
            heads = [layer(x).unflatten(-1, (width // 64, 64)).transpose(1, 2) for layer in projections]
            attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = functional.layer_norm(x + joined(attended), (width,))
            return functional.layer_norm(x + feed_forward(x), (width,))

        return run

    return _chain(*(block() for _ in range(layers)))


class SeededNetwork(NamedTuple):
    name: str
    build: Callable[[Layers], Layer]
    shape: tuple[int, ...]


FULL_SIZE = [
    SeededNetwork("Real-ESRGAN x4, 64x64", lambda net: _real_esrgan(net, 23), (1, 3, 64, 64)),
    SeededNetwork("ResNet-50, 224x224", lambda net: _resnet(net, (3, 4, 6, 3)), (1, 3, 224, 224)),
    SeededNetwork("BERT-base's layers, 128 tokens", lambda net: _transformer(net, 12, 768), (1, 128, 768)),
]
# For a GPU on which the others would take minutes.
REDUCED = [
    SeededNetwork("Real-ESRGAN x4, 1 block, 8x8", lambda net: _real_esrgan(net, 1), (1, 3, 8, 8)),
    SeededNetwork("ResNet, 2 blocks, 32x32", lambda net: _resnet(net, (1, 1)), (1, 3, 32, 32)),
    SeededNetwork("transformer, 1 layer, 16 tokens", lambda net: _transformer(net, 1, 128), (1, 16, 128)),
]
