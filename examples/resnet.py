"""ResNet in tallow.nn, from one of timm's safetensors files. The depth is read from the keys.

python examples/resnet.py photo.png                      # downloads timm/resnet18.a1_in1k
python examples/resnet.py photo.png --weights model.safetensors
"""

import argparse

import numpy as np

import tallow
from tallow import Tensor, nn
from tallow.nn import functional as F

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def conv_and_norm(conv: nn.Weights, norm: nn.Weights, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    outputs, inputs, size, _ = conv.shape("weight")
    return (
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False, weights=conv),
        nn.BatchNorm2d(outputs, weights=norm),
    )


class Block(nn.Module):
    """Two convolutions, or a bottleneck of three."""

    def __init__(self, weights: nn.Weights, stride: int) -> None:
        self.is_bottleneck = "conv3.weight" in weights
        first, second = (1, stride) if self.is_bottleneck else (stride, 1)
        self.conv1, self.bn1 = conv_and_norm(weights / "conv1", weights / "bn1", first)
        self.conv2, self.bn2 = conv_and_norm(weights / "conv2", weights / "bn2", second)
        if self.is_bottleneck:
            self.conv3, self.bn3 = conv_and_norm(weights / "conv3", weights / "bn3")
        shortcut = weights / "downsample"
        layers = conv_and_norm(shortcut / 0, shortcut / 1, stride) if len(shortcut) else ()
        self.downsample = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.is_bottleneck:
            y = self.bn3(self.conv3(F.relu(y)))
        return F.relu(y + self.downsample(x))


def stage(weights: nn.Weights, stride: int) -> nn.Sequential:
    count = len({key.split(".")[0] for key in weights})
    return nn.Sequential(*(Block(weights / i, stride if i == 0 else 1) for i in range(count)))


class ResNet(nn.Module):
    def __init__(self, weights: nn.Weights) -> None:
        self.conv1, self.bn1 = conv_and_norm(weights / "conv1", weights / "bn1", stride=2)
        self.layer1 = stage(weights / "layer1", 1)
        self.layer2 = stage(weights / "layer2", 2)
        self.layer3 = stage(weights / "layer3", 2)
        self.layer4 = stage(weights / "layer4", 2)
        classes, features = weights.shape("fc.weight")
        self.fc = nn.Linear(features, classes, weights=weights / "fc")

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def main() -> None:
    from PIL import Image, ImageOps

    parser = argparse.ArgumentParser(description="Prints a picture's five likeliest ImageNet classes.")
    parser.add_argument("picture")
    parser.add_argument("--weights", help="a safetensors file; timm/resnet18.a1_in1k if it is left out")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    path = arguments.weights
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")

    network = tallow.compile(ResNet(nn.Weights.open(path, device=arguments.device)))
    picture = ImageOps.fit(Image.open(arguments.picture).convert("RGB"), (224, 224))
    pixels = tallow.tensor(np.asarray(picture), "float32", arguments.device)
    x = ((pixels / 255 - MEAN) / STD).permute(2, 0, 1)[None]
    chances = network(x)[0].softmax().numpy()
    for index in np.argsort(-chances)[:5]:
        print(f"class {index}: {chances[index]:.1%}")


if __name__ == "__main__":
    main()
