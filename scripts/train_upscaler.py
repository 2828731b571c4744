"""Train the 2x network that `tallow upscale` uses by default, and write it as ONNX.

    python scripts/train_upscaler.py              # train, write the model, print the held-out table
    python scripts/train_upscaler.py --evaluate   # only print the table

Training needs torch. The table needs onnxruntime. The photos come from the scikit-image wheel.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skimage.data
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageDraw, ImageFilter, ImageOps

Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]

MODEL = Path(__file__).resolve().parent.parent / "src/tallow/batch/upscaler_2x.onnx"
SEED = 0
STEPS = 16_000
BATCH = 16
PATCH = 32  # side of a low-resolution training patch
TILE = 192  # side of the full-resolution tiles that patches are cut from
TILES = 4000
WIDTH = 32
HIDDEN = 7  # WIDTH -> WIDTH convolutions
SLOPE = 0.1
GAIN = 8.0  # brings pixel differences to about unit size in training; folded into the saved weights

# Keys are functions of skimage.data, whose docstrings give these sources and licences.
CREDITS = {
    "coffee": "Rachel Michetti, courtesy of Pikolo Espresso Bar, CC0",
    "rocket": "SpaceX, public domain",
    "hubble_deep_field": "NASA, public domain",
    "retina": "Mikael Häggström, CC0",
    "brick": "CC0Textures (Bricks25), CC0",
    "grass": "linolafett on DeviantArt, CC0",
    "gravel": "CC0Textures (Gravel04), CC0",
    "text": "Wikipedia (Corner.png), public domain",
}
SHARES = {
    "coffee": 0.36,
    "rocket": 0.2,
    "hubble_deep_field": 0.05,
    "retina": 0.04,
    "brick": 0.09,
    "grass": 0.11,
    "gravel": 0.1,
    "text": 0.05,
}
# These are shrunk before use, so that the network does not learn to draw JPEG artefacts.
JPEGS = {"rocket", "hubble_deep_field", "retina"}
COLLAGE_SHARE = 0.3
HELD_OUT = ("astronaut", "chelsea", "camera")
FILTERS = {
    "bicubic": Image.Resampling.BICUBIC,
    "box": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}
FILTER_SHARES = (0.76, 0.12, 0.12)


def photo(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def colour(rng: np.random.Generator) -> tuple[int, ...]:
    """A random colour, usually muted and sometimes fully saturated."""
    spread = rng.choice([8, 30, 200], p=[0.45, 0.45, 0.1])
    return tuple(int(v) for v in np.clip(rng.uniform(-20, 275) + rng.normal(0, spread, 3), 0, 255))


def photo_tile(rng: np.random.Generator, photos: dict[str, Image.Image]) -> Image.Image:
    """A random crop of a training photo, perhaps shrunk, turned and tinted."""
    name = str(rng.choice(list(SHARES), p=list(SHARES.values())))
    source = photos[name]
    if name in JPEGS:
        shrink = rng.uniform(1.2, 4 if name == "retina" else 2.2)
    else:
        shrink = 1 if rng.random() < 0.45 else rng.uniform(1, 2)
    side = min(round(TILE * shrink), *source.size)
    x, y = (int(rng.integers(extent - side + 1)) for extent in source.size)
    tile = source.crop((x, y, x + side, y + side))
    if side > TILE and rng.random() < 0.5:
        turned = source.rotate(
            rng.uniform(0, 90), Image.Resampling.BICUBIC, center=(x + side / 2, y + side / 2)
        )
        tile = turned.crop((x, y, x + side, y + side))
    tile = tile.resize((TILE, TILE), Image.Resampling.LANCZOS)
    style = rng.random()
    if style < 0.15:
        return tile.convert("L").convert("RGB")
    if style < 0.35:
        dark, light = tuple(v // 3 for v in colour(rng)), tuple(128 + v // 2 for v in colour(rng))
        return ImageOps.colorize(tile.convert("L"), dark, light)
    return tile


def collage(rng: np.random.Generator, textures: list[Image.Image]) -> Image.Image:
    """Overlapping flat and textured shapes, which supply the clean edges that so few photos lack."""
    side = 3 * TILE
    canvas = Image.new("RGB", (side, side), colour(rng))
    for radius in sorted(np.exp(rng.uniform(np.log(5), np.log(220), rng.integers(30, 130))), reverse=True):
        size = int(2 * radius)
        mask = Image.new("L", (size, size))
        draw = ImageDraw.Draw(mask)
        shape, stroke = rng.random(), int(rng.integers(1, 10))
        if shape < 0.25:
            draw.ellipse((0, 0, size - 1, size * rng.uniform(0.3, 0.99)), fill=255)
        elif shape < 0.55:
            draw.polygon(rng.uniform(0, size, 2 * rng.integers(3, 6)).tolist(), fill=255)
        elif shape < 0.65:
            draw.rectangle((0, 0, size * rng.random(), size * rng.random()), fill=255)
        elif shape < 0.8:
            draw.arc((0, 0, size - 1, size - 1), *rng.uniform(0, 360, 2), fill=255, width=stroke)
        else:
            draw.line(rng.uniform(0, size, 4).tolist(), fill=255, width=stroke)
        fill = Image.new("RGB", mask.size, colour(rng))
        if rng.random() < 0.6:
            x, y = (int(v) for v in rng.integers(side - size, size=2))
            texture = textures[rng.integers(len(textures))].crop((x, y, x + size, y + size))
            fill = Image.blend(fill, texture, rng.uniform(0.1, 0.9))
        x, y = (int(v - radius) for v in rng.integers(side, size=2))
        canvas.paste(fill, (x, y), mask)
    canvas = canvas.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.8)))
    tile = canvas.resize((TILE, TILE), Image.Resampling.LANCZOS)
    return tile.convert("L").convert("RGB") if rng.random() < 0.15 else tile


def batches(rng: np.random.Generator) -> Iterator[tuple[Pixels, Pixels]]:
    """Endless (small, large) batches, channels last."""
    photos = {name: photo(name) for name in CREDITS}
    textures = [photo_tile(rng, photos).resize((3 * TILE, 3 * TILE)) for _ in range(100)]
    pairs = []
    for _ in range(TILES):
        tile = collage(rng, textures) if rng.random() < COLLAGE_SHARE else photo_tile(rng, photos)
        halves = [np.asarray(tile.resize((TILE // 2, TILE // 2), how)) for how in FILTERS.values()]
        pairs.append((halves, np.asarray(tile)))
    while True:
        small = np.empty((BATCH, PATCH, PATCH, 3), np.uint8)
        large = np.empty((BATCH, 2 * PATCH, 2 * PATCH, 3), np.uint8)
        for i, how in enumerate(rng.choice(len(FILTERS), BATCH, p=FILTER_SHARES)):
            halves, whole = pairs[rng.integers(TILES)]
            y, x = rng.integers(TILE // 2 - PATCH + 1, size=2)
            turns, order = int(rng.integers(4)), rng.permutation(3)
            flip, invert, shuffle = rng.random(3) < (0.5, 0.25, 0.5)
            for out, source, k in ((small, halves[how], 1), (large, whole, 2)):
                patch = np.rot90(source[k * y : k * (y + PATCH), k * x : k * (x + PATCH)], turns)
                patch = patch[::-1] if flip else patch
                patch = patch[..., order] if shuffle else patch
                out[i] = 255 - patch if invert else patch
        yield small, large


def interpolation() -> Floats:
    """A 3x3 convolution that makes the four quadratically interpolated subpixels of each channel."""
    taps = np.array([[5, 30, -3], [-3, 30, 5]]) / 32
    return np.einsum("oc,iy,jx->oijcyx", np.eye(3), taps, taps).reshape(12, 3, 3, 3).astype(np.float32)


def train(steps: int) -> list[Floats]:
    """The weights of the convolutions that correct the interpolation, first to last.

    There are no biases and each 3x3 filter of the first layer sums to zero, so the correction of a
    flat colour is zero whatever is learnt.
    """
    import torch
    from torch.nn import functional

    torch.manual_seed(SEED)
    first = (torch.randn(WIDTH, 3, 3, 3) * 0.2).requires_grad_()
    # Muon takes matrices. This layout is also that of a channels-last kernel.
    hidden = [(torch.randn(WIDTH, 9 * WIDTH) * 0.02).requires_grad_() for _ in range(HIDDEN)]
    last = torch.zeros(12, WIDTH, 3, 3, requires_grad=True)
    base = torch.from_numpy(interpolation())
    identity = torch.zeros(WIDTH, WIDTH, 3, 3).contiguous(memory_format=torch.channels_last)
    identity[:, :, 1, 1] = torch.eye(WIDTH)

    def kernels() -> list[torch.Tensor]:
        # Adding the identity trains like a skip connection and costs nothing at inference.
        middle = [w.view(WIDTH, 3, 3, WIDTH).permute(0, 3, 1, 2) + identity for w in hidden]
        return [(first - first.mean((2, 3), keepdim=True)) * GAIN, *middle, last / GAIN]

    def forward(image: torch.Tensor) -> torch.Tensor:
        head, *middle, tail = kernels()
        padded = functional.pad(image, (1, 1, 1, 1), mode="replicate")
        x = functional.leaky_relu(functional.conv2d(padded, head).bfloat16(), SLOPE)
        for kernel in middle:
            x = functional.leaky_relu_(functional.conv2d(x, kernel.bfloat16(), padding=1), SLOPE)
        correction = functional.conv2d(x, tail.bfloat16(), padding=1)
        return functional.conv2d(padded, base) + correction

    def tensor(pixels: Pixels) -> torch.Tensor:
        return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255

    def rate(step: int) -> float:
        return min((step + 1) / (0.02 * steps), 1 - step / steps)

    optimisers = [
        torch.optim.Muon(hidden, lr=6e-3, weight_decay=0.03),
        torch.optim.Adam([first, last], lr=1e-3),
    ]
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimiser, rate) for optimiser in optimisers]
    start, total = time.monotonic(), 0.0
    for step, (small, large) in zip(range(1, steps + 1), batches(np.random.default_rng(SEED)), strict=False):
        error = forward(tensor(small)) - functional.pixel_unshuffle(tensor(large), 2)
        # The RMS error of each patch: close to PSNR, without letting the roughest patches dominate.
        loss = (error.square().mean((1, 2, 3)) + 1e-6).sqrt().mean()
        loss.backward()
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        total += loss.item()
        if step % 500 == 0:
            print(
                f"step {step}/{steps}  loss {total / 500:.5f}  {time.monotonic() - start:.0f} s", flush=True
            )
            total = 0.0
    return [kernel.detach().contiguous().numpy() for kernel in kernels()]


def build(kernels: list[Floats]) -> onnx.ModelProto:
    constants = {"border": np.array([0, 0, 1, 1] * 2, np.int64), "base.weight": interpolation()}
    nodes = []

    def node(op: str, inputs: list[str], output: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [output], name=output, **attributes))
        return output

    x = padded = node("Pad", ["image", "border"], "padded", mode="edge")
    for i, kernel in enumerate(kernels):
        constants[f"conv{i}.weight"] = kernel
        x = node("Conv", [x, f"conv{i}.weight"], f"conv{i}", kernel_shape=[3, 3], pads=[int(i > 0)] * 4)
        if i < len(kernels) - 1:
            x = node("LeakyRelu", [x], f"act{i}", alpha=SLOPE)
    base = node("Conv", [padded, "base.weight"], "base", kernel_shape=[3, 3], pads=[0] * 4)
    node("DepthToSpace", [node("Add", [x, base], "subpixels")], "upscaled", blocksize=2, mode="CRD")

    graph = helper.make_graph(
        nodes,
        "upscaler_2x",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["n", 3, "h", "w"])],
        [helper.make_tensor_value_info("upscaled", TensorProto.FLOAT, ["n", 3, "2*h", "2*w"])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
        producer_name="tallow",
        model_version=1,
        doc_string="2x super-resolution of RGB in 0..1. The output is not clipped. Trained on public-domain "
        "and CC0 photos from scikit-image, credited in the metadata.",
    )
    helper.set_model_props(model, {f"credit.{name}": credit for name, credit in CREDITS.items()})
    onnx.checker.check_model(model, full_check=True)
    return model


def psnr(a: Pixels, b: Pixels) -> float:
    return float(10 * np.log10(255**2 / np.mean((a.astype(np.float64) - b) ** 2)))


def evaluate(path: Path) -> None:
    """Print 8-bit RGB PSNR over the whole of each held-out photo, as a Markdown table."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    print("| Shrunk with | Photo | Bicubic (dB) | Network (dB) | Gain (dB) |\n|---|---|--:|--:|--:|")
    for label, how in FILTERS.items():
        scores = {}
        for name in HELD_OUT:
            whole = photo(name)
            width, height = whole.width // 2, whole.height // 2
            whole = whole.crop((0, 0, 2 * width, 2 * height))
            small = whole.resize((width, height), how)
            (output,) = session.run(
                None, {"image": np.asarray(small, np.float32).transpose(2, 0, 1)[None] / 255}
            )
            network = np.rint(output[0].clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0)
            bicubic = np.asarray(small.resize(whole.size, Image.Resampling.BICUBIC))
            scores[name] = [psnr(guess, np.asarray(whole)) for guess in (bicubic, network)]
        scores["mean"] = np.mean(list(scores.values()), axis=0).tolist()
        for name, (before, after) in scores.items():
            print(f"| {label} | {name} | {before:.2f} | {after:.2f} | {after - before:+.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--evaluate", action="store_true", help="print the held-out table without training")
    parser.add_argument("--model", type=Path, default=MODEL, help="the ONNX file to write or evaluate")
    parser.add_argument("--steps", type=int, default=STEPS, help="training steps (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not arguments.evaluate:
        onnx.save(build(train(arguments.steps)), arguments.model)
    evaluate(arguments.model)


if __name__ == "__main__":
    main()
