import numpy as np
import onnx
import pytest
from kernel_checks import every_isa

import tallow
from tallow.ops.builder import constant
from tallow.ops.compose.quantized import integer_conv, integer_matmul, requantize
from tallow.ops.interpreter import interpret
from tallow.ops.quantized import DynamicQuantize, IntegerConv
from tallow.passes.decompose import decompose
from tallow.targets.cpu.isa import available_isas
from tallow.targets.cpu.kernels import dots
from tallow.targets.cpu.lowering import integer_products
from targets.cpu.sequence.checks import MICROSOFT, TypedCheck, beside_onnxruntime, node_model, noise, run_node

F32 = np.dtype("f4")


def test_products_are_exact_on_every_remainder(isa):
    types = ("i1", 2, "m", "k"), ("u1", 2, "k", "n"), ("i1", "m", 1), ("u1", "n")
    check = TypedCheck(integer_matmul, *types, isa=isa)
    for m, k, n in [(0, 3, 2), (2, 0, 3), (40, 130, 131), *((m, m + 1, 7 * m - 6) for m in range(1, 11))]:
        a, b, a_zero, b_zero = check.inputs(m=m, k=k, n=n)
        expected = (a.astype("i4") - a_zero) @ (b.astype("i4") - b_zero)
        np.testing.assert_array_equal(check.run(a, b, a_zero, b_zero)[0], expected)
    extremes = np.full((2, 3, 999), 127, "i1"), np.zeros((2, 999, 5), "u1"), np.full((3, 1), -128, "i1")
    assert (check.run(*extremes, np.full(5, 255, "u1"))[0] == -999 * 255 * 255).all()


@pytest.mark.parametrize("rows, columns", [(1, 1), (4, 1), (1, 3)])
def test_a_zero_point_of_unknown_size_may_be_single(rows, columns):
    a, b = noise(4, 5, dtype="u1"), noise(5, 3, dtype="u1")
    zeros = [noise(size, dtype="u1") for size in (rows, columns)]
    data, feeds = node_model("MatMulInteger", [a, b, *zeros], fed=range(4))
    model = onnx.load_from_string(data)
    for info in model.graph.input[2:]:
        info.type.tensor_type.shape.dim[0].dim_param = f"{info.name}_size"
    (y,) = tallow.load(model, threads=1).run(feeds).values()
    np.testing.assert_array_equal(y, (a.astype("i4") - zeros[0][:, None]) @ (b.astype("i4") - zeros[1]))


@pytest.mark.parametrize("weight", [-65, -64, 64, 65])
def test_no_weight_saturates(isa, weight):
    weights = constant(np.full((12, 20), weight, "i1"))
    check = TypedCheck(lambda g, a: integer_matmul(g, a, weights, None, None), ("u1", "m", 12), isa=isa).at(
        m=7
    )
    assert (check.run(np.full((7, 12), 255, "u1"))[0] == 12 * 255 * weight).all()


@pytest.mark.parametrize("depth, columns", [(24, 70), (7, 33)])
def test_a_dynamic_layer_is_quantised_and_rescaled_in_kernels(isa, depth, columns):
    def build(g, x, residual):
        a, scale, zero = g.apply_many(DynamicQuantize(), x)
        y = g.cast(integer_matmul(g, a, constant(noise(depth, columns, dtype="i1")), zero, None), F32)
        return g.pointwise(lambda y, s, b, r: y * s + b + r, y, scale, constant(noise(columns)), residual)

    check = TypedCheck(build, ("f4", "b", "m", depth), ("f4", "b", "m", columns), tolerance=2e-7, isa=isa)
    for batch, rows in [(1, 1), (3, 5), (2, 61), (0, 2)]:
        check.at(b=batch, m=rows)
    assert "pointwise" not in check.algorithms


@pytest.mark.parametrize("zero", [np.uint8(99), np.int8(-3)])
def test_requantising_is_the_epilogue_of_the_product(isa, zero):
    def build(g, a):
        y = integer_matmul(g, a, constant(noise(12, 77, dtype="i1")), constant(128, "u1"), None)
        return requantize(g, y, constant(2**-7, F32), constant(zero))

    assert "pointwise" not in TypedCheck(build, ("u1", "m", 12), isa=isa).at(m=1).at(m=23).algorithms


@every_isa
def test_dynamic_quantisation(isa):
    check = TypedCheck(lambda g, x: g.apply_many(DynamicQuantize(), x), ("f4", "n"), isa=isa)
    parts = check.graph.copy()
    assert decompose(parts)
    ties = np.arange(-101, 410, dtype="f4") / 2
    for x in [
        ties,
        -abs(noise(65)),
        abs(noise(3001)),
        np.zeros(3, "f4"),
        noise(0),
        np.array([np.nan, 2, -1], "f4"),
    ]:
        check.on(x)
        for actual, expected in zip(interpret(parts, [x]), interpret(check.graph, [x]), strict=True):
            np.testing.assert_array_equal(actual, expected)
    beside_onnxruntime("DynamicQuantizeLinear", [noise(7, 33)], 3)


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2"])
@pytest.mark.parametrize(
    "shape, attributes", [((), {}), ((5,), {"axis": -2}), ((3, 3, 7), {"block_size": 2})]
)
def test_quantize_and_dequantize(dtype, shape, attributes):
    scale, zero = np.asarray(2.0 ** noise(*shape).round(), "f4"), noise(*shape, dtype=dtype)
    x = (noise(3, 5, 7) * 200).round() / 2
    beside_onnxruntime("QuantizeLinear", [x, scale, zero], tolerance=0, **attributes)
    beside_onnxruntime(
        "DequantizeLinear", [noise(3, 5, 7, dtype=dtype), scale, zero], fed=(0, 2), **attributes
    )


def plain_conv(x, weight, x_zero, weight_zero, **attributes):
    """By float32 convolution of numbers that are small enough for it to round to the exact sums."""
    centred = x.astype("f4") - x_zero, weight.astype("f4") - weight_zero.reshape(-1, *[1] * (x.ndim - 1))
    return run_node("Conv", [each.astype("f8") for each in centred], **attributes)[0].astype("i4")


@pytest.mark.parametrize(
    "shape, weight_shape, attributes",
    [
        ((2, 5, 9, 8), (7, 5, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ((1, 6, 6, 6), (4, 3, 1, 1), {"group": 2}),
        ((1, 20, 9, 9), (20, 1, 3, 3), {"group": 20, "auto_pad": "SAME_UPPER"}),
        ((2, 4, 11), (6, 2, 4), {"group": 2, "pads": [2, 1], "strides": [3]}),
    ],
)
def test_integer_convolution_is_exact(shape, weight_shape, attributes):
    x, weight = noise(*shape, dtype="u1"), noise(*weight_shape, dtype="i1")
    inputs = [x, weight, np.uint8(77), noise(len(weight), dtype="i1")]
    np.testing.assert_array_equal(
        run_node("ConvInteger", inputs, **attributes)[0], plain_conv(*inputs, **attributes)
    )


def test_qlinear_conv_and_matmul():
    x, scale, zero = noise(2, 6, 7, 7, dtype="u1"), np.float32(2**-6), np.uint8(131)
    scales, bias = np.float32(2) ** -(np.arange(4, dtype="f4") + 4), np.arange(4, dtype="i4") * 999
    inputs = [
        x,
        scale,
        zero,
        noise(4, 6, 3, 3, dtype="u1"),
        scales,
        np.full(4, 120, "u1"),
        scale * 8,
        zero,
        bias,
    ]
    beside_onnxruntime("QLinearConv", inputs, pads=[1] * 4, tolerance=0)
    for shape, group in [((4, 3, 2, 2), 2), ((6, 1, 3, 3), 6)]:
        layer = [noise(*shape, dtype="u1"), scale, zero, scale, zero, np.arange(shape[0], dtype="i4") * 99]
        beside_onnxruntime("QLinearConv", inputs[:3] + layer, group=group, tolerance=0)
    inputs[3] = noise(7, 4, dtype="u1")
    beside_onnxruntime("QLinearMatMul", inputs[:-1], tolerance=0)


BYTES, WEIGHTS, SCALE, ZERO = noise(2, 3, dtype="u1"), noise(3, 2, dtype="i1"), np.float32(0.5), np.uint8(1)
LAYER = [noise(1, 2, 4, dtype="u1"), SCALE, ZERO, noise(4, 2, 3, dtype="u1"), SCALE, ZERO, SCALE, ZERO, None]
PRODUCT = [BYTES, SCALE, ZERO, WEIGHTS, SCALE, np.int8(0), SCALE, ZERO]


def with_three(inputs, position):
    return [*inputs[:position], np.full(3, inputs[position]), *inputs[position + 1 :]]


@pytest.mark.parametrize(
    "op, inputs",
    [
        ("MatMulInteger", [noise(2, 3), WEIGHTS]),
        ("MatMulInteger", [BYTES, WEIGHTS, np.int8(0)]),
        ("MatMulInteger", [BYTES, WEIGHTS, noise(3, dtype="u1")]),
        ("MatMulInteger", [BYTES, WEIGHTS, None, noise(3, dtype="i1")]),
        ("MatMulInteger", [BYTES, WEIGHTS, None, noise(3, 2, dtype="i1")]),
        ("ConvInteger", [LAYER[0], LAYER[3], noise(2, dtype="u1")]),
        ("ConvInteger", [LAYER[0], LAYER[3], None, noise(2, dtype="u1")]),
        ("DequantizeLinear", [BYTES, noise(2)]),
        ("DequantizeLinear", [BYTES, noise(3), noise(2, dtype="u1")]),
        ("QuantizeLinear", [noise(2, 3), noise(2, 3)]),
        ("QLinearConv", [*LAYER[:-1], np.zeros(3, "i4")]),
        ("QLinearConv", [*LAYER[:-2], np.int32(0)]),
        *(("QLinearConv", with_three(LAYER, position)) for position in (1, 2, 4, 5, 6, 7)),
        *(("QLinearMatMul", with_three(PRODUCT, position)) for position in (1, 2, 4, 5, 6, 7)),
        *(("QGemm", with_three(PRODUCT[:6], position)) for position in (1, 2, 4, 5)),
        *(("QLinearSigmoid", with_three([*PRODUCT[:3], SCALE, ZERO], position)) for position in range(1, 5)),
        ("DynamicQuantizeMatMul", [noise(2, 3), WEIGHTS, noise(3)]),
    ],
)
def test_scales_and_zero_points_that_do_not_fit_are_the_models_fault(op, inputs):
    domain = MICROSOFT if op in ("QGemm", "QLinearSigmoid", "DynamicQuantizeMatMul") else ""
    with pytest.raises(tallow.ModelError, match=rf"'only' \({op}\).*(fit|zero point|axes)"):
        run_node(op, inputs, domain=domain)


@pytest.mark.parametrize(
    "op, inputs, complaint",
    [
        ("MatMulInteger", [BYTES, noise(4, 2, dtype="i1")], "inner sizes differ"),
        ("ConvInteger", [noise(1, 2, 2, dtype="u1"), noise(1, 2, 3, dtype="u1")], "less than the window's 3"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(op, inputs, complaint):
    with pytest.raises(tallow.ShapeError, match=complaint):
        run_node(op, inputs)


@pytest.mark.parametrize("words", [1, 2])
@pytest.mark.parametrize("name", sorted({isa.name for isa in available_isas()} & {"avx2", "avx512"}))
def test_weights_that_would_saturate_are_split_off(monkeypatch, name, words):
    """Whatever it costs: here nearly every step has some excess."""
    monkeypatch.setattr(dots, "best_dot", lambda _: "pmaddwd")
    monkeypatch.setattr(integer_products, "_BYTES_COSTS", {words: -99})
    weights = noise(2, 45, 70, dtype="i1")
    weights[..., :4] = -128, 127, 65, 33

    def build(g, a, image):
        op = IntegerConv((1,), (1,), (1,), (1,), 2)
        filters = constant(weights.reshape(30, 3, 70).transpose(2, 0, 1))
        return integer_matmul(g, a, constant(weights), None, None), integer_conv(
            g, op, image, filters, None, None
        )

    check = TypedCheck(build, ("u1", 2, "m", 45), ("u1", 1, 60, "m"), isa=name).at(m=1).at(m=11)
    check.on(np.full((2, 9, 45), 255, "u1"), np.full((1, 60, 9), 255, "u1"))
    assert {"integer matmul (pmaddubsw)", "integer implicit GEMM (pmaddubsw)"} <= check.algorithms


def test_products_of_one_input_may_take_it_in_different_words(isa):
    def build(g, a):
        weights = np.full((7, 20), 100, "i1"), noise(7, 20, dtype="i1") >> 3
        return [integer_matmul(g, a, constant(each), None, None) for each in weights]

    TypedCheck(build, ("u1", "m", 7), isa=isa).at(m=5)
