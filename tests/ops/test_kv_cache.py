"""The paged KV cache's ops mean what dense causal attention does."""

import numpy as np
import pytest

from tallow import InputError
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import FLOAT32, INT32, TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.kv_cache import Step, append_and_attend, cache_shapes
from tallow.runtime.graph_runner import GraphRunner

TABLE = np.int32([[4, 0, 2], [3, 1, -7]])


def layer(window=None):
    tokens = variable("tokens")
    g = GraphBuilder(SizeFacts({tokens: 64}, guessed=True))
    q, k, v = (
        g.input(name, TensorType(FLOAT32, (tokens, n, 5))) for name, n in zip("qkv", (6, 2, 2), strict=True)
    )
    caches = [
        g.input(f"cache{i}", TensorType(FLOAT32, shape)) for i, shape in enumerate(cache_shapes(5, 2, 5))
    ]
    shapes = TABLE.shape, (tokens,), (tokens,)
    step = Step(*(g.input(f"step{i}", TensorType(INT32, shape)) for i, shape in enumerate(shapes)))
    y, *updated = append_and_attend(g, q, k, v, *caches, step, window=window)
    return GraphRunner(g.finish([y], dict(zip(caches, updated, strict=True))), threads=1)


def dense_attention(q, k, v, window):
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(3, 1)) / np.sqrt(5)
    seen = np.tri(len(q), dtype=bool) & ~np.tri(len(q), k=-(window or len(q)), dtype=bool)
    weights = np.exp(scores) * seen
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v.repeat(3, 1))


def empty_caches():
    return [np.full(shape, np.nan, FLOAT32) for shape in cache_shapes(5, 2, 5)]


@pytest.mark.parametrize("window", [None, 7])
def test_two_sequences_in_chunks_with_padding_match_dense_attention(window):
    rng, runner, caches = np.random.default_rng(0), layer(window), empty_caches()
    q, k, v = (rng.standard_normal((2, 60, heads, 5), FLOAT32) for heads in (6, 2, 2))
    expected = np.stack([dense_attention(q[i], k[i], v[i], window) for i in range(2)])
    for start, stop in (0, 35), (35, 36), (36, 60):
        sequences = np.int32([0, 1]).repeat(stop - start)
        positions = np.tile(np.arange(start, stop, dtype=INT32), 2)
        padded = np.append(sequences, np.int32(-1)), np.append(positions, np.int32(0))
        y = runner.run(*(x[padded] for x in (q, k, v)), *caches, TABLE, *padded)[0]
        np.testing.assert_allclose(y[:-1], expected[sequences, positions], atol=2e-6)
        assert not y[-1].any()


@pytest.mark.parametrize(
    ("sequence", "position", "index"), [(2, 0, 2), (-2, 0, -2), (0, 96, 96), (0, -1, -1), (1, 64, -7)]
)
def test_a_place_outside_the_cache_is_refused_before_any_write(sequence, position, index):
    caches, rows = empty_caches(), [np.ones((2, heads, 5), FLOAT32) for heads in (6, 2, 2)]
    with pytest.raises(InputError, match=f"index {index} is out of range"):
        layer().run(*rows, *caches, TABLE, np.int32([0, sequence]), np.int32([0, position]))
    assert all(np.isnan(cache).all() for cache in caches)
