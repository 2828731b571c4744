"""A 60 Hz loop that shows a network's newest result, and never waits for the network.

python examples/frame_loop.py --frames 180
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tallow
from tallow import Tensor, nn

FRAME_SECONDS = 1 / 60


class Report(NamedTuple):
    results: int
    longest_frame: float  # Seconds that the loop itself was busy.


def camera(frame: int, size: int) -> np.ndarray:
    """Stands in for a camera: stripes that drift."""
    stripes = np.sin(np.arange(size, dtype=np.float32) / 8 + frame / 10)
    return np.broadcast_to(stripes, (1, 3, size, size))


def run(
    network: Callable[[Tensor], Tensor], frames: int, size: int, draw: Callable[[np.ndarray], object]
) -> Report:
    # Planning and compiling happen here, before the first frame.
    first = network(tallow.tensor(camera(0, size)))
    tallow.async_eval(first)
    shown, pending = first.numpy(), None

    results, longest, began = 0, 0.0, time.perf_counter()
    for frame in range(frames):
        start = time.perf_counter()
        if pending is not None and pending.is_ready():  # This asks, and does not wait.
            shown, pending, results = pending.numpy(), None, results + 1
        if pending is None:  # Frames that arrive while the network is busy are skipped.
            pending = network(tallow.tensor(camera(frame, size)))
            tallow.async_eval(pending)
        draw(shown)
        longest = max(longest, time.perf_counter() - start)
        time.sleep(max(0, began + (frame + 1) * FRAME_SECONDS - time.perf_counter()))
    return Report(results, longest)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a network that is slower than a frame, at 60 Hz.")
    parser.add_argument("--frames", type=int, default=180)
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    tallow.set_default_device(arguments.device)

    widths = [3, *[64] * 6, 3]
    pairs = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    network = tallow.compile(nn.Sequential(*itertools.chain(*pairs)))
    results, longest = run(network, arguments.frames, arguments.size, draw=lambda picture: None)
    print(f"{arguments.frames} frames showed {results} results; the longest took {longest * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
