"""One-node models for `operators.py`, at sizes from real models. Arrays are made when a case runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx.parser import parse_graph

Random = np.random.Generator


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    make: Callable[[Random], np.ndarray]
    is_fed: bool = True

    def __str__(self) -> str:
        return ("" if self.dtype == "float32" else self.dtype + " ") + (
            "x".join(map(str, self.shape)) or "scalar"
        )


class Case(NamedTuple):
    op: str  # With its domain, unless that is ONNX's own.
    inputs: tuple[Input | np.ndarray | None, ...]  # An array is a constant.
    attributes: dict[str, Any]
    outputs: int
    opset: int

    def __str__(self) -> str:
        shown = [
            str(x.tolist()) if isinstance(x, np.ndarray) and x.size < 9 else str(x)
            for x in self.inputs
            if x is not None
        ]
        shown += [f"{name}={value}" for name, value in self.attributes.items() if len(str(value)) < 24]
        return f"{self.op}({', '.join(shown)})" + f" -> {self.outputs}" * (self.outputs > 1)


def case(op: str, *inputs: Any, outputs: int = 1, opset: int = 21, **attributes: Any) -> Case:
    given = [x if x is None or isinstance(x, Input) else np.asarray(x, _dtype_of(x)) for x in inputs]
    return Case(op, tuple(given), attributes, outputs, opset)


def _dtype_of(numbers: Any) -> Any:
    is_plain = not isinstance(numbers, np.ndarray | np.generic)
    return np.float32 if is_plain and np.asarray(numbers).dtype.kind == "f" else None


def real(*shape: int, dtype: str = "float32") -> Input:
    return Input(shape, dtype, lambda random: random.standard_normal(shape, np.float32))


def between(low: float, high: float, *shape: int, dtype: str = "float32") -> Input:
    return Input(shape, dtype, lambda random: random.uniform(low, high, shape))


def index(limit: int, *shape: int, dtype: str = "int64") -> Input:
    return Input(shape, dtype, lambda random: random.integers(0, limit, shape))


def mask(share: float, *shape: int) -> Input:
    return Input(shape, "bool", lambda random: random.random(shape) < share)


def weight(*shape: int) -> Input:
    return fixed(between(-0.1, 0.1, *shape))


def fixed(given: Input) -> Input:
    return given._replace(is_fed=False)


def boxes(*shape: int, extent: float = 600, side: float = 150) -> Input:
    def make(random: Random) -> np.ndarray:
        corners = random.uniform(0, extent, (*shape, 2))
        return np.concatenate([corners, corners + random.uniform(side / 8, side, (*shape, 2))], -1)

    return Input((*shape, 4), "float32", make)


def distinct(limit: int, *shape: int) -> Input:
    """Indices that don't repeat along the last axis."""
    return Input(
        shape, "int64", lambda random: random.random((*shape[:-1], limit)).argsort()[..., : shape[-1]]
    )


MAP, DEEP, PICTURE, TOKENS = (1, 64, 112, 112), (1, 512, 28, 28), (1, 3, 640, 640), (4, 128, 768)
SCORES, LOGITS, POINTS, SOUND, VIDEO = (
    (1, 12, 256, 256),
    (16, 32000),
    (200_000, 3),
    (1, 64, 8000),
    (1, 32, 16, 56, 56),
)


def pointwise() -> Iterator[Case]:
    unary = """Abs Neg Ceil Floor Round Sign Exp Erf Tanh Sigmoid Relu LeakyRelu Elu Selu Celu Softplus
        Softsign Mish Gelu HardSigmoid HardSwish ThresholdedRelu Shrink Sin Cos Tan Atan Sinh Cosh Asinh
        IsNaN IsInf"""
    for op in unary.split():
        yield case(op, real(*MAP))
    for op in ["Log", "Sqrt", "Reciprocal", "Asin", "Acos", "Atanh"]:
        yield case(op, between(0.01, 0.99, *MAP))
    yield case("Acosh", between(1, 9, *MAP))
    yield case("Gelu", real(*TOKENS), approximate="tanh")
    for op in ["Exp", "Tanh", "Sigmoid", "Sqrt", "Log", "Sin", "Erf"]:
        yield case(op, between(0.1, 3, *TOKENS, dtype="float64" if op != "Erf" else "float16"))
    comparisons = "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"
    for op in "Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", *comparisons:
        yield case(op, real(*MAP), real(*MAP))
    for other in (64, 1, 1), (112,), (112, 1), ():
        yield case("Mul", real(*MAP), real(*other))
    yield case("Add", real(*POINTS), real(3))
    yield case("Mul", real(*POINTS), real(POINTS[0], 1))
    yield case("Sub", real(1000, 1, 2), real(1, 500, 2))
    yield case("Mul", real(1, 3, 80, 80, 6), real(1, 3, 1, 1, 6))
    for dtype in "float16", "float64", "int32", "int64", "uint8":
        for op in "Add", "Div":
            yield case(op, between(1, 99, *TOKENS, dtype=dtype), between(1, 9, 768, dtype=dtype))
    yield case("Mod", index(9999, *TOKENS), 7)
    yield case("Mod", real(*TOKENS), 0.3, fmod=1)
    for exponent in 2.0, 3.0, 0.5, 1.7:
        yield case("Pow", between(0.1, 9, *TOKENS), exponent)
    yield case("Pow", index(99, *TOKENS), 2)
    yield case("PRelu", real(*MAP), weight(64, 1, 1))
    yield case("Clip", real(*MAP), 0.0, 6.0)
    yield case("Where", mask(0.5, 1, 1, 256, 256), real(*SCORES), -1e4)
    yield case("Not", mask(0.5, *SCORES))
    yield case("BitwiseNot", index(99, *SCORES, dtype="int32"))
    for op in "And", "Or", "Xor":
        yield case(op, mask(0.5, *SCORES), mask(0.5, *SCORES))
        yield case(f"Bitwise{op}", index(99, *SCORES, dtype="uint8"), index(99, *SCORES, dtype="uint8"))
    yield case("BitShift", index(99, *SCORES, dtype="uint8"), np.uint8(4), direction="RIGHT")
    casts = (
        ("uint8", 1),
        ("float32", 2),
        ("float32", 10),
        ("float16", 1),
        ("float32", 7),
        ("int64", 1),
        ("int64", 6),
    )
    for dtype, to in (*casts, ("float32", 9), ("bool", 1), ("float32", 11)):
        yield case("Cast", between(0, 200, *PICTURE, dtype=dtype), to=to)
    yield case("CastLike", real(*MAP), np.float16(0))
    yield case("Dropout", real(*MAP))


def reductions() -> Iterator[Case]:
    spans = [
        (TOKENS, [-1]),
        (TOKENS, [1]),
        (MAP, [2, 3]),
        (MAP, [1]),
        (MAP, [0, 1, 2, 3]),
        (POINTS, [1]),
        (POINTS, [0]),
    ]
    for shape, axes in [*spans, ((100_000, 8), [1]), ((8, 64, 56, 56), [0, 2, 3]), ((4, 2048, 7, 7), [2, 3])]:
        for op in "ReduceSum", "ReduceMax":
            yield case(op, real(*shape), axes)
    for op in ["Mean", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]:
        yield case(f"Reduce{op}", between(0.99, 1.01, *TOKENS), [-1])
    yield case("ReduceL2", real(*POINTS), [1])
    for dtype in "int32", "int64", "float64":
        yield case("ReduceSum", between(0, 9, *TOKENS, dtype=dtype), [-1])
    lines = [
        (LOGITS, 1),
        (SCORES, 3),
        ((1, 21, 256, 256), 1),
        ((200_000, 2), 1),
        (POINTS, 1),
        ((50_000, 10), 1),
    ]
    for shape, axis in [*lines, ((8400, 80), 1), ((1, 4, 16, 8400), 2)]:
        for op in "ArgMax", "Softmax":
            yield case(op, real(*shape), axis=axis)
    for op in "ArgMin", "LogSoftmax", "Hardmax", "LpNormalization":
        yield case(op, real(*LOGITS), axis=1)
    for shape, axis in (TOKENS, 1), (TOKENS, 2), ((500_000,), 0):
        yield case("CumSum", between(0, 1, *shape), axis)
    yield case("CumSum", index(2, 64, 4096), 1, exclusive=1, reverse=1)
    for shape in TOKENS, (1, 3136, 96), (40_000, 8):
        yield case("LayerNormalization", real(*shape), weight(shape[-1]), weight(shape[-1]))
    yield case("RMSNormalization", real(*TOKENS), weight(768), opset=23)
    yield case("BatchNormalization", real(*MAP), *[weight(64)] * 3, fixed(between(1, 2, 64)))
    yield case("InstanceNormalization", real(*MAP), weight(64), weight(64))
    yield case("GroupNormalization", real(*DEEP), weight(512), weight(512), num_groups=32)
    yield case("MeanVarianceNormalization", real(*MAP))
    yield case("LRN", real(1, 96, 55, 55), size=5)
    yield case("NegativeLogLikelihoodLoss", real(512, 1000), index(1000, 512))
    yield case("SoftmaxCrossEntropyLoss", real(512, 1000), index(1000, 512))


def movement() -> Iterator[Case]:
    turns = [
        (MAP, [0, 2, 3, 1]),
        ((1, 640, 640, 3), [0, 3, 1, 2]),
        (PICTURE, [0, 2, 3, 1]),
        (TOKENS, [0, 2, 1]),
    ]
    for shape, order in [
        *turns,
        ((4, 128, 12, 64), [0, 2, 1, 3]),
        ((1, 3, 85, 80, 80), [0, 1, 3, 4, 2]),
        ((1, 6, 90_000), [0, 2, 1]),
    ]:
        yield case("Transpose", real(*shape), perm=order)
    for dtype in "uint8", "float16", "int64":
        yield case("Transpose", between(0, 99, 1024, 1024, dtype=dtype))
        yield case("Transpose", between(0, 99, 1, 640, 640, 3, dtype=dtype), perm=[0, 3, 1, 2])
    yield case("Concat", real(*MAP), real(*MAP), axis=1)
    yield case("Concat", *[real(100_000, 1)] * 4, axis=1)
    yield case("Concat", real(1, 12, 1023, 64), real(1, 12, 1, 64), axis=2)
    yield case("Concat", *[real(1, 12, 1024, 64, dtype="float16")] * 2, axis=2)
    yield case("Split", real(4, 128, 2304), axis=2, num_outputs=3, outputs=3)
    yield case("Split", real(100_000, 4), axis=1, num_outputs=4, outputs=4)
    yield case("Slice", real(*PICTURE), [0, 0], [640, 640], [2, 3], [2, 2])
    yield case("Slice", real(*MAP), [-1], [-999], [3], [-1])
    yield case("Slice", real(1, 25200, 85), [0], [4], [2])
    for op, given in (
        ("Reshape", [[1, 64, -1]]),
        ("Squeeze", [[0]]),
        ("Unsqueeze", [[0]]),
        ("Flatten", []),
        ("Identity", []),
    ):
        yield case(op, real(*MAP), *given)
    yield case("Expand", real(1, 1, 256, 256), list(SCORES))
    yield case("Expand", real(200_000, 1), [1, 3])
    yield case("Tile", real(1, 64, 56, 56), [1, 1, 2, 2])
    for mode in "constant", "reflect", "edge", "wrap":
        yield case("Pad", real(*MAP), [0, 0, 3, 3, 0, 0, 3, 3], mode=mode)
    yield case("CenterCropPad", real(640, 640, 3), [512, 700], axes=[0, 1])
    for mode in "DCR", "CRD":
        yield case("DepthToSpace", real(*MAP), blocksize=2, mode=mode)
    yield case("DepthToSpace", real(1, 48, 128, 128), blocksize=4, mode="CRD")
    yield case("SpaceToDepth", real(*PICTURE), blocksize=2)
    yield case("Trilu", real(*SCORES))
    yield case("Trilu", mask(0.5, 1024, 1024), upper=0)
    yield case("EyeLike", real(1024, 1024))
    yield case("OneHot", index(1000, 512), 1000, [0.0, 1.0])
    yield case("ConstantOfShape", Input((2,), "int64", lambda _: np.array([1024, 1024])))
    yield case("Range", 0, Input((), "int64", lambda _: np.array(500_000)), 1)
    yield case("ReverseSequence", real(128, 16, 256), index(128, 16))
    yield case("Gather", weight(30522, 384), index(30522, 4, 256))
    yield case("Gather", real(*POINTS), index(200_000, 100_000))
    yield case("Gather", real(*TOKENS), index(768, 512), axis=2)
    yield case("Gather", real(*MAP), index(64, 64), axis=1)
    yield case("GatherElements", real(*SCORES), index(256, *SCORES), axis=3)
    yield case("GatherElements", real(*TOKENS), index(128, *TOKENS), axis=1)
    yield case("GatherND", real(256, 256, 16), index(256, 50_000, 2))
    yield case("GatherND", real(512, 512), index(512, 100_000, 2))
    yield case("ScatterElements", real(256, 2048), distinct(2048, 256, 512), real(256, 512), axis=1)
    yield case("ScatterElements", real(5000, 64), index(5000, 20_000, 64), real(20_000, 64), reduction="add")
    # Indices don't repeat, as onnxruntime's threads would race.
    rows = distinct(40_000, 20_000)._replace(shape=(20_000, 1))
    yield case("ScatterND", real(40_000, 64), rows, real(20_000, 64), reduction="add")
    cells = Input(
        (100_000, 2), "int64", lambda random: np.stack(divmod(random.permutation(512**2)[:100_000], 512), 1)
    )
    yield case("ScatterND", real(512, 512), cells, real(100_000))


def selection() -> Iterator[Case]:
    for shape, axis, k in [
        ((1, 672_000), 1, 300),
        (LOGITS, 1, 50),
        ((512, 1000), 1, 5),
        ((4096, 64), 1, 2),
        ((2048, 2048), 1, 20),
        ((1, 80, 8400), 1, 1),
        ((1, 8400, 80), 1, 100),
        ((1, 50_000), 1, 50_000),
        ((120_000,), 0, 2000),
    ]:
        yield case("TopK", real(*shape), [k], axis=axis, outputs=2)
    yield case("TopK", index(10**9, 64, 4096), [16], largest=0, outputs=2)
    for classes, count, floor in (80, 8400, 0.9), (1, 4000, 0.0), (90, 1917, 0.99):
        yield case(
            "NonMaxSuppression", boxes(1, count), between(0, 1, 1, classes, count), [200], [0.5], [floor]
        )
    for share in 0.002, 0.5:
        yield case("NonZero", mask(share, 1, 512, 512))
        yield case("Compress", real(100_000, 8), mask(share, 100_000), axis=0)
    yield case("NonZero", real(200_000))
    yield case("Unique", index(5000, 100_000), outputs=4)
    yield case("Unique", index(50, 20_000, 3), axis=0, outputs=4)


def windows() -> Iterator[Case]:
    for op in "MaxPool", "AveragePool":
        yield case(op, real(*MAP), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        yield case(op, real(*MAP), kernel_shape=[2, 2], strides=[2, 2])
        yield case(op, real(1, 80, 128, 128), kernel_shape=[3, 3], pads=[1] * 4)
        yield case(op, real(1, 256, 20, 20), kernel_shape=[13, 13], pads=[6] * 4)
        yield case(op, real(1, 1, 512, 512), kernel_shape=[9, 9], pads=[4] * 4)
        yield case(op, real(1, 32, 6000), kernel_shape=[100])
        yield case(op, real(1, 1, 160_000), kernel_shape=[400], strides=[160])
        yield case(op, real(*SOUND), kernel_shape=[4], strides=[4])
        yield case(op, real(*VIDEO), kernel_shape=[2, 2, 2], strides=[2, 2, 2])
        yield case(f"Global{op}", real(*DEEP))
    yield case("MaxPool", real(*MAP), kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    yield case(
        "MaxUnpool",
        real(1, 64, 56, 56),
        distinct(64 * 112 * 112, 64 * 56 * 56)._replace(shape=(1, 64, 56, 56)),
        kernel_shape=[2, 2],
        strides=[2, 2],
    )
    yield case("LpPool", real(*MAP), kernel_shape=[2, 2], strides=[2, 2])
    yield case("GlobalLpPool", real(*DEEP), opset=17)
    for channels, groups, size in (
        (64, 1, 3),
        (64, 1, 1),
        (64, 64, 3),
        (64, 64, 7),
        (64, 16, 1),
        (64, 16, 3),
        (64, 8, 3),
        (64, 32, 3),
        (128, 64, 3),
    ):
        yield case(
            "Conv",
            real(1, 64, 56, 56),
            weight(channels, 64 // groups, size, size),
            group=groups,
            pads=[size // 2] * 4,
        )
    yield case("Conv", real(*PICTURE), weight(32, 3, 3, 3), strides=[2, 2])
    yield case("Conv", real(1, 3, 224, 224), weight(768, 3, 16, 16), strides=[16, 16])
    yield case("Conv", real(1, 1, 512, 512), weight(1, 1, 5, 5))
    yield case("Conv", real(*PICTURE), weight(3, 1, 11, 1), group=3)
    yield case("Conv", real(*MAP), weight(3, 64, 3, 3))
    yield case("Conv", real(*SOUND), weight(64, 64, 7), dilations=[3])
    yield case("Conv", real(1, 1, 80_000), weight(258, 1, 256), strides=[128])
    yield case("Conv", real(1, 512, 500), weight(512, 1, 31), group=512)
    yield case("Conv", real(1, 16, 8, 32, 32), weight(32, 16, 3, 3, 3))
    yield case("ConvTranspose", real(1, 64, 56, 56), weight(64, 32, 2, 2), strides=[2, 2])
    yield case("ConvTranspose", real(1, 64, 56, 56), weight(64, 3, 4, 4), strides=[2, 2], pads=[1] * 4)
    yield case("ConvTranspose", real(1, 64, 56, 56), weight(64, 1, 4, 4), strides=[2, 2], group=64)
    yield case("ConvTranspose", real(1, 128, 500), weight(128, 64, 16), strides=[8])
    yield case("DeformConv", real(1, 32, 40, 40), weight(32, 32, 3, 3), real(1, 18, 38, 38))
    yield case("Col2Im", real(1, 288, 54 * 54), [56, 56], [3, 3])
    for mode in "nearest", "linear", "cubic":
        yield case("Resize", real(1, 64, 56, 56), None, [1.0, 1.0, 2.0, 2.0], mode=mode)
        yield case("Resize", real(*PICTURE), None, None, [1, 3, 224, 224], mode=mode)
    yield case("Resize", real(1, 19, 64, 64), None, None, [1, 19, 500, 500], mode="linear")
    yield case("Resize", real(*PICTURE), None, None, [1, 3, 224, 224], mode="linear", antialias=1)
    yield case("Resize", real(1, 480, 640, 3), None, None, [1, 300, 300, 3], mode="linear")
    yield case("Resize", real(*SOUND), None, [1.0, 1.0, 2.0])
    yield case("Upsample", real(1, 64, 56, 56), [1.0, 1.0, 2.0, 2.0], opset=9)
    for mode in "nearest", "linear", "cubic":
        yield case("GridSample", real(1, 32, 64, 64), between(-1, 1, 1, 64, 64, 2), mode=mode)
    yield case("GridSample", real(1, 3, 256, 256), between(-1, 1, 1, 256, 256, 2))
    yield case("AffineGrid", real(4, 2, 3), [4, 3, 256, 256])
    for count, size, ratio, mode in (300, 7, 2, "avg"), (100, 14, 0, "avg"), (100, 7, 2, "max"):
        given = real(1, 256, 50, 50), boxes(count), index(1, count)
        yield case(
            "RoiAlign",
            *given,
            output_height=size,
            output_width=size,
            sampling_ratio=ratio,
            mode=mode,
            spatial_scale=1 / 16,
        )
    regions = Input((100, 5), "float32", lambda random: np.pad(boxes(100).make(random), [(0, 0), (1, 0)]))
    yield case("MaxRoiPool", real(1, 256, 50, 50), regions, pooled_shape=[7, 7], spatial_scale=1 / 16)


def products() -> Iterator[Case]:
    for rows, depth, columns in (
        (512, 768, 768),
        (1, 2048, 2048),
        (8, 768, 3072),
        (100_000, 3, 3),
        (4096, 256, 1),
        (20_000, 64, 8),
    ):
        yield case("MatMul", real(rows, depth), weight(depth, columns))
    for left, right in [
        ((12, 128, 64), (12, 64, 128)),
        ((12, 1, 64), (12, 64, 1024)),
        ((12, 1, 1024), (12, 1024, 64)),
        ((10_000, 3, 3),) * 2,
        ((10_000, 4, 4), (10_000, 4, 1)),
        ((192, 49, 32), (192, 32, 49)),
        ((1, 1024), (1024, 1024)),
    ]:
        yield case("MatMul", real(*left), real(*right))
    for dtype in "float16", "float64", "int32", "int64":
        yield case(
            "MatMul", between(0, 3, 256, 256, dtype=dtype), fixed(between(0, 3, 256, 256, dtype=dtype))
        )
    yield case("Gemm", real(64, 2048), weight(1000, 2048), weight(1000), transB=1)
    yield case("Gemm", real(512, 256), real(512, 256), transA=1)
    yield case("Gemm", real(1000, 100, dtype="float64"), fixed(real(100, 10, dtype="float64")))
    yield case("Einsum", real(4, 8, 128, 64), real(4, 8, 128, 64), equation="bhid,bhjd->bhij")
    yield case("Einsum", real(1, 100, 256), real(1, 256, 64, 64), equation="bqc,bchw->bqhw")
    yield case("Einsum", real(*TOKENS), real(*TOKENS), equation="btd,btd->bt")
    yield case("Det", real(10_000, 3, 3))
    yield case("Attention", *[real(1, 12, 256, 64)] * 3, is_causal=1, opset=23)
    yield case(
        "RotaryEmbedding",
        real(1, 32, 256, 64),
        weight(256, 32),
        weight(256, 32),
        index(256, 1, 256),
        opset=23,
    )
    for op, gates in ("LSTM", 4), ("GRU", 3), ("RNN", 1):
        for batch, hidden in (1, 512), (1, 64), (16, 128):
            yield case(
                op,
                real(100, batch, 64),
                weight(1, gates * hidden, 64),
                fixed(between(-0.03, 0.03, 1, gates * hidden, hidden)),
                hidden_size=hidden,
            )


def quantized() -> Iterator[Case]:
    byte, scale = (0.02, np.uint8(128)), (0.02, np.int8(0))
    yield case("QuantizeLinear", real(*MAP), *byte)
    yield case("DequantizeLinear", index(256, *MAP, dtype="uint8"), *byte)
    yield case("DynamicQuantizeLinear", real(*TOKENS), outputs=3)
    x, w = index(256, 256, 768, dtype="uint8"), fixed(between(-63, 63, 768, 768, dtype="int8"))
    yield case("MatMulInteger", x, w)
    yield case("QLinearMatMul", x, *byte, w, *scale, 1.0, np.uint8(128))
    x, w = index(256, 1, 64, 56, 56, dtype="uint8"), fixed(between(-63, 63, 64, 64, 3, 3, dtype="int8"))
    yield case("ConvInteger", x, w)
    yield case("QLinearConv", x, *byte, w, *scale, 1.0, np.uint8(128))


def signals() -> Iterator[Case]:
    yield case("DFT", real(300, 512, 1), None, 1, onesided=1)
    yield case("STFT", real(1, 160_000, 1), 160, weight(400), 400)
    for op in "RandomNormalLike", "RandomUniformLike":
        yield case(op, real(1, 4, 256, 256))
    for op in "RandomNormal", "RandomUniform":
        yield case(op, shape=[1, 4, 256, 256])
    yield case("Bernoulli", between(0, 1, *TOKENS))
    yield case("Multinomial", real(*LOGITS))


def classic() -> Iterator[Case]:
    table, ones = real(10_000, 30), [1.0] * 30
    yield case("ai.onnx.ml.Scaler", table, offset=ones, scale=ones)
    yield case("ai.onnx.ml.Normalizer", table, norm="L2")
    yield case("ai.onnx.ml.Binarizer", table)
    yield case("ai.onnx.ml.Imputer", table, imputed_value_floats=ones, replaced_value_float=float("nan"))
    yield case("ai.onnx.ml.ArrayFeatureExtractor", table, [1, 5, 7])
    yield case("ai.onnx.ml.FeatureVectorizer", table, table, inputdimensions=[30, 30])
    yield case("ai.onnx.ml.LinearRegressor", table, coefficients=ones, intercepts=[0.0])
    yield case("ai.onnx.ml.OneHotEncoder", index(50, 10_000, 1), cats_int64s=list(range(50)))
    yield case(
        "ai.onnx.ml.LabelEncoder",
        index(500, 100_000),
        keys_int64s=list(range(500)),
        values_int64s=list(range(500))[::-1],
    )
    yield case("ai.onnx.ml.ZipMap", real(1000, 3), classlabels_int64s=[0, 1, 2])
    words = Input((10_000,), "object", lambda random: random.integers(0, 500, 10_000).astype(str))
    names = list(map(str, range(500)))
    yield case("ai.onnx.ml.CategoryMapper", words, cats_strings=names, cats_int64s=list(range(500)))
    yield case("Cast", words, to=1)
    yield case("Cast", index(999, 10_000), to=8)
    yield case("StringConcat", words, words)
    yield case("StringSplit", words, delimiter="1", outputs=2)
    grams = {"ngram_counts": [0], "ngram_indexes": list(range(500)), "pool_strings": names}
    yield case(
        "TfIdfVectorizer",
        words._replace(shape=(100, 100)),
        mode="TF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        **grams,
    )


def contributed() -> Iterator[Case]:
    for op in "BiasGelu", "FastGelu":
        yield case(f"com.microsoft.{op}", real(*TOKENS), weight(768))
    yield case("com.microsoft.QuickGelu", real(*TOKENS))
    yield case("com.microsoft.SkipLayerNormalization", real(*TOKENS), real(*TOKENS), weight(768), weight(768))
    yield case("com.microsoft.FusedMatMul", real(12, 128, 64), real(12, 128, 64), transB=1, alpha=0.125)
    yield case("com.microsoft.Attention", real(1, 128, 384), weight(384, 1152), weight(1152), num_heads=12)
    yield case("com.microsoft.MultiHeadAttention", *[real(1, 256, 768)] * 3, num_heads=12)
    yield case("com.microsoft.CDist", real(1000, 64), real(500, 64), metric="sqeuclidean")


def contributed_transformers() -> Iterator[Case]:
    def microsoft(op: str, *inputs: Any, **options: Any) -> Case:
        return case(f"com.microsoft.{op}", *inputs, **options)

    yield microsoft("Gelu", real(*TOKENS))
    yield microsoft("SkipSimplifiedLayerNormalization", real(*TOKENS), real(*TOKENS), weight(768))
    tables = weight(30522, 384), weight(512, 384), weight(2, 384), weight(384), weight(384)
    ids = index(30522, 4, 128, dtype="int32"), index(2, 4, 128, dtype="int32")
    yield microsoft("EmbedLayerNormalization", *ids, *tables, outputs=2)
    yield microsoft(
        "RotaryEmbedding", real(1, 32, 256, 64), index(256, 1, 256), weight(256, 32), weight(256, 32)
    )
    lengths = np.int32([255]), np.int32(256)
    heads = real(1, 256, 768), real(1, 256, 256), real(1, 256, 256), None, None
    yield microsoft("GroupQueryAttention", *heads, *lengths, num_heads=12, kv_num_heads=4, outputs=3)
    yield microsoft("FusedConv", real(1, 64, 56, 56), weight(64, 64, 3, 3), activation="Relu")
    yield microsoft("FusedGemm", real(256, 768), weight(768, 768), weight(768), activation="Relu")
    small = fixed(between(-63, 63, 768, 768, dtype="int8"))
    yield microsoft("DynamicQuantizeMatMul", real(256, 768), small, 0.02)
    yield microsoft("MatMulIntegerToFloat", index(256, 256, 768, dtype="uint8"), small, 0.02, 0.02)
    nibbles = fixed(index(256, 2048, 64, 16, dtype="uint8")), weight(2048 * 64)
    for rows in 1, 64:
        yield microsoft("MatMulNBits", real(rows, 2048), *nibbles, K=2048, N=2048, bits=4, block_size=32)
    x, byte = index(256, *MAP, dtype="uint8"), (0.05, np.uint8(128))
    for op in "QLinearAdd", "QLinearMul":
        yield microsoft(op, x, *byte, x, *byte, *byte)
    for op in "QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool":
        yield microsoft(op, x, *byte, *byte)
    yield microsoft("QLinearAveragePool", x, *byte, *byte, kernel_shape=[2, 2], strides=[2, 2])
    yield microsoft("QLinearConcat", *byte, x, *byte, x, 0.03, np.uint8(100), axis=1)
    yield microsoft("QLinearSoftmax", index(256, *SCORES, dtype="uint8"), *byte, 1 / 256, np.uint8(0))


def control() -> Iterator[Case]:
    trip = "trip (int64 i, bool go, float[] h) => (bool on, float[] next, float[] seen)"
    body = parse_graph(trip + "{ on = Identity(go)  t = Sin(h)  next = Add(h, t)  seen = Neg(t) }")
    step = parse_graph(
        "step (float[] h, float[] x) => (float[] next, float[] y) { next = Max(h, x)  y = Neg(next) }"
    )
    for width in 8, 4096:
        yield case("Loop", 500, True, real(width), body=body, outputs=2)
        yield case("Scan", real(width), real(500, width), body=step, num_scan_inputs=1, outputs=2)


def all_cases() -> list[Case]:
    families = [pointwise, reductions, movement, selection, windows, products, control, quantized, signals]
    families += [classic, contributed, contributed_transformers]
    return [each for family in families for each in family()]
