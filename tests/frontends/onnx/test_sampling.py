"""Sampling, Fourier transforms and random numbers."""

import numpy as np
import pytest

import tallow
from frontends.onnx.models import agree, assert_same, floats, ints, load, on_reference, one_node, parsed, run


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("border", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(mode, border, align):
    options = {
        "mode": mode,
        "padding_mode": border,
        "align_corners": align,
        "opset": 20,
        "fed": 2,
        "tolerance": 1e-4,
    }
    agree("GridSample", floats(2, 3, 4, 5), floats(2, 3, 6, 2) * 1.5, **options)


@pytest.mark.parametrize("border", ["zeros", "border", "reflection"])
def test_any_grid_reads_inside_the_image(border):
    grid = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e19, 0]).repeat(2).reshape(1, 1, 6, 2)
    (y,) = run(
        "GridSample", np.ones((1, 1, 1, 3), np.float32), grid, padding_mode=border, align_corners=1, fed=2
    )
    np.testing.assert_array_equal(y.ravel()[1:], [border != "zeros"] * 4 + [1])


def test_deformable_convolution():
    inputs = [floats(2, 4, 6, 5), floats(6, 2, 3, 2), floats(2, 24, 3, 5), floats(6), floats(2, 12, 3, 5)]
    options = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 1, 1]}
    agree("DeformConv", *inputs, **options, opset=19, fed=5, tolerance=1e-4)


REGIONS = np.float32([[0, 0, 9, 7], [2.5, 1, 3, 1.2], [-4, -3, 30, 5], [6, 6, 6, 6]])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(mode, ratio, opset):
    options = {
        "mode": mode,
        "sampling_ratio": ratio,
        "spatial_scale": 0.75,
        "output_height": 2,
        "output_width": 3,
    }
    agree("RoiAlign", floats(2, 3, 6, 7), REGIONS, ints(0, 1, 1, 0), **options, opset=opset, fed=3)


def test_regions_are_checked():
    for regions, images in [
        (REGIONS, ints(0, 2, 1, 0)),
        (REGIONS, ints(0, -1, 1, 0)),
        (REGIONS * 1e30, ints(0, 0, 0, 0)),
    ]:
        with pytest.raises(tallow.InputError, match="region"):
            run("RoiAlign", floats(2, 3, 6, 7), regions, images, fed=3)


def test_max_roi_pool():
    regions = np.hstack([np.float32([[0], [1], [1], [0]]), REGIONS])
    agree("MaxRoiPool", floats(2, 3, 6, 7), regions, pooled_shape=[2, 3], spatial_scale=0.75, fed=2)


@pytest.mark.parametrize("parts, inverse, onesided", [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)])
@pytest.mark.parametrize("length", [None, np.int64(4), np.int64(11)])
def test_dft(parts, inverse, onesided, length):
    options = {"inverse": inverse, "onesided": onesided, "opset": 20, "oracle": on_reference}
    agree("DFT", floats(2, 7, 3, parts), length, np.int64(1), **options)


@pytest.mark.parametrize("parts, onesided", [(1, 1), (1, 0), (2, 0)])
def test_stft(parts, onesided):
    x, window = floats(2, 30, parts), floats(8)
    signal = x[..., 0] + (1j * x[..., 1] if parts == 2 else 0)
    spectra = np.fft.fft([[row[at : at + 8] * window for at in range(0, 23, 3)] for row in signal])[
        ..., : 5 if onesided else 8
    ]
    wanted = np.stack([spectra.real, spectra.imag], -1).astype(np.float32)
    agree("STFT", x, np.int64(3), window, onesided=onesided, oracle=[wanted])


@pytest.mark.parametrize(
    "op, inputs, attributes, mean, deviation",
    [
        ("RandomNormal", [], {"shape": [4000], "mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormalLike", [floats(4000)], {"dtype": 10}, 0, 1),
        ("RandomUniform", [], {"shape": [4000], "low": -1.0, "high": 5.0, "dtype": 11}, 2, 3**0.5),
        ("RandomUniformLike", [floats(4000)], {}, 0.5, 12**-0.5),
        ("Bernoulli", [np.full(4000, 0.2, np.float32)], {}, 0.2, 0.4),
        ("Multinomial", [np.float32([[0, -np.inf, np.log(4)]])], {"sample_size": 4000}, 1.6, 0.8),
    ],
)
def test_random_numbers_follow_their_distribution_and_their_seed(op, inputs, attributes, mean, deviation):
    proto, feeds = one_node(op, inputs, seed=5.0, **attributes)
    model = load(proto)
    first, second = model.run(feeds)["y0"], model.run(feeds)["y0"]
    assert (first != second).any()
    assert_same(load(proto).run(feeds)["y0"], first, 0)
    wide = first.astype(np.float64)
    assert abs(wide.mean() - mean) < 0.08 * deviation and abs(wide.std() / deviation - 1) < 0.08


def test_equal_random_nodes_draw_apart():
    model = parsed(
        "() => (y) { a = RandomNormal <shape = [9]> () b = RandomNormal <shape = [9]> () y = Sub(a, b) }"
    )
    assert load(model).run({})["y"].any()
