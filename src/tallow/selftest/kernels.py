"""Checks each family of GPU kernels against the CPU back end, at sizes that fill no tile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts
from tallow.ir.types import FLOAT16, FLOAT32, INT32, INT64, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import norms, windows
from tallow.ops.compose.attention import attention
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Gather
from tallow.ops.reductions import ArgReduce, Reduce, Softmax
from tallow.ops.windows import Pool
from tallow.runtime.graph_runner import GraphRunner
from tallow.targets.gpu.device import GpuDevice
from tallow.targets.gpu.profiles import Profile

MAX_ERROR = 1e-5


class Case(NamedTuple):
    name: str
    algorithm: str  # The start of one that must run.
    build: Callable[[GraphBuilder, Value], Value]
    shape: tuple[int, ...]
    pretend: dict[str, Any] | None = None  # Changes to the profile, which make that algorithm the best.


def _weights(*shape: int) -> Value:
    return constant(np.random.default_rng(1).standard_normal(shape, np.float32))


def _matmul(columns: int, g: GraphBuilder, x: Value) -> Value:
    return g.apply(MatMul(), x, _weights(int(x.shape[-1]), columns))  # type: ignore[arg-type]


def _window(stride: int) -> windows.Window:
    return windows.Window((3, 3), (stride, stride), (1, 1), (1, 1), (1, 1))


def _conv(shape: tuple[int, int], stride: int, groups: int, g: GraphBuilder, x: Value) -> Value:
    y = windows.conv(g, x, _weights(*shape, 3, 3), _weights(shape[0]), _window(stride), groups)
    return g.pointwise(lambda y: scalar("max", y, 0), y)


def _functions(x: Term) -> Term:
    total = (
        scalar("pow", abs(x), x)
        + scalar("log", abs(x) + 1)
        + scalar("mod", x, 0.7)
        + x.cast(FLOAT16).cast(FLOAT32)
    )
    for name in ("exp", "tanh", "sigmoid", "erf", "sin", "cos", "atan"):
        total += scalar(name, x)
    return scalar("log", abs(total) + 1)


def _special_values(x: Term) -> Term:
    """1 or 2 where NaN and infinity survive."""
    root, large = scalar("max", scalar("sqrt", x), 0), scalar("exp", x * 100)
    return where(root.equals(root), where(large.equals(np.inf), x.constant(2), 3), 1)


def _integers(x: Term) -> Term:
    wide = (x * 1e6).cast(INT64)
    return scalar("mod", (wide * wide - 7).cast(INT32), 1000).cast(FLOAT32)


def _resample(g: GraphBuilder, x: Value) -> Value:
    return g.apply(Resample(0), x, constant(np.arange(26).reshape(13, 2) % 11), _weights(13, 2))


def _pool(kind: Any, g: GraphBuilder, x: Value) -> Value:
    return g.apply(Pool((2, 2), (1, 1), (1, 1), (1, 1), kind, (3, 3), ()), x)


def cases(profile: Profile) -> Iterator[Case]:
    for tile, _ in profile.tiles:
        alone, shape = (
            {"tiles": ((tile, 1.0),), "cores": 1, "latency": 0},
            (2 * tile.rows + 3, 3 * tile.depth + 5),
        )
        yield Case(
            f"matmul, tile {tile}", "matmul", functools.partial(_matmul, tile.columns + 7), shape, alone
        )
    image, slow = (2, 20, 23, 29), {"flops": 1e6, "bandwidth": 1e15}
    yield from [
        Case("matmul in parts", "add parts", functools.partial(_matmul, 5), (3, 300_007)),
        Case("convolution", "implicit gemm", functools.partial(_conv, (37, 20), 2, 1), image),
        Case("Winograd convolution", "winograd", functools.partial(_conv, (24, 20), 1, 1), image, slow),
        Case("depthwise convolution", "depthwise", functools.partial(_conv, (20, 1), 1, 20), image),
        Case("max pooling", "max pool", functools.partial(_pool, "max"), image),
        Case("average pooling", "mean pool", functools.partial(_pool, "mean"), image),
        Case("attention", "fused attention", lambda g, x: attention(g, x, x, x, diagonal=0), (3, 71, 20)),
        Case("softmax", "softmax", lambda g, x: g.apply(Softmax(1), x), (13, 1031)),
        Case(
            "layer norm", "normalize", lambda g, x: norms.layer_norm(g, x, [1], None, None, 1e-5), (13, 1031)
        ),
        Case("reduction", "reduce", lambda g, x: g.apply(Reduce("sum", (0,)), x), (131, 37)),
        Case("reduction in parts", "combine", lambda g, x: g.apply(Reduce("max", (1,)), x), (1, 2_000_003)),
        Case("argmax", "arg max", lambda g, x: g.apply(ArgReduce("max", 1, False), x), (13, 1031)),
        Case(
            "gather", "gather", lambda g, x: g.apply(Gather(0), x, constant(np.array([5, -1, 0]))), (11, 37)
        ),
        Case("interpolation", "interpolate", _resample, (11, 37)),
        Case("transpose", "transposing copy", lambda g, x: g.transpose(x, (1, 0)), (67, 37)),
        Case("elementary functions", "pointwise", lambda g, x: g.pointwise(_functions, x), (4099,)),
        Case("NaN and infinity", "pointwise", lambda g, x: g.pointwise(_special_values, x), (4099,)),
        Case("integers", "pointwise", lambda g, x: g.pointwise(_integers, x), (4099,)),
    ]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value."""
    return float(np.abs(actual.astype(np.float64) - expected).max() / np.abs(expected).max())


def check(device: GpuDevice, case: Case) -> dict[str, Any]:
    g = GraphBuilder(SizeFacts())
    graph = g.finish([case.build(g, g.input("x", TensorType(FLOAT32, case.shape)))])
    x, profile = np.random.default_rng(0).standard_normal(case.shape, np.float32), device.profile
    device.profile = profile._replace(**case.pretend or {})
    try:
        with trace.Recording() as recording:
            (actual,) = GraphRunner(graph, device, guard_pages="after").run(
                x
            )  # In memory that starts as NaN.
    finally:
        device.profile = profile
    steps = [span.detail for span in recording.spans() if span.phase == "kernels" and span.detail]
    ran = sorted({step.algorithm for step in steps if step.device == device.name})
    error, problem = relative_error(actual, GraphRunner(graph, "cpu", winograd=False).run(x)[0]), None
    if not any(algorithm.startswith(case.algorithm) for algorithm in ran):
        problem = f"no {case.algorithm} kernel ran on the GPU"
    elif not error <= MAX_ERROR:
        problem = f"the relative error is {error:.1e}, over {MAX_ERROR:.0e}"
    return {"algorithms": ran, "error": error if np.isfinite(error) else None, "problem": problem}
