"""onnxruntime defines these ops, so it is their reference."""

import numpy as np
import pytest

import tallow
from targets.cpu.sequence.checks import MICROSOFT, beside_onnxruntime, noise, run_node

X, ROW, OTHER_ROW = noise(2, 5, 12), noise(12), noise(12, seed=1)
PROJECTION = [X, noise(12, 36) / 3, noise(36)]
SEEN, LENGTHS = np.array([[1, 1, 1, 0, 1], [0, 1, 1, 0, 0]], "i4"), np.array([5, 2], "i4")
IDS = np.arange(10, dtype="i4").reshape(2, 5) % 7
BYTES, SCALE, ZERO = noise(2, 5, 12, dtype="u1"), np.float32(0.013), np.uint8(120)
QUANTIZED, RESULT = [BYTES, SCALE, ZERO], [np.float32(0.017), np.uint8(99)]
WEIGHT = noise(12, 36, dtype="u1")
HEADS = {"num_heads": 3}
GROUPS = {"num_heads": 4, "kv_num_heads": 2}
TURNS = [np.cos(noise(20, 8)), np.sin(noise(20, 8))]


def decoder_step(queries, past, last_positions, total):
    batch = len(last_positions)
    new = [noise(batch, queries, 64), *noise(2, batch, queries, 32)]
    return [*new, *noise(2, batch, 2, past, 16), np.array(last_positions, "i4"), np.int32(total)]


def case(op, inputs, outputs=1, **attributes):
    return pytest.param(op, inputs, outputs, attributes, id=op)


CASES = [
    case("FusedConv", [noise(1, 3, 6, 6), noise(4, 3, 3, 3), noise(4), noise(1, 4, 4, 4)], activation="Relu"),
    case(
        "FusedConv", [noise(1, 3, 6, 6), noise(4, 3, 1, 1)], activation="Clip", activation_params=[-0.5, 1.0]
    ),
    case("FusedGemm", [X[0], X[1], ROW[:5]], transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("FusedMatMul", [X, noise(3, 2, 12)], alpha=0.3, transB=1, transBatchB=1),
    case("Gelu", [X]),
    case("BiasGelu", [X, ROW]),
    case("FastGelu", [X, ROW]),
    case("QuickGelu", [X]),
    case("SkipLayerNormalization", [X, X[::-1], ROW, OTHER_ROW, ROW], ["y", "", "", "sum"], epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", [X, X[0], ROW], epsilon=0.1),
    case(
        "EmbedLayerNormalization", [IDS, IDS % 2, noise(7, 12), noise(9, 12), X[0], ROW, OTHER_ROW, SEEN], 3
    ),
    case(
        "EmbedLayerNormalization", [IDS, None, noise(7, 12), noise(9, 12), None, ROW, ROW, None, IDS[:1]], 2
    ),
    case("Attention", [*PROJECTION, LENGTHS], **HEADS),
    case("Attention", [*PROJECTION, np.array([5, 4, 1, 0], "i4")], scale=0.2, **HEADS),
    case("Attention", [*PROJECTION, SEEN, None, noise(1, 3, 5, 5)], mask_filter_value=-2.0, **HEADS),
    case("Attention", [*PROJECTION, SEEN[:, None].repeat(5, 1)], qkv_hidden_sizes=[9, 9, 18], **HEADS),
    case("Attention", [*PROJECTION, None, noise(2, 2, 3, 4, 4)], 2, unidirectional=1, **HEADS),
    case("QAttention", [BYTES, WEIGHT, noise(36), SCALE, SCALE / 4, SEEN, ZERO, ZERO], **HEADS),
    case("MultiHeadAttention", [noise(2, 3, 12), X, X[::-1], noise(36), SEEN, noise(2, 1, 3, 5)], **HEADS),
    case(
        "MultiHeadAttention", [X, X, X, None, None, None, *noise(2, 2, 3, 6, 4)], 3, unidirectional=1, **HEADS
    ),
    case("MultiHeadAttention", [X, *noise(2, 2, 3, 5, 4), noise(36), LENGTHS], **HEADS),
    case("RotaryEmbedding", [noise(2, 5, 32), IDS.astype("i8"), *TURNS]),
    case("RotaryEmbedding", [noise(2, 3, 5, 16), np.array([4]), *TURNS], interleaved=1),
    case("GroupQueryAttention", decoder_step(5, 0, [4, 4], 5) + TURNS, 3, do_rotary=1, **GROUPS),
    case("GroupQueryAttention", decoder_step(1, 6, [6, 3], 7) + TURNS, 3, do_rotary=1, **GROUPS),
    case("GroupQueryAttention", decoder_step(3, 9, [6], 7), 3, local_window_size=3, softcap=2.0, **GROUPS),
    case(
        "GroupQueryAttention", [*decoder_step(2, 5, [6], 7), None, None, None, noise(1, 1, 2, 7)], 3, **GROUPS
    ),
    case(
        "GroupQueryAttention",
        [*decoder_step(1, 6, [6, 3], 7), *TURNS, np.array([[2], [5]])],
        3,
        do_rotary=1,
        **GROUPS,
    ),
    case(
        "GroupQueryAttention",
        [*decoder_step(5, 0, [4, 4], 5)[:3], None, None, np.int32([4, 4]), np.int32(5)],
        3,
        **GROUPS,
    ),
    case("GroupQueryAttention", [noise(1, 1, 128), None, None, *decoder_step(1, 4, [4], 5)[3:]], 3, **GROUPS),
    case(
        "QEmbedLayerNormalization",
        [IDS, IDS % 2, *[WEIGHT] * 3, *WEIGHT[:2], SEEN, *[SCALE] * 5, *[ZERO] * 5],
        2,
    ),
    case("DynamicQuantizeMatMul", [X, WEIGHT, abs(noise(36)), noise(36, dtype="u1"), noise(36)]),
    case(
        "MatMulIntegerToFloat", [BYTES, WEIGHT, SCALE, abs(noise(36)), ZERO, noise(36, dtype="u1"), noise(36)]
    ),
    case("QGemm", [BYTES[0], SCALE, ZERO, WEIGHT, SCALE, ZERO, np.arange(36, dtype="i4") * 99], alpha=0.5),
    case("QGemm", [BYTES[0], SCALE, ZERO, WEIGHT.T, SCALE, ZERO, None, *RESULT], transB=1, tolerance=1),
    case("QLinearAdd", [*QUANTIZED, BYTES[1], SCALE * 2, ZERO, *RESULT], tolerance=1),
    case("QLinearMul", [*QUANTIZED, BYTES[1], SCALE * 2, ZERO, *RESULT], tolerance=1),
    case("QLinearSigmoid", QUANTIZED + RESULT, tolerance=1),
    case("QLinearLeakyRelu", QUANTIZED + RESULT, alpha=0.3, tolerance=1),
    case("QLinearGlobalAveragePool", QUANTIZED + RESULT, channels_last=1, tolerance=1),
    case("QLinearConcat", [*RESULT, *QUANTIZED, BYTES, *RESULT], axis=1, tolerance=1),
    case(
        "MatMulNBits",
        [noise(3, 40), noise(5, 3, 8, dtype="u1"), noise(15), noise(10, dtype="u1")],
        K=40,
        N=5,
        block_size=16,
    ),
    case(
        "MatMulNBits", [noise(3, 32), noise(5, 1, 32, dtype="u1"), noise(5)], K=32, N=5, block_size=32, bits=8
    ),
]


@pytest.mark.parametrize("op, inputs, outputs, attributes", CASES)
def test_beside_onnxruntime(op, inputs, outputs, attributes):
    beside_onnxruntime(op, inputs, outputs, domain=MICROSOFT, **attributes)


def test_a_length_beyond_the_past_is_an_error():
    with pytest.raises(tallow.TallowError, match="out of range"):
        run_node("GroupQueryAttention", decoder_step(1, 4, [9], 5), fed=(0, 5), domain=MICROSOFT, **GROUPS)


def test_packed_projections_are_the_same_as_separate_ones():
    packed = noise(2, 5, 3, 3, 4)
    q, k, v = (packed[:, :, :, part].reshape(2, 5, 12) for part in range(3))
    results = [
        run_node("MultiHeadAttention", inputs, domain=MICROSOFT, **HEADS)[0]
        for inputs in ([q, k, v], [packed], [q, packed[:, :, :, 1:]])
    ]
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-6)


def test_what_is_not_implemented_is_refused_by_name():
    with pytest.raises(tallow.TallowError, match="do_rotary"):
        run_node("Attention", PROJECTION, domain=MICROSOFT, **HEADS, do_rotary=1)
