"""Draws a test card, upscales it with the embedded model, and says how long that took."""

import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tallow.batch.network import open_network
from tallow.batch.tiling import Tiler

WIDTH, HEIGHT = 1280, 720
BARS = ["white", "yellow", "cyan", "lime", "magenta", "red", "blue", "black"]


def draw_card() -> Image.Image:
    card = Image.new("RGB", (WIDTH, HEIGHT), (96, 96, 96))
    draw = ImageDraw.Draw(card)
    bar = WIDTH // len(BARS)
    for number, colour in enumerate(BARS):
        draw.rectangle((number * bar, 0, (number + 1) * bar, 140), colour)
    for radius in range(240, 0, -12):
        draw.circle((320, 430), radius, "white" if radius % 24 else "navy")
    for number in range(16):
        draw.line((640, 690, 1240, 690 - number * 14), "orange", 3)
    draw.text((640, 170), "tallow", "white", font_size=170)
    draw.text((640, 380), "Kernels made for this machine, in pure Python", "white", font_size=28)
    return card


def psnr(picture: Image.Image, truth: Image.Image) -> float:
    return 10 * np.log10(255**2 / np.mean((np.asarray(picture, float) - np.asarray(truth)) ** 2))


def main() -> None:
    truth = draw_card()
    small = truth.resize((WIDTH // 2, HEIGHT // 2), Image.Resampling.BICUBIC)
    began = time.perf_counter()
    tiler = Tiler(open_network(None, None, None), memory=1 << 30)
    tiler.enlarge(np.asarray(small))
    warm = time.perf_counter()
    large = Image.fromarray(tiler.enlarge(np.asarray(small)))
    seconds = time.perf_counter() - warm
    small.save("demo-card.png")
    large.save("demo-upscaled.png")
    print(f"Upscaled {small.width}x{small.height} to {large.width}x{large.height} in {seconds * 1e3:.0f} ms")
    print(f"The first time, with loading and compiling, took {(warm - began) * 1e3:.0f} ms")
    bicubic = small.resize(truth.size, Image.Resampling.BICUBIC)
    print(f"PSNR against the full card: {psnr(large, truth):.1f} dB; bicubic {psnr(bicubic, truth):.1f} dB")
    print(f"Saved {Path('demo-upscaled.png').absolute()}, made from demo-card.png")


if __name__ == "__main__":
    main()
