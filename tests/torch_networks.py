"""The examples' networks in eager PyTorch, straight from their state dicts."""

import torch
from torch.nn import functional as F


def rrdbnet(state, x):
    def conv(name, x):
        return F.conv2d(x, state[f"{name}.weight"], state[f"{name}.bias"], padding=1)

    def dense(name, x):
        parts = [x]
        for i in range(1, 5):
            parts.append(
                F.leaky_relu(conv(f"{name}.conv{i}", torch.cat(parts, 1) if i > 1 else x), 0.2, True)
            )
        return conv(f"{name}.conv5", torch.cat(parts, 1)) * 0.2 + x

    x = head = conv("conv_first", x)
    for block in range(sum(key.endswith("rdb1.conv1.bias") for key in state)):
        x = dense(f"body.{block}.rdb3", dense(f"body.{block}.rdb2", dense(f"body.{block}.rdb1", x))) * 0.2 + x
    x = head + conv("conv_body", x)
    for name in ("conv_up1", "conv_up2"):
        x = F.leaky_relu(conv(name, F.interpolate(x, scale_factor=2)), 0.2, True)
    return conv("conv_last", F.leaky_relu(conv("conv_hr", x), 0.2, True))


def resnet(state, x):
    def layer(conv, norm, x, stride=1):
        weight = state[f"{conv}.weight"]
        statistics = (state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics)

    x = F.max_pool2d(F.relu(layer("conv1", "bn1", x, 2)), 3, 2, 1)
    for block in sorted(key.removesuffix(".conv2.weight") for key in state if key.endswith(".conv2.weight")):
        stride, y = 2 if block.endswith(".0") and block != "layer1.0" else 1, x
        count = 3 if f"{block}.conv3.weight" in state else 2
        for i in range(1, count + 1):
            y = layer(
                f"{block}.conv{i}",
                f"{block}.bn{i}",
                F.relu(y) if i > 1 else y,
                stride if i == count - 1 else 1,
            )
        if f"{block}.downsample.0.weight" in state:
            x = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = F.relu(x + y)
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])
