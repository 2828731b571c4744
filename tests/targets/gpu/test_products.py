import numpy as np
import pytest
from kernel_checks import conv, images, whole

from tallow.ir.formula import Formula, scalar
from tallow.ops.attention import Attention
from tallow.ops.builder import constant
from tallow.ops.compose import windows
from tallow.ops.compose.attention import attention
from tallow.ops.linear import MatMul
from tallow.ops.movement import Repeat
from tallow.ops.windows import Pool
from tallow.targets.gpu.profiles import PROFILES, Limits
from tallow.targets.gpu.tiles import Tile
from targets.gpu.checks import Check

TILES = sorted({tile for profile in PROFILES.values() for tile, _ in profile.tiles})
TINY = Tile(8, 8, 8, 2, 4)  # Quick to compile, and small images take several.
QUICK_TILES = {Tile(4, 32, 64, 4, 4, 16), Tile(128, 4, 16, 1, 4), Tile(128, 64, 16, 8, 4)}


@pytest.fixture
def tiny_tiles(pretend):
    pretend(tile=TINY)


def matmul(g, a, b):
    return g.apply(MatMul(), a, b)


@pytest.mark.parametrize(
    "tile", [pytest.param(t, id=str(t), marks=() if t in QUICK_TILES else pytest.mark.slow) for t in TILES]
)
def test_every_tile_with_remainders(pretend, tile):
    assert tile.shared_bytes <= Limits().shared_bytes and tile.threads <= 256
    pretend(tile=tile)
    check = Check(matmul, ("m", "k"), ("k", "n"))
    for more in range(-2, 3):
        check.at(m=tile.rows + more, n=tile.columns - more, k=tile.depth + more)
    check.at(m=5, n=1, k=1).at(m=2 * tile.rows + 1, n=2 * tile.columns + 3, k=37).at(m=7, n=3, k=0)
    assert check.algorithms == {f"matmul {tile.rows}x{tile.columns}"}


def test_sizes_choose_the_tile_and_whether_to_cut_the_depth(pretend):
    pretend(tiles=((Tile(4, 8, 8, 4, 4, 2), 0.5), (Tile(16, 8, 8, 2, 4), 1.0)), cores=8, flops=1e9, latency=0)

    def build(g, x, bias):
        return g.pointwise(lambda y, bias: y + bias, matmul(g, x, constant(whole(531, 7))), bias)

    check = Check(build, ("m", 531), (1, 7))
    for m, algorithms in [(1, ["matmul 4x8 in parts", "add parts"]), (509, ["matmul 16x8"])]:
        check.steps.clear()
        assert [step.algorithm for step in check.at(m=m).steps] == algorithms


def test_a_convolution_in_parts(pretend):
    pretend(tile=TINY, cores=64, flops=1e9)
    check = Check(lambda g, x: conv(g, x, 10, groups=2), images(22)).on_images()
    assert {"implicit gemm 8x8 in parts", "add parts"} <= check.algorithms


def test_a_long_sum_stays_exact(tiny_tiles):
    x = np.random.default_rng(0).random((3, 300_007), np.float32)
    (gram,) = Check(lambda g, x: matmul(g, x, g.transpose(x, (1, 0))), (3, "k")).runner.run(x)
    np.testing.assert_allclose(gram, x.astype(float) @ x.T.astype(float), 1e-6)


def test_batches_broadcast_and_both_sides_may_be_transposed(tiny_tiles):
    def build(g, a, b, bias):
        product = matmul(g, g.transpose(a, (0, 1, 3, 2)), g.transpose(b, (0, 1, 3, 2)))
        return g.pointwise(lambda x, bias: scalar("max", x + bias, 0), product, bias)

    check = Check(build, (2, 1, "k", "m"), (1, 3, "n", "k"), (3, "m", 1))
    for m, k, n in [(1, 1, 1), (3, 130, 33), (9, 5, 11), (17, 19, 2), (6, 0, 6)]:
        check.at(m=m, k=k, n=n)


def test_infinity_in_one_row_stays_there(tiny_tiles):
    """A vec4 that reaches past the end of a row must not multiply its neighbour by zero."""
    a, b = whole(9, 5), np.abs(whole(5, 3)) + 1
    a[4, 0] = np.inf
    Check(matmul, (9, 5), (5, 3)).on(a, b)


@pytest.mark.parametrize(
    "channels, outputs, options",
    [
        (3, 5, {}),
        (8, 12, {"stride": 2, "window": (5, 2), "pad": ((4, 0), (1, 3))}),
        (7, 9, {"window": (1, 1)}),
        (6, 10, {"groups": 2, "dilation": (2, 3)}),
        (3, 6, {"groups": 3, "bias": False}),
        (8, 8, {"groups": 8, "stride": 2}),
        (5, 5, {"groups": 5, "window": (5, 5), "dilation": 2}),
    ],
    ids=str,
)
def test_convolution(tiny_tiles, channels, outputs, options):
    Check(lambda g, x: conv(g, x, outputs, **options), images(channels)).on_images().at(
        n=1, h=channels, w=channels
    )


def test_convolution_in_one_and_three_dimensions(tiny_tiles):
    Check(lambda g, x: conv(g, x, 5, (4,), stride=3), (2, 3, "w")).at(w=2).at(w=31)
    Check(lambda g, x: conv(g, x, 4, (3, 1, 3)), (2, 2, "d", 4, "w")).at(d=1, w=1).at(d=5, w=3)


@pytest.mark.parametrize("groups, shape", [(1, (5, 6, 3, 3)), (6, (6, 1, 3, 3))])
def test_weights_that_arrive_with_the_call(tiny_tiles, groups, shape):
    window = windows.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    Check(lambda g, x, w: windows.conv(g, x, w, None, window, groups), images(6), shape).on_images()


def test_a_dense_block_joins_without_copies(tiny_tiles):
    def build(g, x):
        parts = [conv(g, x, 8)]
        for outputs in (4, 6):
            parts.append(g.pointwise(lambda y: scalar("max", y, 0), conv(g, g.concat(parts, 1), outputs)))
        return g.pointwise(lambda y, skip: y + skip, conv(g, g.concat(parts, 1), 8, (1, 1)), parts[0])

    check = Check(build, images(3)).at(n=2, h=5, w=7)
    assert len(check.steps) == 4


@pytest.mark.parametrize("upsampled", [False, True])
def test_winograd_wins_on_large_images_only(pretend, upsampled):
    pretend("software", tile=TINY, flops=1e9, bandwidth=1e12)

    def build(g, x):
        y = conv(g, g.apply(Repeat((1, 1, 2, 2)), x) if upsampled else x, 20, pad=((1, 1), (1, 2)))
        return g.pointwise(lambda y: scalar("max", y, y * 0.5), y)

    check = Check(build, images(16), atol=3e-4).at(n=1, h=1, w=1)
    assert check.algorithms == {"implicit gemm 8x8"}
    check.steps.clear()
    check.on_images([(2, 9, 8), (1, 10, 13), (1, 11, 10), (3, 8, 7)])
    assert check.algorithms == {"winograd input", "winograd products 8x8", "winograd output"}
    direct = Check(build, images(16), winograd=False).at(n=1, h=10, w=13)
    assert direct.steps[0].declined == ("not Winograd: it is switched off",)


@pytest.mark.parametrize(
    "kind, counted", [("max", ()), ("sum", ()), ("mean", ()), ("mean", ((1, 0), (0, 1)))]
)
def test_pooling(kind, counted):
    op = Pool((2, 1), (1, 2), (1, 2), (2, 2), kind, (3, 2), counted)
    check = Check(lambda g, x: g.apply(op, x), images(6), rtol=1e-6).on_images()
    (x,) = check.inputs(n=1, h=5, w=5)
    x[0, 1, 2, 2], x[0, 2] = np.nan, -np.inf
    check.on(x)


def test_attention_with_masks_and_shared_heads():
    def build(g, q, k, v, mask):
        return attention(g, q, k, v, [mask], diagonal=k.shape[-2] - q.shape[-2])

    shapes = (2, 4, "q", 6), (2, 2, "k", 6), (2, 2, "k", 35), (2, 1, 1, "k")
    check = Check(build, *shapes, dtypes=["f4", "f4", "f4", "?"], atol=1e-5)
    for q, k in [(1, 1), (1, 70), (33, 33), (40, 7), (5, 0), (31, 97)]:
        check.at(q=q, k=k)
    assert "fused attention" in check.algorithms


@pytest.mark.parametrize("zero_rows", ["none", "masked", "undefined"])
def test_attention_hides_no_nan(zero_rows):
    scores = Formula.trace(lambda x, mask: x + mask, [np.dtype("f4")] * 2)
    check = Check(
        lambda g, *x: g.apply(Attention(scores, None, zero_rows), *x),
        (5, 4),
        (70, 4),
        (70, 4),
        (5, 70),
        atol=1e-5,
    )
    q, key, value, mask = check.inputs()
    mask[0], mask[1, 3], mask[2, 40], mask[3, :64] = -np.inf, np.nan, np.inf, -np.inf
    check.on(q, key, value, mask)
    value[50, 1] = np.nan
    check.on(q, key, value, mask)


def test_attention_that_is_too_wide_for_the_chip_is_decomposed(pretend):
    pretend(tile=TINY, shared_bytes=1024)
    check = Check(attention, (2, 9, 8), (2, 5, 8), (2, 5, 8), atol=1e-5).at()
    assert "softmax" in check.algorithms
