"""Measures what a device can do at best, for steps to be judged against."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tallow.driver import registry, trace
from tallow.driver.device import PlanOptions
from tallow.ir.graph import Graph, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.memory import Buffer, View
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.linear import MatMul
from tallow.runtime.graph_runner import GraphRunner
from tallow.targets.cpu.device import CpuDevice
from tallow.targets.cpu.isa import Isa, chosen_isa
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.parameters import SIZE, Address, Parameters
from tallow.targets.cpu.steps import KernelStep, Schedule, Work

_CHAINS, _ITERATIONS, _JOBS_PER_THREAD = 12, 50_000, 16
_STREAMED_FLOATS = 16 << 20  # 64 MB in and 64 MB out, which is beyond the caches.
_LONG_ENOUGH_SECONDS = 0.01


class Peaks(NamedTuple):
    gflops: float  # In float32.
    gbytes: float  # To and from main memory; a step that works in cache can exceed it.
    threads: int


class MultiplyAdds(Kernel):
    """Independent chains of multiply-adds that never leave the registers."""

    def parameters(self) -> Parameters:
        return {"x": Address(), "y": Address(), "iterations": SIZE}

    def emit(self, job: Job) -> None:
        k, lanes = job.k, job.isa.lanes
        x, y, iterations = job.arguments.x, job.arguments.y, job.arguments.iterations
        factor = x.load(lanes)
        with k.loop(0, iterations, 1, [(x + chain).load(lanes) for chain in range(_CHAINS)]) as loop:
            loop.carried = [k.fma(chain, factor, factor) for chain in loop.carried]
        (y + job.index * lanes).store(functools.reduce(lambda a, b: a + b, loop.carried))


def measured_peaks(device: str, threads: int) -> Peaks:
    return _peaks(device, threads, chosen_isa())


@functools.cache
def _peaks(name: str, threads: int, isa: Isa) -> Peaks:
    device = registry.device(name)
    flops = _cpu_flops(device, threads, isa) if isinstance(device, CpuDevice) else _matmul_flops(name)
    return Peaks(flops / 1e9, _bandwidth(name, threads) / 1e9, threads)


def _kernel_seconds(call: Callable[[], object], repeat: int) -> float:
    """The least time that the call's kernels took."""
    best = float("inf")
    for _ in range(repeat):
        token = trace.tag.set(own := object())
        try:
            with trace.Recording() as recording:
                call()
        finally:
            trace.tag.reset(token)
        kernels = [span for span in recording.spans() if span.phase == "kernels"]
        ours = [span for span in kernels if getattr(span.tag, "outer", span.tag) is own]
        best = min(best, max(1, sum(span.end - span.begin for span in ours)) * 1e-9)
    return best


def _cpu_flops(device: CpuDevice, threads: int, isa: Isa) -> float:
    jobs = threads * _JOBS_PER_THREAD
    size = jobs * isa.lanes
    x, y = (View(Buffer(kind, 4 * size, 0), FLOAT32, (size,), (1,)) for kind in ("input", "output"))  # type: ignore[arg-type]
    step = KernelStep.of(MultiplyAdds(), {"x": x, "y": y, "iterations": _ITERATIONS}, jobs, Work("peak", ()))
    vector = TensorType(FLOAT32, (size,))
    graph = Graph([Value(vector)], [], [Value(vector)], SizeFacts())
    binding = device.adopt(graph, Schedule([step]), PlanOptions(threads)).bind(())
    halves = np.full(size, 0.5, np.float32)
    return 2 * size * _CHAINS * _ITERATIONS / _kernel_seconds(lambda: binding.run([halves]), 8)


def _matmul_flops(device: str) -> float:
    """The rate of a large matrix product, where we can't write a kernel of nothing but arithmetic."""
    for size in (256, 512, 1024, 2048, 4096):
        builder, ones = GraphBuilder(SizeFacts()), np.ones((size, size), np.float32)
        a, b = (builder.input(name, TensorType(FLOAT32, ones.shape)) for name in "ab")
        runner = GraphRunner(builder.finish([builder.apply(MatMul(), a, b)]), device)
        seconds = _kernel_seconds(functools.partial(runner.run, ones, ones), 3)
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return 2 * size**3 / seconds


def _bandwidth(device: str, threads: int) -> float:
    builder, ones = GraphBuilder(SizeFacts()), np.ones(_STREAMED_FLOATS, np.float32)
    doubled = builder.pointwise(lambda x: x + x, builder.input("x", TensorType(FLOAT32, ones.shape)))
    runner = GraphRunner(builder.finish([doubled]), device, threads)
    return 2 * ones.nbytes / _kernel_seconds(lambda: runner.run(ones), 4)
