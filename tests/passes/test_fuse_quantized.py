"""The graphs that quantised networks become, and what `explain` says where they stay in float."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from quantized_networks import check_network
from targets.cpu.sequence.checks import noise

import tallow
from tallow.frontends.onnx import open_program
from tallow.ops.interpreter import interpret
from tallow.passes import optimize

X = noise(2, 16, 5, 5)
CONSTANTS = {
    "s": np.float32(2**-5),  # Powers of two keep the float graph exact.
    "t": np.float32(2**-3),
    "u": np.uint8(120),
    "i": np.int8(-5),
    "w": noise(16, 16, 3, 3, dtype="i1"),
    "scales": np.float32(2) ** -(8 + np.arange(16, dtype="f4") % 3),
    "bias": noise(16, dtype="i1").astype("i4") * 8,
    "tiny": np.float32(2**-13),
}


def rounded(source, name, scale="t", zero="u"):
    levels = f"{name}_q = QuantizeLinear({source}, {scale}, {zero})"
    return f" {levels} {name} = DequantizeLinear({name}_q, {scale}, {zero}) "


def layer(name, source="a", zero="u"):
    return f"{name}_sum = Conv<pads=[1,1,1,1]>({source}, weight, b)\n" + rounded(
        f"{name}_sum", name, "t", zero
    )


def model_of(text, zero="u", weight="weight = DequantizeLinear<axis=0>(w, scales)", **constants):
    start = rounded("x", "a", "s", zero) + f"{weight} b = DequantizeLinear(bias, tiny)\n"
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[2,16,5,5] x) => ()'
    model = onnx.parser.parse_model(f"{header} {{{start}{text}}}")
    model.graph.output.append(helper.make_empty_tensor_value_info("y"))
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in (CONSTANTS | constants).items()
    )
    return model


def explained(model, tolerance=0.0):
    """The steps, once the result has been seen to be that of the file's own float arithmetic."""
    (expected,) = interpret(open_program(model).guess().graph, [X])
    report = tallow.load(model.SerializeToString(), threads=1).explain({"x": X})
    np.testing.assert_allclose(report.outputs["y"], expected, rtol=0, atol=tolerance)
    assert len(np.unique(expected)) > 10
    return report.steps


def algorithms(model):
    """Apart from copies, and the conversions of the input and the output."""
    names = [step.algorithm.split(" (")[0] for step in explained(model) if "copy" not in step.algorithm]
    inner = names[1:-1] if names[-1] == "pointwise" else names[1:]
    return [name.removeprefix("integer ") for name in inner if name != "pack integer rows"]


@pytest.mark.parametrize("zero", ["u", "i"])
def test_a_residual_block_is_its_convolutions(zero):
    text = layer("c", zero=zero) + layer("d", "c", zero) + layer("e", zero=zero) + "sum = Add(d, e)"
    text += rounded("sum", "r", "t", zero) + "relu = Relu(r)" + rounded("relu", "y", "s", zero)
    assert algorithms(model_of(text, zero)) == ["implicit GEMM"] * 3


def test_silu_is_a_table_in_the_epilogue():
    text = layer("c") + "sigmoid = Sigmoid(c)" + rounded("sigmoid", "gate", "s") + "silu = Mul(c, gate)"
    assert algorithms(model_of(text + rounded("silu", "y", "s"))) == ["implicit GEMM"]


def test_a_second_table_reads_the_first_and_fills_its_part_of_a_concat():
    text = (
        layer("c") + "relu = Relu(c)" + rounded("relu", "r") + layer("d", "r") + "both = Concat<axis=1>(r, d)"
    )
    assert algorithms(model_of(text + rounded("both", "y", "s"))) == ["implicit GEMM"] * 2 + ["look up bytes"]


@pytest.mark.parametrize("zero", ["u", "i"])
def test_padding_pooling_and_resizing_move_bytes(zero):
    text = 'big = Resize<mode="nearest">(a, , twice) padded = Pad(big, pads)' + layer("c", "padded", zero)
    text += "peaks = MaxPool<kernel_shape=[2,2]>(c) means = AveragePool<kernel_shape=[2,2]>(peaks)" + rounded(
        "means", "y", "t", zero
    )
    model = model_of(text, zero, twice=np.float32([1, 1, 2, 2]), pads=np.int64([0, 0, 1, 0, 0, 0, 0, 2]))
    assert algorithms(model) == ["implicit GEMM", "max pooling", "sum pooling"]
    optimize(graph := open_program(model).guess().graph, integers=True)
    assert [node.output for node in graph.nodes if node.output.dtype == "f4"] == graph.outputs
    assert "Pad" not in [node.op.name for node in graph.nodes]


@pytest.mark.parametrize(
    "weight, constants",
    [
        (
            "q = QuantizeLinear(real, s, i) weight = DequantizeLinear(q, s, i)",
            {"real": noise(16, 16, 3, 3) / 20},
        ),
        ("weight = DequantizeLinear<axis=0>(w, scales, zeros)", {"zeros": noise(16, dtype="i1") // 8}),
        ("weight = DequantizeLinear(w, s)", {"w": (CONSTANTS["w"] >> 4).astype(ml_dtypes.int4)}),
        ("v = DequantizeLinear<axis=1>(w, scales) weight = Transpose<perm=[1,0,2,3]>(v)", {}),
    ],
)
def test_weights_as_exporters_store_them(weight, constants):
    assert algorithms(model_of(layer("y"), weight=weight, **constants)) == ["implicit GEMM"]


def test_a_transposed_convolution_keeps_each_output_channels_scale():
    text = "up = ConvTranspose<strides=[2,2]>(a, weight, b)" + rounded("up", "y")
    assert algorithms(model_of(text, weight="weight = DequantizeLinear<axis=1>(w, scales)")) == [
        "implicit GEMM"
    ]


def test_a_bias_near_the_limit_of_int32_does_not_wrap():
    bias = np.int32([2**31 - 1, -(2**31), *range(14)])
    model = model_of(
        layer("y"), weight="weight = DequantizeLinear(w, fine)", fine=np.float32(2**-8), bias=bias
    )
    assert algorithms(model) == ["implicit GEMM"]


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"weight": "weight = DequantizeLinear<axis=1>(w, scales)"}, "scales differ within a sum"),
        ({"w": CONSTANTS["w"].astype("i2")}, "its weights are int16"),
        ({"zero": "wide", "wide": np.uint16(999)}, "its input is not 8 bits"),
        ({"weight": "weight = Identity(real)", "real": noise(16, 16, 3, 3)}, "only its input is quantised"),
        (
            {
                "weight": "weight = DequantizeLinear<block_size=8>(w, blocks)",
                "blocks": np.full((16, 2, 3, 3), 2**-8, "f4"),
            },
            "in blocks",
        ),
    ],
)
def test_explain_says_why_a_quantised_layer_runs_in_float(options, reason):
    steps = explained(model_of("y = Conv(a, weight, b)", **options), tolerance=1e-3)
    (note,) = {note for step in steps for note in step.declined if "quantised in the file" in note}
    assert reason in note


def test_a_sum_that_could_overflow_stays_in_float():
    text = "flat = Reshape(a, row) long = Tile(flat, times) y = MatMul(long, weight)"
    constants = {"row": np.int64([1, 800]), "times": np.int64([1, 90]), "w": np.full((72000, 16), -128, "i1")}
    model = model_of(text, weight="weight = DequantizeLinear<axis=1>(w, scales)", u=np.uint8(0), **constants)
    report = tallow.load(model.SerializeToString(), threads=1).explain({"x": X + 99})
    np.testing.assert_allclose(
        report.outputs["y"][0], -128 * 255 * 72000 * CONSTANTS["scales"] / 32, rtol=1e-5
    )
    assert "might overflow" in report.text()


def test_explain_says_when_work_on_constants_is_repeated():
    model = model_of("kept = Conv(image, weight) y = Add(x, kept)", image=noise(1, 16, 7, 7))
    repeated = [
        step for step in explained(model, 1e-3) if any("every call" in note for note in step.declined)
    ]
    assert repeated[0].origins[0].name == "kept"
    assert not [note for step in explained(model_of(layer("y"))) for note in step.declined]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200))]
)
def test_random_networks_between_guard_pages(seed, monkeypatch):
    monkeypatch.setenv("TALLOW_GUARD", "both")
    check_network(seed, threads=2)
