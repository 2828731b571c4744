"""An option that can have no effect gets a warning, and one that has an effect gets none."""

import re

import numpy as np
import onnx
import pytest
from PIL import Image
from user_files import cli, photo, text_model

from tallow.targets.cpu.kernels import bfloat


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shape in {"open": "n, 3, h, w", "fixed": "1, 3, 16, 16", "grey": "n, 1, h, w"}.items():
        onnx.save(
            text_model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}"), f"{name}.onnx"
        )
    onnx.save(
        text_model("(float[n, 3, h, w] x, float[1] k) => (float[n, 3, h, w] y) { y = Mul(x, k) }"), "two.onnx"
    )
    onnx.save(text_model("(float[n, 3, h, w] x) => (int64[a, b] y) { y = NonZero(x) }"), "data.onnx")
    for suffix in ("png", "jpg"):
        Image.fromarray(photo(6, 6)).save(f"a.{suffix}")
    Image.fromarray(photo(6, 6)).save("lossless.webp", lossless=True)
    np.save("x.npy", np.ones((1, 3, 6, 6), np.float32))
    np.savez("x.npz", x=np.ones((1, 3, 6, 6), np.float32))
    np.save("k.npy", np.float32([2]))


EVERY = "--resize 4 --crop 2 --mean .5 --std .2,.2,.1 --layout nchw --filter bicubic --bgr"
NAMES = "resize crop mean std layout filter bgr"
CASES = {
    f"run open.onnx x.npy {EVERY}": NAMES,
    f"run open.onnx x.npz {EVERY}": NAMES,
    f"run open.onnx a.png {EVERY}": "",
    f"run two.onnx x=a.png k=k.npy {EVERY}": "",
    "run two.onnx x=x.npz k=k.npy --mean 1": "mean",
    "run open.onnx a.png --filter nearest": "filter",
    "run fixed.onnx a.png --filter nearest": "",
    "run open.onnx a.png --crop 4 --filter nearest": "filter",
    "run grey.onnx a.png --bgr": "bgr",
    "run open.onnx x.npy --outputs z --outputs y": "outputs",
    f"map open.onnx x.npy -o out {EVERY}": NAMES,
    f"map open.onnx a.png -o out {EVERY} --batch-size 2": "",
    "map open.onnx a.png x.npy -o out --std 2": "std",
    "map fixed.onnx a.png -o out": "",
    "map fixed.onnx a.png -o out --batch-size 8": "batch-size",
    "map data.onnx a.png -o out --batch-size 2": "batch-size",
    "upscale a.jpg -o b.png --quality 95": "quality",
    "upscale a.png -o b.webp --quality 50": "quality",
    "upscale a.jpg -o b.webp --quality 50 --tile 32 --overlap 2": "",
    "upscale a.png lossless.webp -o out --quality 50": "quality",
    "upscale a.png a.jpg -o out --quality 50": "",
    "upscale a.png -o b.png --tile 0 --overlap 2": "overlap",
    "upscale a.png -o b.png --model fixed.onnx --tile 32": "tile",
    "upscale a.png -o out --model fixed.onnx --tile 0": "tile",
    "upscale a.png -o b.png --ray": "ray",
    "explain open.onnx --first --inputs x.npz --shape 1,3,8,8": "shape",
    "explain open.onnx --first --inputs x.npz --shape 1,3,6,6": "",
    "explain open.onnx --first --shape x=1,3,8,8 --shape x=1,3,4,4": "shape",
    "explain open.onnx --first --shape x=1,3,8,8 --shape 1,3,4,4": "shape",
    "explain fixed.onnx --first --precision bf16": "precision",
    "warm fixed.onnx --precision bf16 --tune": "precision tune",
}


@pytest.mark.parametrize("command", CASES)
def test_warnings(command, monkeypatch):
    monkeypatch.setattr(bfloat, "is_available", lambda isa: False)
    assert re.findall(r"^warning: --(\S+)", cli(*command.split()), re.M) == CASES[command].split()
