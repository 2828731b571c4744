"""The benchmark's workloads. As a script, it writes each as NAME.onnx with its inputs in NAME.npz."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import exported
import networks
import numpy as np
import onnx

Shapes = dict[str, tuple[int, ...]]


class Workload(NamedTuple):
    build: Callable[[], onnx.ModelProto]
    shapes: Shapes
    ten_times: Shapes  # About ten times the pixels, images or tokens.

    def feeds(self, *, ten_times: bool = False) -> dict[str, np.ndarray]:
        random = np.random.default_rng(2)
        makers = {
            "input_ids": lambda shape: random.integers(1000, 30000, shape),
            "attention_mask": partial(np.ones, dtype=np.int64),
            "padding_mask": _padding_mask,
            "token_type_ids": partial(np.zeros, dtype=np.int64),
        }
        pixels = partial(random.random, dtype=np.float32)
        shapes = self.ten_times if ten_times else self.shapes
        return {name: makers.get(name, pixels)(shape) for name, shape in shapes.items()}


def _batches(build: Callable[[], onnx.ModelProto], batch: int = 1, side: int = 224) -> Workload:
    return Workload(build, {"x": (batch, 3, side, side)}, {"x": (10 * batch, 3, side, side)})


def _upscaler(blocks: int) -> Workload:
    return Workload(partial(networks.real_esrgan, blocks), {"x": (1, 3, 64, 64)}, {"x": (1, 3, 208, 208)})


def _exported(name: str, **shapes: tuple[int, ...]) -> dict[str, Workload]:
    def build() -> onnx.ModelProto:
        return exported.export(name, WORKLOADS[name].feeds())

    return {name: Workload(build, shapes, {key: (10 * n, *rest) for key, (n, *rest) in shapes.items()})}


def _padding_mask(shape: tuple[int, ...]) -> np.ndarray:
    """The first text fills its row, and the last half of it."""
    texts, tokens = shape
    return (np.arange(tokens) < np.linspace(tokens, tokens // 2, texts)[:, None]).astype(np.int64)


_TOKENS = ("input_ids", "attention_mask", "token_type_ids")

WORKLOADS = {
    "stem-conv": _batches(networks.stem_conv, 2, 320),
    "rrdb": _upscaler(2),
    "esrgan": _upscaler(23),
    "resnet18": _batches(partial(networks.resnet, (2, 2, 2, 2), bottleneck=False)),
    "resnet50": _batches(partial(networks.resnet, (3, 4, 6, 3), bottleneck=True)),
    "mobilenet": _batches(networks.mobilenet_v2),
    "tiny-cnn": _batches(networks.tiny_cnn, 1, 64),
    "concat": Workload(networks.concat, {"a": (1, 6240), "b": (1, 6)}, {"a": (1, 62400), "b": (1, 60)}),
    "minilm": Workload(networks.minilm, dict.fromkeys(_TOKENS, (1, 128)), dict.fromkeys(_TOKENS, (10, 128))),
    "efficientnet": _batches(networks.efficientnet_b0),
    "convnext": _batches(networks.convnext_tiny),
    "densenet": _batches(networks.densenet_121),
    **_exported("vit", x=(1, 3, 224, 224)),
    **_exported("bert", input_ids=(4, 128), padding_mask=(4, 128)),
    **_exported("bert-query", input_ids=(1, 11), padding_mask=(1, 11)),
    **_exported("swin", x=(1, 3, 224, 224)),
    **_exported("segformer", x=(1, 3, 384, 384)),
    **_exported("whisper-encoder", x=(1, 80, 3000)),
    **_exported("diffusion-unet", x=(2, 4, 32, 32), time=(2,), text=(2, 77, 384)),
    **_exported("lstm", x=(1, 200, 256)),
}


def write(name: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{name}.npz", **WORKLOADS[name].feeds())
    onnx.save(WORKLOADS[name].build(), unfinished := folder / f"{name}.part", "protobuf")
    return unfinished.replace(folder / f"{name}.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no workload is called {unknown.pop()!r}; choose among {', '.join(WORKLOADS)}")
    for name in arguments.names or WORKLOADS:
        print(write(name, arguments.folder))


if __name__ == "__main__":
    main()
