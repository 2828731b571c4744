"""Long sums against float64. Like terms are the hard case: each addition then rounds the same way."""

import numpy as np
import pytest
from kernel_checks import Check, every_isa, inside
from targets.cpu.sequence.checks import TypedCheck, noise, run_node

from tallow.ops.builder import constant
from tallow.ops.compose import windows
from tallow.ops.compose.arithmetic import swap_last
from tallow.ops.compose.attention import attention
from tallow.ops.compose.resize import Method, Target, resize
from tallow.ops.host import HostOp
from tallow.ops.interpreter import interpret
from tallow.ops.linear import MatMul
from tallow.ops.reductions import Normalize, Reduce, Softmax
from tallow.ops.scans import Accumulate, Scatter

LIMIT = 1e-5
MILLION = 1_000_003


def level(*shape, axis=0):
    """Constant but for `axis`, along which the numbers differ, so that some round badly."""
    numbers = np.random.default_rng(shape).uniform(0.5, 1, shape[axis]).astype(np.float32)
    return np.broadcast_to(numbers.reshape(-1, *[1] * (len(shape) - axis - 1)), shape).copy()


def assert_accurate(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=LIMIT, atol=0)


def window(*sizes, stride=1):
    rank = len(sizes)
    return windows.Window(sizes, (stride,) * rank, (1,) * rank, (0,) * rank, (0,) * rank)


def test_the_check_refuses_an_op_that_runs_in_numpy():
    check = Check(lambda g, x: g.apply(HostOp("Negate", np.negative, (x.type,)), x), (3,))
    with pytest.raises(AssertionError, match="Negate in NumPy"):
        check.at()


@every_isa
def test_matmul_at_every_number_of_runs(isa):
    def build(g, a, b):
        return g.apply(MatMul(), a, swap_last(g, b))

    exact = Check(build, ("m", "k"), ("n", "k"), isa=isa)
    for depth in (512, 513, 16384, 16385, 64 * 256, 65 * 256, 96 * 256, 96 * 256 + 1, 97 * 256, 40_009):
        exact.at(m=1 + depth % 13, k=depth, n=3 + depth % 67)
        a, b = level(9, depth), level(17, depth)
        assert_accurate(exact.run(a, b)[0], np.outer(a[:, 0], b[:, 0]).astype(float) * depth)
    assert "packed matmul" in exact.algorithms


def test_a_gram_matrix_of_a_million_terms():
    x = level(5, MILLION)
    (gram,) = run_node("Einsum", [x, x], fed=(0, 1), equation="ik,jk->ij")
    assert_accurate(gram, np.outer(x[:, 0].astype(float), x[:, 0]) * MILLION)


@every_isa
@pytest.mark.parametrize("depth", ["k", 20_011])
def test_a_matrix_by_a_vector(isa, depth):
    check = Check(lambda g, a, b: g.apply(MatMul(), a, swap_last(g, b)), (5, depth), (1, depth), isa=isa)
    length = MILLION if depth == "k" else depth
    a, b = level(5, length), level(1, length)
    assert_accurate(check.at(k=20_011).run(a, b)[0], a[:, :1].astype(float) * b[0, 0] * length)
    assert check.algorithms == {"matrix by vector"}


@every_isa
@pytest.mark.parametrize(
    "algorithm, channels, outputs, sizes, groups",
    [
        ("implicit GEMM", 1, 5, (20_011,), 1),
        ("implicit GEMM", 4100, 5, (3, 3), 1),
        ("1x1 matmul", 50_021, 5, (1, 1), 1),
        ("few output channels", 50_021, 2, (1, 2), 1),
        ("few output channels", 17, 2, (71, 73), 1),
        ("few input channels", 3, 5, (32, 32), 1),
        ("few input channels", 3, 5, (151, 149), 1),
        ("few input channels, planar", 3, 5, (151, 149), 1),
        ("depthwise", 5, 5, (31, 31), 5),
        ("depthwise", 5, 5, (4001, 7), 5),
    ],
)
def test_convolution(isa, algorithm, channels, outputs, sizes, groups):
    weight = level(outputs, channels // groups, *sizes)

    def build(g, x):
        y = windows.conv(g, x, constant(weight), None, window(*sizes), groups)
        return y if "planar" in algorithm else inside(g, y)

    x = level(2, channels, *(size + 1 for size in sizes))
    check = Check(build, x.shape, isa=isa)
    (y,) = check.run(x)
    assert algorithm in check.algorithms
    expected = np.outer(x.reshape(2, -1)[:, 0], weight.reshape(outputs, -1).sum(1, float))
    y = y if "planar" in algorithm else np.moveaxis(y, -1, 1)
    assert_accurate(y.reshape(2, outputs, -1), np.repeat(expected[..., None], 2 ** len(sizes), -1))
    x = np.abs(noise(*x.shape))  # Equal terms would hide a run that is taken twice, for one left out.
    np.testing.assert_allclose(check.run(x)[0], interpret(check.graph, [x])[0], rtol=2e-6)


@every_isa
def test_winograd_over_many_channels(isa):
    weight, x = level(16, 2051, 3, 3), level(2, 2051, 10, 10)
    check = Check(lambda g, x: windows.conv(g, x, constant(weight), None, window(3, 3)), x.shape, isa=isa)
    expected = np.outer(x[:, 0, 0, 0], weight.sum((1, 2, 3), float))[..., None, None]
    assert_accurate(check.run(x)[0], np.broadcast_to(expected, (2, 16, 8, 8)))
    assert any(name.startswith("winograd") for name in check.algorithms)


@every_isa
@pytest.mark.parametrize("sizes", [(200_003,), (500, 501), (20_011, 5)], ids=str)
def test_average_pooling(isa, sizes):
    x = level(1, 5, *sizes, axis=1)
    check = Check(lambda g, x: windows.pool(g, "mean", x, window(*sizes)), x.shape, isa=isa)
    assert_accurate(check.run(x)[0].ravel(), x.reshape(5, -1)[:, 0])


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_softmax_norms_and_running_sums(axis):
    ops = Reduce("sum", (axis,)), Softmax(axis), Normalize((axis,), 0.0, False), Accumulate("add", axis)
    x = level(MILLION, 2, axis=1) if axis == 0 else level(2, MILLION)
    np.moveaxis(x, axis, 0)[0] = 1
    check, wide = Check(lambda g, x: [g.apply(op, x) for op in ops], ("m", "n")), x.astype(float)
    expected = [
        wide.sum(axis, keepdims=True),
        np.exp(wide) / np.exp(wide).sum(axis, keepdims=True),
        wide / np.sqrt((wide**2).mean(axis, keepdims=True)),
        wide.cumsum(axis),
    ]
    for actual, wanted in zip(check.run(x), expected, strict=True):
        assert np.abs(actual / wanted - 1).max() < LIMIT
    assert np.abs(ops[-1].reference(x) / expected[-1] - 1).max() < LIMIT


@every_isa
@pytest.mark.parametrize("queries", [1, 19])
def test_attention_over_many_keys_or_features(isa, queries):
    types = ("f4", "q", "d"), ("f4", "k", "d"), ("f4", "k", "w"), ("f4", 1, "k")
    check = TypedCheck(lambda g, *x: attention(g, *x[:3], x[3:], scale=1.0), *types, tolerance=LIMIT, isa=isa)
    for keys in (32 * 144, 32 * 144 + 1, 33 * 144 + 1, 64 * 144 + 1, 65 * 144 + 1):
        q, k, v, bias = check.inputs(q=queries, k=keys, d=2, w=3)
        for rise in (-9, 9):  # The maximum comes first, or keeps moving.
            check.on(q, k, v + 3, bias + np.linspace(0, rise, keys, dtype="f4"))
    k, v = level(1, MILLION).T, level(MILLION, 3, axis=1)
    k[0] = 1
    assert_accurate(check.run(level(queries, 1), k, v, 0 * k.T)[0], np.tile(v[0], (queries, 1)))
    check.on(level(queries, 200_003) / 100_000, level(7, 200_003), noise(7, 3), noise(1, 7))


@every_isa
@pytest.mark.parametrize("width", [1, 3, 259])
def test_many_updates_scattered_to_few_rows(isa, width):
    types = ("f4", "rows", width), ("i8", "n"), ("f4", "n", width)
    check = TypedCheck(lambda g, *x: g.apply(Scatter("add"), *x), *types, tolerance=LIMIT, isa=isa)
    for rows, count in (1, 513), (3, 1024), (17, 4001), (1001, 700), (3, MILLION // width):
        indices = np.random.default_rng(count).integers(-rows, rows, count)
        x, updates = noise(rows, width), level(count, width, axis=1)
        hits = np.bincount(indices % rows, minlength=rows)
        expected = x + np.outer(hits, updates[0])
        np.testing.assert_allclose(
            check.on(x, indices, updates).run(x, indices, updates)[0], expected, LIMIT, 1e-6
        )


@pytest.mark.parametrize("axis", [0, 1])
def test_shrinking_with_antialiasing(axis):
    x = level(200_003, 5, axis=1) if axis == 0 else level(5, 200_003)
    check = Check(lambda g, x: resize(g, x, {axis: Target(1)}, Method("linear", antialias=True)), ("m", "n"))
    assert_accurate(check.run(x)[0].ravel(), x.take(0, axis))


def test_host_steps():
    x, weights = level(2, MILLION), level(1, MILLION, 2, axis=2)
    (y,) = run_node("GroupedMatMul", [x, weights, np.zeros((2, 1), np.int64)], opset=29)
    assert_accurate(y[:, 0], np.outer(x[:, 0].astype(float), weights[0, 0]) * MILLION)

    ones, value = np.ones((1, 20_011, 1), np.float32), level(1, 20_011, 3, axis=2)
    attributes = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
    (y,) = run_node("LinearAttention", [ones, ones, value], opset=29, **attributes)
    assert_accurate(y, value.astype(float).cumsum(1))
