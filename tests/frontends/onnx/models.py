"""Small models for tests, and their comparison with other implementations."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tallow


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def parsed(text, opset=18, **initializers):
    """A model in ONNX's text syntax, from the graph's signature on. Functions go in the domain `local`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> test {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return model


def one_node(op, inputs, *, outputs=1, opset=18, fed=1, dynamic=True, **attributes):
    """A model and its feeds: the first `fed` inputs. The rest are constants, and None is left out."""
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    feeds = {name: x for name, x in arrays.items() if int(name[1:]) < fed}
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if dynamic else x.shape
        )
        for name, x in feeds.items()
    ]
    names, results = (
        [f"x{i}" * (x is not None) for i, x in enumerate(inputs)],
        [f"y{i}" for i in range(outputs)],
    )
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "the_node", **attributes)],
        "test",
        declared,
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def load(model):
    return tallow.load(model, "cpu", threads=1)


def on_tallow(model, feeds):
    return list(load(model).run(feeds).values())


def on_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def on_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def assert_same(got, wanted, tolerance=1e-5):
    if isinstance(wanted, list | tuple):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other, tolerance)
        return
    wanted = np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, tolerance, tolerance)
    else:
        np.testing.assert_array_equal(got, wanted)


def run(op, *inputs, **options):
    """The outputs of one node."""
    return on_tallow(*one_node(op, inputs, **options))


def agree(op, *inputs, oracle=on_onnxruntime, tolerance=1e-5, **options):
    """One node gives the oracle's outputs, with its input sizes symbolic and with them fixed."""
    model, feeds = one_node(op, inputs, **options)
    wanted = oracle(model, feeds) if callable(oracle) else oracle
    assert_same(on_tallow(model, feeds), wanted, tolerance)
    assert_same(run(op, *inputs, dynamic=False, **options), wanted, tolerance)
