"""What changes no result is no reason to refuse a model. onnxruntime is the reference."""

import itertools
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper
from targets.cpu.sequence.checks import MICROSOFT, noise

import tallow
from frontends.onnx.models import agree, assert_same, floats, ints, on_onnxruntime, on_tallow, one_node, run

X, ROW, IMAGE = floats(2, 3, 4), floats(4), floats(2, 3, 5, 6)
CHANNELS = [floats(3), floats(3, seed=1), floats(3, seed=2), abs(floats(3))]
BYTES, STEP = noise(2, 3, 5, 6, dtype="u1"), [np.float32(0.02), np.uint8(120)]
CACHE, TURNS = floats(2, 2, 7, 2), [floats(9, 2), floats(9, 2, seed=1)]
DECODER = [floats(1, 3, 32), *floats(2, 1, 3, 16), *floats(2, 1, 1, 0, 16), np.int32([2]), np.int32(3)]
GROUPS = {"num_heads": 2, "kv_num_heads": 1}
FOUR_BITS = [floats(3, 32), noise(5, 2, 8, dtype="u1"), floats(10), noise(5, dtype="u1")]
BLOCKS = {"K": 32, "N": 5, "block_size": 16}


def node(op, inputs, named=1, read=None, **options):
    """A model of one node that has `named` outputs, of which the first `read` are the model's."""
    domain, _, op = op.rpartition(":")
    model, feeds = one_node(op, inputs, outputs=named, **options)
    if domain:
        model.graph.node[0].domain = MICROSOFT
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    if named == 4 and domain:  # onnxruntime can't infer the type of attention's scores.
        model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
        model.graph.value_info.append(model.graph.output[3])
    del model.graph.output[read or named :]
    return model, feeds


def case(op, inputs, **options):
    return pytest.param(op, inputs, options, id=op)


LOCALE = "C.utf8" if sys.platform == "linux" else "C"  # onnxruntime needs one that the system has.
CASES = [
    case("ImageScaler", [IMAGE], opset=8, scale=0.5, bias=[1.0, -2.0, 3.0]),
    case("Affine", [X], opset=8, alpha=2.0, beta=-1.0),
    case("Scale", [X], opset=8, scale=3.0),
    case("ScaledTanh", [X], opset=8, alpha=2.0, beta=0.5),
    case("ParametricSoftplus", [X], opset=8, alpha=2.0, beta=3.0),
    case("Crop", [IMAGE], opset=8, border=[1, 2, 3, 0]),
    case("Crop", [IMAGE], opset=8, border=[1, 2, 0, 0], scale=[2, 4]),
    case("DynamicSlice", [X, ints(1), ints(-1), ints(2)], opset=8),
    case("MeanVarianceNormalization", [IMAGE], opset=8, across_channels=1),
    case("MeanVarianceNormalization", [IMAGE], opset=8, normalize_variance=0),
    case("LayerNormalization", [X, ROW], stash_type=0),
    case("SimplifiedLayerNormalization", [X, ROW], named=2, read=1),
    case("SimplifiedLayerNormalization", [X, ROW], named=2),
    case("BatchNormalization", [X, *CHANNELS], opset=9, named=5, read=1),
    case("BatchNormalization", [X, *CHANNELS], opset=9, named=5),
    case("MaxPool", [IMAGE], named=2, read=1, kernel_shape=[2, 2]),
    case("Resize", [IMAGE, None, np.float32([1, 1, 2, 2])], mode="linear", nearest_mode=""),
    case("Attention", [CACHE] * 3, opset=23, softmax_precision=0),
    case("Attention", [CACHE] * 3, opset=23, qk_matmul_output_mode=-1, q_num_heads=-1),
    case("RNN", [X, floats(1, 2, 4), floats(1, 2, 2)], hidden_size=2, clip=-1.0),
    case("TopK", [X, ints(1)], named=2, sorted=2),
    case("QuantizeLinear", [X, *STEP], opset=19, saturate=2),
    case("Relu", [X], __note=1),
    case("StringNormalizer", [np.array(["a", "B"], object)], locale=LOCALE, stopwords=["b"]),
    case("ms:SkipSimplifiedLayerNormalization", [X, X, ROW], named=4),
    case("ms:RotaryEmbedding", [X, ints(1), *TURNS], scale=2.0),
    case("ms:Attention", [X, floats(4, 12), floats(12)], named=2, num_heads=2, past_present_share_buffer=1),
    case("ms:Attention", [X, floats(4, 12), floats(12), None, None, None, np.int32([0])], num_heads=2),
    case("ms:MultiHeadAttention", [X, X, X], named=4, read=1, num_heads=2),
    case("ms:MultiHeadAttention", [X, X, X, None, None, floats(2, 2, 3, 3)], named=4, num_heads=2),
    case("ms:GroupQueryAttention", DECODER, named=4, read=3, qk_output=1, **GROUPS),
    case("ms:GroupQueryAttention", DECODER, named=3, causal=0, **GROUPS),
    case(
        "ms:GroupQueryAttention",
        DECODER,
        named=3,
        causal=1,
        k_quant_type="NONE",
        v_quant_type="NONE",
        qk_norm_epsilon=1e-5,
        sliding_window_cache=0,
        **GROUPS,
    ),
    case("ms:MatMulNBits", FOUR_BITS, weight_prepacked=0, **BLOCKS),
    case("ms:MatMulNBits", [*FOUR_BITS[:3], None, np.arange(32, dtype="i4") % 2], **BLOCKS),
    case("ms:FusedGemm", [*X], transB=1, activation="Selu", activation_alpha=1.5, activation_gamma=0.5),
    case("ms:FusedGemm", [*X], transB=1, activation="Softplus"),
    case("ms:FusedGemm", [*X], transB=1, activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.3),
    case("ms:ExpandDims", [X, np.int32(-2)]),
    case("ms:Trilu", [X], upper=0),
    case("ms:GatherND", [X, np.int32([[1, 2], [0, 0]])]),
    case("ms:GridSample", [IMAGE, floats(2, 3, 3, 2)], mode="bilinear"),
    case("ms:QLinearAveragePool", [BYTES, *STEP, *STEP], kernel_shape=[3, 3], strides=[2, 1]),
    case("ms:QLinearAveragePool", [BYTES, *STEP, *STEP], kernel_shape=[3, 3], channels_last=1),
    case("ms:QLinearWhere", [IMAGE > 0, BYTES, *STEP, ~BYTES, np.float32(0.013), np.uint8(3), *STEP]),
]


@pytest.mark.parametrize("op, inputs, options", CASES)
def test_beside_onnxruntime(op, inputs, options):
    model, feeds = node(op, inputs, **options)
    assert_same(on_tallow(model, feeds), on_onnxruntime(model, feeds))


def test_block_indices_in_their_own_order_change_nothing():
    """onnxruntime drops the zero points where there are indices, so it is asked without those."""
    indexed = node("ms:MatMulNBits", [*FOUR_BITS, np.arange(32, dtype="i4") // 16], **BLOCKS)
    assert_same(on_tallow(*indexed), on_onnxruntime(*node("ms:MatMulNBits", FOUR_BITS, **BLOCKS)))


@pytest.mark.parametrize("version, axis", [(13, 1), (11, 2)])
def test_quantised_softmax(version, axis):
    model, feeds = node("ms:QLinearSoftmax", [BYTES, *STEP, np.float32(1 / 256), np.uint8(0)], axis=axis)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", version))
    (got,), (wanted,) = on_tallow(model, feeds), on_onnxruntime(model, feeds)
    assert np.abs(got.astype(int) - wanted).max() <= 1 < wanted.max()


@pytest.mark.parametrize("new, used, beams", [(1, 0, 0), (1, 6, 0), (3, 2, 0), (1, 4, 1)])
def test_a_cache_that_is_a_buffer_of_fixed_length(new, used, beams):
    inputs = [*floats(3, 2, new, 4), None, None, None, CACHE, -CACHE, np.int32([used])]
    inputs += [(floats(1, 2, 7) > 0).astype("i4")] * beams
    model, feeds = node("ms:MultiHeadAttention", inputs, named=3, fed=10, num_heads=2, unidirectional=1)
    assert_same(on_tallow(model, feeds), on_onnxruntime(model, feeds))
    with pytest.raises(tallow.ShapeError, match="no room"):
        on_tallow(model, feeds | {"x8": np.int32([7])})


def test_a_shared_buffer_gives_what_a_growing_cache_does():
    layer, past = [X, floats(4, 12), floats(12), None], floats(2, 2, 2, 9, 2)
    y, present = on_onnxruntime(*node("ms:Attention", [*layer, past[..., :4, :]], named=2, num_heads=2))
    inputs = [*layer, past, None, np.int32([4])]
    shared = on_tallow(*node("ms:Attention", inputs, named=2, num_heads=2, past_present_share_buffer=1))
    assert_same(shared, [y, np.concatenate([present, past[..., 7:, :]], 3)])


@pytest.mark.parametrize(
    "op, inputs, options, complaint",
    [
        ("ms:GroupQueryAttention", DECODER, {"named": 4, "qk_output": 1, **GROUPS}, "output_qk"),
        ("ms:GroupQueryAttention", DECODER, {"k_quant_type": "PER_TENSOR", **GROUPS}, "k_quant_type"),
        ("BatchNormalization", [X, *CHANNELS], {"named": 3}, "training mode"),
        ("Resize", [IMAGE, None, np.float32([1, 1, 2, 2])], {"nearest_mode": "up"}, "nearest_mode"),
        ("Crop", [IMAGE], {"opset": 8, "border": [4, 0, 4, 0]}, "smaller than its crop"),
        ("ImageScaler", [IMAGE], {"opset": 8, "bias": [1.0, 2.0]}, "2 biases"),
    ],
)
def test_what_would_change_a_result_is_still_refused(op, inputs, options, complaint):
    with pytest.raises(tallow.TallowError, match=complaint):
        on_tallow(*node(op, inputs, **options))


@pytest.mark.parametrize(
    "op, options",
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"ceil_mode": 1, "dilations": [1, 2]}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1, "pads": [1, 1, 0, 1]}),
        ("AveragePool", {"count_include_pad": 1, "pads": [1, 1, 0, 1], "opset": 19}),
        ("AveragePool", {"count_include_pad": 1, "ceil_mode": 1}),
        ("LpPool", {}),
    ],
    ids=str,
)
def test_a_pooling_window_larger_than_its_input(op, options):
    for size in itertools.product((1, 2, 5), (1, 3, 6)):
        agree(op, floats(1, 2, *size), kernel_shape=[3, 4], strides=[2, 4], **options)
    with pytest.raises(tallow.ShapeError, match="too small"):
        run(op, floats(1, 2, 9, 1), kernel_shape=[3, 9], strides=[2, 2], **options)
