"""The benchmark's networks: published architectures, with seeded weights in place of trained ones."""

from __future__ import annotations

import numpy as np
from layers import Layers, Maps, float_tensor, model_of
from onnx import ModelProto, helper, load


def stem_conv() -> ModelProto:
    net = Layers()
    return net.finish(net.conv(net.input, 16, bias=False), 4)


def tiny_cnn() -> ModelProto:
    net = Layers()
    x = net.input
    for channels in (8, 16, 32, 32):
        x = net.pool("MaxPool", net.relu(net.conv(x, channels)), 2)
    return net.classifier(net.features(x), 2)


def concat() -> ModelProto:
    *inputs, output = (float_tensor(name, [1, f"{name}_size"]) for name in ("a", "b", "joined"))
    node = helper.make_node("Concat", ["a", "b"], ["joined"], axis=1)
    return model_of(helper.make_graph([node], "benchmark", inputs, [output]))


def minilm() -> ModelProto:
    """The one network that is downloaded: sentence-transformers' all-MiniLM-L6-v2, exported by Xenova."""
    from huggingface_hub import hf_hub_download

    return load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def real_esrgan(blocks: int) -> ModelProto:
    net = Layers()

    def leaky_conv(x: Maps, channels: int) -> Maps:
        return net.node("LeakyRelu", net.conv(x, channels), alpha=0.2)

    def add_fifth(branch: Maps, x: Maps) -> Maps:
        return net.node("Add", net.node("Mul", branch, 0.2), x)

    def dense_block(x: Maps) -> Maps:
        grown = [x]
        while len(grown) < 5:
            grown.append(leaky_conv(net.join(grown), 32))
        return add_fifth(net.conv(net.join(grown), 64, gain=0.5), x)

    trunk = first = net.conv(net.input, 64)
    for _ in range(blocks):
        trunk = add_fifth(dense_block(dense_block(dense_block(trunk))), trunk)
    x = net.node("Add", first, net.conv(trunk, 64))
    x = leaky_conv(net.doubled(leaky_conv(net.doubled(x), 64)), 64)
    return net.finish(net.conv(leaky_conv(x, 64), 3), 4)


def resnet(depths: tuple[int, ...], *, bottleneck: bool) -> ModelProto:
    """BatchNorm is left for each runtime to fold."""
    net = Layers()

    def normed(x: Maps, channels: int, window: int, stride: int = 1, gain: float = 2.0) -> Maps:
        return net.batch_norm(net.conv(x, channels, window, stride, bias=False, gain=gain))

    def block(x: Maps, width: int, stride: int) -> Maps:
        y = net.relu(normed(net.relu(normed(x, width, 1)) if bottleneck else x, width, 3, stride))
        y = normed(y, 4 * width, 1, gain=0.2) if bottleneck else normed(y, width, 3, gain=0.2)
        skip = x if x.channels == y.channels else normed(x, y.channels, 1, stride)
        return net.relu(net.node("Add", y, skip))

    x = net.pool("MaxPool", net.relu(normed(net.input, 64, 7, 2)), 3)
    for stage, depth in enumerate(depths):
        for index in range(depth):
            x = block(x, 64 << stage, 2 if stage and not index else 1)
    return net.classifier(net.features(x))


def mobilenet_v2() -> ModelProto:
    net = Layers()

    def relu6(x: Maps) -> Maps:
        return net.node("Clip", x, 0, 6)

    def block(x: Maps, channels: int, stride: int, expansion: int) -> Maps:
        wide = x if expansion == 1 else relu6(net.conv(x, expansion * x.channels, 1))
        y = net.conv(relu6(net.depthwise(wide, 3, stride)), channels, 1, gain=1)
        return net.node("Add", y, x) if y.channels == x.channels else y

    x = block(relu6(net.conv(net.input, 32, 3, 2)), 16, 1, 1)
    for channels, depth, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for index in range(depth):
            x = block(x, channels, 1 if index else stride, 6)
    return net.classifier(net.features(relu6(net.conv(x, 1280, 1))))


def efficientnet_b0() -> ModelProto:
    net = Layers()

    def block(x: Maps, channels: int, window: int, stride: int, expansion: int) -> Maps:
        wide = x if expansion == 1 else net.silu(net.conv(x, expansion * x.channels, 1))
        wide = net.silu(net.depthwise(wide, window, stride))
        squeezed = net.silu(net.conv(net.node("GlobalAveragePool", wide), x.channels // 4, 1))
        gate = net.node("Sigmoid", net.conv(squeezed, wide.channels, 1))
        y = net.conv(net.node("Mul", wide, gate), channels, 1, gain=4)
        return net.node("Add", y, x) if y.channels == x.channels else y

    x = block(net.silu(net.conv(net.input, 32, 3, 2)), 16, 3, 1, 1)
    stages = (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2), (320, 1, 3, 1)
    for channels, depth, window, stride in stages:
        for index in range(depth):
            x = block(x, channels, window, 1 if index else stride, 6)
    return net.classifier(net.features(net.silu(net.conv(x, 1280, 1))))


def convnext_tiny() -> ModelProto:
    net = Layers()

    def channels_last(x: Maps) -> Maps:
        return net.node("Transpose", x, perm=[0, 2, 3, 1])

    def channels_first(x: Maps) -> Maps:
        return net.node("Transpose", x, perm=[0, 3, 1, 2])

    def normed(x: Maps) -> Maps:
        return channels_first(net.layer_norm(channels_last(x)))

    def block(x: Maps) -> Maps:
        y = net.layer_norm(channels_last(net.depthwise(x, 7)))
        y = channels_first(net.linear(net.gelu(net.linear(y, 4 * x.channels)), x.channels))
        layer_scale = np.linspace(0.1, 0.5, x.channels).reshape(-1, 1, 1)
        return net.node("Add", net.node("Mul", y, layer_scale), x)

    x = normed(net.conv(net.input, 96, 4, 4))
    for stage, depth in enumerate((3, 3, 9, 3)):
        if stage:
            x = net.conv(normed(x), 2 * x.channels, 2, 2)
        for _ in range(depth):
            x = block(x)
    return net.classifier(net.layer_norm(net.features(x)))


def densenet_121() -> ModelProto:
    """As an exporter leaves it: a BatchNorm after a convolution is folded, and one before it can't be."""
    net = Layers()

    def activated(x: Maps) -> Maps:
        return net.relu(net.batch_norm(x))

    x = net.pool("MaxPool", net.relu(net.conv(net.input, 64, 7, 2)), 3)
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            x = net.pool("AveragePool", net.conv(activated(x), x.channels // 2, 1, bias=False), 2)
        grown = [x]
        for _ in range(depth):
            narrow = net.relu(net.conv(activated(net.join(grown)), 128, 1))
            grown.append(net.conv(narrow, 32, bias=False))
        x = net.join(grown)
    return net.classifier(net.features(activated(x)))
