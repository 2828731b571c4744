"""Products move ahead of upsampling and merge only where that is less work, and results stay the same."""

import pickle

import numpy as np
import pytest
from kernel_checks import Check, conv

from tallow.ir.formula import scalar
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.resize import Method, Target, resize
from tallow.ops.interpreter import interpret
from tallow.ops.linear import MatMul
from tallow.passes import optimize

N, H, W = map(variable, "nhw")
SIZES = {N: 2, H: 3, W: 2}
RNG = np.random.default_rng(0)
METHODS = [
    Method(),
    Method(coordinates="align_corners"),
    Method("linear"),
    Method("linear", "align_corners"),
    Method("cubic", exclude_outside=True),
]


def optimized(build, *shapes):
    g = GraphBuilder(SizeFacts(SIZES))
    inputs = [g.input(f"x{i}", TensorType(FLOAT32, shape)) for i, shape in enumerate(shapes)]
    outputs = build(g, *inputs)
    plain = g.finish(outputs if isinstance(outputs, list) else [outputs])
    graph = plain.copy()
    optimize(graph)
    pickle.dumps([node.inputs for node in graph.nodes])  # As the plan cache does with weights.
    arrays = [RNG.standard_normal(g.facts.hint(x.shape), np.float32) for x in inputs]
    for actual, expected in zip(interpret(graph, arrays), interpret(plain, arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max(), strict=True)
    assert weights(graph) <= weights(plain)
    return graph


def products(graph):
    return [node for node in graph.nodes if node.op.name in ("Conv", "MatMul")]


def weights(graph):
    return sum(node.inputs[1].type.size for node in products(graph))


def notes(graph):
    return " ".join(reason for node in graph.nodes for reason in node.declined)


def linear(g, x, outputs, scale=1.0):
    weight = RNG.standard_normal((1,) * (x.rank - 2) + (x.shape[-1], outputs)) * scale
    return g.apply(MatMul(), x, constant(weight, FLOAT32))


def on_tokens(g, x, outputs):
    """A linear layer with a bias on an image's pixels, as a transformer spells it."""
    n, channels, h, w = x.shape
    y = linear(g, g.transpose(g.reshape(x, (n, channels, h * w)), (0, 2, 1)), outputs)
    y = g.pointwise(lambda y, bias: bias + y, y, constant(RNG.standard_normal(outputs), FLOAT32))
    return g.reshape(g.transpose(y, (0, 2, 1)), (n, outputs, h, w))


def scaled(g, x, factor, method=METHODS[2], **region):
    return resize(g, x, {axis: Target(x.shape[axis] * factor, **region) for axis in (2, 3)}, method)


def relu(g, x):
    return g.pointwise(lambda x: scalar("max", x, 0), x)


def pyramid(g, *levels):
    parts = [scaled(g, on_tokens(g, x, 48), 2**i) for i, x in enumerate(levels)]
    return relu(g, conv(g, g.concat(parts[::-1], 1), 48, (1, 1)))


def test_a_pyramids_head_is_one_product_on_each_level():
    graph = optimized(pyramid, (N, 8, 4 * H, 4 * W), (N, 16, 2 * H, 2 * W), (N, 40, H, W))
    assert sorted(node.inputs[1].shape[1:] for node in products(graph)) == [(8, 48), (16, 48), (40, 48)]
    assert not {"Concat", "Pointwise"} & {node.op.name for node in graph.nodes}


@pytest.mark.parametrize("method", METHODS)
def test_the_upsampled_half_of_a_join_is_multiplied_while_small(method):
    def build(g, small, a, b):
        joined = g.concat([a, scaled(g, small, 2, method), b], 1)
        return [conv(g, joined, 32, (1, 1)), conv(g, joined, 24, (1, 1))]

    graph = optimized(build, (N, 128, H, W), (N, 5, 2 * H, 2 * W), (N, 3, 2 * H, 2 * W))
    assert {node.inputs[0].shape for node in products(graph)} == {(N, 128, H, W), (N, 8, 2 * H, 2 * W)}


@pytest.mark.parametrize(
    "build, note",
    [
        (lambda g, x: conv(g, scaled(g, x, 2), 256, (1, 1)), "would save nothing"),
        (lambda g, x: conv(g, scaled(g, x, 2), 4, (3, 3)), ""),
        (lambda g, x: conv(g, scaled(g, x, 2), 4, (1, 1), pad=((1, 0), (0, 0))), ""),
        (lambda g, x: conv(g, scaled(g, x, 2), 4, (1, 1), groups=2), ""),
        (lambda g, x: conv(g, relu(g, scaled(g, x, 2)), 4, (1, 1)), ""),
        (lambda g, x: linear(g, resize(g, x, {3: Target(24)}, METHODS[2]), 4), ""),
        (lambda g, x: linear(g, linear(g, x, 2), 6), ""),
        (lambda g, x: [y := linear(g, x, 9), linear(g, y, 6)], "has other readers"),
        (lambda g, x: linear(g, linear(g, x, 9, 1e-25), 6, 1e13), "could overflow or vanish"),
        (lambda g, x: conv(g, conv(g, x, 8, groups=2), 4, (1, 1)), ""),
    ],
)
def test_what_would_gain_nothing_or_change_the_result_stays(build, note):
    shapes = []

    def recorded(g, x):
        result = build(g, x)
        shapes.extend(node.output.shape for node in products(g))
        return result

    graph = optimized(recorded, (N, 8, H, 6))
    assert [node.output.shape for node in products(graph)] == shapes and note in notes(graph)


def test_what_a_crop_fills_in_is_multiplied_too():
    method = Method("linear", "tf_crop_and_resize", extrapolation=3.0)
    optimized(lambda g, x: conv(g, scaled(g, x, 4, method, start=-0.5, end=1.2), 8, (1, 1)), (N, 64, H, W))


def test_a_long_chain_of_products_is_merged_a_few_at_a_time():
    def build(g, x):
        for _ in range(300):
            x = g.apply(MatMul(), x, constant(np.eye(4)[RNG.permutation(4)], FLOAT32))
        return x

    assert len(products(optimized(build, (N, 4)))) < 60


def random_tree(g, rng, x, factor, depth):
    """An image `factor` times as large as `x`."""
    kind, width = rng.integers(7) if depth else -1, int(rng.choice([3, 16, 48]))

    def below(factor=factor):
        return random_tree(g, rng, x, factor, depth - 1)

    match kind:
        case 0 | 1 if factor > 1:
            return scaled(g, below(factor // 2), 2, METHODS[rng.integers(len(METHODS))])
        case 0 | 2:
            parts = [below() for _ in range(rng.integers(2, 4))]
            return g.concat(parts + parts[: rng.integers(2)], 1)
        case 3:
            return on_tokens(g, below(), width)
        case 4:
            return conv(g, below(), width, (1, 1), bias=bool(rng.integers(2)))
        case 5:
            return conv(g, below(), width)
        case 6:
            return g.transpose(scaled(g, g.transpose(below(), (0, 1, 3, 2)), 1), (0, 1, 3, 2))
    return scaled(g, relu(g, x), factor)


def random_head(seed):
    def build(g, x):
        rng = np.random.default_rng(seed)
        top = random_tree(g, rng, x, 4, 3)
        others = [g.nodes[at].output for at in rng.integers(len(g.nodes), size=seed % 2)]
        return [on_tokens(g, top, 8) if seed % 3 else conv(g, top, 20, (1, 1)), *others]

    return build


@pytest.mark.parametrize("seed", range(60))
def test_random_heads_keep_their_results(seed):
    optimized(random_head(seed), (N, 40, H, W))


@pytest.mark.parametrize("seed", [0, 4, *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 40, 2))])
def test_random_heads_on_kernels(seed):
    Check(random_head(seed), ("n", 40, "h", "w"), tolerance=1e-5).on_images([(1, 1, 1), (0, 2, 2), (2, 3, 5)])


def test_parts_whose_sizes_are_spelt_differently():
    def build(g, fine, coarse):
        fixed = g.reshape(on_tokens(g, fine, 48), (1, 48, *fine.shape[2:]))
        up = scaled(g, on_tokens(g, coarse, 48), 2)
        return [relu(g, conv(g, g.concat(parts, 1), 48, (1, 1))) for parts in ([fixed, up], [up, fixed])]

    Check(build, ("n", 8, "a", "b"), ("n", 16, "h", "w"), tolerance=1e-5).at(n=1, a=6, b=10, h=3, w=5)
