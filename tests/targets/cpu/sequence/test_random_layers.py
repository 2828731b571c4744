"""Seeded layers whose batches broadcast, and whose inputs are views, as no exporter would write them."""

import math
import random

import numpy as np
import pytest

from tallow.ir.formula import where
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import elementwise, matmul
from tallow.ops.compose.quantized import integer_matmul
from tallow.ops.reductions import Softmax
from targets.cpu.sequence.checks import TypedCheck

SEEDS = [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 150))]


class Draft:
    """Each input is stored in some order of its axes, and seen through a transpose."""

    def __init__(self, seed):
        self.random, self.types, self.orders = random.Random(seed), [], []
        self.batch = [self.random.choice([1, 2, 3]) for _ in range(self.random.randrange(4))]

    def size(self):
        return self.random.choice([1, 2, 5, 16, 19, 35])

    def thinned(self, shape, share=0.3):
        return [1 if self.random.random() < share else size for size in shape]

    def add(self, dtype, shape):
        order = list(range(len(shape)))
        if self.random.random() < 0.4:
            self.random.shuffle(order)
        self.types.append((dtype, *(shape[axis] for axis in order)))
        self.orders.append(np.argsort(order).tolist())

    def check(self, build, **options):
        def on_views(g, *inputs):
            return build(g, *(g.transpose(x, order) for x, order in zip(inputs, self.orders, strict=True)))

        return TypedCheck(on_views, *self.types, **options).at()


@pytest.mark.parametrize("seed", SEEDS)
def test_spelt_out_attention(seed):
    draft = Draft(seed)
    queries, keys, depth, width = (draft.size() for _ in range(4))
    for plane in ([queries, depth], [depth, keys], [keys, width]):
        draft.add("f4", draft.thinned(draft.batch, 0.15) + plane)
    for dtype in ("f4", "?"):
        draft.add(dtype, draft.thinned([*draft.batch, queries, keys], 0.5))

    def build(g, q, k, v, bias, mask):
        scores = matmul(g, elementwise(g, "mul", q, constant(0.3, "f4")), k)
        if seed % 2 and q.shape[:-2] == k.shape[:-2]:
            flat = (g.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:])) for x in (q, k))
            scores = g.reshape(elementwise(g, "div", matmul(g, *flat), constant(3, "f4")), scores.shape)
        scores = g.pointwise(where, mask, elementwise(g, "sub", scores, bias), constant(-9, "f4"))
        return matmul(g, g.apply(Softmax(scores.rank - 1), scores), v)

    check = draft.check(build, tolerance=1e-5)
    products = [node.output.type.size for node in check.graph.nodes if node.op.name == "MatMul"]
    # A batch of dot products is a sum. Scores that a mask or the values repeat are computed once.
    fuses = len(products) == 2 and products[0] * width == products[1] * keys
    assert ("softmax" not in check.algorithms) == fuses


@pytest.mark.parametrize("seed", SEEDS)
def test_integer_products(seed):
    draft = Draft(seed)
    rows, depth, columns = (draft.size() for _ in range(3))
    left, right = draft.thinned(draft.batch), draft.thinned(draft.batch, 0.6)
    dtypes = [draft.random.choice(["u1", "i1"]) for _ in range(2)]
    draft.add(dtypes[0], [*left, rows, depth])
    draft.add(dtypes[1], [*right, depth, columns])
    draft.add(dtypes[0], draft.thinned([*left, rows, 1], 0.6))
    draft.add(dtypes[1], draft.thinned([*right, 1, columns], 0.6))
    draft.add("f4", draft.thinned([*draft.batch, rows, columns]))

    def build(g, a, b, a_zero, b_zero, scale):
        sums = integer_matmul(g, a, b, a_zero, b_zero if seed % 3 else None)
        return elementwise(g, "mul", g.cast(sums, scale.dtype), scale) if seed % 4 else sums

    draft.check(build)
