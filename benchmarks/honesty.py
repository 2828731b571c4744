"""Checks the profiler and the timer against a stopwatch. The exit status is 1 if a check fails."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tallow
from tallow import nn

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
from rrdbnet import RRDB

Check = tuple[bool, str]

_BLOCKS, _READ_IN = 23, 11


def _opened(path: Path) -> tuple[tallow.Model, dict[str, np.ndarray]]:
    return tallow.load(path), dict(np.load(path.with_suffix(".npz")))


def phases_add_up(path: Path) -> Iterator[Check]:
    model, feeds = _opened(path)

    def missed() -> tuple[float, float]:
        began = time.perf_counter()
        report = model.explain(feeds)
        wall = time.perf_counter() - began
        return 1 - (sum(report.phases.values()) - report.phases["unaccounted"]) / wall, wall

    cold, _ = missed()
    warm, wall = map(statistics.median, zip(*(missed() for _ in range(5)), strict=True))
    text = f"{path.stem} ({wall * 1e3:.2f} ms): phases miss {cold:.2%} at first and {warm:.2%} later"
    yield wall < 1e-3 or max(cold, warm) < 0.03, text


def profiling_is_cheap(path: Path) -> Iterator[Check]:
    model, feeds = _opened(path)

    def profiled() -> object:
        with tallow.profile():
            return model.run(feeds)

    ratio = tallow.compare({"on": profiled, "off": lambda: model.run(feeds)}, seconds=2).ratio("on", "off")
    yield ratio.value < 1.03, f"{path.stem}: a profiled call takes {ratio.value:.3f}x as long as a plain one"


def blocks_are_even() -> Iterator[Check]:
    body = nn.Sequential(*(RRDB(nn.Weights.fresh()) for _ in range(_BLOCKS)))
    image = tallow.tensor(np.random.default_rng(0).random((1, 64, 64, 64), np.float32))

    def laps() -> list[float]:
        x, seconds = image, []
        for index, block in enumerate(body):
            began = time.perf_counter()
            tallow.async_eval(x := block(x))
            if index == _READ_IN:
                x.numpy()
            seconds.append(time.perf_counter() - began)
        tallow.synchronize()
        return seconds

    laps()
    with tallow.profile() as profile:
        watched = laps()
    charged = [profile.time_in(f"Sequential.{index}") for index in range(_BLOCKS)]
    spread, misled = max(charged) / min(charged), max(watched) / min(watched)
    text = f"{_BLOCKS} identical blocks differ by {spread:.2f}x in the profile and {misled:.0f}x by stopwatch"
    yield spread < 1.25 and misled > 50, text


def lazy_results_are_forced() -> Iterator[Check]:
    a, b = (tallow.tensor(np.ones((512, 512), np.float32)) for _ in range(2))
    ratio = tallow.timeit(lambda: a @ b).median / tallow.timeit(lambda: tallow.eval(a @ b)).median
    yield (
        abs(ratio - 1) < 0.2,
        f"a product that is returned unevaluated times at {ratio:.2f}x an evaluated one",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL.onnx", help="from workloads.py")
    parser.add_argument("--overhead", type=Path, metavar="MODEL.onnx", help="also time the profiler on this")
    arguments = parser.parse_args()
    checks = [phases_add_up(path) for path in arguments.models] + [
        blocks_are_even(),
        lazy_results_are_forced(),
    ]
    checks += [profiling_is_cheap(arguments.overhead)] if arguments.overhead else []
    failures = 0
    for check in checks:
        for passed, text in check:
            print("ok  " if passed else "FAIL", text, flush=True)
            failures += not passed
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
