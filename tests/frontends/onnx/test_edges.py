"""Ties, overflow and special values, where a shortcut could give another answer than the op it stands for."""

import itertools

import numpy as np
import pytest

import tallow
from frontends.onnx.models import agree, assert_same, floats, ints, load, on_onnxruntime, on_tallow, parsed
from tallow.frontends.onnx import open_program
from tallow.passes import optimize


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_ties_fall_as_in_onnxruntime(coordinates, rounding):
    resize = f'Resize <coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}">'
    model = parsed(f"(float[h, w] x, int64[2] sizes) => (y) {{ y = {resize} (x, , , sizes) }}", 19)
    loaded = load(model)
    for old, new in [((20, 14), (26, 19)), ((7, 14), (2, 1)), ((7, 18), (38, 39)), ((11, 90), (26, 111))]:
        feeds = {"x": floats(*old), "sizes": ints(*new)}
        assert_same([loaded.run(feeds)["y"]], on_onnxruntime(model, feeds), 0)


@pytest.mark.parametrize("dtype, code", [(np.int32, 6), (np.int64, 7)])
@pytest.mark.parametrize(
    "body",
    [
        "m = Mul(n, large) y = Mod(m, ten)",
        "m = Mul(n, large) y = Div(m, ten)",
        "m = Add(n, top) y = Max(m, ten)",
        "a = Neg(n) m = Sub(a, top) y = Less(m, ten)",
        "m = Mul(n, large) y = Cast <to = 11> (m)",
        "m = Mul(n, large) y = Cast <to = 7> (m)",
        "m = Mul(n, large) c = Cast <to = 6> (m) y = Cast <to = 7> (c)",
        "m = Mul(n, large) r = Mod(m, ten) s = Cast <to = 7> (r) y = Expand(ten, s)",
    ],
)
def test_arithmetic_on_sizes_wraps_as_on_any_integers(dtype, code, body):
    top = np.iinfo(dtype).max
    numbers = {"large": dtype(top // 3 + 12345), "top": dtype(top - 2), "ten": dtype(10)}
    model = parsed(
        f"(float[k] x) => (y) {{ size = Shape(x) n = Cast <to = {code}> (size) {body} }}", **numbers
    )
    as_data = parsed(f"({np.dtype(dtype)}[1] n) => (y) {{ {body} }}", **numbers)
    loaded = load(model)
    for size in (1, 7, 2, 100):
        wanted = on_onnxruntime(as_data, {"n": np.array([size], dtype)})
        assert_same([loaded.run({"x": floats(size)})["y"]], wanted, 0)


def test_a_product_of_sizes_wraps_and_a_remainder_by_a_zero_size_is_zero():
    model = parsed(
        """(float[a, b] x) => (product, rest) {
            shape = Shape(x)  narrow = Cast <to = 6> (shape)  scaled = Mul(narrow, factor)
            whole = ReduceProd(scaled)  product = Cast <to = 7> (whole)  rest = Mod(seven, shape)
        }""",
        factor=np.int32(30011),
        seven=np.int64(7),
    )
    for shape in (3, 5), (0, 4):
        wanted = [
            (np.int32(shape) * 30011).prod(keepdims=True, dtype="i4").astype("i8"),
            ints(*(n and 7 % n for n in shape)),
        ]
        assert_same(on_tallow(model, {"x": floats(*shape)}), wanted)


@pytest.mark.parametrize("exponent, fed", list(itertools.product([1, 2, 3, 4, 0.5, -1, -0.5, 0], [0, 1, 2])))
def test_cheap_powers_keep_the_special_values_of_pow(exponent, fed):
    x = np.float32([-np.inf, -2, -0.0, 0, 0.25, np.inf, np.nan])
    with np.errstate(all="ignore"):
        wanted = np.power(x, np.full_like(x, exponent))
    agree("Pow", x, np.float32(exponent), fed=fed, oracle=[wanted])
    (got,) = on_tallow(parsed("(float[7] x) => (y) { y = Pow(x, e) }", e=np.float32(exponent)), {"x": x})
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_a_tensor_to_the_power_of_a_half_follows_numpy():
    x = np.float32([-np.inf, -0.0, 4])
    with np.errstate(all="ignore"):
        assert_same((tallow.tensor(x) ** 0.5).numpy(), x**0.5)


def test_a_norm_whose_root_is_a_power_is_still_fused():
    model = parsed(
        """(float[n, 8] x) => (y) {
            square = Mul(x, x)  mean = ReduceMean <axes = [1]> (square)
            padded = Add(mean, epsilon)  root = Pow(padded, half)  y = Div(x, root)
        }""",
        17,
        epsilon=np.float32(1e-5),
        half=np.float32(0.5),
    )
    optimize(graph := open_program(model).guess().graph)
    assert [node.op.name for node in graph.nodes] == ["Normalize"]


def test_a_fixed_size_beside_a_computed_one_is_taken_for_it_only_where_it_is():
    model = parsed(
        """(float[n, 6, 8] x, float[t] other) => (y) {
            n = Shape <end = 1> (x)
            t = Shape (other)
            target = Concat <axis = 0> (n, t, rest)
            heads = Reshape (x, target)
            y = Transpose <perm = [0, 2, 1, 3]> (heads)
        }""",
        rest=ints(-1, 2),
    )
    loaded = load(model)
    for t in (6, 3, 12, 6):
        feeds = {"x": floats(2, 6, 8), "other": floats(t)}
        assert_same(loaded.run(feeds)["y"], on_onnxruntime(model, feeds)[0])
    with pytest.raises(tallow.ShapeError, match="can't reshape"):
        loaded.run({"x": floats(2, 6, 8), "other": floats(5)})


def test_a_model_loads_though_short_inputs_would_break_it():
    """As relative positions in a speech model, whose frames are hundreds of samples each."""
    model = parsed(
        """(float[n] audio) => (y) {
            samples = Shape(audio)  frames = Div(samples, hop)  count = Sub(frames, one)
            start = Sub(middle, count)  stop = Add(middle, count)
            used = Slice(table, start, stop)  rows = Shape <end = 1> (used)
            shape = Concat <axis = 0> (rows, rest)  y = Reshape(used, shape)
        }""",
        table=floats(100, 8),
        **{"hop": ints(320), "one": ints(1), "middle": ints(50), "rest": ints(-1, 4)},
    )
    feeds = {"audio": floats(3200)}
    assert_same(on_tallow(model, feeds), on_onnxruntime(model, feeds), 0)
