"""Runs a small graph on the GPU, in memory that starts as NaN, and compares it with NumPy's references."""

import contextlib

import numpy as np
from kernel_checks import whole

from tallow.driver import trace
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.interpreter import interpret
from tallow.runtime.graph_runner import GraphRunner


@contextlib.contextmanager
def reported_steps():
    steps = []
    with trace.listening(
        lambda span: isinstance(span.detail, trace.StepReport) and steps.append(span.detail)
    ):
        yield steps


class Check:
    """`build(g, *inputs)` gives one output or a list. A string in a shape is a symbolic size."""

    device = None  # The `gpu` fixture sets it.

    def __init__(self, build, *shapes, dtypes=None, rtol=0.0, atol=0.0, crosses=False, **options):
        symbols = {size: variable(size) for shape in shapes for size in shape if isinstance(size, str)}
        g = GraphBuilder(SizeFacts(dict.fromkeys(symbols.values(), 64), guessed=True))
        self.dtypes = [np.dtype(dtype) for dtype in dtypes or ["f4"] * len(shapes)]
        inputs = [
            g.input(f"x{i}", TensorType(dtype, tuple(symbols.get(n, n) for n in shape)))
            for i, (dtype, shape) in enumerate(zip(self.dtypes, shapes, strict=True))
        ]
        outputs = build(g, *inputs)
        self.graph = g.finish(outputs if isinstance(outputs, list) else [outputs])
        self.runner = GraphRunner(self.graph, self.device, 1, guard_pages="after", **options)
        self.shapes, self.rtol, self.atol, self.crosses, self.steps = shapes, rtol, atol, crosses, []

    @property
    def algorithms(self):
        return {step.algorithm for step in self.steps}

    def on(self, *inputs):
        with reported_steps() as steps:
            results = self.runner.run(*inputs)
        self.steps += steps
        assert self.crosses or all(step.device != "cpu" for step in steps)
        for position, (actual, expected) in enumerate(
            zip(results, interpret(self.graph, inputs), strict=True)
        ):
            where = f"output {position} for {[x.shape for x in inputs]}"
            if self.rtol or self.atol:
                np.testing.assert_allclose(actual, expected, self.rtol, self.atol, err_msg=where, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=where, strict=True)
        return self

    def inputs(self, **sizes):
        shapes = [[sizes.get(n, n) for n in shape] for shape in self.shapes]
        return [whole(*shape, seed=i).astype(self.dtypes[i]) for i, shape in enumerate(shapes)]

    def at(self, **sizes):
        return self.on(*self.inputs(**sizes))

    def on_images(self, sizes=((1, 1, 1), (0, 5, 5), (3, 2, 13), (2, 17, 3), (1, 6, 7), (1, 12, 23))):
        for n, h, w in sizes:
            self.at(n=n, h=h, w=w)
        return self
