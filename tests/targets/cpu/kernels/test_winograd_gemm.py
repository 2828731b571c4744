"""Winograd's inner product. It runs on any CPU with AVX2, so it is tested also where it does not pay."""

import functools

import kernel_checks
import numpy as np
import pytest
from kernel_checks import conv, images, inside

from tallow.ops.builder import constant
from tallow.ops.compose import activations
from tallow.ops.linear import MatMul
from tallow.targets.cpu.isa import available_isas
from tallow.targets.cpu.kernels.winograd_gemm import _pack, packed_floats
from tallow.targets.cpu.lowering import winograd_gemm


@pytest.fixture(params=["avx512", "avx2"])
def checker(request, monkeypatch):
    if request.param not in [isa.name for isa in available_isas()]:
        pytest.skip(f"needs {request.param}")
    monkeypatch.setattr(winograd_gemm, "has_spare_adders", lambda isa: True)
    monkeypatch.setattr(winograd_gemm, "MIN_SAVING", -100)
    return functools.partial(kernel_checks.Check, isa=request.param)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def product(checker, w, **options):
    def build(g, x):
        return g.apply(MatMul(), x, constant(w))

    return checker(build, ("m", len(w)), **options)


def used(check):
    return any("Winograd pairs" in name for name in check.algorithms)


def error(y, x, w):
    """The worst, as a share of what each result would be if its terms' signs were random."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    return np.max(np.abs(y - x @ w) / np.sqrt(x**2 @ w**2 + (x @ w) ** 2))


@pytest.mark.parametrize("depth, columns", [(48, 5), (49, 47), (50, 96), (64, 64), (97, 130), (1543, 49)])
def test_every_remainder(checker, depth, columns):
    w, bias = normal(depth, columns), normal(columns)

    def build(g, x, residual):
        y = g.pointwise(
            lambda y, b, r: y + b + r, g.apply(MatMul(), x, constant(w)), constant(bias), residual
        )
        return activations.relu(g, y)

    check = checker(build, ("m", depth), ("m", columns), tolerance=3e-6)
    for m in [*range(18), 61, 307]:
        check.at(m=m)
    assert used(check)


def test_each_of_a_batch_has_its_own_weights(checker):
    w = normal(3, 50, 40) * np.float32([1e-3, 1, 1e3])[:, None, None]
    check = checker(lambda g, x: g.apply(MatMul(), x, constant(w)), (3, "m", 50))
    x = normal(3, 7, 50)
    assert error(check.run(x)[0], x, w) < 5e-6 and used(check)


@pytest.mark.parametrize("channels, kernel_size, groups", [(13, (3, 3), 1), (64, (1, 1), 1), (40, (3, 2), 2)])
def test_strided_convolutions(checker, channels, kernel_size, groups):
    def build(g, x):
        return inside(g, conv(g, x, 34, kernel_size, stride=2, groups=groups, pad=((1, 1), (1, 1))))

    check = checker(build, images(channels), tolerance=3e-6)
    assert used(check.on_images([(1, 1, 1), (0, 5, 5), (3, 2, 29), (1, 17, 53)]))


def test_inside_a_joined_separable_convolution(checker):
    def build(g, x):
        wide = conv(g, activations.relu(g, conv(g, x, 50, (1, 1))), 200, (1, 1))
        return inside(g, conv(g, conv(g, wide, 200, groups=200), 33, (1, 1)))

    check = checker(build, images(3), tolerance=3e-6).on_images([(1, 7, 5), (1, 67, 59)])
    assert used(check) and "1x1 + depthwise + 1x1" in check.algorithms


def spread(*shape, seed):
    return np.exp(7 * normal(*shape, seed=seed))


X, W = normal(23, 768), normal(768, 100)
NEIGHBOURING_OUTLIERS = np.where(np.arange(768) < 2, np.float32(1e3), np.float32(1))
HARD = {
    "normal": (X, W),
    "positive": (np.abs(X) + 3, np.abs(W) + 3),
    "rows": (X * spread(23, 1, seed=1), W),
    "columns": (X, W * spread(100, seed=2)),
    "features in other units": (X * spread(768, seed=3), W / spread(768, seed=3)[:, None]),
    "tiny rows": (X * 1e-25, W * 1e20),
    "huge rows": (X * 1e25, W * 1e-28),
    "outliers side by side": (X * NEIGHBOURING_OUTLIERS, np.sign(W)),
    "outlying weights": (np.sign(X), W * np.where(np.arange(100) == 7, NEIGHBOURING_OUTLIERS[:, None], 1)),
    "a filter bank on a steep spectrum": (
        np.abs(X) * np.geomspace(1e8, 1e-8, 768, dtype=np.float32),
        np.abs(W) * (np.abs(np.arange(768)[:, None] / 7.68 - np.arange(100)) < 1.5),
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_each_result_is_accurate_whatever_the_scales(checker, name):
    x, w = HARD[name]
    check = product(checker, w)
    assert error(check.run(x)[0], x, w) < 5e-6 and used(check)


def test_zeros_and_selections_are_exact(checker):
    x, w = X.copy(), W.copy()
    x[3], w[:, 5] = 0, 0
    (y,) = product(checker, w).run(x)
    assert not y[3].any() and not y[:, 5].any()
    np.testing.assert_array_equal(
        product(checker, np.eye(768, dtype=np.float32)[:, ::8]).run(X)[0], X[:, ::8]
    )


def test_a_row_depends_on_no_other_and_keeps_its_infinities(checker):
    check, x = product(checker, W), X.copy()
    x[1, 5], x[2, 7], x[14] = np.inf, np.nan, 1e30
    (y,), (clean,) = check.run(x), check.run(X)
    np.testing.assert_array_equal(y[1], np.inf * W[5])
    assert np.isnan(y[2]).all()
    np.testing.assert_array_equal(np.delete(y, [1, 2, 14], 0), np.delete(clean, [1, 2, 14], 0))
    np.testing.assert_array_equal(check.run(X[9:10])[0], clean[9:10])


def test_weights_that_are_not_finite_spoil_only_their_columns(checker):
    w = W.copy()
    w[4, 2], w[9, 70] = np.inf, np.nan
    (y,) = product(checker, w).run(X)
    np.testing.assert_array_equal(y[:, 2], np.inf * X[:, 4])
    assert np.isnan(y[:, 70]).all() and error(y[:, 3:70], X, W[:, 3:70]) < 5e-6


def test_it_can_be_turned_off(checker):
    plain, paired = product(checker, W, winograd=False), product(checker, W)
    assert (plain.run(X)[0] != paired.run(X)[0]).any() and not used(plain)


@pytest.mark.parametrize("size", [1, 1.2, 1.4, 1.7])
@pytest.mark.parametrize("width", [16, 32])
def test_a_wide_random_layer_counts_as_dense(size, width):
    w = normal(96, 12_000) * size
    assert _pack(w, np.zeros(packed_floats(*w.shape, width), np.float32), 96, width, is_dense=True)
