"""Measures the tiles and the rates of a GPU, and remembers them in the kernel cache."""

from __future__ import annotations

import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from tallow.driver import kernel_cache
from tallow.driver.device import PlanOptions
from tallow.ir.formula import Term
from tallow.ir.graph import Graph, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import static, variable
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.windows import Conv
from tallow.targets.gpu.executor.executable import GpuExecutable
from tallow.targets.gpu.executor.queued_device import QueuedDevice
from tallow.targets.gpu.profiles import Profile
from tallow.targets.gpu.tiles import Tile

_CHANNELS, _IMAGE_WIDTH = 64, 64
_TRIAL_SECONDS = 0.01  # Long enough to hide the cost of a submission.
_HURRIED_TRIAL_SECONDS = 0.002
_MAX_TRIAL_BYTES = 64 << 20
_REPEATS = 3


def _key(description: str, profile: Profile) -> str:
    tiles = [tile for tile, _ in profile.tiles]
    return hashlib.sha256(f"gpu rates {description} {tiles}".encode()).hexdigest()[:32]


def _with_rates(profile: Profile, rates: Sequence[float], bandwidth: float) -> Profile:
    tiles = tuple((tile, rate / max(rates)) for (tile, _), rate in zip(profile.tiles, rates, strict=True))
    return profile._replace(tiles=tiles, flops=max(rates), bandwidth=bandwidth)


def remembered(description: str, profile: Profile) -> Profile | None:
    try:
        return _with_rates(profile, *json.loads(kernel_cache.read(_key(description, profile))))
    except kernel_cache.Miss:
        return None


def _on_an_image(function: Callable[[GraphBuilder, Value], Value]) -> Graph:
    """From channels last to channels last, as between two layers."""
    g = GraphBuilder(SizeFacts({variable("height"): _IMAGE_WIDTH}))
    x = g.input("x", TensorType(FLOAT32, (1, variable("height"), _IMAGE_WIDTH, _CHANNELS)))
    return g.finish([g.transpose(function(g, g.transpose(x, (0, 3, 1, 2))), (0, 2, 3, 1))])


def _rows_per_second(device: QueuedDevice, graph: Graph, profile: Profile, seconds: float) -> float:
    """Doubles the image's height until a run takes long enough to time."""
    plan = GpuExecutable(device, graph, PlanOptions(1, winograd=False), profile)
    row_bytes = 4 * _IMAGE_WIDTH * max(_CHANNELS, *static(graph.outputs[0].shape[-1:]))
    height = 8
    while True:
        binding, x = plan.bind((height,)), device.keep(np.ones((1, height, _IMAGE_WIDTH, _CHANNELS), FLOAT32))
        best = math.inf
        for _ in range(1 + _REPEATS):  # The first also uploads.
            began = time.perf_counter()
            binding.run([x], [device.empty(*binding.outputs[0])])  # type: ignore[list-item]
            best = min(best, time.perf_counter() - began)
        if best > seconds or 2 * height * row_bytes > _MAX_TRIAL_BYTES:
            return height / best
        height *= 2


def _convolution(outputs: int) -> Graph:
    weights = constant(np.ones((outputs, _CHANNELS, 3, 3), FLOAT32))
    return _on_an_image(lambda g, x: g.apply(Conv((1, 1), (1, 1), (1, 1), (1, 1)), x, weights))


def measure(device: QueuedDevice, profile: Profile, budget: float | None = None) -> tuple[Profile, list[str]]:
    """The profile with what was measured, which is remembered, and a line on each figure.

    No tile is begun after `budget` seconds. Those that are left keep their guessed share of the others' rate.
    """
    deadline = time.perf_counter() + (math.inf if budget is None else budget)
    seconds = _TRIAL_SECONDS if budget is None else _HURRIED_TRIAL_SECONDS
    negation = _on_an_image(lambda g, x: g.pointwise(Term.__neg__, x))
    bandwidth = _rows_per_second(device, negation, profile, seconds) * 8 * _IMAGE_WIDTH * _CHANNELS
    guesses, measured = dict(profile.tiles), dict[Tile, float]()
    for tile in sorted(guesses, key=guesses.__getitem__, reverse=True):
        if not measured or time.perf_counter() < deadline:
            alone = profile._replace(tiles=((tile, 1.0),), cores=1)
            rows = _rows_per_second(device, _convolution(tile.columns), alone, seconds)
            measured[tile] = rows * _IMAGE_WIDTH * 18 * _CHANNELS * tile.columns
    unit = statistics.median(rate / guesses[tile] for tile, rate in measured.items())
    rates = [measured.get(tile, unit * guess) for tile, guess in profile.tiles]
    lines = [f"tile {tile}: {rate / 1e9:.4g} GFLOP/s" for tile, rate in measured.items()]
    content = json.dumps([rates, bandwidth]).encode()
    kernel_cache.write(_key(device.description, profile), f"rates of {device.description}", content)
    return _with_rates(profile, rates, bandwidth), [*lines, f"memory: {bandwidth / 1e9:.4g} GB/s"]
