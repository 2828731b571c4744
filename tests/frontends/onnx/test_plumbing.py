"""Slices, shapes, dtypes and graph structure, around the faults that other runtimes have shipped."""

import itertools
import pickle

import numpy as np
import pytest

import tallow
from frontends.onnx.models import (
    agree,
    assert_same,
    floats,
    ints,
    load,
    on_onnxruntime,
    on_tallow,
    one_node,
    parsed,
    run,
)

LOWEST, HIGHEST = -(2**63), 2**63 - 1
BOUNDS = [LOWEST, -7, -3, -1, 0, 2, 5, 9, HIGHEST]


@pytest.mark.parametrize("step", [1, 2, -1, -3, HIGHEST, LOWEST])
@pytest.mark.parametrize("fed", [1, 3])
def test_slices_clamp_in_both_directions(step, fed):
    x, model = floats(2, 5), None
    for start, end in itertools.product(BOUNDS, BOUNDS):
        proto, feeds = one_node("Slice", [x, ints(start), ints(end), ints(-1), ints(step)], fed=fed)
        model = model if model and fed > 1 else load(proto)
        assert_same(model.run(feeds)["y0"], x[:, max(start, -5) : end : step])


def test_one_slice_serves_sizes_on_both_sides_of_its_bounds():
    model = load(one_node("Slice", [floats(1), ints(-6), ints(4)])[0])
    for size in (9, 0, 3, 12, 6, 1, 9):
        assert_same(model.run({"x0": floats(size)})["y0"], floats(size)[-6:4])


@pytest.mark.parametrize(
    "op, neutral", [("ReduceSum", 0), ("ReduceProd", 1), ("ReduceMax", -np.inf), ("ReduceL2", 0)]
)
def test_reductions_of_nothing(op, neutral):
    agree(op, floats(2, 0, 3), ints(1), keepdims=0, oracle=[np.full((2, 3), neutral, np.float32)])
    agree(op, floats(0, 3), ints(1), keepdims=0, oracle=[floats(0)])


def test_other_ops_on_nothing():
    agree("MatMul", floats(2, 3, 0), floats(0, 4), fed=2, oracle=[np.zeros((2, 3, 4), np.float32)])
    agree("Gemm", floats(3, 0), floats(0, 4), floats(4), oracle=[np.tile(floats(4), (3, 1))])
    agree("Concat", floats(2, 0), floats(2, 3), floats(2, 0), axis=1, fed=3)
    agree("Conv", floats(0, 3, 5, 5), floats(2, 3, 3, 3))
    agree("Reshape", floats(0, 6), ints(0, 2, 3))
    agree("Softmax", floats(3, 0))
    agree("Hardmax", floats(3, 0))
    agree("LRN", floats(1, 2, 0, 3), size=3)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "indices", [np.int64(-1), np.int32(2), ints(-3), ints(), np.int32([[0, -1], [-3, 2]])], ids=str
)
@pytest.mark.parametrize("fed", [1, 2])
def test_gather(axis, indices, fed):
    agree(
        "Gather",
        floats(3, 4, 5),
        indices,
        axis=axis,
        fed=fed,
        oracle=[np.take(floats(3, 4, 5), indices, axis)],
    )


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [1, 11, 13])
@pytest.mark.parametrize("axis", [None, 0, 2])
def test_softmax_changed_at_opset_13(op, opset, axis):
    wanted = on_onnxruntime(*one_node(op, [floats(2, 3, 4, 5)], opset=max(opset, 11), axis=axis))
    agree(op, floats(2, 3, 4, 5), opset=opset, axis=axis, oracle=wanted)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("fed", [0, 2])
def test_integer_division_is_exact(dtype, fed):
    top = int(np.iinfo(dtype).max)
    pairs = list(itertools.product([7, -7, 0, top, -top, top - 1], [2, -2, 1, -1, 3, top]))
    quotients = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in pairs]
    a, b = np.array(pairs, dtype).T
    agree("Div", a, b, fed=fed, oracle=[np.array(quotients, dtype)])
    agree("Mod", a, b, fed=fed, oracle=[np.array([a % b for a, b in pairs], dtype)])
    agree("Mod", a, b, fed=fed, fmod=1, oracle=[a - np.array(quotients, dtype) * b])


def test_division_of_sizes_rounds_toward_zero_too():
    model = load(
        parsed(
            "(float[n] x) => (q, r) { s = Shape(x) t = Sub(s, k) q = Div(t, d) r = Mod(t, d) }",
            k=ints(6),
            d=ints(4),
        )
    )
    for size in (13, 1, 6, 3):
        assert_same(
            list(model.run({"x": floats(size)}).values()), [ints(int((size - 6) / 4)), ints((size - 6) % 4)]
        )


@pytest.mark.parametrize("low, high", [(None, None), (-1, None), (None, 1), (0, 1), (1, -1)])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_clip_with_any_bounds(low, high, dtype):
    agree(
        "Clip",
        (floats(40) * 3).astype(dtype),
        *(None if each is None else dtype(each) for each in (low, high)),
    )


@pytest.mark.parametrize("bounds", [{}, {"min": 0.0}, {"max": 0.0}, {"min": -1.0, "max": 0.5}])
def test_clip_with_bounds_as_attributes(bounds):
    agree("Clip", floats(40), opset=10, **bounds)


@pytest.mark.parametrize(
    "op, attributes, at_low, at_high",
    [
        ("Tanh", {}, -1, 1),
        ("Sigmoid", {}, 0, 1),
        ("Erf", {}, -1, 1),
        ("Softsign", {}, -1, 1),
        ("Elu", {}, -1, None),
        ("Softplus", {}, 0, None),
        ("Mish", {}, 0, None),
        ("Gelu", {}, 0, None),
        ("Gelu", {"approximate": "tanh"}, 0, None),
    ],
)
def test_activations_saturate(op, attributes, at_low, at_high):
    large = np.float32([1e6, 1e13, 1e20, 3e38])
    wanted = np.float32([[at_low] * 4, large if at_high is None else [at_high] * 4])
    agree(op, np.stack([-large, large]), opset=20, **attributes, oracle=[wanted])


def test_half_precision_sums_neither_stall_nor_overflow():
    x = np.full((2, 5000), 300, np.float16)
    agree("ReduceMean", x, ints(1), oracle=[x[:, :1]])
    agree("GlobalAveragePool", x[None], oracle=[x[None, :, :1]])
    agree("ReduceL2", x, ints(1), oracle=[np.float16([[300 * 5000**0.5]] * 2)], tolerance=1e-3)
    agree("MatMul", x / 300, x.T / 300, oracle=[np.full((2, 2), 5000, np.float16)])
    agree("CumSum", x[0] / 300, np.int64(0), oracle=[np.arange(1, 5001).astype(np.float16)])


def test_a_cast_to_half_precision_rounds_and_cast_like_remembers_it():
    model = parsed(
        "(float[n] x, float16[n] h) => (a, b) {"
        " t = Cast <to = 10> (x) a = Cast <to = 1> (t) g = Neg(h) b = CastLike(x, g) }"
    )
    half = floats(9).astype(np.float16)
    assert_same(on_tallow(model, {"x": floats(9), "h": half}), [half.astype(np.float32), half])


def test_an_unpickled_dtype_is_as_good_as_any():
    x = pickle.loads(pickle.dumps(np.uint8([200])))
    agree("Cast", x, to=7, oracle=[ints(200)])


def test_strings():
    words = np.array(["1.5", "-INF", "2e3"], object)
    agree("Cast", words, to=1)
    agree("Cast", np.float32([1.5, -np.inf, 2000]), to=8)
    agree("Gather", words, ints(2, 0), fed=2)
    agree("Equal", words, words[::-1], opset=19)
    agree("Unique", words[[0, 1, 0]], outputs=4, sorted=0)
    with pytest.raises(tallow.InputError, match="'many' is not"):
        run("Cast", np.array(["many"], object), to=1)


@pytest.mark.parametrize("dtype, to", [("int64", 7), ("uint64", 13), ("int8", 3)])
def test_many_integers_become_strings_and_come_back(dtype, to):
    limits = np.iinfo(dtype)
    numbers = np.random.default_rng(0).integers(limits.min, limits.max, (3, 1400), dtype).T
    texts = numbers.astype(str).astype(object)
    agree("Cast", numbers, to=8, oracle=[texts])
    texts[-1, -1], numbers[-1, -1] = "12.7", 12
    agree("Cast", texts, to=to, oracle=[numbers], tolerance=0)
    agree("Cast", np.array([True, False]), to=8, oracle=[np.array(["1", "0"], object)])


@pytest.mark.parametrize(
    "options", [{"delimiter": ","}, {"delimiter": "é"}, {"delimiter": ",,"}, {"maxsplit": 1}]
)
def test_strings_are_split(options):
    texts = np.array([["a,b c d", "", ","], [",é😀,,x", "é", "😀 b,"]], object)
    rows = [text.split(options.get("delimiter"), options.get("maxsplit", -1)) for text in texts.flat]
    lengths = np.array(list(map(len, rows))).reshape(2, 3)
    padded = np.array([row + [""] * (lengths.max() - len(row)) for row in rows], object).reshape(2, 3, -1)
    agree("StringSplit", texts, outputs=2, opset=20, oracle=[padded, lengths], **options)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("exponent", [1, 2, 3, 4, 5])
def test_small_powers_of_integers_are_exact(dtype, exponent):
    x = np.array([0, -1, 7, -46341, np.iinfo(dtype).max], dtype)
    np.testing.assert_array_equal(run("Pow", x, np.int64(exponent))[0], x**exponent, strict=True)


@pytest.mark.parametrize("diagonal", [-(2**63), -(2**32), -2, 0, 3, 2**32 + 1, 2**63 - 1])
def test_a_triangle_takes_any_diagonal(diagonal):
    x, distances = floats(5, 19), np.arange(19) - np.arange(5)[:, None]
    for upper, kept in (1, distances >= diagonal), (0, distances <= diagonal):
        for fed in 1, 2:
            agree("Trilu", x, np.array(diagonal), upper=upper, fed=fed, oracle=[np.where(kept, x, 0)])


def test_lookalike_graphs_get_their_own_answers():
    for dtype, factor, size in itertools.product(["f4", "f8", "i4"], [3, 3.0000005], [7, 8]):
        x = np.arange(size).astype(dtype)
        assert_same(run("Mul", x, np.array(factor).astype(dtype)), [x * np.array(factor).astype(dtype)], 0)


def test_initializers_that_are_inputs_are_defaults():
    text = "(float[n] x, float[1] w, int64[2] s) => (y) { t = Mul(x, w) y = Reshape(t, s) }"
    model, x = load(parsed(text, w=np.float32([2]), s=ints(2, -1))), floats(6)
    assert [info.name for info in model.inputs] == ["x"]
    for more, wanted in [
        ({}, 2 * x),
        ({"w": np.float32([4])}, 4 * x),
        ({"s": ints(3, 2)}, 2 * x),
        ({}, 2 * x),
    ]:
        assert_same(model.run({"x": x, **more})["y"], wanted.reshape(more.get("s", (2, 3))))


def test_nodes_in_any_order():
    for nodes in itertools.permutations(["a = Neg(x)", "b = Add(a, x)", "c = Sub(b, a)", "y = Mul(c, a)"]):
        assert_same(
            on_tallow(parsed(f"(float[3] x) => (y) {{ {' '.join(nodes)} }}"), {"x": floats(3)}),
            [-(floats(3) ** 2)],
        )


@pytest.mark.parametrize("size", [-1, 0, "?", "same"])
def test_unknown_sizes_however_they_are_written(size):
    model = parsed("(float[1, 1] x) => (y) { y = Shape(x) }")
    for dimension in model.graph.input[0].type.tensor_type.shape.dim:
        setattr(dimension, "dim_value" if isinstance(size, int) else "dim_param", size)
    loaded = load(model)
    for shape in [(2, 2), (3, 5), (1, 0)]:
        assert_same(loaded.run({"x": floats(*shape)})["y"], ints(*shape))


def test_views_are_read_by_value():
    model, base = load(one_node("Neg", [floats(4, 4)])[0]), floats(8, 8)
    for view in (base.T, base[::2, 1::3], base[::-1, ::-1], np.broadcast_to(base[0], (3, 8))):
        assert_same(model.run({"x0": view})["y0"], -view)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(1, 2, 0, 3), (0, -1, 2, 1), (0, 2, 0, -1)])
@pytest.mark.parametrize("fed", [1, 2])
def test_pad_crops_first(mode, pads, fed):
    x, sides = floats(4, 6), list(zip(pads[:2], pads[2:], strict=True))
    cropped = x[tuple(slice(max(-a, 0), n + min(b, 0)) for (a, b), n in zip(sides, x.shape, strict=True))]
    agree(
        "Pad",
        x,
        ints(*pads),
        mode=mode,
        fed=fed,
        opset=19,
        oracle=[np.pad(cropped, np.maximum(sides, 0), mode)],
    )


def test_a_new_sequence_length_makes_no_new_plan():
    model = load(
        parsed(
            """(float[b, n, 8] x, float[b, past, 8] cache) => (y) {
                all = Concat <axis = 1> (cache, x)
                s = Shape(all)  total = Gather(s, one)  c = Shape(cache)  first = Gather(c, one)
                places = Range(first, total, one)
                seen = Gather <axis = 1> (all, places)
                keys = Transpose <perm = [0, 2, 1]> (all)
                scores = MatMul(seen, keys)
                y = Trilu <upper = 0> (scores, first)
            }""",
            one=np.int64(1),
        )
    )
    plans = []
    for new, past in [(5, 3), (1, 8), (1, 9), (4, 0), (1, 1)]:
        x, cache = floats(1, new, 8), floats(1, past, 8, seed=1)
        assert_same(model.run({"x": x, "cache": cache})["y"], np.tril(x @ np.hstack([cache, x]).mT, past))
        plans.append(tallow.stats().plans)
    assert len(set(plans)) == 1
