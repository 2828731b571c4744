"""All that onnxruntime's quantiser writes, in each format, beside onnxruntime."""

import logging

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tallow
from targets.cpu.sequence.checks import noise

onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

FEEDS = {"x": noise(2, 16, 6, 6), "ids": np.array([[0, 3, 1]], "i4")}
CONSTANTS = {
    "w": noise(16, 16, 3, 3) / 12,
    "depthwise": noise(16, 1, 3, 3) / 3,
    "up": noise(16, 8, 2, 2) / 4,
    "b": noise(16) / 4,
    "spread": abs(noise(16, seed=1)) + 0.5,
    "by_channel": noise(16, 1, 1),
    "six": noise(6),
    "dense": noise(10, 576) / 24,
    "ten": noise(10),
    "right": noise(6, 5),
    "table": noise(4, 16),
    "qkv": noise(16, 48) / 4,
    "qkv_bias": noise(48),
    "lstm_w": noise(1, 32, 16) / 4,
    "lstm_r": noise(1, 32, 8) / 4,
    "mask": noise(2, 16, 6, 6, dtype="?"),
    "picks": np.zeros((2, 16, 6, 2), "i8"),
    "twice": np.float32([1, 1, 2, 2]),
    "odd": np.float32([1, 1, 1.5, 1.5]),
    "low": np.float32(0),
    "high": np.float32(1.5),
    "pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "shape": np.int64([2, 36, 16]),
    "halves": np.int64([8, 8]),
    "first": np.int64([0]),
    "two": np.int64([2]),
    "last": np.int64(3),
}
# Each line whose result no other reads is an output, so that a level's difference does not spread.
IMAGES = """
    c = Conv<pads=[1,1,1,1]>(x, w, b)
    d = Conv<pads=[1,1,1,1], group=16>(x, depthwise, b)
    relu = Relu(c)
    clip = Clip(d, low, high)
    leaky = LeakyRelu<alpha=0.1>(c)
    gate = Sigmoid(d)
    silu = Mul(d, gate)
    sum = Add(c, d)
    product = Mul(c, d)
    shifted = Add(c, by_channel)
    peaks = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)
    means = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c)
    edges = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)
    mean = GlobalAveragePool(c)
    left, rest = Split<axis=1>(c, halves)
    padded = Pad(c, pads)
    after_pad = Conv(padded, w)
    mirrored = Pad<mode="reflect">(c, pads)
    rows = Reshape(c, shape)
    deeper = Unsqueeze(c, first)
    again = Squeeze(deeper, first)
    turned = Transpose<perm=[0,1,3,2]>(c)
    scores = MatMul(d, turned)
    nearest = Resize<mode="nearest">(c, , twice)
    uneven = Resize<mode="nearest">(c, , odd)
    smooth = Resize<mode="linear">(c, , twice)
    joined = Concat<axis=1>(c, d, x)
    soft = Softmax<axis=1>(c)
    chosen = Where(mask, c, d)
    flat = Flatten(c)
    logits = Gemm<transB=1>(flat, dense, ten)
    mixed = MatMul(c, right)
    part = Slice(c, first, two, two)
    taken = Gather<axis=1>(c, two)
    elements = GatherElements<axis=3>(c, picks)
    embedded = Gather(table, ids)
    larger = ConvTranspose<strides=[2,2]>(c, up)
    instance = InstanceNormalization(c, spread, b)
    layer = LayerNormalization(c, six, six)
    batch = BatchNormalization(c, spread, b, b, spread)
    best, places = TopK(x, two)
    label = ArgMax<axis=1>(x)
    running = CumSum(c, last)
"""
SEQUENCES = """
    c = Conv<pads=[1,1,1,1]>(x, w, b)
    d = Conv<pads=[1,1,1,1], group=16>(x, depthwise, b)
    mixed = MatMul(x, right)
    embedded = Gather(table, ids)
    turned = Transpose<perm=[1,0,2]>(embedded)
    rows = Reshape(x, shape)
    states = LSTM<hidden_size=8>(rows, lstm_w, lstm_r)
    attended = com.microsoft.Attention<num_heads=2>(rows, qkv, qkv_bias)
    normed, lengths = com.microsoft.EmbedLayerNormalization(ids, ids, table, table, table, spread, b)
"""


def float_model(text):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[n,16,6,6] x, int32[1,3] ids) => () {{{text}}}")
    graph = model.graph
    read = {name for node in graph.node for name in node.input}
    for node in graph.node:
        node.name = node.output[0]
        for name in (name for name in node.output if name not in read):
            code = {"places": 7, "label": 7, "lengths": 6}.get(name, 1)
            graph.output.append(helper.make_tensor_value_info(name, code, None))
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items() if name in read
    )
    return model


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([FEEDS])

    def get_next(self):
        return next(self.left, None)


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def steps_beside_onnxruntime(path, levels):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, model = onnxruntime.InferenceSession(path, options), tallow.load(path, threads=1)
    report = model.explain(FEEDS)
    for info, expected in zip(session.get_outputs(), session.run(None, FEEDS), strict=True):
        actual, level = report.outputs[info.name], np.ptp(np.append(expected, 0)) / 255
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=levels * level, err_msg=info.name, strict=True
        )
        assert np.abs(actual - expected).mean() <= level / 3, info.name
    return report.steps


def test_these_models_cover_the_quantisers_registry():
    from onnxruntime.quantization import registry

    images, sequences = (
        {node.op_type for node in float_model(text).graph.node} for text in (IMAGES, SEQUENCES)
    )
    assert {*registry.QLinearOpsRegistry, *registry.QDQRegistry} <= images | {"EmbedLayerNormalization"}
    assert set(registry.IntegerOpsRegistry) <= sequences


@pytest.mark.parametrize(
    "form, activations, weights, per_channel",
    [
        ("QDQ", "QInt8", "QInt8", False),
        ("QDQ", "QUInt8", "QInt8", True),
        ("QDQ", "QUInt8", "QUInt8", False),
        ("QOperator", "QUInt8", "QUInt8", False),
        ("QOperator", "QInt8", "QInt8", True),
    ],
)
def test_static(tmp_path, form, activations, weights, per_channel):
    quantization.quantize_static(
        *(float_model(IMAGES), path := tmp_path / "model.onnx", Calibration()),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        per_channel=per_channel,
        reduce_range=(form, weights) == ("QOperator", "QInt8"),  # Or onnxruntime's sums may saturate.
        extra_options={"ForceQuantizeNoInputCheck": True},  # Or it writes a `Where` whose inputs are gone.
    )
    steps = steps_beside_onnxruntime(path, 3)
    assert not [step.algorithm for step in steps if step.on_host]
    in_integers = {
        origin.name for step in steps if step.algorithm.startswith("integer") for origin in step.origins
    }
    products = {"c", "d", "after_pad", "scores", "logits", "mixed", "means", "mean"}
    assert products <= {name.removesuffix("_quant") for name in in_integers}
    assert ("larger" in in_integers) == (form == "QDQ")


@pytest.mark.parametrize("weights, per_channel", [("QInt8", True), ("QUInt8", False)])
def test_dynamic(tmp_path, weights, per_channel):
    quantization.quantize_dynamic(
        *(float_model(SEQUENCES), path := tmp_path / "model.onnx"),
        weight_type=quantization.QuantType[weights],
        per_channel=per_channel,
        reduce_range=True,  # Without VNNI, onnxruntime's own sums saturate.
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    steps = steps_beside_onnxruntime(path, 1)
    assert not [step.algorithm for step in steps if step.on_host]
    assert {"integer implicit GEMM", "integer depthwise", "integer matmul", "integer lstm"} <= {
        step.algorithm.split(" (")[0] for step in steps
    }
