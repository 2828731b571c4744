"""The kernels of the paged KV cache, against its references and between guard pages."""

import numpy as np
import pytest
from kernel_checks import every_isa

from tallow import InputError
from tallow.driver import trace
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.interpreter import interpret
from tallow.ops.kv_cache import CachedAttention, KeepSlots, WriteCache
from tallow.ops.rotary import Rotate
from tallow.runtime.graph_runner import GraphRunner
from targets.cpu.sequence.checks import TypedCheck, graph_of, noise


class OneOp:
    """Runs an op on arrays like these, with any number of tokens in the arguments at `per_token`."""

    def __init__(self, op, arrays, per_token, isa):
        tokens = variable("tokens")
        g = GraphBuilder(SizeFacts({tokens: 64}, guessed=True))
        shapes = [(tokens, *x.shape[1:]) if at in per_token else x.shape for at, x in enumerate(arrays)]
        inputs = [g.input(f"x{at}", TensorType(x.dtype, shapes[at])) for at, x in enumerate(arrays)]
        graph, self.op = g.finish([g.apply(op, *inputs)]), op
        self.runners = [
            GraphRunner(graph, threads=threads, guard_pages=side, isa=isa)
            for threads, side in ((1, "after"), (3, "before"))
        ]

    def __call__(self, *arrays):
        steps = []
        with trace.listening(lambda span: steps.append(span.phase)):
            (alone,), (shared,) = (runner.run(*arrays) for runner in self.runners)
        assert "host steps" not in steps
        assert alone.tobytes() == shared.tobytes()
        return alone


def attention_inputs(spans, *, heads=2, group=3, depth=64, width=64, dtype="f2", turned=True, slots=32):
    """`spans` lists (sequence, start, stop). What no token sees is NaN, or an entry of -9 in the table."""
    rng = np.random.default_rng(0)
    sequences, starts, stops = np.int32(spans).reshape(-1, 3).T.copy()
    columns = -(-max(stops.max(initial=0), 1) // slots)
    pages = rng.permutation(3 * columns).reshape(3, columns).astype("i4")
    keys, values = (np.full((3 * columns, heads, slots, size), np.nan, dtype) for size in (depth, width))
    seen, table = np.zeros((3, columns * slots), bool), np.full_like(pages, -9)
    for sequence, start, stop in spans:
        seen[sequence, start:stop] |= sequence >= 0
    rows, positions = np.nonzero(seen)
    table[rows, positions // slots] = used = pages[rows, positions // slots]
    for cache in keys, values:
        cache[used, :, positions % slots] = rng.standard_normal((len(used), heads, cache.shape[3]), "f4")
    q = rng.standard_normal((len(spans), heads * group, depth), "f4")
    return [q, keys.swapaxes(2, 3).copy() if turned else keys, values, table, sequences, starts, stops]


def causal(sequence, first, count, window=10**6):
    return [(sequence, max(stop - window, 0), stop) for stop in range(first + 1, first + count + 1)]


# A prompt across a segment's end, one that starts, lone tokens, padding, a window, and spans out of order.
MIXED = [
    *causal(0, 241, 23),
    *causal(1, 0, 18),
    (2, 0, 601),
    (-1, 0, 5),
    (2, 9, 9),
    *causal(1, 500, 19, window=13),
    (1, 590, 592),
    (1, 300, 301),
    (0, 255, 257),
]
LAYERS = {
    "usual": {},
    "odd": {"heads": 1, "group": 7, "depth": 21, "width": 83},
    "rows": {"turned": False, "dtype": "f4", "group": 1, "depth": 40, "width": 7, "slots": 601},
    "rows in pages": {"turned": False, "group": 4, "depth": 19, "width": 32, "slots": 64},
}


@every_isa
@pytest.mark.parametrize("layer", LAYERS)
def test_attention_matches_its_reference_and_gives_a_token_the_same_bits_in_any_step(isa, layer):
    arrays = attention_inputs(MIXED, **LAYERS[layer])
    op = CachedAttention(0.2, LAYERS[layer].get("turned", True))
    attend, per_token = OneOp(op, arrays, (0, 4, 5, 6), isa), (0, 4, 5, 6)
    together = attend(*arrays)
    np.testing.assert_allclose(together, op.reference(*arrays), rtol=0, atol=4e-6, equal_nan=False)
    for part in [
        slice(0),
        slice(5, 60),
        slice(13, 17),
        *(slice(at, at + 1) for at in range(0, len(MIXED), 2)),
    ]:
        apart = attend(*(x[part] if at in per_token else x for at, x in enumerate(arrays)))
        assert apart.tobytes() == together[part].tobytes(), part


@every_isa
@pytest.mark.parametrize("layer", ["odd", "rows"])
def test_a_value_that_is_not_finite_reaches_only_the_tokens_that_see_it(isa, layer):
    arrays = attention_inputs(MIXED, **LAYERS[layer])
    op = CachedAttention(0.2, LAYERS[layer].get("turned", True))
    attend, (values, table) = OneOp(op, arrays, (0, 4, 5, 6), isa), arrays[2:4]
    clean = attend(*arrays)
    for sequence, position, value in (0, 257, np.inf), (1, 10, np.nan), (1, 494, -np.inf):
        column, slot = divmod(position, values.shape[2])
        values[table[sequence, column], :, slot, ::3] = value
    expected, actual = op.reference(*arrays), attend(*arrays)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=4e-6)
    is_spared = np.isfinite(expected)
    assert 0 < is_spared.sum() < is_spared.size
    assert actual[is_spared].tobytes() == clean[is_spared].tobytes()


@every_isa
def test_capped_scores_and_a_bias_that_hides_some_rows_or_is_nan(isa):
    arrays = attention_inputs(MIXED, turned=False, dtype="f4", depth=8, width=8, slots=601)
    bias = np.random.default_rng(1).standard_normal((len(MIXED), 6, 601), "f4")
    bias[2], bias[20, :, :256], bias[4, 1, 7] = -np.inf, -np.inf, np.nan
    op = CachedAttention(0.7, softcap=2.0)
    actual = OneOp(op, [*arrays, bias], (0, 4, 5, 6, 7), isa)(*arrays, bias)
    np.testing.assert_allclose(actual, op.reference(*arrays, bias), rtol=0, atol=4e-6)
    assert not actual[2].any()
    assert np.isnan(actual).sum() == 8


def test_attention_refuses_places_outside_the_cache():
    good = attention_inputs([(0, 0, 600), (1, 0, 40)])
    attend = OneOp(CachedAttention(0.2, turned=True), good, (0, 4, 5, 6), None)
    cases = (
        (3, (0, 17), 57, 57),
        (4, 1, 3, 3),
        (4, 0, -2, -2),
        (5, 1, -1, -1),
        (6, 0, 609, 608),
        (6, 1, 65, -9),
    )
    for argument, place, bad, named in cases:
        arrays = [x.copy() for x in good]
        arrays[argument][place] = bad
        for run in attend.op.reference, *(runner.run for runner in attend.runners):
            with pytest.raises(InputError, match=f"index {named} is out of range"):
                run(*arrays)


@every_isa
@pytest.mark.parametrize(("dtype", "turned"), [("f2", True), ("f2", False), ("f4", True), ("f4", False)])
def test_writes_match_their_reference(isa, dtype, turned):
    rng, op = np.random.default_rng(0), WriteCache(turned)
    cache = rng.standard_normal((4, 3, 37, 5) if turned else (4, 3, 5, 37)).astype(dtype)
    places = np.int32([[3, 0], [1, -9]]), np.int32([0, 0, -1, 1, 0, 0]), np.int32([0, 9, 99, 4, 5, 9])
    arrays = cache, rng.standard_normal((6, 3, 37), "f4"), *places
    np.testing.assert_array_equal(OneOp(op, arrays, (1, 3, 4), isa)(*arrays), op.reference(*arrays))


@every_isa
def test_every_float16_is_read_exactly_and_every_tie_is_rounded_to_even(isa):
    halves = np.arange(65536, dtype="u2").view("f2").reshape(256, 1, 1, 256)
    table, sequences, zeros = (
        np.arange(256, dtype="i4")[:, None],
        np.arange(256, dtype="i4"),
        np.zeros(256, "i4"),
    )
    arrays = (
        np.ones((256, 1, 1), "f4"),
        np.ones((256, 1, 1, 1), "f2"),
        halves,
        table,
        sequences,
        zeros,
        zeros + 1,
    )
    with np.errstate(invalid="ignore"):
        exact = halves[:, 0].astype("f4")
    np.testing.assert_array_equal(OneOp(CachedAttention(1.0), arrays, (), isa)(*arrays), exact)
    write = OneOp(WriteCache(), (halves, exact, table, sequences, zeros), (), isa)
    with np.errstate(all="ignore"):
        ties = (exact + np.nextafter(halves[:, 0], np.float16(np.inf))) / 2
        for rows in exact, exact * 3, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf):
            np.testing.assert_array_equal(
                write(halves, rows, table, sequences, zeros)[:, 0], rows.astype("f2")
            )


@every_isa
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_kept_slots_match_their_reference_and_their_decomposition(isa, dtype):
    op, arrays = KeepSlots(530), (noise(4, 2, 517, 3, dtype=dtype), np.int32([0, 1, 256, 517]))
    keep, expected = OneOp(op, arrays, (), isa), op.reference(*arrays)
    np.testing.assert_array_equal(keep(*arrays), expected)
    decomposed = graph_of(op.decompose, *((x.dtype, *x.shape) for x in arrays))
    np.testing.assert_array_equal(interpret(decomposed, arrays)[0], expected)
    with pytest.raises(InputError, match="index 518 is out of range"):
        keep(arrays[0], arrays[1] + 1)


@every_isa
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_match_their_reference_and_their_decomposition(isa, interleaved):
    op, types = Rotate(interleaved), (("f4", "n", 3, "size"), *[("f4", "n", 1, "pairs")] * 2)
    check = TypedCheck(lambda g, *inputs: g.apply(op, *inputs), *types, isa=isa)
    for pairs in range(1, 19):
        check.at(n=pairs % 3, pairs=pairs, size=2 * pairs + pairs % 4)
    inputs = check.inputs(n=2, pairs=5, size=13)
    np.testing.assert_array_equal(interpret(graph_of(op.decompose, *types), inputs)[0], op.reference(*inputs))
