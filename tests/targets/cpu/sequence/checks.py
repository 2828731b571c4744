"""Runs graphs of any dtypes between guard pages, and single ONNX nodes beside onnxruntime."""

import numpy as np
import pytest
from kernel_checks import Check
from onnx import helper, numpy_helper

import tallow
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.interpreter import interpret
from tallow.runtime.graph_runner import GraphRunner

MICROSOFT = "com.microsoft"


def noise(*shape, dtype="f4", seed=0):
    """Normal floats, or integers over the whole range of their type."""
    random, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(
        random.standard_normal(shape) > -0.5 if dtype.kind == "b" else random.standard_normal(shape), dtype
    )


def graph_of(build, *types):
    """A type is a dtype and then sizes, where a string is a symbolic size."""
    symbols = {size: variable(size) for _, *shape in types for size in shape if isinstance(size, str)}
    g = GraphBuilder(SizeFacts(dict.fromkeys(symbols.values(), 64), guessed=True))
    inputs = [
        g.input(f"x{i}", TensorType(np.dtype(dtype), tuple(symbols.get(size, size) for size in shape)))
        for i, (dtype, *shape) in enumerate(types)
    ]
    outputs = build(g, *inputs)
    return g.finish(list(outputs) if isinstance(outputs, list | tuple) else [outputs])


def assert_close(actual, expected, tolerance, message=""):
    """Integers may differ by `int(tolerance)`, and floats by `tolerance` times the largest."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), message
    if expected.dtype.kind != "f" and tolerance < 1:
        return np.testing.assert_array_equal(actual, expected, message)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.dtype.kind == "f" else 1
    np.testing.assert_allclose(
        actual.astype("f8"), expected.astype("f8"), 0, tolerance * scale, err_msg=message
    )


class TypedCheck(Check):
    def __init__(self, build, *types, tolerance=0.0, **options):
        self.graph, self.types, self.tolerance, self.algorithms = (
            graph_of(build, *types),
            types,
            tolerance,
            set(),
        )
        self.runners = [
            GraphRunner(self.graph, threads=1, guard_pages="after", **options),
            GraphRunner(self.graph, threads=3, guard_pages="before", **options),
        ]

    def inputs(self, **sizes):
        return [
            noise(*(sizes.get(size, size) for size in shape), dtype=dtype, seed=i)
            for i, (dtype, *shape) in enumerate(self.types)
        ]

    def on(self, *inputs):
        for actual, expected in zip(self.run(*inputs), interpret(self.graph, inputs), strict=True):
            assert_close(actual, expected, self.tolerance, str([x.shape for x in inputs]))
        return self

    def at(self, **sizes):
        return self.on(*self.inputs(**sizes))


def node_model(op, inputs, outputs=1, *, fed=(0,), domain="", opset=21, **attributes):
    """A model of one node and its feeds. The inputs at `fed` are fed, and the others are constants."""
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: x for name, x in given.items() if int(name[2:]) in fed}
    results = [f"out{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "only", domain=domain, **attributes)],
        "one node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in given.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def run_node(*arguments, **options):
    model, feeds = node_model(*arguments, **options)
    return list(tallow.load(model, threads=1).run(feeds).values())


def beside_onnxruntime(*arguments, tolerance=1e-5, **options):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, feeds = node_model(*arguments, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    expected = onnxruntime.InferenceSession(model, settings).run(None, feeds)
    for actual, wanted in zip(tallow.load(model, threads=1).run(feeds).values(), expected, strict=True):
        assert_close(actual, wanted, tolerance)
