"""Each graph is optimised, checked for its expected form, and run on the references before and after."""

import numpy as np
import pytest

from tallow.ir.formula import scalar
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import FLOAT32, INT32, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import windows
from tallow.ops.interpreter import interpret
from tallow.ops.linear import MatMul
from tallow.ops.movement import Pad
from tallow.ops.pointwise import Fused
from tallow.ops.views import Reshape, Transpose
from tallow.passes import optimize

N, W = variable("n"), variable("w")
SIZES = {N: 2, W: 5}
IMAGE = N, 4, 6, W
RNG = np.random.default_rng(0)


def random(*shape):
    return constant(RNG.standard_normal(shape), FLOAT32)


def optimized(build, *shapes):
    g = GraphBuilder(SizeFacts(SIZES))
    inputs = [g.input(f"x{i}", TensorType(FLOAT32, shape)) for i, shape in enumerate(shapes or [IMAGE])]
    outputs = build(g, *inputs)
    plain = g.finish(outputs if isinstance(outputs, list) else [outputs])
    graph = plain.copy()
    optimize(graph)
    arrays = [random(*g.facts.hint(x.shape)).data for x in inputs]
    for actual, expected in zip(interpret(graph, arrays), interpret(plain, arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
    return graph


def names(graph):
    return [node.op.name + "+" * isinstance(node.op, Fused) for node in graph.nodes]


def steps(node):
    formula = node.op.epilogue if isinstance(node.op, Fused) else node.op.formula
    return [step.op for step in formula.instructions if step.op != "constant"]


def conv(g, x, outputs=8):
    window = windows.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    return windows.conv(g, x, random(outputs, x.shape[1], 3, 3), None, window, 1)


def apply(g, name, *operands):
    return g.pointwise(lambda *terms: scalar(name, *terms), *operands)


def test_repeated_work_and_views_that_cancel_are_dropped():
    def build(g, x):
        back = g.apply(Transpose((0, 3, 1, 2)), g.apply(Transpose((0, 2, 3, 1)), x))
        same = g.apply(Reshape(x.shape), g.apply(Reshape((N, 24 * W)), back))
        return [apply(g, "exp", x), apply(g, "exp", same), same]

    graph = optimized(build)
    assert names(graph) == ["Pointwise"] and graph.outputs[0] is graph.outputs[1]


@pytest.mark.parametrize("power, stays", [(2, False), (3, False), (0.5, False), (-1, False), (2.5, True)])
def test_small_powers_are_weakened(power, stays):
    graph = optimized(lambda g, x: apply(g, "pow", x, constant(power, FLOAT32)))
    assert ("pow" in steps(graph.nodes[0])) == stays


@pytest.mark.parametrize(
    "before, fill, folds", [((0, 0, 1, 2), 0, True), ((0, 0, 1, 2), 1, False), ((0, 1, 0, 0), 0, False)]
)
def test_only_spatial_zeros_move_into_a_convolution(before, fill, folds):
    def build(g, x):
        return conv(g, g.apply(Pad(before, (0, 0, 2, 0)), x, constant([[[[fill]]]], FLOAT32)))

    graph = optimized(build)
    assert names(graph) == (["Conv"] if folds else ["Pad", "Conv"])
    assert bool(graph.nodes[-1].declined) != folds


@pytest.mark.parametrize(
    "scale, left",
    [
        (random(8, 1, 1), ["add"]),
        (random(), ["add"]),
        (random(6, 1), ["sub", "mul", "add"]),  # Along the rows, not the channels.
        (constant(1e20, FLOAT32), ["sub", "mul", "add"]),
    ],
)
def test_scales_of_channels_fold_into_weights(scale, left):
    def build(g, x):
        return apply(g, "add", apply(g, "mul", apply(g, "sub", conv(g, x), random(8, 1, 1)), scale), random())

    (node,) = optimized(build).nodes
    assert steps(node) == left


def test_a_shared_result_is_neither_scaled_nor_fused():
    def build(g, x):
        y = conv(g, x)
        return [apply(g, "mul", y, random(8, 1, 1)), y]

    graph = optimized(build)
    assert names(graph) == ["Conv", "Pointwise"] and "graph output" in graph.nodes[0].declined[0]


def test_a_diamond_of_pointwise_ops_becomes_one():
    def build(g, x):
        y = apply(g, "neg", x)
        return apply(g, "mul", apply(g, "tanh", y), apply(g, "abs", y))

    (node,) = optimized(build).nodes
    assert sorted(steps(node)) == ["abs", "mul", "neg", "tanh"]


def test_costly_work_on_a_broadcast_operand_is_done_once():
    graph = optimized(lambda g, x, gate: apply(g, "mul", x, apply(g, "exp", gate)), IMAGE, (N, 4, 1, 1))
    assert list(map(steps, graph.nodes)) == [["exp"], ["mul"]]


def test_a_long_chain_is_cut():
    def build(g, x):
        for _ in range(40):
            x = apply(g, "add", x, random())
        return x

    nodes = optimized(build).nodes
    assert len(nodes) == 4 and max(len(node.inputs) for node in nodes) <= 12


def test_a_residual_joins_the_later_convolution():
    graph = optimized(lambda g, x: apply(g, "add", conv(g, x), conv(g, conv(g, x))))
    assert names(graph) == ["Conv", "Conv", "Conv+"]


@pytest.mark.parametrize(
    "operand, lifts",
    [(shape, True) for shape in [(), (2, 1, 1), (N, 1, 1, 1), (N, 2, 12, 2 * W)]]
    + [(shape, False) for shape in [(12, 1), (2 * W,), (N, 2, 1, 1)]],
)
def test_pointwise_ops_are_lifted_over_a_pixel_shuffle(operand, lifts):
    def build(g, x, given):
        y = windows.depth_to_space(g, conv(g, x), 2, channels_first=True)
        is_static = all(isinstance(size, int) for size in operand)
        return apply(g, "tanh", apply(g, "mul", y, random(*operand) if is_static else given))

    found = names(optimized(build, IMAGE, operand))
    assert ("Conv+" in found, "Pointwise" in found) == (lifts, not lifts)


def test_a_residual_is_lifted_over_the_reshape_after_a_product():
    def build(g, x):
        y = g.apply(MatMul(), g.reshape(x, (N * W, 4)), random(4, 4))
        return apply(g, "add", g.reshape(apply(g, "add", y, random(4)), x.shape), x)

    graph = optimized(build, (N, W, 4))
    assert "Pointwise" not in names(graph) and steps(graph.nodes[-2]) == ["add", "add"]


def test_lifting_never_costs_an_epilogue():
    def build(g, x):
        return g.cast(g.transpose(apply(g, "floor", conv(g, x)), (0, 2, 3, 1)), INT32)

    assert names(optimized(build)) == ["Conv+", "Transpose", "Pointwise"]
