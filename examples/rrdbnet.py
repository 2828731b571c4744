"""Real-ESRGAN's RRDBNet in tallow.nn, under the key names of the published checkpoint.

python examples/rrdbnet.py RealESRGAN_x4plus.pth photo.png larger.png
"""

import argparse

import numpy as np

import tallow
from tallow import Tensor, nn
from tallow.nn import functional as F


def conv(inputs: int, outputs: int, weights: nn.Weights) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, weights=weights)


class ResidualDenseBlock(nn.Module):
    def __init__(self, weights: nn.Weights, features: int, growth: int) -> None:
        self.conv1 = conv(features, growth, weights / "conv1")
        self.conv2 = conv(features + growth, growth, weights / "conv2")
        self.conv3 = conv(features + 2 * growth, growth, weights / "conv3")
        self.conv4 = conv(features + 3 * growth, growth, weights / "conv4")
        self.conv5 = conv(features + 4 * growth, features, weights / "conv5")

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
            # Joining costs nothing: each layer writes straight into its channels of one buffer.
            parts.append(F.leaky_relu(layer(tallow.concat(parts, axis=1)), 0.2))
        return self.conv5(tallow.concat(parts, axis=1)) * 0.2 + x


class RRDB(nn.Module):
    def __init__(self, weights: nn.Weights, features: int = 64, growth: int = 32) -> None:
        self.rdb1 = ResidualDenseBlock(weights / "rdb1", features, growth)
        self.rdb2 = ResidualDenseBlock(weights / "rdb2", features, growth)
        self.rdb3 = ResidualDenseBlock(weights / "rdb3", features, growth)

    def forward(self, x: Tensor) -> Tensor:
        return self.rdb3(self.rdb2(self.rdb1(x))) * 0.2 + x


class RRDBNet(nn.Module):
    """Enlarges RGB pictures, with values from 0 to 1, four times."""

    def __init__(self, weights: nn.Weights, blocks: int = 23, features: int = 64, growth: int = 32) -> None:
        self.conv_first = conv(3, features, weights / "conv_first")
        self.body = nn.Sequential(*(RRDB(weights / "body" / i, features, growth) for i in range(blocks)))
        self.conv_body = conv(features, features, weights / "conv_body")
        self.conv_up1 = conv(features, features, weights / "conv_up1")
        self.conv_up2 = conv(features, features, weights / "conv_up2")
        self.conv_hr = conv(features, features, weights / "conv_hr")
        self.conv_last = conv(features, 3, weights / "conv_last")

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_first(x)
        x = x + self.conv_body(self.body(x))
        for layer in (self.conv_up1, self.conv_up2):
            x = F.leaky_relu(layer(F.interpolate(x, scale_factor=2, mode="nearest")), 0.2)
        return self.conv_last(F.leaky_relu(self.conv_hr(x), 0.2))


def main() -> None:
    from PIL import Image

    parser = argparse.ArgumentParser(description="Enlarges a picture four times.")
    parser.add_argument("checkpoint", help="a .pth or .safetensors file")
    parser.add_argument("picture")
    parser.add_argument("output")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    weights = nn.Weights.open(arguments.checkpoint, device=arguments.device)
    blocks = len({key.split(".")[0] for key in weights / "body"})
    growth, features = weights.shape("body.0.rdb1.conv1.weight")[:2]
    network = RRDBNet(weights, blocks, features, growth)

    @tallow.compile
    def enlarge(pixels: Tensor) -> Tensor:
        larger = network(pixels.permute(2, 0, 1)[None].astype("float32") / 255)
        return (larger.clip(0, 1) * 255).round().astype("uint8")[0].permute(1, 2, 0)

    pixels = np.asarray(Image.open(arguments.picture).convert("RGB"))
    Image.fromarray(enlarge(tallow.tensor(pixels, device=arguments.device)).numpy()).save(arguments.output)


if __name__ == "__main__":
    main()
