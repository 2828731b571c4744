"""Conversions stay in the imported graph, and a late pass turns them into arithmetic and constants."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tallow
from tallow.frontends.onnx import open_program
from tallow.ir.guards import SizeFacts
from tallow.ir.types import TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.conversions import Dequantize, Quantize
from tallow.ops.interpreter import Interpreter, interpret
from tallow.passes import optimize
from tallow.runtime.graph_runner import GraphRunner

node = helper.make_node
WEIGHT = np.random.default_rng(0).integers(-127, 128, (96, 80)).astype("i1")
SCALES = np.linspace(0.5, 2, 96, dtype="f4")


def model_of(nodes, x, **constants):
    """From the input `x`, which is like the array, to `y`."""
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def stage_graphs(model, x):
    """The graph of each stage, as it is imported."""
    graphs, values, builder = [], {"x": x}, open_program(model).entry
    while builder:
        stage = builder.build(values)
        results = interpret(stage.graph, [values[value.name] for value in stage.graph.inputs])
        values.update(zip(stage.output_names, results, strict=True))
        if stage.host:
            stage.host.run(values, Interpreter())
        graphs.append(stage.graph)
        builder = stage.following
    return graphs


def names(graph):
    return [each.op.name for each in graph.nodes]


def test_the_references_on_known_numbers():
    x, scale = np.array([0.5, 1.5, 2.5, -9, 999, np.nan], "f4"), np.ones(1, "f4")
    assert Quantize().reference(x, scale, np.array([3], "u1")).tolist() == [3, 5, 5, 0, 255, 0]
    blocks = np.array([2, 10], "f4"), np.array([1, 0], "i1")
    assert Dequantize(0, 3).reference(np.arange(5, dtype="i1"), *blocks).tolist() == [-2, 0, 2, 30, 40]
    assert Quantize(precision=np.dtype("f2")).reference(np.array([2.5001], "f4"), scale).tolist() == [2]


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("block_size", "shape"), [(0, (1, 1)), (0, (5, 1)), (4, (5, 4)), (13, (5, 1))])
def test_kernels_agree_with_the_references(dtype, block_size, shape):
    numbers, dtype = np.random.default_rng(1), np.dtype(dtype)
    scale = constant(numbers.choice([0.5, 0.3, 2], shape), np.dtype("f4"))
    zero = constant(numbers.integers(0, 7, shape).astype(dtype))
    g = GraphBuilder(SizeFacts())
    x = g.input("x", TensorType(np.dtype("f4"), (5, 13)))
    levels = g.apply(Quantize(1, block_size, dtype), x, scale, zero)
    graph = g.finish([levels, g.apply(Dequantize(1, block_size), levels, scale, zero)])
    fed = (numbers.integers(-40, 40, (5, 13)) / 4).astype("f4")
    fed[0, :4] = np.nan, np.inf, -np.inf, 1e9
    for actual, expected in zip(GraphRunner(graph).run(fed), interpret(graph, [fed]), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual.astype("f4"), expected.astype("f4"))


def test_a_quantised_weight_stays_quantised():
    x = np.ones((2, 80), "f4")
    nodes = [
        node("QuantizeLinear", ["x", "step"], ["levels"]),
        node("DequantizeLinear", ["levels", "step"], ["real"]),
        node("DequantizeLinear", ["w", "scales"], ["weight"], axis=0),
        node("Gemm", ["real", "weight"], ["y"], transB=1),
    ]
    (graph,) = stage_graphs(model_of(nodes, x, w=WEIGHT, scales=SCALES, step=np.float32(0.5)), x)
    assert names(graph) == ["Quantize", "Dequantize", "Dequantize", "Transpose", "MatMul"]
    assert graph.nodes[2].inputs[0].data.dtype == np.int8
    optimize(graph)
    assert names(graph) == ["Pointwise", "PackedMatMul"]
    stored, rows = graph.nodes[1].op.format, graph.nodes[1].inputs[1].data
    np.testing.assert_array_equal(stored.dequantize(rows)[:, :80].T, WEIGHT.T * SCALES)


def test_arrays_from_another_process_are_quantised_natively():
    """An unpickled dtype equals NumPy's own, but is not `isbuiltin`."""
    x = pickle.loads(pickle.dumps(np.ones(4, "f4")))
    (graph,) = stage_graphs(model_of([node("QuantizeLinear", ["x", "step"], ["y"])], x, step=SCALES[0]), x)
    optimize(graph)
    assert names(graph) == ["Pointwise"]


def test_a_dequantised_constant_can_decide_a_shape():
    x = np.ones((1, 1, 2, 2), "f4")
    nodes = [node("DequantizeLinear", ["q", "step"], ["scales"]), node("Resize", ["x", "", "scales"], ["y"])]
    (graph,) = stage_graphs(model_of(nodes, x, q=np.array([2, 2, 4, 6], "u1"), step=np.float32(0.5)), x)
    assert graph.outputs[0].shape == (1, 1, 4, 6)


def test_quantised_arithmetic_on_sizes_needs_no_further_stage():
    x = np.ones(6, "f4")
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Cast", ["shape"], ["size"], to=TensorProto.FLOAT),
        node("QuantizeLinear", ["size", "step"], ["levels"]),
        node("DequantizeLinear", ["levels", "step"], ["real"]),
        node("DequantizeLinear", ["q", "step"], ["two"]),
        node("Mul", ["real", "two"], ["twice"]),
        node("Cast", ["twice"], ["wanted"], to=TensorProto.INT64),
        node("ConstantOfShape", ["wanted"], ["y"]),
    ]
    model = model_of(nodes, x, q=np.uint8(4), step=np.float32(0.5))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert len(stage_graphs(model, x)) == 1
    assert tallow.load(model.SerializeToString()).run({"x": x})["y"].shape == (12,)


def test_a_weight_is_still_a_constant_in_a_later_stage():
    x = np.ones(96, "f4")
    nodes = [
        node("DequantizeLinear", ["w", "scales"], ["weight"], axis=0),
        node("NonZero", ["x"], ["places"]),
        node("Cast", ["places"], ["left"], to=TensorProto.FLOAT),
        node("MatMul", ["left", "weight"], ["y"]),
    ]
    first, second = stage_graphs(model_of(nodes, x, w=WEIGHT, scales=SCALES), x)
    optimize(second)
    assert {output.dtype.name for output in first.outputs} <= {"bool", "int64"}  # Only what NonZero needs.
    assert second.nodes[-1].inputs[1].is_constant


every_half = pytest.mark.parametrize("half", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)])


@every_half
def test_halves_keep_their_type_in_weights_and_outputs(half):
    x, weight = np.ones((2, 96), half), WEIGHT.astype(half)
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Relu", ["product"], ["y"])]
    (graph,) = stage_graphs(model_of(nodes, x, w=weight), x)
    assert names(graph) == ["Widen", "Widen", "MatMul", "Narrow", "Widen", "Pointwise", "Narrow"]
    assert graph.nodes[1].inputs[0].data.dtype == graph.nodes[3].output.dtype == half
    optimize(graph)
    (product,) = (each for each in graph.nodes if each.op.name == "PackedMatMul")
    assert not {"Widen", "Narrow"} & set(names(graph))
    np.testing.assert_array_equal(product.inputs[1].data.view(half), weight.T, strict=True)
    assert graph.outputs[0].dtype == half


@every_half
@pytest.mark.parametrize("length", [1, 200])
@pytest.mark.parametrize("source", ["x", "ones"])
@pytest.mark.parametrize("between", ["nothing", "a stage", "a sequence", "a cast"])
def test_only_casts_round_between_nodes(half, length, source, between):
    """Neither type can hold 4,097."""
    x, code = np.ones(length, half), helper.np_dtype_to_tensor_dtype(half)
    middle = {
        "nothing": [node("Identity", ["sum"], ["kept"])],
        "a stage": [
            node("NonZero", ["x"], ["places"]),
            node("Squeeze", ["places", "first"], ["indices"]),
            node("Gather", ["sum", "indices"], ["kept"]),
        ],
        "a sequence": [
            node("SequenceConstruct", ["sum"], ["list"]),
            node("SequenceAt", ["list", "zero"], ["kept"]),
        ],
        "a cast": [
            node("Cast", ["sum"], ["wide"], to=TensorProto.FLOAT),
            node("Cast", ["wide"], ["kept"], to=code),
        ],
    }[between]
    nodes = [node("Add", [source, "large"], ["sum"]), *middle, node("Sub", ["kept", "large"], ["y"])]
    model = model_of(nodes, x, ones=x, large=np.array(4096, half), zero=0, first=[0])
    native = tallow.load(model.SerializeToString()).run({"x": x})
    for y in (native["y"], Interpreter().run(open_program(model), {"x": x})["y"]):
        assert y.dtype == half
        assert (y.astype("f4") == (between != "a cast")).all()
