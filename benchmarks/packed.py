"""Packed matmuls beside the bandwidth of memory: `python benchmarks/packed.py [FORMAT...]`.

Layers of 4096 x 4096 seeded weights, 256 MB in all, take turns with a loop that only reads as many bytes.
Each figure is from the median of its turns. "int4" is MatMulNBits with float32 scales, and "-exact" forbids
the rounding of activations.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable

import numpy as np

from tallow.driver import pool, registry
from tallow.driver.device import PlanOptions
from tallow.ir.graph import Graph, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import variable
from tallow.ir.storage import Blocks, Format
from tallow.ir.storage_formats import FORMATS, affine_format
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.packed import PackedMatMul
from tallow.runtime.graph_runner import GraphRunner
from tallow.targets.cpu.device import CpuDevice
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.parameters import SIZE, Address, Parameters
from tallow.targets.cpu.steps import KernelStep, Schedule, Work

SIDE, STREAMED_BYTES, MANY_ROWS, TURNS = 4096, 256 << 20, 256, 9
DEFAULTS = "float16", "q8_0", "q6_k", "q5_0", "q4_k", "q4_0", "int4", "int4-exact"


class Read(Kernel):
    """Adds up a job's floats from two places at once, which is the fastest way to read that we found."""

    def parameters(self) -> Parameters:
        return {"x": Address(), "y": Address(), "half": SIZE}

    def emit(self, job: Job) -> None:
        k, lanes, half = job.k, job.isa.lanes, job.arguments.half
        first = job.arguments.x + job.index * half * 2
        starts = [stream + at for stream in (first, first + half) for at in (0, lanes)]
        with k.loop(0, half, 2 * lanes, [start.load(lanes) for start in starts]) as loop:
            pairs = zip(loop.carried, starts, strict=True)
            loop.carried = [total + (start + loop.index).load(lanes) for total, start in pairs]
        job.arguments.y[job.index] = sum(loop.carried[1:], loop.carried[0])[0]


def reader(threads: int) -> Callable[[], object]:
    size, jobs, device = STREAMED_BYTES // 4, 4 * threads, registry.device("cpu")
    assert isinstance(device, CpuDevice)
    x = View(Buffer("input", 4 * size, 0), FLOAT32, (size,), (1,))
    y = View(Buffer("output", 4 * jobs, 0), FLOAT32, (jobs,), (1,))
    step = KernelStep.of(Read(), {"x": x, "y": y, "half": size // (64 * jobs) * 32}, jobs, Work("read", ()))
    graph = Graph(
        [Value(TensorType(FLOAT32, x.shape))], [], [Value(TensorType(FLOAT32, y.shape))], SizeFacts()
    )
    ones = pool.empty((size,), FLOAT32)
    ones[:] = 1
    return functools.partial(device.adopt(graph, Schedule([step]), PlanOptions(threads)).bind(()).run, [ones])


def seeded_weights(stored: Format) -> np.ndarray:
    """Every float in them is near 0.01, as denormals and NaN could change the speed."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (SIDE * SIDE // stored.length, stored.size), np.uint8)
    fields = (
        [(x.offset, x.size) for x in (stored.scale, stored.minimum) if x]
        if isinstance(stored, Blocks)
        else []
    )
    for offset, size in fields or [(0, stored.size)]:
        blocks[:, offset : offset + size] = np.full(1, 0.01, f"f{size}").view(np.uint8)
    return blocks.reshape(SIDE, -1)


def product(
    op: PackedMatMul, weights: np.ndarray, layers: int, threads: int
) -> Callable[[int], Callable[[], object]]:
    """From a number of rows to a call that takes them through every layer. The result is checked."""
    g = GraphBuilder(SizeFacts({(rows := variable("rows")): 8}, guessed=True))
    x, arrays = g.input("x", TensorType(FLOAT32, (rows, SIDE))), [weights.view() for _ in range(layers)]
    inputs = [g.input(f"w{layer}", TensorType(weights.dtype, weights.shape)) for layer in range(layers)]
    for each in inputs:
        each.is_weight = True  # Each array is then packed for itself, though they are equal.
    runner = GraphRunner(g.finish([g.apply(op, x, each) for each in inputs]), "cpu", threads)

    def with_rows(count: int) -> Callable[[], object]:
        left = np.random.default_rng(1).standard_normal((count, SIDE), np.float32)
        actual, expected = runner.run(left, *arrays)[-1][:, -64:], op.reference(left, weights[-64:])
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected) + 1e-2
        return functools.partial(runner.run, left, *arrays)

    return with_rows


def in_turns(*calls: Callable[[], object]) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for own, call in zip(times, calls, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return list(map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", default=DEFAULTS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    read = reader(arguments.threads)
    print(f"{'':12}{'1 row, GB/s':>12}{'of reading':>12}{'8 rows / 1':>12}{f'{MANY_ROWS} rows, GOP/s':>18}")
    for name in arguments.formats:
        stored = (FORMATS | {"int4": affine_format(4, 32, 4, 8)})[name.removesuffix("-exact")]
        op, weights = PackedMatMul(stored, not name.endswith("-exact")), seeded_weights(stored)
        layers = STREAMED_BYTES // weights.nbytes
        deep = product(op, weights, layers, arguments.threads)
        reading, one, eight = in_turns(read, deep(1), deep(8))
        (many,) = in_turns(product(op, weights, 1, arguments.threads)(MANY_ROWS))
        rate = layers * weights.nbytes / one
        share, operations = rate * reading / STREAMED_BYTES, 2 * MANY_ROWS * SIDE**2 / many
        print(
            f"{name:12}{rate / 1e9:12.1f}{share:12.0%}{eight / one:12.2f}{operations / 1e9:18.0f}", flush=True
        )


if __name__ == "__main__":
    main()
