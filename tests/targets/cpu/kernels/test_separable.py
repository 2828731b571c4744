import numpy as np
import pytest
from kernel_checks import IMAGES, Check, conv, every_isa, images, inside

from tallow.ops.compose import activations
from tallow.ops.compose.arithmetic import add
from tallow.support import system


def with_l2(monkeypatch, size):
    caches = system.cache_sizes()._replace(l2=size)
    monkeypatch.setattr(system, "cache_sizes", lambda: caches)


def block(expands, projects, residual=False, activation=activations.relu, **depthwise):
    def build(g, x):
        x = y = activations.relu(g, conv(g, x, 13 if expands else 51, (1, 3)))
        if expands:
            y = activation(g, conv(g, y, 51, (1, 1)))
        y = activation(g, conv(g, y, 51, groups=51, **depthwise))
        if projects:
            y = conv(g, y, 13, (1, 1))
        return inside(g, add(g, y, x) if residual else y)

    return build


@every_isa
@pytest.mark.parametrize(
    "algorithm, build",
    [
        ("1x1 + depthwise + 1x1", block(True, True, residual=True)),
        ("1x1 + depthwise", block(True, False, stride=2)),
        ("depthwise + 1x1", block(False, True, window=(5, 3), dilation=2)),
    ],
)
def test_joined_stages(isa, algorithm, build, monkeypatch):
    with_l2(monkeypatch, 12 << 10)
    check = Check(build, images(3), isa=isa).on_images([*IMAGES, (1, 131, 5), (3, 67, 11)])
    assert {algorithm, "depthwise"} <= check.algorithms


@pytest.mark.parametrize("layer", [{"stride": 4}, {"pad": ((9, 0), (11, 2))}, {"window": (1, 1)}], ids=str)
def test_windows_that_skip_rows_or_lie_in_the_padding(layer, monkeypatch):
    with_l2(monkeypatch, 12 << 10)
    check = Check(block(True, True, **layer), images(3)).on_images([(1, 131, 5), (2, 37, 29)])
    assert "1x1 + depthwise + 1x1" in check.algorithms


def test_joining_changes_no_bit(monkeypatch):
    x = np.random.default_rng(0).standard_normal((2, 3, 67, 23), np.float32)
    results = {}
    for l2 in (12 << 10, 1 << 30):
        with_l2(monkeypatch, l2)
        check = Check(block(True, True, residual=True, activation=activations.silu), images(3))
        (y,) = check.run(x)
        results["depthwise" in check.algorithms] = y.tobytes()
    assert results[True] == results[False]


@every_isa
def test_joined_products_of_several_chunks_change_no_bit(isa, monkeypatch):
    def build(g, x):
        wide = activations.relu(g, conv(g, x, 530))
        return inside(g, conv(g, conv(g, conv(g, wide, 13, (1, 1)), 13, groups=13), 12, (1, 1)))

    def deep_projection(g, x):
        return inside(g, conv(g, conv(g, conv(g, x, 530), 530, groups=530), 13, (1, 1)))

    for layers, shape in (build, (4, 3, 41, 29)), (deep_projection, (1, 3, 23, 19)):
        x, results = np.random.default_rng(0).standard_normal(shape, np.float32), {}
        for l2 in (128 << 10, 1 << 30):
            with_l2(monkeypatch, l2)
            check = Check(layers, images(3), isa=isa)
            (y,) = check.run(x)
            results["depthwise" in check.algorithms] = y.tobytes()
        assert results[True] == results[False]


def test_an_epilogue_rounds_alike_wherever_a_band_ends(monkeypatch):
    def build(g, x, a, b):
        y = conv(g, conv(g, x, 64, bias=False), 64, groups=64, bias=False)
        y = conv(g, y, 16, (1, 1), bias=False)
        return inside(g, g.pointwise(lambda y, a, b: y + a * b, y, a, b))

    with_l2(monkeypatch, 32 << 10)
    check, random = Check(build, images(3), (1, 16, 1, 1), (1, 16, 1, 1)), np.random.default_rng(0)
    x, a, b = (random.standard_normal(shape, np.float32) for shape in [(1, 3, 37, 23), *[(1, 16, 1, 1)] * 2])
    check.run(x / 1000, a, b)
    assert "depthwise + 1x1" in check.algorithms
