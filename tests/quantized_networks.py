"""Random QDQ networks. Scales are powers of two, so float32 computes them exactly, as integers must."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tallow
from tallow.frontends.onnx import open_program
from tallow.ops.interpreter import Interpreter

IMAGES = [np.random.default_rng(0).standard_normal(shape, "f4") for shape in [(2, 6, 9, 4), (1, 6, 3, 8)]]


class _Network(random.Random):
    """Tensors are (name, channels), all with the input's batch, height and width."""

    def __init__(self, seed):
        super().__init__(seed)
        self.nodes, self.constants, self.numbers = [], [], np.random.default_rng(seed)
        self.dtypes = self.choice([["u1"], ["i1"], ["u1", "i1"]])
        self.pool = [(self.rounded("x"), 6)]

    def constant(self, data, dtype="i8"):
        self.constants.append(numpy_helper.from_array(np.asarray(data, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name := f"t{len(self.nodes)}"], name, **attributes))
        return name

    def rounded(self, x):
        dtype = self.choice(self.dtypes)
        zero = self.choice([128, 128, 101, 0]) - 128 * (dtype == "i1")
        parameters = self.constant(2.0 ** -self.randint(4, 5), "f4"), self.constant(zero, dtype)
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *parameters), *parameters)

    def weights(self, shape, axis):
        each, dtype = self.choice([(), (shape[axis],)]), self.choice(["i1", "i1", "u1"])
        levels = self.numbers.normal(0, self.choice([10, 40]), shape).clip(-128, 127) + 128 * (dtype == "u1")
        zeros = self.numbers.integers(-3, 4, each) * self.choice([0, 0, 1]) + 128 * (dtype == "u1")
        scales = 2.0 ** -self.numbers.integers(7, 9, each)
        stored = self.constant(levels, dtype), self.constant(scales, "f4"), self.constant(zeros, dtype)
        return self.add("DequantizeLinear", *stored, axis=axis)

    def bias(self, *shape):
        return self.constant(self.numbers.integers(-999, 999, shape) / 2 ** self.choice([11, 14]), "f4")

    def conv(self, x, channels):
        groups, size = self.choice([1, 1, channels, 2 - channels % 2]), self.choice([1, 3])
        outputs = groups * self.choice([1, 1, 2]) if groups == channels else self.choice([6, 18, 32])
        weights, pads = self.weights((outputs, channels // groups, size, size), 0), [size // 2] * 2
        if self.random() < 0.3:
            x, pads = self.add("Pad", x, self.constant([0, 0, *pads] * 2)), [0, 0]
        return self.add("Conv", x, weights, self.bias(outputs), group=groups, pads=pads * 2), outputs

    def dense(self, x, channels):
        y = self.add(
            "MatMul",
            self.add("Transpose", self.rounded(x), perm=[0, 2, 3, 1]),
            self.weights((channels, 18), 1),
        )
        return self.add("Transpose", self.add("Add", y, self.bias(18)), perm=[0, 3, 1, 2]), 18

    def transposed(self, x, channels):
        y = self.add(
            "ConvTranspose", x, self.weights((channels, 6, 3, 3), 1), strides=[2, 2], pads=[1, 1, 0, 0]
        )
        return self.add("MaxPool", self.rounded(y), kernel_shape=[2, 2], strides=[2, 2]), 6

    def binary(self, x, channels):
        others = [name for name, count in self.pool if count == channels] + [self.bias(channels, 1, 1)]
        return self.add(self.choice(["Add", "Add", "Mul", "Sub"]), x, self.choice(others)), channels

    def unary(self, x, channels):
        return self.add(self.choice(["Relu", "Neg", "Abs", "Identity"]), x), channels

    def pooled(self, x, channels):
        options = self.choice([{}, {"count_include_pad": 1}])
        op = "AveragePool" if options else "MaxPool"
        return self.add(op, x, kernel_shape=[2, 2], pads=[0, 1, 1, 0], **options), channels

    def joined(self, x, channels):
        other, count = self.choice(self.pool)
        return self.add("Concat", x, other, axis=1), channels + count

    def sliced(self, x, channels):
        step = self.choice([1, 2])
        return self.add("Slice", x, *map(self.constant, ([0], [5], [1], [step]))), len(
            range(channels)[:5:step]
        )


def random_network(seed):
    g = _Network(seed)
    rules = [*[g.conv] * 4, g.dense, g.transposed, *[g.binary, g.unary] * 2, g.pooled, g.joined, g.sliced]
    for _ in range(g.randint(2, 7)):
        y, channels = (rule := g.choice(rules))(*g.choice(g.pool[-2:]))
        keeps_levels = rule in (g.unary, g.joined, g.sliced) and g.random() < 0.5
        g.pool.append((y if keeps_levels else g.rounded(y), channels))
    read = {name for node in g.nodes for name in node.input}
    outputs = [helper.make_empty_tensor_value_info(name) for name, _ in g.pool if name not in read]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 6, "h", "w"])]
    graph = helper.make_graph(g.nodes, "network", inputs, outputs, g.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def check_network(seed, **options):
    """Against the references of the file's own ops."""
    model = random_network(seed)
    loaded, program = tallow.load(model.SerializeToString(), winograd=False, **options), open_program(model)
    for x in IMAGES:
        expected = Interpreter().run(program, {"x": x})
        for name, y in loaded.run({"x": x}).items():
            np.testing.assert_array_equal(y, expected[name], f"seed {seed}, {name}")
