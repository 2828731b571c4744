"""The valid models that the fuzzer starts from, as (name, model, feeds)."""

import collections
import pickle

import numpy as np
import onnx
from quantized_networks import IMAGES, random_network
from random_graphs.generating import generate

from frontends.onnx.ml import forests, single_nodes
from frontends.onnx.ml.checks import ml_node
from frontends.onnx.models import floats, ints, one_node, parsed
from frontends.onnx.node_cases import node_cases

LARGEST = 40_000  # Bytes, with the feeds.


def _codes(*shape, dtype=np.uint8):
    return (floats(*shape) * 30).astype(np.int64).astype(dtype)


def microsoft_seeds():
    """ONNX's own tests have none of these."""
    x, row, image, tokens = floats(2, 3, 8), floats(8), _codes(1, 4, 3, 3), np.int32([[0, 2, 1], [3, 3, 0]])
    scale, zero, lengths = np.float32(0.1), np.uint8(3), np.int32([3, 2])
    weight, cache = _codes(8, 24, dtype=np.int8), floats(2, 1, 2, 4)
    per_direction = [np.float32([0.01]), np.int8([0])]
    table = [
        ("Attention", [x, floats(8, 24), floats(24), lengths], {"num_heads": 2, "unidirectional": 1}),
        ("QAttention", [_codes(2, 3, 8), weight, floats(24), scale, scale], {"num_heads": 2}),
        ("MultiHeadAttention", [x, x, x, floats(24), tokens.clip(0, 1)], {"num_heads": 2}),
        (
            "GroupQueryAttention",
            [x, x[..., :4], x[..., 4:], cache, cache, np.int32([4, 4]), np.int32(5)],
            {"num_heads": 2, "kv_num_heads": 1, "outputs": 3},
        ),
        (
            "GroupQueryAttention",
            [
                x,
                x[..., :4],
                x[..., 4:],
                *[floats(2, 1, 9, 4)] * 2,
                lengths + 1,
                np.int32(5),
                *[floats(9, 2)] * 2,
            ],
            {"num_heads": 2, "kv_num_heads": 1, "outputs": 3, "do_rotary": 1, "local_window_size": 2},
        ),
        ("RotaryEmbedding", [x, tokens.astype(np.int64), floats(4, 2), floats(4, 2)], {"num_heads": 2}),
        ("EmbedLayerNormalization", [tokens, tokens, *[floats(4, 8)] * 3, row, row, tokens], {"outputs": 2}),
        ("SkipLayerNormalization", [x, x, row, row, row], {"epsilon": 0.1}),
        ("BiasGelu", [x, row], {}),
        ("FusedConv", [floats(1, 4, 9, 9), floats(8, 4, 3, 3), row], {"activation": "Relu", "pads": [1] * 4}),
        ("FusedMatMul", [x, x], {"transB": 1, "alpha": 0.5, "transBatchA": 0}),
        ("DynamicQuantizeMatMul", [x, weight, scale], {}),
        ("QGemm", [_codes(3, 8), scale, zero, weight, scale, np.int8(0)], {"transB": 0}),
        (
            "DynamicQuantizeLSTM",
            [x, *(_codes(1, rows, 12, dtype=np.int8) for rows in (8, 3)), *[None] * 5, *per_direction * 2],
            {"hidden_size": 3},
        ),
        ("QLinearAdd", [image, scale, zero, image, scale, zero, scale, zero], {}),
        ("QLinearConcat", [scale, zero, *[image, scale, zero] * 2], {"axis": 1}),
        ("MatMulNBits", [floats(3, 32), _codes(5, 2, 8), floats(10)], {"K": 32, "N": 5, "block_size": 16}),
    ]
    for op, inputs, attributes in table:
        model, feeds = one_node(op, inputs, fed=len(inputs), dynamic=False, **attributes)
        model.graph.node[0].domain = "com.microsoft"
        model.opset_import.add(domain="com.microsoft", version=1)
        yield op, model.SerializeToString(), feeds


def packed_seeds():
    """Weights stay packed only if they are constants, which the other seeds' are not."""
    signature = "(float[m, 40] x, int64[n] ids) => (float[] y)"
    blocks = {"codes": _codes(17, 2, 16), "scales": floats(17, 2), "zeros": _codes(17, 1)}
    whole = {
        "codes": _codes(40, 17, dtype=np.int8),
        "scales": floats(2, 17),
        "zeros": _codes(2, 17, dtype=np.int8),
    }
    product = "y = com.microsoft.MatMulNBits<K=40, N=17, bits=4, block_size=32, accuracy_level=4>"
    gather = "y = com.microsoft.GatherBlockQuantized<bits=4, block_size=32, gather_axis=0, quantize_axis=1>"
    table = [
        (f"{product}(x, codes, scales, zeros)", blocks),
        (f"{product}(x, codes, scales, zeros, owners)", blocks | {"owners": np.int32([1] * 8 + [0] * 32)}),
        (f"{gather}(codes, ids, scales, zeros)", blocks | {"codes": _codes(17, 32)}),
        ("w = DequantizeLinear<axis=0, block_size=32>(codes, scales, zeros) y = MatMul(x, w)", whole),
        (
            "w = Cast<to=1>(halves) z = Gather(w, ids) y = Gemm<transB=1>(z, w)",
            {"halves": floats(17, 20).astype("f2")},
        ),
    ]
    for nodes, constants in table:
        model = parsed(f"{signature} {{ {nodes} }}", 21, **constants)
        model.opset_import.add(domain="com.microsoft", version=1)
        yield nodes[:40], model.SerializeToString(), {"x": floats(3, 40), "ids": ints(16, 0)}


def rare_seeds():
    """Ops and forms that ONNX's tests leave out."""
    table = [
        ("MaxRoiPool", [floats(1, 2, 5, 5), np.float32([[0, 0, 1, 3, 4]])], {"pooled_shape": [2, 2]}),
        ("Multinomial", [floats(2, 4)], {"sample_size": 3}),
        ("RandomNormal", [], {"shape": [2, 3], "seed": 1.0}),
        ("RandomUniformLike", [floats(3)], {"dtype": 1}),
        ("STFT", [floats(1, 20, 1), np.int64(4), floats(8), np.int64(8)], {}),
        ("Resize", [floats(1, 8, 4, 5), None, None, ints(1, 8, 8, 10)], {"mode": "linear"}),
        ("Conv", [floats(1, 16, 12, 12), floats(16, 16, 3, 3)], {"pads": [1] * 4, "strides": [1, 1]}),
        ("Conv", [floats(1, 19, 7, 7), floats(19, 1, 3, 3)], {"group": 19, "dilations": [1, 1]}),
    ]
    for op, inputs, attributes in table:
        model, feeds = one_node(op, inputs, fed=len(inputs), dynamic=False, **attributes)
        yield op, model.SerializeToString(), feeds


def classic_seeds():
    """The ai.onnx.ml domain, and what scikit-learn's exports need beside it."""
    trees = forests.random_trees(3, targets=3, weights=(1, 3), depth=2)
    sets = forests.random_trees(3, modes=["MEMBER", "EQ", "LT"], targets=2, depth=2)
    binary = forests.listed(forests.random_trees(2, depth=2), "class")
    classifier = {"outputs": 2, "post_transform": "LOGISTIC"}
    x = [forests.rows(9)]
    table = [
        ("TreeEnsembleRegressor", x, forests.listed(trees) | {"n_targets": 3, "base_values": [1.0] * 3}),
        (
            "TreeEnsembleClassifier",
            x,
            forests.listed(trees, "class") | classifier | {"classlabels_strings": [*"abc"]},
        ),
        ("TreeEnsembleClassifier", x, binary | classifier | {"classlabels_int64s": [4, 2]}),
        ("TreeEnsemble", x, forests.linked(sets) | {"opset": 5, "n_targets": 2}),
        *single_nodes.CASES,
    ]
    for op, inputs, options in table:
        model, feeds = ml_node(op, *inputs, dynamic=False, **options)
        yield op, model.SerializeToString(), feeds


def _is_small(seed):
    return len(pickle.dumps(seed)) <= LARGEST


def make_seeds(graphs=400):
    """Groups that are drawn equally often, so that ops with many tests don't crowd out the rest."""
    by_op = collections.defaultdict(list)
    for case in node_cases():
        if _is_small(seed := (case.name, case.model, case.calls[0][0])):
            ops = frozenset(node.op_type for node in onnx.load_from_string(case.model).graph.node)
            by_op[ops if len(ops) < 8 else case.name[:10]].append(seed)
    for seed in classic_seeds():
        by_op[seed[0]].append(seed)
    drawn = [generate(number) for number in range(graphs)]
    whole = [(f"graph {i}", case.model().SerializeToString(), case.feeds[0]) for i, case in enumerate(drawn)]
    networks = [(f"QDQ {i}", random_network(i).SerializeToString(), {"x": IMAGES[1]}) for i in range(40)]
    single = [[seed] for seed in (*microsoft_seeds(), *packed_seeds(), *rare_seeds())]
    return [
        *by_op.values(),
        *single * 2,
        *[list(filter(_is_small, whole))] * 50,
        *[list(filter(_is_small, networks))] * 10,
    ]
