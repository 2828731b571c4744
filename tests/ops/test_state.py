"""State is updated in place, and every reader sees the version that the graph gives it."""

import random
import tracemalloc

import numpy as np
import pytest
from kernel_checks import conv, every_isa, whole
from reference_device import REFERENCE

from tallow import DeviceError, InputError
from tallow.driver import counters, trace
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import FLOAT32, INT64, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.interpreter import interpret
from tallow.ops.linear import MatMul
from tallow.ops.movement import Gather, Repeat
from tallow.ops.state import WriteRows
from tallow.runtime.graph_runner import GraphRunner


def graph_of(build, *types):
    """`build` gives the outputs and the states. A type is a dtype and sizes, where a string is symbolic."""
    symbols = {size: variable(size) for _, *shape in types for size in shape if isinstance(size, str)}
    g = GraphBuilder(SizeFacts(dict.fromkeys(symbols.values(), 64), guessed=True))
    inputs = [
        g.input(f"x{i}", TensorType(np.dtype(dtype), tuple(symbols.get(size, size) for size in shape)))
        for i, (dtype, *shape) in enumerate(types)
    ]
    return g.finish(*build(g, *inputs))


def write(g, x, indices, rows, axis=0):
    return g.apply(
        WriteRows(axis), x, indices if hasattr(indices, "type") else constant(indices, INT64), rows
    )


def add(g, a, b):
    return g.pointwise(lambda a, b: a + b, a, b)


def check(runner, *inputs):
    """Compares a call with the references, which change nothing in place. Gives the steps that ran."""
    expected, steps = interpret(runner.graph, [x.copy() for x in inputs]), []
    with trace.listening(lambda span: steps.append(span.detail)):
        outputs = runner.run(*inputs)
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    assert all(outputs[target] is inputs[source] for source, target in runner.graph.states.items())
    return [step for step in steps if isinstance(step, trace.StepReport)]


def copies(steps):
    return sum("state is copied" in reason for step in steps for reason in step.declined)


def cache_graph(dtype="f4"):
    def build(g, cache, slots, rows):
        updated = write(g, cache, slots, rows, axis=1)
        return [g.apply(Gather(1), updated, slots)], {cache: updated}

    return graph_of(build, (dtype, "h", "capacity", "d"), ("i8", "n"), (dtype, "h", "n", "d"))


def test_the_reference_replaces_rows_and_the_last_of_equal_indices_wins():
    x, rows = np.zeros((2, 3), int), np.array([[1, 2, 3], [4, 5, 6]])
    assert WriteRows(1).reference(x, np.array([2, 0, 2]), rows).tolist() == [[2, 0, 3], [5, 0, 6]]
    assert not x.any()


def test_a_thousand_updates_take_one_binding_and_copy_nothing():
    runner = GraphRunner(cache_graph(), threads=2)
    cache, tokens = np.zeros((4, 1000, 64), "f4"), whole(1000, 4, 1, 64)
    before = counters.stats()
    steps = check(runner, cache, np.array([0]), tokens[0])
    assert [step.algorithm for step in steps] == ["write rows", "gather"]
    assert sum(step.traffic for step in steps) < cache.nbytes / 100
    tracemalloc.start()
    try:
        for slot, token in enumerate(tokens):
            read, updated = runner.run(cache, np.array([slot]), token)
            assert updated is cache
            assert (read == token).all()
        assert tracemalloc.get_traced_memory()[1] < cache.nbytes / 10
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(cache, tokens[:, :, 0].swapaxes(0, 1))
    assert counters.stats().bindings - before.bindings == 1


def test_queued_updates_follow_each_other():
    def build(g, total, x):
        return [], {total: write(g, total, [0], add(g, total, x))}

    runner, total = GraphRunner(graph_of(build, ("f4", 1, 5), ("f4", 1, 5))), np.zeros((1, 5), "f4")
    calls = [runner.submit(total, np.full((1, 5), step, "f4")) for step in range(50)]
    assert all(call.result()[0] is total for call in calls)
    assert (total == sum(range(50))).all()


@every_isa
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_rows_of_every_width(isa, dtype):
    runner, choose = (
        GraphRunner(cache_graph(dtype), threads=3, isa=isa, guard_pages="both"),
        np.random.default_rng(0),
    )
    sizes = [(2, 7, 3, d) for d in (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65)]
    for h, capacity, n, d in [*sizes, (1, 1, 1, 1), (3, 5, 0, 4), (0, 5, 2, 4), (3, 11, 97, 4099)]:
        cache, rows = (choose.integers(0, 200, (h, size, d)).astype(dtype) for size in (capacity, n))
        steps = check(runner, cache, choose.integers(0, capacity, n), rows)
        assert not any("NumPy" in step.algorithm for step in steps)


def test_a_dtype_without_a_kernel_is_still_updated():
    cache = np.zeros((2, 3, 2), "c16")
    check(GraphRunner(cache_graph("c16")), cache, np.array([2]), np.full((2, 1, 2), 1j))
    assert (cache[:, 2] == 1j).all()


@pytest.mark.parametrize("bad", [11, -1, 2**40, -(2**63)])
def test_a_bad_index_is_named_and_nothing_is_written(bad):
    runner = GraphRunner(cache_graph(), threads=3)
    inputs = [np.zeros((3, 11, 4099), "f4"), np.array([*[1] * 95, bad, 12]), np.ones((3, 97, 4099), "f4")]
    for run in (runner.run, lambda *arrays: interpret(runner.graph, arrays)):
        with pytest.raises(InputError, match=f"index {bad} is out of range for an axis of size 11"):
            run(*inputs)
    assert not inputs[0].any()


def test_rows_written_to_a_plain_input_go_to_a_copy():
    runner = GraphRunner(graph_of(lambda g, x, y: ([write(g, x, [1], y)], {}), ("f4", 3, 5), ("f4", 1, 5)))
    check(runner, x := whole(3, 5), np.full((1, 5), 9, "f4"))
    np.testing.assert_array_equal(x, whole(3, 5))


def row(g, x, index):
    return g.slice(x, 0, index, 1)


def old_read_after_the_write(g, x, y):
    new = write(g, x, [1], y)
    return [add(g, new, new), add(g, x, x)], {x: new}


def both_versions_in_one_op(g, x, y):
    new = write(g, x, [1], y)
    return [add(g, row(g, x, 1), row(g, new, 1))], {x: new}


def old_version_as_an_output(g, x, y):
    return [g.transpose(x, (1, 0))], {x: write(g, x, [1], y)}


def rows_from_the_state_itself(g, x, y):
    return [], {x: write(g, x, [1, 2, 3], g.slice(x, 0, 0, 3))}


def a_discarded_branch(g, x, y):
    new = write(g, x, [1], y)
    return [write(g, x, [2], y)], {x: new}


def written_through_a_reshape(g, x, y):
    flat = write(g, g.reshape(x, (16,)), [0, 5, 10, 15], g.reshape(y, (4,)))
    return [add(g, x, x), flat], {x: g.reshape(flat, (4, 4))}


def each_version_rearranged(g, x, y):
    old = g.apply(Gather(0), g.slice(x, 1, 0, 2, 2), constant([1, 0], INT64))
    new = write(g, x, [1], y)
    return [old, g.apply(Gather(0), g.slice(new, 1, 0, 2, 2), constant([1, 0], INT64))], {x: new}


def a_product_fused_with_a_later_read(g, x, y):
    old = g.apply(MatMul(), x, constant(whole(4, 4)))
    new = write(g, x, [1], y)
    return [add(g, old, new)], {x: new}


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (old_read_after_the_write, 0),
        (a_discarded_branch, 0),
        (written_through_a_reshape, 0),
        (each_version_rearranged, 0),
        (both_versions_in_one_op, 1),
        (old_version_as_an_output, 1),
        (rows_from_the_state_itself, 1),
        (a_product_fused_with_a_later_read, 1),
    ],
)
def test_readers_see_their_version_and_get_a_copy_only_if_no_order_serves(build, count):
    runner = GraphRunner(graph_of(build, ("f4", 4, 4), ("f4", 1, 4)), guard_pages="after")
    state = np.arange(16, dtype="f4").reshape(4, 4)
    assert copies(check(runner, state, np.full((1, 4), 99, "f4"))) == count


def test_two_states_swap_rows():
    def build(g, a, b):
        return [], {a: write(g, a, [0], row(g, b, 0)), b: write(g, b, [0], row(g, a, 0))}

    runner = GraphRunner(graph_of(build, ("f4", 2, 3), ("f4", 2, 3)))
    assert copies(check(runner, np.zeros((2, 3), "f4"), np.ones((2, 3), "f4"))) == 1


@pytest.mark.parametrize("is_separable", [False, True])
def test_a_kernel_does_not_absorb_a_read_from_before_a_write(is_separable):
    def build(g, x, y):
        early = conv(g, x, 64, (1, 1)) if is_separable else g.apply(Repeat((1, 1, 2, 2)), x)
        new = write(g, x, [1], y, axis=3)
        return [conv(g, early, 64, groups=64 if is_separable else 1)], {x: new}

    def channels_last(g, x, y):
        early = conv(g, g.transpose(x, (0, 3, 1, 2)), 64, (1, 1), bias=False)
        new = write(g, x, [1], g.reshape(y, (1, 1, 128, 64)), axis=1)
        return [g.transpose(conv(g, early, 64, groups=64), (0, 2, 3, 1))], {x: new}

    shape = (1, 128, 128, 64) if is_separable else (1, 64, 16, 16)
    state, rows = whole(*shape), np.full((1, 64, shape[2], 1), 50, "f4")
    graph = graph_of(channels_last if is_separable else build, ("f4", *shape), ("f4", *rows.shape))
    expected = interpret(graph, [state, rows])[0]
    np.testing.assert_allclose(GraphRunner(graph, threads=1).run(state, rows)[0], expected, atol=0.1)


def random_program(g, *inputs, seed):
    choose, versions, values = random.Random(seed), {x: x for x in inputs[:2]}, list(inputs)
    for _ in range(14):
        a, b, kind = choose.choice(values), choose.choice(values), choose.randrange(8)
        if kind < 3:
            state = choose.choice(inputs[:2])
            rows = g.slice(b, kind % 2, choose.randrange(3), 2)
            versions[state] = write(g, versions[state], choose.sample(range(4), 2), rows, kind % 2)
            values.append(versions[state])
        elif kind == 3:
            values.append(write(g, a, [2], row(g, b, 0)))
        elif kind == 4:
            values.append(g.reshape(g.transpose(g.reshape(a, (2, 8)), (1, 0)), (4, 4)))
        elif kind == 5:
            values.append(g.concat([g.slice(a, 0, 2, 2), g.slice(b, 0, 0, 2)], 0))
        else:
            values.append(g.transpose(a, (1, 0)) if kind == 6 else add(g, a, b))
    return choose.sample(values, 4), versions


def test_random_programs_agree_with_the_references():
    for seed in range(60):
        graph = graph_of(lambda *given, seed=seed: random_program(*given, seed=seed), *[("f4", 4, 4)] * 3)
        runner, inputs = GraphRunner(graph), list(np.arange(48, dtype="f4").reshape(3, 4, 4))
        for _ in range(2):
            check(runner, *inputs)


def test_arrays_that_cannot_be_updated_in_place_are_refused():
    runner, slots, rows = GraphRunner(cache_graph()), np.array([0]), np.ones((1, 1, 4), "f4")
    cache, locked = np.zeros((1, 4, 4), "f4"), np.frombuffer(bytes(64), "f4").reshape(1, 4, 4)
    for call in (runner.run, runner.submit):
        for state in (locked, cache.swapaxes(1, 2)):
            with pytest.raises(InputError, match="input 0 is state, and can't be updated in place"):
                call(state, slots, rows)
        with pytest.raises(InputError, match="inputs 0 and 2 share memory"):
            call(cache, slots, cache[:, 3:])
    assert not cache.any()


@pytest.mark.parametrize(
    "update",
    [
        lambda g, x, y: add(g, x, y),
        lambda g, x, y: write(g, y, [0, 1], x),
        lambda g, x, y: g.reshape(x, (4,)),
    ],
)
def test_an_output_that_is_not_a_version_of_its_state_is_refused(update):
    with pytest.raises(InputError, match="is not the state 'x0' with rows written into it"):
        graph_of(lambda g, x, y: ([], {x: update(g, x, y)}), ("f4", 2, 2), ("f4", 2, 2))


def test_rows_of_the_wrong_type_are_refused():
    for rows, cause in [(np.zeros((2, 3), FLOAT32), "would fit"), (np.zeros((1, 3)), "can't write float64")]:
        with pytest.raises(InputError, match=cause):
            graph_of(lambda g, x, rows=rows: ([], {x: write(g, x, [0], constant(rows))}), ("f4", 2, 3))


def test_a_choice_of_outputs_keeps_the_update():
    graph = cache_graph()
    assert graph.copy(graph.outputs[1:]).states == {0: 0}
    with pytest.raises(InputError, match="the state 'x0' would not be updated"):
        graph.copy(graph.outputs[:1])


def test_a_device_without_state_refuses():
    with pytest.raises(DeviceError, match="reference can't update state in place"):
        GraphRunner(cache_graph(), REFERENCE)
