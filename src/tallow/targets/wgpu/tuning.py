"""Measures the candidate tiles and the rates of a GPU, and remembers them in the kernel cache."""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tallow.driver import kernel_cache
from tallow.driver.device import PlanOptions
from tallow.ir.facts import SizeFacts
from tallow.ir.formula import Term
from tallow.ir.graph import Graph, Value
from tallow.ir.sizes import static, variable
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.windows import Conv
from tallow.targets.wgpu.executor.executable import GpuExecutable
from tallow.targets.wgpu.profiles import CANDIDATES, WIDTHS, Profile, Tile

if TYPE_CHECKING:
    from tallow.targets.wgpu.device import GpuDevice

_CHANNELS, _IMAGE_WIDTH = 64, 64
_TRIAL_SECONDS = 0.01  # Long enough to hide the cost of a submission.
_MOST_TRIAL_BYTES = 64 << 20
_REPEATS = 3


def _key(description: str) -> str:
    return hashlib.sha256(f"gpu tuning {description} {CANDIDATES}".encode()).hexdigest()[:32]


def remembered(description: str, profile: Profile) -> Profile:
    try:
        tiles, flops, bandwidth = json.loads(kernel_cache.read(_key(description)))
    except kernel_cache.Miss:
        return profile
    return profile._replace(tiles=tuple(Tile(*tile) for tile in tiles), flops=flops, bandwidth=bandwidth)


def remember(description: str, profile: Profile) -> None:
    content = json.dumps([profile.tiles, profile.flops, profile.bandwidth]).encode()
    kernel_cache.write(_key(description), f"tile shapes for {description}", content)


def _on_an_image(function: Callable[[GraphBuilder, Value], Value]) -> Graph:
    """From channels last to channels last, as between two layers."""
    g = GraphBuilder(SizeFacts({variable("height"): _IMAGE_WIDTH}))
    x = g.input("x", TensorType(FLOAT32, (1, variable("height"), _IMAGE_WIDTH, _CHANNELS)))
    return g.finish([g.transpose(function(g, g.transpose(x, (0, 3, 1, 2))), (0, 2, 3, 1))])


def _rows_per_second(device: GpuDevice, graph: Graph, profile: Profile) -> float:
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
        if best > _TRIAL_SECONDS or 2 * height * row_bytes > _MOST_TRIAL_BYTES:
            return height / best
        height *= 2


def _convolution(outputs: int) -> Graph:
    weights = constant(np.ones((outputs, _CHANNELS, 3, 3), FLOAT32))
    return _on_an_image(lambda g, x: g.apply(Conv((1, 1), (1, 1), (1, 1), (1, 1)), x, weights))


def measure(device: GpuDevice) -> tuple[Profile, list[str]]:
    """The device's profile with what was measured, and a line on each choice."""
    profile, tiles, lines, flops = device.profile, [], [], 0.0
    for width in WIDTHS:
        rates = {}
        for tile in CANDIDATES[width]:
            alone = profile._replace(tiles=(tile,) * len(WIDTHS), busy_groups=0)
            rates[tile] = (
                _rows_per_second(device, _convolution(width), alone) * _IMAGE_WIDTH * 18 * _CHANNELS * width
            )
        tiles.append(max(rates, key=rates.__getitem__))
        flops = max(flops, *rates.values())
        tried = ", ".join(f"{tile} {rate / 1e9:.3g}" for tile, rate in rates.items())
        lines.append(f"{width} columns: chose the tile {tiles[-1]} (GFLOP/s: {tried})")
    negation = _on_an_image(lambda g, x: g.pointwise(Term.__neg__, x))
    bandwidth = _rows_per_second(device, negation, profile) * 8 * _IMAGE_WIDTH * _CHANNELS
    lines.append(f"memory: {bandwidth / 1e9:.3g} GB/s")
    return profile._replace(tiles=tuple(tiles), flops=flops, bandwidth=bandwidth), lines
