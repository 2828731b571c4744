import numpy as np
import pytest
from kernel_checks import images, whole

import tallow
from tallow.ops.builder import constant
from tallow.ops.compose.slicing import flip, pad
from tallow.ops.linear import Resample
from tallow.ops.movement import Gather, Repeat
from targets.gpu.checks import Check


def test_views_pads_and_repeats():
    def build(g, x):
        padded = pad(g, flip(g, x, 3), [0, 1, 0, 2], [0, 0, 3, 1])
        return [g.apply(Repeat((1, 1, 3, 2)), padded), g.slice(x, 1, 1, 2, 2), x, x]

    Check(build, images(5)).on_images()


def test_transposes_pass_through_workgroup_memory():
    check = Check(lambda g, x: g.transpose(x, (0, 2, 1)), (2, "m", "n"))
    for m, n in [(1, 1), (31, 33), (32, 64), (65, 3), (0, 4)]:
        check.at(m=m, n=n)
    assert check.algorithms == {"transposing copy"}


def test_broadcasts_and_every_remainder_of_a_vec4():
    def build(g, x, row, column):
        return [g.pointwise(lambda x, a, b: x * a - b, x, row, column), g.pointwise(lambda x: x + 1, x)]

    check = Check(build, ("m", "n"), (1, "n"), ("m", 1))
    for n in range(10):
        check.at(m=3, n=n)


@pytest.mark.parametrize("axis, dtype, index_type", [(0, "f4", "i8"), (1, "i8", "i4"), (2, "f4", "i8")])
def test_gather(axis, dtype, index_type):
    check = Check(lambda g, *x: g.apply(Gather(axis), *x), (5, 5, "n"), (2, "k"), dtypes=[dtype, index_type])
    for n, k in [(4, 1), (7, 9), (8, 0)]:
        check.at(n=n, k=k)
    for bad in (5, -6, np.iinfo(index_type).min, np.iinfo(index_type).max // 2 + 1):
        table, indices = check.inputs(n=5, k=3)
        indices[1, 2] = bad
        with pytest.raises(tallow.InputError, match=f"index {bad} is out of range for an axis of size 5"):
            check.runner.run(table, indices)
    check.at(n=5, k=3)


@pytest.mark.parametrize("axis", [0, 1])
def test_resample_clamps_its_positions(axis):
    positions = constant(np.array([[-(2**40), 0], [1, 2], [3, 2**32], [-1, 99], [2, 2]]))
    check = Check(lambda g, x: g.apply(Resample(axis), x, positions, constant(whole(5, 2))), ("m", "n"))
    check.at(m=1, n=1).at(m=4, n=7)
