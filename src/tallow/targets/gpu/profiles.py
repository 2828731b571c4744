"""What lowering knows of a GPU: its limits, its tile shapes, and its rates, for choosing by cost."""

from __future__ import annotations

from typing import NamedTuple

from tallow.targets.gpu.tiles import Tile


class Limits(NamedTuple):
    """The defaults are the least that WebGPU promises."""

    binding_bytes: int = 128 << 20
    buffers: int = 8  # In one kernel.
    shared_bytes: int = 16 << 10
    groups: int = 65535  # Along one dimension.
    uniform_alignment: int = 256
    loop_iterations: int = 1 << 31  # Not WebGPU's: lavapipe silently leaves a loop after 65,535.
    has_halves: bool = False  # Whether a buffer can hold float16.
    has_subgroups: bool = False


class Profile(NamedTuple):
    tiles: tuple[tuple[Tile, float], ...]  # Each with the share of `flops` that it reaches on a large matmul.
    flops: float  # Each second.
    bandwidth: float
    cores: int  # Multiprocessors or compute units. With fewer workgroups than this, part of the GPU idles.
    launch_seconds: float = 4e-6
    latency: float = 5e-7  # Of one read of device memory.
    batch_seconds: float = 0.025  # Estimated work in one submission. Watchdogs allow about 2 s.
    limits: Limits = Limits()

    def seconds(self, flops: float, traffic: float) -> float:
        return flops / self.flops + traffic / self.bandwidth + self.launch_seconds


# These fit the least limits.
_NARROW, _THIN = (Tile(128, 4, 16, 1, 4), 0.1), (Tile(4, 32, 64, 4, 4, 16), 0.1)
_MODEST = (
    _NARROW,
    _THIN,
    (Tile(128, 16, 16, 4, 4), 0.4),
    (Tile(32, 32, 32, 4, 4, 4), 0.4),
    (Tile(64, 64, 16, 4, 4), 0.6),
)
_ROOMY = (*_MODEST, (Tile(128, 32, 16, 8, 4), 0.7), (Tile(128, 64, 16, 8, 4), 0.8))
_SOFTWARE = (
    (Tile(256, 4, 8, 4, 4), 0.3),
    _THIN,
    (Tile(128, 16, 4, 8, 8), 0.8),
    (Tile(64, 64, 4, 8, 8), 1.0),
)

# Integrated GPUs have fewer registers for each thread. The rates only need to be of the right order.
PROFILES = {
    "discrete": Profile((*_ROOMY, (Tile(128, 128, 8, 8, 8), 1.0)), flops=8e12, bandwidth=4e11, cores=48),
    "apple": Profile(_ROOMY, flops=2e12, bandwidth=1e11, cores=10),
    "integrated": Profile(_MODEST, flops=5e11, bandwidth=3e10, cores=6),
    "software": Profile(_SOFTWARE, flops=4e9, bandwidth=1e9, cores=1, latency=0, batch_seconds=0.25),
}
