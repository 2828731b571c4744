"""Convolution and pooling, around the faults that other runtimes have shipped."""

import itertools

import numpy as np
import pytest

import tallow
from frontends.onnx.models import (
    agree,
    assert_same,
    floats,
    ints,
    on_onnxruntime,
    on_reference,
    on_tallow,
    one_node,
    parsed,
    run,
)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_channels_equal_to_every_other_size(rank):
    agree("Conv", floats(*[4] * (rank + 2)), floats(4, 4, *[3] * rank), floats(4), pads=[1] * 2 * rank)


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    "size, window, stride, dilation", [(7, 2, 1, 3), (8, 3, 2, 2), (9, 4, 3, 1), (2, 3, 1, 4), (6, 1, 4, 2)]
)
def test_same_padding_counts_the_dilated_window(side, size, window, stride, dilation):
    total = max((-(-size // stride) - 1) * stride + (window - 1) * dilation + 1 - size, 0)
    before = total // 2 if side == "SAME_UPPER" else total - total // 2
    inputs, geometry = (
        [floats(1, 3, size, size), floats(2, 3, window, window)],
        {"strides": [stride] * 2, "dilations": [dilation] * 2},
    )
    explicit = {"pads": [before] * 2 + [total - before] * 2, **geometry}
    agree("Conv", *inputs, **explicit)
    agree("Conv", *inputs, auto_pad=side, **geometry, oracle=run("Conv", *inputs, **explicit))
    wanted = run("MaxPool", inputs[0], kernel_shape=[window] * 2, **explicit)
    agree("MaxPool", inputs[0], kernel_shape=[window] * 2, auto_pad=side, **geometry, oracle=wanted)


@pytest.mark.parametrize("groups, inputs, outputs", [(3, 1, 1), (3, 1, 2), (3, 2, 1), (2, 3, 5), (17, 1, 3)])
@pytest.mark.parametrize("space", [(9,), (5, 6)])
def test_groups(groups, inputs, outputs, space):
    weight = floats(groups * outputs, inputs, *[3] * len(space))
    agree("Conv", floats(2, groups * inputs, *space), weight, floats(groups * outputs), group=groups)


@pytest.mark.parametrize("size", [(1, 1), (5, 13), (19, 7)])
def test_3x3_stays_accurate_on_pixel_values(size):
    x, weight = (
        np.random.default_rng(0).integers(0, 256, (1, 32, *size)).astype(np.float32),
        floats(32, 32, 3, 3),
    )
    (got,), (exact,) = (
        run("Conv", x, weight, pads=[1] * 4),
        run("Conv", x.astype("f8"), weight.astype("f8"), pads=[1] * 4),
    )
    assert np.abs(got - exact).max() < 2e-5 * np.abs(exact).max()


@pytest.mark.parametrize("rank, groups", [(1, 1), (2, 2), (3, 1)])
@pytest.mark.parametrize(
    "window, stride, dilation, pad, extra",
    [(3, 2, 1, 1, 1), (2, 3, 1, 0, 2), (3, 2, 2, 2, 1), (4, 1, 2, 1, 0), (1, 2, 1, 0, 1)],
)
def test_conv_transpose(rank, groups, window, stride, dilation, pad, extra):
    agree(
        "ConvTranspose",
        *(floats(2, 4, *(3, 4, 2)[:rank]), floats(4, 3, *[window] * rank), floats(3 * groups)),
        group=groups,
        strides=[stride] * rank,
        dilations=[dilation] * rank,
        pads=[pad] * rank + [0] * rank,
        output_padding=[extra] * rank,
    )


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("window, stride", [(3, 2), (4, 2), (5, 3), (2, 1)])
def test_conv_transpose_with_same_padding(side, window, stride):
    agree(
        "ConvTranspose", floats(1, 2, 4, 5), floats(2, 3, window, window), auto_pad=side, strides=[stride] * 2
    )


@pytest.mark.parametrize(
    "size, window, stride, pad", [(6, 3, 2, 1), (7, 2, 2, 0), (5, 2, 2, 1), (4, 3, 3, 1), (8, 3, 4, 2)]
)
@pytest.mark.parametrize("rank", [1, 2])
def test_ceil_mode_counts_padding_but_never_the_overhang(size, window, stride, pad, rank):
    x = floats(2, 3, *[size] * rank)
    geometry = {
        "kernel_shape": [window] * rank,
        "strides": [stride] * rank,
        "pads": [pad] * 2 * rank,
        "ceil_mode": 1,
        "opset": 19,
    }
    for counted in (0, 1):
        agree("AveragePool", x, count_include_pad=counted, **geometry)
    agree("MaxPool", x, outputs=2, **geometry)


def test_dilated_average_with_an_overhang_needs_its_pads_stated():
    options = {
        "kernel_shape": [3],
        "strides": [3],
        "dilations": [2],
        "ceil_mode": 1,
        "count_include_pad": 1,
        "opset": 19,
    }
    agree("AveragePool", floats(1, 2, 8), **options)
    agree("AveragePool", floats(1, 2, 10), pads=[0, 0], **options)
    with pytest.raises(tallow.ShapeError, match="ambiguous"):
        run("AveragePool", floats(1, 2, 10), **options)


@pytest.mark.parametrize("outputs", ["y, c", "y, d", "y, c, d"])
def test_batch_norm_leaves_other_readers_alone(outputs):
    model = parsed(
        f"(float[n, 3, h, w] x) => ({outputs}) "
        "{ c = Conv(x, k) d = Conv <strides = [2, 2]> (x, k) y = BatchNormalization(c, s, b, b, v) }",
        **{"k": floats(5, 3, 3, 3), "s": floats(5), "b": floats(5, seed=1), "v": floats(5) ** 2 + 1},
    )
    feeds = {"x": floats(2, 3, 6, 7)}
    assert_same(on_tallow(model, feeds), on_onnxruntime(model, feeds))


ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
COORDINATES = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]


@pytest.mark.parametrize("rounding, coordinates", list(itertools.product(ROUNDINGS, COORDINATES)))
def test_nearest_resize_rounds_ties_as_told(rounding, coordinates):
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinates}
    agree("Resize", floats(1, 2, 4, 6), None, np.float32([1, 1, 2, 0.5]), **options)
    agree("Resize", floats(1, 2, 5, 4), None, None, ints(1, 2, 9, 1), **options)


@pytest.mark.parametrize("mode, antialias", list(itertools.product(["linear", "cubic"], [0, 1])))
@pytest.mark.parametrize("coordinates", COORDINATES[:3])
def test_interpolating_resize(mode, antialias, coordinates):
    options = {"mode": mode, "antialias": antialias, "coordinate_transformation_mode": coordinates}
    agree(
        "Resize",
        floats(1, 2, 9, 4),
        None,
        None,
        ints(1, 2, 4, 7),
        **options,
        oracle=on_reference,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("opset, fed", [(11, 1), (11, 4), (13, 4)])
def test_empty_scales_leave_it_to_the_sizes(opset, fed):
    inputs = [floats(1, 2, 3, 4), floats(0), floats(0), ints(1, 2, 5, 7)]
    wanted = on_onnxruntime(*one_node("Resize", inputs, mode="linear", opset=11))
    agree("Resize", *inputs, mode="linear", opset=opset, fed=fed, oracle=wanted)


@pytest.mark.parametrize("op, opset", [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_first_resize_ops(op, opset, mode):
    agree(op, floats(1, 2, 3, 4), np.float32([1, 1, 2, 1.5]), mode=mode, opset=opset)
