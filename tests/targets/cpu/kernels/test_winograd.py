import numpy as np
import pytest
from kernel_checks import IMAGES, Check, conv, every_isa, images, inside

from tallow.ops.compose import activations
from tallow.ops.compose.arithmetic import add
from tallow.ops.movement import Repeat
from tallow.targets.cpu.lowering import dense_blocks, winograd

TOLERANCE = 1e-5


@every_isa
@pytest.mark.parametrize("channels, outputs", [(32, 32), (13, 67), (48, 48), (17, 5)])
def test_tiles_of_every_remainder(isa, channels, outputs):
    check = Check(lambda g, x: conv(g, x, outputs), images(channels), tolerance=TOLERANCE, isa=isa)
    assert "winograd 4x4" in check.on_images([*IMAGES, (2, 61, 67)]).algorithms


@every_isa
@pytest.mark.parametrize("channels, outputs, groups", [(32, 64, 8), (39, 57, 3), (18, 12, 6), (32, 64, 16)])
def test_groups(isa, channels, outputs, groups):
    def build(g, x):
        return conv(g, x, outputs, groups=groups)

    check = Check(build, images(channels), tolerance=TOLERANCE, isa=isa)
    assert "winograd 4x4" in check.on_images(IMAGES[:8]).algorithms


@pytest.mark.parametrize(
    "tile, layer",
    [
        ("4x4", {"dilation": (2, 3)}),
        ("5x5", {"window": (2, 2), "pad": ((1, 0), (0, 1))}),
        ("3x4", {"window": (4, 3), "pad": ((1, 1), (2, 1))}),
        ("4x4", {"window": (5, 5)}),
        ("2x2", {"window": (7, 7)}),
        ("1x4", {"window": (1, 7)}),
        ("6x1", {"window": (3, 1)}),
    ],
    ids=str,
)
def test_other_windows_and_dilations(tile, layer, monkeypatch):
    monkeypatch.setattr(winograd, "_choose", lambda *sizes: (0, 1))

    def build(g, x, residual):
        return add(g, conv(g, x, 35, **layer), g.reshape(residual, (x.shape[0], 1, 1, 1)))

    check = Check(build, images(19), ("n",), tolerance=2 * TOLERANCE).on_images()
    assert f"winograd {tile}" in check.algorithms


@every_isa
@pytest.mark.parametrize("window, dilation, tile", [(3, 1, "1x6"), (5, 6, "1x4"), (7, 3, "1x4")])
def test_signals_with_a_residual(isa, window, dilation, tile):
    def build(g, x):
        return add(g, conv(g, x, 48, (window,), dilation=dilation), x)

    check = Check(build, ("n", 48, "w"), tolerance=TOLERANCE, isa=isa)
    for length in (1, 5, 47, *range(288, 325, 3), 1201):
        check.at(n=1 + length % 2, w=length)
    assert {f"winograd {tile}", "implicit GEMM"} <= check.algorithms


@every_isa
@pytest.mark.parametrize("pad", [((0, 0), (0, 0)), ((2, 0), (0, 7))])
def test_uneven_padding(isa, pad):
    check = Check(lambda g, x: conv(g, x, 32, pad=pad), images(32), tolerance=TOLERANCE, isa=isa)
    check.on_images([(n, h + 2, w + 2) for n, h, w in IMAGES])


@every_isa
def test_the_size_chooses_the_tile_of_a_wide_layer(isa):
    check = Check(lambda g, x: conv(g, x, 176), images(160), tolerance=TOLERANCE, isa=isa)
    check.on_images([(1, 1, 1), (1, 2, 3), (1, 5, 6), (1, 7, 7), (1, 13, 14), (2, 23, 29)])
    assert len(check.algorithms - {"transposing copy"}) > 1


@every_isa
def test_upsampling_joins_the_convolution(isa):
    def build(g, x):
        return conv(g, g.apply(Repeat((1, 1, 2, 2)), x), 32)

    check = Check(build, images(32), tolerance=TOLERANCE, isa=isa).on_images()
    assert "winograd 4x4 upsampled" in check.algorithms


def test_a_dense_block_copies_nothing():
    def build(g, x):
        parts = [conv(g, x, 16)]
        for _ in range(3):
            parts.append(activations.leaky_relu(g, conv(g, g.concat(parts, 1), 16), 0.25))
        return inside(g, conv(g, g.concat(parts, 1), 16))

    check = Check(build, images(3), tolerance=TOLERANCE).on_images()
    assert not any("copy" in algorithm for algorithm in check.algorithms)


def test_every_candidate_can_write_into_a_join_along_the_height():
    def build(g, x):
        return inside(g, g.concat([conv(g, x, 32, (5, 5)), conv(g, x, 32, (1, 1))], 2))

    check = Check(build, images(32), tolerance=2 * TOLERANCE).on_images([(2, 1, 1), (2, 23, 29)])
    assert {"implicit GEMM", "winograd 4x4"} <= check.algorithms


@every_isa
def test_a_dense_block_transforms_each_channel_once(isa, monkeypatch):
    def build(g, x):
        parts = [conv(g, x, 24)]
        for outputs in (16, 29):
            parts.append(activations.clip(g, conv(g, g.concat(parts, 1), outputs), -3, 3))
        joined = g.concat(parts, 1)
        return [conv(g, joined, 32), conv(g, joined, 32, pad=((2, 0), (0, 2))), conv(g, parts[0], 32)]

    split, decisions = dense_blocks._split, []
    monkeypatch.setattr(dense_blocks, "_split", lambda *a: decisions.append(split(*a)) or decisions[-1])
    # The middle size is shared on one thread and not on three, which must still give the same bits.
    sizes = [(1, 5, 7), (1, 23, 21), (0, 40, 40), (2, 37, 43)]
    Check(build, images(3), tolerance=1e-4, isa=isa).on_images(sizes)
    assert {decision[0] for decision in decisions} == {0, 1}


def test_a_narrower_reader_does_not_see_the_next_channels():
    def build(g, x):
        x = g.transpose(x, (0, 3, 1, 2))
        return [conv(g, x, 32), conv(g, g.slice(x, 1, 0, 18), 32)]

    x = np.ones((1, 40, 40, 32), np.float32)
    x[..., 18] = np.nan
    wide, narrow = Check(build, ("n", "h", "w", 32)).run(x)
    assert np.isnan(wide).all() and not np.isnan(narrow).any()


def test_the_switch_keeps_to_direct_convolution():
    check = Check(lambda g, x: conv(g, x, 32), images(32), winograd=False).at(n=1, h=20, w=20)
    assert not any("winograd" in algorithm for algorithm in check.algorithms)


def test_a_nan_stays_in_its_own_tiles():
    x = np.ones((2, 32, 32, 32), np.float32)
    x[0, 3, 9, 9] = np.nan
    (y,) = Check(lambda g, x: conv(g, x, 32), images(32)).run(x)
    assert np.isnan(y[0, :, 8:11, 8:11]).all()
    y[0, :, 6:12, 6:12] = 0
    assert not np.isnan(y).any()
