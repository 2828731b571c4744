"""Runs a small graph on generated kernels, between guard pages, and compares it with NumPy's references."""

import numpy as np
import pytest

import tallow
from tallow.driver import trace
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import windows
from tallow.ops.interpreter import interpret
from tallow.runtime.graph_runner import GraphRunner
from tallow.targets.cpu.isa import available_isas

every_isa = pytest.mark.parametrize("isa", [isa.name for isa in available_isas()])
# For kernels that hardly differ between instruction sets: all but the best wait for a slow run.
best_isa = pytest.mark.parametrize(
    "isa",
    [pytest.param(isa.name, marks=[pytest.mark.slow] * (at > 0)) for at, isa in enumerate(available_isas())],
)


def whole(*shape, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32)


def conv(g, x, outputs, window=(3, 3), stride=1, dilation=1, pad=None, groups=1, bias=True):
    """`pad` is (before, after), by default what keeps the size."""
    rank = len(window)
    strides, dilations = (step if isinstance(step, tuple) else (step,) * rank for step in (stride, dilation))
    half = tuple((size - 1) * step // 2 for size, step in zip(window, dilations, strict=True))
    weight = constant(whole(outputs, x.shape[1] // groups, *window, seed=1))
    geometry = windows.Window(window, strides, dilations, *(pad or (half, half)))
    return windows.conv(g, x, weight, constant(whole(outputs, seed=2)) if bias else None, geometry, groups)


class Check:
    """`build(g, *inputs)` gives one output or several. A string in a shape is a symbolic size.

    An op that falls back to NumPy would be compared with itself, and fails unless `on_host` names it.
    """

    on_host = ()

    def __init__(self, build, *shapes, tolerance=0.0, on_host=(), **options):
        names = {size for shape in shapes for size in shape if isinstance(size, str)}
        symbols = {name: variable(name) for name in names}
        g = GraphBuilder(SizeFacts(dict.fromkeys(symbols.values(), 64), guessed=True))
        types = [TensorType(np.dtype("f4"), tuple(symbols.get(n, n) for n in shape)) for shape in shapes]
        outputs = build(g, *(g.input(f"x{i}", type_) for i, type_ in enumerate(types)))
        self.graph = g.finish(outputs if isinstance(outputs, list) else [outputs])
        self.shapes, self.tolerance, self.on_host, self.algorithms = shapes, tolerance, on_host, set()
        self.runners = [
            GraphRunner(self.graph, threads=1, guard_pages="after", **options),
            GraphRunner(self.graph, threads=3, guard_pages="before", **options),
        ]

    def run(self, *inputs):
        """The outputs, which are the same on one thread and on three."""

        def note(span):
            if isinstance(span.detail, trace.StepReport):
                self.algorithms.add(span.detail.algorithm)

        tallow.synchronize()  # Another test's queued steps would be heard too.
        with trace.listening(note):
            alone, shared = (runner.run(*inputs) for runner in self.runners)
        fell_back = [
            name for name in self.algorithms if "NumPy" in name and name.split()[0] not in self.on_host
        ]
        assert not fell_back, f"no kernel ran: {fell_back}"
        for one, other in zip(alone, shared, strict=True):
            assert one.tobytes() == other.tobytes()
        return alone

    def at(self, **sizes):
        inputs = [whole(*(sizes.get(n, n) for n in shape), seed=i) for i, shape in enumerate(self.shapes)]
        for actual, expected in zip(self.run(*inputs), interpret(self.graph, inputs), strict=True):
            assert actual.shape == expected.shape
            allowed = self.tolerance * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, err_msg=str(sizes))
        return self

    def on_images(self, sizes=None):
        for n, h, w in sizes or IMAGES:
            self.at(n=n, h=h, w=w)
        return self


# Every remainder of the tiles along x and y, primes, and an empty batch.
IMAGES = [
    (1, 1, 1),
    (0, 5, 5),
    (3, 2, 29),
    (2, 31, 3),
    (1, 17, 53),
    *((1, 3 + w % 7, w) for w in range(2, 16)),
]


def images(channels):
    return "n", channels, "h", "w"


def inside(g, x):
    """Makes `x` an inner value of the graph, which kernels may lay out as they like."""
    return g.transpose(x, (0, *range(2, x.rank), 1))
