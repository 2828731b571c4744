"""Small ONNX models, as bytes, for the tests of `Model`."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def declared(name, shape, dtype="float32"):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def model_of(nodes, inputs, outputs, **weights):
    """A node is (op, inputs, outputs, attributes), with names separated by spaces."""
    made = [helper.make_node(op, a.split(), b.split(), f"{op}_{b}", **more) for op, a, b, more in nodes]
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(made, "small", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def sum_and_product():
    """a and b, of [n, 3], give `sum` and `product`."""
    nodes = [("Add", "a b", "sum", {}), ("Mul", "a b", "product", {})]
    inputs, outputs = ([declared(name, ["n", 3]) for name in names] for names in ("ab", ["sum", "product"]))
    return model_of(nodes, inputs, outputs).SerializeToString()


def classifier_proto(seed=0):
    """Its 3x3 windows have no padding, so it needs images of 5x5."""
    rng = np.random.default_rng(seed)
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (16, 5)}
    nodes = [
        ("Conv", "x w1", "a", {}),
        ("Relu", "a", "b", {}),
        ("Conv", "b w2", "c", {}),
        ("ReduceMean", "c", "d", {"axes": [2, 3], "keepdims": 0}),
        ("MatMul", "d w3", "y", {}),
    ]
    weights = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    return model_of(nodes, [declared("x", ["n", 3, "h", "w"])], [declared("y", ["n", 5])], **weights)


def classifier(seed=0):
    return classifier_proto(seed).SerializeToString()


def classify(x, seed=0):
    """`classifier` in NumPy."""
    w1, w2, w3 = map(numpy_helper.to_array, classifier_proto(seed).graph.initializer)

    def conv(image, weight):
        windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (2, 3))
        return np.einsum("nchwij,ocij->nohw", windows, weight)

    return conv(np.maximum(conv(x.astype(np.float64), w1), 0), w2).mean((2, 3)) @ w3


def image(n=1, h=8, w=8, seed=0):
    return np.random.default_rng(seed).standard_normal((n, 3, h, w), np.float32)


def lookup():
    """`rows` of a table whose row i is [2i, 2i + 1], for i below 10."""
    table = np.arange(20, dtype=np.float32).reshape(10, 2)
    inputs, outputs = [declared("ids", ["n"], "int64")], [declared("rows", ["n", 2])]
    return model_of([("Gather", "table ids", "rows", {})], inputs, outputs, table=table).SerializeToString()


def positives():
    """Twice the elements of x that are above zero. Their number depends on the data, so it has two stages."""
    nodes = [
        ("Greater", "x zero", "kept", {}),
        ("NonZero", "kept", "at", {}),
        ("Gather", "x at", "found", {}),
        ("Add", "found found", "y", {}),
    ]
    inputs, outputs = [declared("x", ["n"])], [declared("y", [1, None])]
    return model_of(nodes, inputs, outputs, zero=np.float32(0)).SerializeToString()


def reshaper():
    inputs = [declared("x", ["n"]), declared("shape", [2], "int64")]
    return model_of(
        [("Reshape", "x shape", "y", {})], inputs, [declared("y", [None, None])]
    ).SerializeToString()


def endless_loop():
    def flag(name):
        return helper.make_tensor_value_info(name, TensorProto.BOOL, [])

    nodes = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["a"], ["b"])]
    inputs = [declared("i", [], "int64"), flag("go"), declared("a", [1])]
    body = helper.make_graph(nodes, "body", inputs, [flag("on"), declared("b", [1])])
    loop = ("Loop", "turns yes x", "y", {"body": body})
    inputs = [declared("x", [1]), declared("turns", [], "int64")]
    return model_of([loop], inputs, [declared("y", [1])], yes=np.True_).SerializeToString()
