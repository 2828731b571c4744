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
from tallow.ir.storage import Format
from tallow.ir.storage_formats import FORMATS, affine_format
from tallow.ir.types import FLOAT16, FLOAT32, INT32, INT64, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import kv_cache, norms, windows
from tallow.ops.compose.attention import attention
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Gather
from tallow.ops.packed import PackedGather, PackedMatMul
from tallow.ops.reductions import ArgReduce, Reduce, Softmax
from tallow.ops.state import WriteRows
from tallow.ops.windows import Pool
from tallow.runtime.graph_runner import GraphRunner
from tallow.selftest.decoding import seeded_rows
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


def _packed(stored: Format, g: GraphBuilder, x: Value) -> Value:
    return g.apply(PackedMatMul(stored), x, seeded_rows(stored, 37, g.facts.concrete(x.shape[1])))


def _packed_gather(g: GraphBuilder, x: Value) -> Value:
    stored, indices = FORMATS["q4_k"], g.cast(g.pointwise(abs, g.slice(x, 1, 0, 5)), INT64)
    return g.apply(PackedGather(stored, 512), seeded_rows(stored, 11, 512), indices)


def _cached_attention(g: GraphBuilder, x: Value) -> Value:
    rows, (keys, values) = (
        g.slice(x, 1, 0, 2),
        (constant(np.zeros(s, FLOAT16)) for s in kv_cache.cache_shapes(5, 2, 20)),
    )  # type: ignore[arg-type]
    step = [constant(np.array(each, INT32)) for each in ([[3, 0, 4, 1, 2]], [0] * 131, range(131))]
    return kv_cache.append_and_attend(g, x, rows, rows, keys, values, kv_cache.Step(*step))[0]


def _write_rows(g: GraphBuilder, x: Value) -> Value:
    return g.apply(WriteRows(0), x, constant(np.array([5, 0, 5])), _weights(3, 37))


def cases(profile: Profile) -> Iterator[Case]:
    for tile, _ in profile.tiles:
        alone, shape = (
            {"tiles": ((tile, 1.0),), "cores": 1, "latency": 0},
            (2 * tile.rows + 3, 3 * tile.depth + 5),
        )
        yield Case(
            f"matmul, tile {tile}", "matmul", functools.partial(_matmul, tile.columns + 7), shape, alone
        )
    for stored in (*FORMATS.values(), affine_format(4, 16, 4, None)):
        yield Case(f"{stored.name} matrix-vector", stored.name, functools.partial(_packed, stored), (1, 1280))
    four_bits = functools.partial(_packed, FORMATS["q4_k"])
    yield from [
        Case("q4_k, a few rows", "q4_k matrix-vector", four_bits, (7, 1280)),
        Case(
            "q4_k, no subgroups",
            "q4_k",
            four_bits,
            (1, 1280),
            {"limits": profile.limits._replace(has_subgroups=False)},
        ),
        Case("q4_k matmul", "q4_k matmul", four_bits, (67, 512)),
        Case("q4_k gather", "q4_k gather", _packed_gather, (3, 512)),
        Case("KV cache", "cached attention", _cached_attention, (131, 6, 20)),
        Case("writing rows", "write rows", _write_rows, (11, 37)),
    ]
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
            (actual,) = GraphRunner(graph, device, guard_pages="after").run(x)  # Memory starts as NaN.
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
