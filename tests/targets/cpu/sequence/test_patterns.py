"""The passes that recognise what exporters spell out. Each result is compared with the graph as it was."""

import math

import numpy as np
import pytest

from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ops.builder import constant
from tallow.ops.compose import activations
from tallow.ops.compose.arithmetic import elementwise, matmul, power, reduce, swap_last
from tallow.ops.interpreter import interpret
from tallow.ops.reductions import Softmax
from tallow.passes import optimize
from targets.cpu.sequence.checks import TypedCheck, assert_close, graph_of, noise

SIZES = {"b": 2, "q": 5, "k": 7}


class Spelt:
    """Arithmetic with one node for each operation."""

    def __init__(self, g):
        self.g = g

    def __getattr__(self, op):
        def apply(*operands):
            return elementwise(
                self.g, op, *(x if isinstance(x, Value) else constant(x, "f4") for x in operands)
            )

        return apply

    def mean(self, x, axis=-1):
        return reduce(self.g, "mean", x, [axis % x.rank])

    def inverse_root(self, x):
        return self.div(1, self.sqrt(self.add(1e-5, x)))

    def softmax(self, x, axis=-1):
        return self.g.apply(Softmax(axis % x.rank), x)

    def scores(self, q, k):
        return matmul(self.g, q, swap_last(self.g, k))


def optimized(build, *types):
    graph = graph_of(lambda g, *inputs: build(Spelt(g), *inputs), *types)
    inputs = [
        noise(*(SIZES.get(n, n) for n in shape), dtype=dtype, seed=i)
        for i, (dtype, *shape) in enumerate(types)
    ]
    result = graph.copy()
    optimize(result)
    for actual, expected in zip(interpret(result, inputs), interpret(graph, inputs), strict=True):
        assert_close(actual, expected, 2e-6)
    return result


def ops(graph):
    return [node.op.name for node in graph.nodes if node.op.name not in ("Reshape", "Transpose")]


def reasons(graph):
    return " ".join(reason for node in graph.nodes for reason in node.declined)


def torch_norm(s, x, epsilon=1e-5, axis=-1):
    centred = s.sub(x, s.mean(x))
    return s.div(centred, s.sqrt(s.add(s.mean(power(s.g, centred, constant(2, "f4")), axis), epsilon)))


def tensorflow_norm(s, x):
    centred = s.sub(x, mean := s.mean(x))
    factor = s.mul(s.inverse_root(s.mean(s.mul(centred, centred))), noise(6))
    return s.add(s.mul(x, factor), s.sub(noise(6, seed=1), s.mul(mean, factor)))


def flax_norm(s, x):
    centred = s.sub(x, s.mean(x, 1))
    return s.mul(centred, s.mul(s.inverse_root(s.mean(s.mul(centred, centred), 1)), noise(6)))


def rms_norm(s, x):
    return s.mul(noise(6), s.mul(x, s.pow(s.add(s.mean(s.mul(x, x)), 1e-6), -0.5)))


@pytest.mark.parametrize("norm", [torch_norm, tensorflow_norm, flax_norm, rms_norm])
def test_a_norm_becomes_one_op(norm):
    assert ops(optimized(norm, ("f4", "b", "q", 6))) == ["Normalize"]


@pytest.mark.parametrize(
    "options, reason", [({"axis": 1}, "different axes"), ({"epsilon": abs(noise(6))}, "epsilon is not one")]
)
def test_a_near_miss_of_a_norm_is_declined(options, reason):
    graph = optimized(lambda s, x: torch_norm(s, x, **options), ("f4", "b", "q", 6))
    assert "Normalize" not in ops(graph) and reason in reasons(graph)


def tanh_step(s, x):
    return s.tanh(s.mul(s.add(x, s.mul(power(s.g, x, constant(3, "f4")), 0.044715)), math.sqrt(2 / math.pi)))


@pytest.mark.parametrize(
    "spelling, approximate",
    [
        (lambda s, x: s.mul(s.mul(x, s.add(s.erf(s.div(x, 2**0.5)), 1)), 0.5), False),
        (lambda s, x: s.mul(x, s.mul(0.5, s.add(1, s.erf(s.mul(0.5**0.5, x))))), False),
        (lambda s, x: s.mul(s.mul(x, 0.5), s.add(tanh_step(s, x), 1)), True),
        (lambda s, x: s.mul(s.mul(x, s.add(s.erf(s.div(x, 1.414)), 1)), 0.5), None),
    ],
)
def test_gelu_takes_one_form_and_a_lookalike_keeps_its_own(spelling, approximate):
    (node,) = optimized(spelling, ("f4", "b", 6)).nodes
    usual = graph_of(lambda g, x: activations.gelu(g, x, approximate=bool(approximate)), ("f4", "b", 6))
    assert (node.op == usual.nodes[0].op) == (approximate is not None)


def bert(s, q, k, v, mask):
    return matmul(s.g, s.softmax(s.add(s.div(s.scores(q, k), 2), s.g.cast(mask, np.dtype("f4")))), v)


def gpt2(s, q, k, v, mask):
    return matmul(s.g, s.softmax(s.g.pointwise(where, mask, s.scores(q, k), constant(-1e30, "f4"))), v)


def torch_sdpa(s, q, k, v, mask):
    scores = matmul(s.g, s.mul(q, 0.7), s.mul(0.7, swap_last(s.g, k)))
    hidden = s.g.pointwise(lambda seen, x: where(seen, 0, x), mask, constant(-np.inf, "f4"))
    weights = s.softmax(s.add(s.add(scores, hidden), np.array([[0], [-np.inf], [0], [0], [0]], "f4")))
    is_nan = s.g.pointwise(lambda x: ~x.equals(x), weights)
    return matmul(s.g, s.g.pointwise(where, is_nan, constant(0, "f4"), weights), v)


def bart(s, q, k, v, mask):
    def flat(x):
        return s.g.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))

    scores = s.g.reshape(s.scores(flat(q), flat(k)), (*q.shape[:3], k.shape[2]))
    return matmul(s.g, s.softmax(flat(s.sub(scores, s.g.cast(mask, np.dtype("f4"))))), flat(v))


def llama(s, q, k, v, mask):
    def repeated(x):
        batch, _, length, size = x.shape
        groups = s.g.reshape(s.g.slice(x, 1, 0, 2), (batch, 2, 1, length, size))
        return s.g.reshape(s.g.expand(groups, (batch, 2, 3, length, size)), x.shape)

    return bert(s, q, repeated(k), repeated(v), mask)


TYPES = ("f4", "b", 6, 5, 4), ("f4", "b", 6, "k", 4), ("f4", "b", 6, "k", 3), ("?", "b", 1, 5, "k")


@pytest.mark.parametrize("spelling", [bert, gpt2, torch_sdpa, bart, llama])
def test_attention_becomes_one_op(spelling):
    graph = optimized(spelling, *TYPES)
    assert not {"MatMul", "Softmax"} & set(ops(graph))
    (node,) = (node for node in graph.nodes if node.op.name == "Attention")
    if spelling is llama:
        assert [x.node.op.name for x in node.inputs[1:3]] == ["Expand"] * 2
    else:
        assert list(node.inputs[:3]) == graph.inputs[:3]


def test_attention_is_fused_where_each_side_spells_the_batch_its_own_way():
    def build(g, q, k, v):
        return matmul(g, g.apply(Softmax(3), matmul(g, q, g.transpose(k, (0, 1, 3, 2)))), v)

    check = TypedCheck(build, *(("f4", batch, 2, 20, 8) for batch in "abc"), tolerance=2e-6)
    assert check.at(a=3, b=3, c=3).algorithms == {"attention by blocks"}


def weights_are_an_output(s, q, k, v, mask):
    return [weights := s.softmax(s.scores(q, k)), matmul(s.g, weights, v)]


def scores_are_an_output(s, q, k, v, mask):
    return [scores := s.scores(q, k), matmul(s.g, s.softmax(scores), v)]


def test_a_classifier_is_not_reported_as_attention():
    assert not reasons(optimized(lambda s, q, k: s.softmax(s.scores(q, k)), *TYPES[:2]))


def over_queries(s, q, k, v, mask):
    return matmul(s.g, s.softmax(s.scores(q, k), -2), v)


@pytest.mark.parametrize(
    "spelling, reason",
    [
        (weights_are_an_output, "softmax's result is a graph output"),
        (scores_are_an_output, "before the softmax is a graph output"),
        (over_queries, "not over the last axis"),
    ],
)
def test_attention_is_declined_with_a_reason(spelling, reason):
    graph = optimized(spelling, *TYPES)
    assert "Attention" not in ops(graph) and reason in reasons(graph)
