"""State that stays on the device, and attention over a KV cache."""

import numpy as np
import pytest

from tallow import InputError
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import FLOAT32, INT32, INT64, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.kv_cache import Step, append_and_attend, cache_shapes
from tallow.ops.interpreter import interpret
from tallow.ops.kv_cache import CachedAttention
from tallow.ops.state import WriteRows
from tallow.runtime.graph_runner import GraphRunner
from targets.gpu.checks import Check, reported_steps

TABLE = np.int32([[4, 0, 2, 5], [3, 1, -7, 99]])


def write_twice(g, x, rows):
    return g.apply(WriteRows(0), x, constant(np.random.default_rng(0).integers(0, 21, 40)), rows)


def attend_to_all(g, q, keys, values):
    table, first, stop = (constant(np.int32(each)) for each in ([[0]], [0], [keys.shape[2]]))
    return g.apply(CachedAttention(0.05), q, keys, values, table, first, first, stop)


def layer(gpu, dtype, heads=(10, 2), depth=5, width=70, **options):
    tokens = variable("tokens")
    g = GraphBuilder(SizeFacts({tokens: 64}, guessed=True))
    shapes = (heads[0], depth), (heads[1], depth), (heads[1], width)
    rows = [g.input(f"x{i}", TensorType(FLOAT32, (tokens, *shape))) for i, shape in enumerate(shapes)]
    sizes = cache_shapes(6, heads[1], depth, width)
    caches = [g.input(f"cache{i}", TensorType(np.dtype(dtype), shape)) for i, shape in enumerate(sizes)]
    step = [g.input(f"s{i}", TensorType(INT32, s)) for i, s in enumerate((TABLE.shape, (tokens,), (tokens,)))]
    y, *updated = append_and_attend(g, *rows, *caches, Step(*step), **options)
    runner = GraphRunner(g.finish([y], dict(zip(caches, updated, strict=True))), gpu, 1, guard_pages="after")
    return runner, shapes, [np.full(shape, np.nan, dtype) for shape in sizes]


@pytest.mark.parametrize(
    ("dtype", "kind", "options"),
    [("f2", "discrete", {}), ("f2", "without halves", {"window": 7}), ("f4", "software", {"softcap": 2.0})],
)
def test_a_cache_on_the_device_follows_the_reference(gpu, pretend, dtype, kind, options):
    pretend(has_halves=False) if kind == "without halves" else pretend(kind)
    runner, shapes, expected = layer(gpu, dtype, **options)
    caches, rng = [gpu.keep(cache.copy()) for cache in expected], np.random.default_rng(0)
    for first, second in ((range(67), range(3)), ([67], []), (range(68, 128), range(3, 64))):
        sequences = np.int32([0] * len(first) + [-1] + [1] * len(second))
        step = TABLE, sequences, np.int32([*first, 9999, *second])
        rows = [rng.standard_normal((len(sequences), *shape), FLOAT32) for shape in shapes]
        y, *expected = interpret(runner.graph, [*rows, *expected, *step])
        with reported_steps() as steps:
            results = runner.run(*rows, *caches, *step)
        np.testing.assert_allclose(results[0], y, atol=3e-6)
        assert results[1] is caches[0] and all(step.device != "cpu" for step in steps)
        assert not any("copy" in step.algorithm for step in steps)
    for cache, wanted in zip(caches, expected, strict=True):
        np.testing.assert_array_equal(cache.numpy(), wanted, strict=True)


def test_a_place_outside_the_cache_is_refused_and_the_cache_lives_on(gpu):
    runner, shapes, fresh = layer(gpu, "f2")
    caches, rows = [gpu.empty(x.shape, x.dtype) for x in fresh], [np.ones((1, *s), FLOAT32) for s in shapes]
    for sequence, position, index in (
        (2, 0, 2),
        (-2, 0, -2),
        (0, 128, 128),
        (0, -1, -1),
        (1, 64, -7),
        (1, 96, 99),
    ):
        with pytest.raises(InputError, match=f"index {index} is out of range"):
            runner.run(*rows, *caches, TABLE, np.int32([sequence]), np.int32([position]))
    assert (runner.run(*rows, *caches, TABLE, np.int32([1]), np.int32([0]))[0] == 1).all()


def test_a_bias_may_hide_every_position():
    def build(g, q, keys, values, bias):
        table, sequences, starts, stops = map(
            constant, map(np.int32, ([[1], [0]], [1, 0, 0], [0, 2, 5], [70, 9, 5]))
        )
        return g.apply(CachedAttention(0.1), q, keys, values, table, sequences, starts, stops, bias)

    check = Check(build, (3, 3, 6), (2, 3, 70, 6), (2, 3, 70, 2), (3, 1, 70), atol=1e-5)
    *inputs, bias = check.inputs()
    bias[0, 0, :66] = bias[1] = -np.inf
    check.on(*inputs, bias)


@pytest.mark.parametrize("axis", [0, 1])
def test_of_equal_indices_the_last_wins(axis):
    shapes = [(7, 3), ("n",), ("n", 3)] if axis == 0 else [(3, 7), ("n",), (3, "n")]
    check = Check(lambda g, *inputs: g.apply(WriteRows(axis), *inputs), *shapes, dtypes=["i4", "i8", "i4"])
    for count in (0, 1, 131):
        x, _, rows = check.inputs(n=count)
        check.on(x, np.random.default_rng(0).integers(0, 6, count), rows)


@pytest.mark.parametrize("crosses", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_state_is_updated_wherever_it_lies_and_is_read(gpu, on_device, crosses):
    g = GraphBuilder(SizeFacts())
    state, at = g.input("state", TensorType(FLOAT32, (3, 2))), g.input("at", TensorType(INT64, (1,)))
    first = g.slice(g.cast(g.cast(state, np.dtype("f8")), FLOAT32) if crosses else state, 0, 0, 1)
    updated = g.apply(WriteRows(0), state, at, g.pointwise(lambda x: x + 1, first))
    runner = GraphRunner(g.finish([first], {state: updated}), gpu, 1)
    array = np.zeros((3, 2), FLOAT32)
    array = gpu.keep(array) if on_device else array
    seen = [runner.run(array, np.array([row]))[0][0, 0] for row in (0, 0, 2)]
    assert seen == [0, 1, 2]
    assert np.asarray(array.numpy() if on_device else array)[:, 1].tolist() == [2, 0, 3]
