import itertools

import numpy as np
import pytest
from kernel_checks import every_isa

import tallow
from tallow.ir.formula import where
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import add, matmul, swap_last
from tallow.ops.compose.attention import attention, join_heads, split_heads
from tallow.ops.interpreter import interpret
from tallow.ops.reductions import Softmax
from tallow.passes.decompose import decompose
from targets.cpu.sequence.checks import (
    TypedCheck,
    assert_close,
    beside_onnxruntime,
    graph_of,
    noise,
    run_node,
)

# Queries and keys around every vector, block and chunk.
LENGTHS = [
    (1, 1),
    (0, 3),
    (3, 0),
    (20, 0),
    (2, 145),
    (5, 7),
    (8, 17),
    (9, 9),
    (16, 144),
    (17, 300),
    (33, 31),
    (70, 5),
]


def qkv(heads=2, key_heads=2, depth="d", width="w"):
    return (
        ("f4", "b", heads, "q", depth),
        ("f4", "b", key_heads, "k", depth),
        ("f4", "b", key_heads, "k", width),
    )


def test_the_reference_is_the_textbook_formula():
    q, k, v, bias = noise(1, 4, 3, 5), noise(1, 2, 7, 5), noise(1, 2, 7, 6), noise(3, 7)
    graph = graph_of(lambda g, *x: attention(g, *x[:3], x[3:], diagonal=2), *qkv(4, 2, 5), ("f4", "q", "k"))
    weights = np.exp(q @ k.repeat(2, 1).swapaxes(2, 3) / np.float32(5**0.5) + bias) * np.tri(3, 7, 2, "f4")
    expected = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 1)
    assert_close(interpret(graph, [q, k, v, bias])[0], expected, 1e-6)
    assert decompose(graph)
    assert "Attention" not in [node.op.name for node in graph.nodes]
    assert_close(interpret(graph, [q, k, v, bias])[0], expected, 1e-6)


@every_isa
def test_every_length_with_masks_of_every_kind(isa):
    def build(g, q, k, v, *masks):
        return attention(g, q, k, v, masks, scale=0.4, diagonal=k.shape[2] - q.shape[2])

    masks = ("?", "b", 1, 1, "k"), ("f4", 4, "q", "k"), ("f4", "q", 1)
    check = TypedCheck(build, *qkv(4, 2), *masks, tolerance=3e-6, isa=isa).at(b=1, q=9, k=1, d=1, w=1)
    compiled = tallow.stats().kernels_compiled
    for index, (queries, keys) in enumerate(LENGTHS):
        check.at(b=1 + index % 2, q=queries, k=keys, d=(1, 7, 16, 35)[index % 4], w=(67, 3, 32)[index % 3])
    assert {"attention by rows", "attention by blocks"} <= check.algorithms
    assert tallow.stats().kernels_compiled == compiled


@every_isa
def test_groups_of_blocks_over_several_chunks_with_a_query_left_over(isa):
    def build(g, q, k, v, *masks):
        return attention(g, q, k, v, masks, scale=0.4, diagonal=k.shape[2] - q.shape[2])

    masks = ("?", "b", 1, 1, "k"), ("f4", 4, "q", "k"), ("f4", "q", 1)
    check = TypedCheck(build, *qkv(4, 2), *masks, tolerance=3e-6, isa=isa)
    for queries, keys, width in [(49, 49, 32), (50, 146, 10), (401, 292, 12), (290, 450, 1)]:
        check.at(b=1, q=queries, k=keys, d=5, w=width)


def test_heads_are_split_and_joined_without_copies():
    def build(g, x):
        q, k, v = (split_heads(g, g.slice(x, 2, 24 * i, 24), 3) for i in range(3))
        return join_heads(g, attention(g, q, k, v, softcap=2.0))

    check = TypedCheck(build, ("f4", "b", "n", 72), tolerance=2e-6).at(b=2, n=37).at(b=3, n=1)
    assert check.algorithms == {"attention by rows", "attention by blocks"}


@pytest.mark.parametrize("queries", [3, 19])
def test_extreme_scores(queries):
    types = *qkv(1, 1, 4, 4), ("f4", "q", "k")
    check = TypedCheck(lambda g, *x: attention(g, *x[:3], x[3:]), *types, tolerance=2e-6)
    q, k, v, bias = check.inputs(b=1, q=queries, k=300)
    bias[0], bias[1, :200], bias[2] = -np.inf, -np.inf, np.finfo("f4").min
    assert not check.on(q, k, v, bias).run(q, k, v, bias)[0][0, 0, 0].any()
    bias[0], bias[1, 250], bias[2, 3] = np.arange(300) * 50, np.nan, np.inf
    assert np.isnan(check.on(q, k, v, bias).run(q, k, v, bias)[0][0, 0, 1:3]).all()


@every_isa
@pytest.mark.parametrize("queries", [2, 19])
def test_a_guard_against_nan_weights_hides_no_more_than_it_says(isa, queries):
    def build(g, q, k, v, bias):
        weights = g.apply(Softmax(3), add(g, matmul(g, q, swap_last(g, k)), bias))
        is_nan = g.pointwise(lambda x: ~x.equals(x), weights)
        return matmul(g, g.pointwise(where, is_nan, constant(0, "f4"), weights), v)

    check = TypedCheck(build, *qkv(1, 1, 4, 4), ("f4", "q", "k"), tolerance=2e-6, isa=isa)
    for keys, poison, places in itertools.product(
        (3, 4900), (np.nan, np.inf), ([], [0], [1], [2], [3], [0, 1, 2], [2, 3])
    ):
        inputs = check.inputs(b=1, q=queries, k=keys)
        for place in places:
            inputs[place][..., 1, 2] = poison
        inputs[3][0] = -np.inf
        check.on(*inputs)
    assert check.algorithms <= {"attention by rows", "attention by blocks"}


@pytest.mark.parametrize("queries", [2, 19])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_only_a_wholly_masked_query_gives_zeros(queries, dtype):
    q, k, v = (noise(1, 1, length, 4, dtype=dtype) for length in (queries, 5, 5))
    k[..., 3, :] = v[..., 3, :] = np.nan
    seen = np.arange(queries)[:, None].repeat(5, 1) > 0
    (y,) = run_node("Attention", [q, k, v, seen], fed=range(4), opset=23)
    assert not y[0, 0, 0].any() and np.isnan(y[0, 0, 1:]).all()


def test_onnx_attention_with_a_cache():
    inputs = [
        noise(2, 5, 32),
        noise(2, 5, 16, seed=1),
        noise(2, 5, 12),
        noise(5, 11),
        noise(2, 2, 6, 8),
        noise(2, 2, 6, 6),
    ]
    beside_onnxruntime(
        "Attention", inputs, 3, fed=range(6), opset=23, q_num_heads=4, kv_num_heads=2, is_causal=1
    )


@pytest.mark.parametrize(
    "shapes, complaint",
    [
        ([(1, 2, 3, 4), (1, 2, 5, 3), (1, 2, 5, 4)], "differ in their last size"),
        ([(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 6, 4)], "differ in length"),
        ([(1, 3, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4)], "3 query heads can't share 2"),
        ([(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4), (2, 5)], "does not fit 3 queries"),
        ([(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4), (3, 6)], "longer than the 5 keys"),
        ([(1, 3, 4), (1, 5, 4), (1, 5, 4)], "q_num_heads"),
    ],
)
def test_misfits_are_refused(shapes, complaint):
    with pytest.raises(tallow.TallowError, match=complaint):
        run_node("Attention", [noise(*shape) for shape in shapes], opset=23)
