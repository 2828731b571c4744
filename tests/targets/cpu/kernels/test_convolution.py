import numpy as np
import pytest
from kernel_checks import IMAGES, Check, conv, every_isa, images, inside, whole

from tallow.ops.builder import constant
from tallow.ops.compose import activations, windows
from tallow.ops.compose.arithmetic import add
from tallow.ops.windows import Pool
from tallow.targets.cpu.lowering import gemm_split

LARGER = [(n, h + 6, w + 6) for n, h, w in IMAGES]


def max_pool(g, x):
    return g.apply(Pool((2, 2), (1, 1), (0, 0), (0, 0), "max", (2, 2)), x)


@every_isa
@pytest.mark.parametrize(
    "channels, outputs, layer",
    [
        (13, 67, {"window": (1, 1)}),
        (13, 67, {"stride": 2}),
        (17, 64, {"window": (1, 1), "stride": (2, 3)}),
        (12, 53, {"window": (5, 2), "dilation": (1, 3), "pad": ((0, 4), (5, 1))}),
        (39, 57, {"groups": 3}),
        (15, 30, {"groups": 5, "stride": 2}),
        (24, 40, {"groups": 8}),
        (148, 24, {"groups": 4, "window": (1, 1)}),
    ],
    ids=str,
)
def test_direct(isa, channels, outputs, layer):
    check = Check(lambda g, x: conv(g, x, outputs, **layer), images(channels), isa=isa, winograd=False)
    assert check.on_images().algorithms & {"implicit GEMM", "1x1 matmul"}


@every_isa
@pytest.mark.parametrize(
    "channels, outputs, layer",
    [(5, 10, {"groups": 5, "stride": 2}), (32, 32, {"groups": 8}), (12, 24, {"groups": 4, "window": (1, 1)})],
    ids=str,
)
def test_narrow_groups(isa, channels, outputs, layer):
    Check(lambda g, x: conv(g, x, outputs, **layer), images(channels), isa=isa, winograd=False).on_images()


@every_isa
def test_every_count_of_output_channels(isa):
    for outputs in (*range(5, 19), 31, 33, 47, 49, 63, 65, 97):
        Check(lambda g, x, n=outputs: conv(g, x, n, (1, 1)), images(12), isa=isa).at(n=1, h=3, w=5)


@every_isa
def test_sums_go_on_across_chunks_of_depth(isa, monkeypatch):
    monkeypatch.setattr(gemm_split, "MAX_RUN", 8)
    for channels in (13, 151):
        Check(lambda g, x: conv(g, x, 67, stride=2), images(channels), isa=isa).on_images(IMAGES[:5])


@every_isa
@pytest.mark.parametrize("channels", [3, 13])
def test_signals_and_volumes(isa, channels):
    signal = Check(
        lambda g, x: conv(g, x, 21, (5,), dilation=3), ("n", channels, "w"), isa=isa, winograd=False
    )
    shape = "n", channels, "h", 3, "w"
    volume = Check(lambda g, x: conv(g, x, 21, (3, 2, 3), stride=(1, 1, 2)), shape, isa=isa, winograd=False)
    for n, h, w in IMAGES:
        signal.at(n=n, w=w)
        volume.at(n=n, h=h, w=w)


@every_isa
@pytest.mark.parametrize(
    "channels, outputs, layer",
    [
        (3, 64, {"window": (7, 7), "stride": 2}),
        (1, 5, {}),
        (11, 33, {"window": (2, 3), "dilation": 2, "pad": ((3, 0), (1, 4))}),
    ],
    ids=str,
)
def test_few_inputs(isa, channels, outputs, layer):
    def build(g, x):
        return inside(g, activations.relu(g, conv(g, x, outputs, **layer)))

    sizes = [*IMAGES, (1, 2, 1100)]
    check = Check(build, images(channels), isa=isa, winograd=False).on_images(sizes)
    assert "few input channels" in check.algorithms


@every_isa
@pytest.mark.parametrize(
    "channels, outputs, layer, is_planar, tile",
    [
        (3, 19, {}, True, 4),
        (3, 35, {"window": (7, 7), "stride": 2}, False, 5),
        (4, 16, {"window": (5, 2), "dilation": (1, 3), "pad": ((7, 0), (1, 4))}, False, 4),
        (5, 17, {"window": (6, 3), "stride": (3, 1), "pad": ((3, 1), (2, 1))}, True, 5),
    ],
    ids=str,
)
def test_few_inputs_take_winograds_method_along_y(isa, channels, outputs, layer, is_planar, tile):
    def build(g, x):
        y = activations.relu(g, conv(g, x, outputs, **layer))
        return y if is_planar else inside(g, y)

    sizes = [*IMAGES, (1, 11, 1100), (2, 67, 33)]
    check = Check(build, images(channels), tolerance=2e-6, isa=isa).on_images(sizes)
    assert check.algorithms == {f"few input channels, winograd {tile}x1" + ", planar" * is_planar}


@pytest.mark.parametrize("is_planar", [False, True])
def test_winograd_on_few_inputs_with_a_residual(is_planar):
    def build(g, x, residual):
        y = conv(g, g.transpose(x, (0, 3, 1, 2)), 24)
        return add(g, y, residual) if is_planar else inside(g, add(g, y, g.transpose(residual, (0, 3, 1, 2))))

    residual = images(24) if is_planar else ("n", "h", "w", 24)
    check = Check(build, ("n", "h", "w", 3), residual, tolerance=2e-6).on_images()
    assert any("winograd 4x1" in algorithm for algorithm in check.algorithms)


@every_isa
def test_few_inputs_read_channels_last_in_place(isa):
    def build(g, x):
        return inside(g, conv(g, g.transpose(x, (0, 3, 1, 2)), 19, stride=2))

    assert Check(build, ("n", "h", "w", 3), isa=isa).on_images().algorithms == {"few input channels"}


@every_isa
@pytest.mark.parametrize("outputs", [3, 19])
def test_few_inputs_write_planes_in_place(isa, outputs):
    sizes = [*IMAGES, *((1, 2, w) for w in (16, 31, 32, 47, 48, 49, 64, 97, 1100))]
    check = Check(lambda g, x: conv(g, x, outputs), images(3), isa=isa, winograd=False).on_images(sizes)
    assert check.algorithms == {"few input channels, planar"}


@every_isa
@pytest.mark.parametrize("channels, outputs", [(3, 8), (8, 35), (13, 19)])
def test_pooling_joins_the_convolution(isa, channels, outputs):
    def build(g, x):
        return inside(g, max_pool(g, activations.relu(g, conv(g, x, outputs))))

    check = Check(build, images(channels), tolerance=1e-5, isa=isa).on_images(LARGER)
    assert any(algorithm.endswith("+ max pool") for algorithm in check.algorithms)


@every_isa
@pytest.mark.parametrize("channels, outputs, window", [(64, 3, (3, 3)), (19, 1, (2, 5)), (24, 2, (1, 1))])
def test_few_outputs(isa, channels, outputs, window):
    check = Check(
        lambda g, x: conv(g, x, outputs, window, pad=((0, 2), (1, 2)) if window == (2, 5) else None),
        images(channels),
        isa=isa,
    )
    assert "few output channels" in check.on_images().algorithms


@every_isa
@pytest.mark.parametrize("channels, window", [(3, (3, 3)), (16, (1, 1)), (16, (3, 3))])
def test_a_costly_epilogue_with_a_residual(isa, channels, window):
    def build(g, x, residual):
        return inside(
            g, activations.silu(g, add(g, conv(g, x, 16, window), g.transpose(residual, (0, 3, 1, 2))))
        )

    check = Check(build, images(channels), ("n", "h", "w", 16), tolerance=1e-5, isa=isa).on_images()
    assert "pointwise" not in check.algorithms


@every_isa
@pytest.mark.parametrize("side", [1, 3, 16, 17])
def test_axes_of_equal_size_are_not_confused(isa, side):
    def build(g, x):
        along_x = constant(whole(side, seed=5))
        return add(g, conv(g, x, side, (1, 1), bias=False), along_x)

    Check(build, (side,) * 4, isa=isa).at()


@every_isa
@pytest.mark.parametrize("channels", [3, 16])
def test_weights_that_arrive_with_the_call(isa, channels):
    def build(g, x, weight):
        return windows.conv(g, x, weight, None, windows.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)))

    Check(build, images(channels), (19, channels, 3, 3), isa=isa).on_images(IMAGES[:5])


@every_isa
@pytest.mark.parametrize("size, stride, pad", [(2, 2, 0), (4, 2, 1), (3, 3, 0)])
def test_transposed(isa, size, stride, pad):
    def build(g, x):
        window = windows.Window((size,) * 2, (stride,) * 2, (1, 1), (pad,) * 2, (pad,) * 2)
        return windows.conv_transpose(g, x, constant(whole(13, 17, size, size)), constant(whole(17)), window)

    Check(build, images(13), tolerance=1e-5, isa=isa).on_images(IMAGES[:6])


@pytest.mark.parametrize("channels, layer", [(3, {}), (16, {}), (16, {"groups": 16}), (16, {"groups": 4})])
def test_a_nan_reaches_only_the_outputs_that_read_it(channels, layer):
    check = Check(lambda g, x: conv(g, x, 16, **layer), images(channels), winograd=False)
    x = whole(1, channels, 9, 9)
    x[0, 0, 4, 4] = np.nan
    expected = np.zeros((1, 16, 9, 9), bool)
    expected[0, : 16 // layer.get("groups", 1), 3:6, 3:6] = True
    np.testing.assert_array_equal(np.isnan(check.run(x)[0]), expected)
