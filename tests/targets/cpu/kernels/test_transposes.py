"""Transposing copies, whose tiles shrink to fit short sides."""

import itertools

import pytest
from kernel_checks import best_isa, every_isa
from targets.cpu.sequence.checks import TypedCheck

from tallow.ops.compose import windows
from tallow.ops.compose.arithmetic import swap_last

SIDES = [*range(1, 19), 21, 25, 31, 129, 131]


@every_isa
@pytest.mark.parametrize(
    "dtype", ["f4", "i8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("u1", "i2"))]
)
def test_transposes_of_every_side(isa, dtype):
    check = TypedCheck(swap_last, (dtype, 2, "m", "n"), isa=isa)
    for m, n in itertools.product(SIDES, SIDES):
        check.at(m=m, n=n)
    assert check.at(m=3001, n=5).at(m=6, n=3001).at(m=0, n=4).algorithms == {"transposing copy"}


@best_isa
@pytest.mark.parametrize("block, dtype", [(2, "f4"), (4, "i8")])
def test_a_pixel_shuffle_of_channels_last_is_one_transposition(isa, block, dtype):
    def build(g, x):
        return windows.depth_to_space(g, g.transpose(x, (0, 3, 1, 2)), block, channels_first=False)

    check = TypedCheck(build, (dtype, 1, 2, "w", 21 * block * block), isa=isa)
    for width in 1, 2, 3, 5, 8, 11, 67:
        check.at(w=width)
    assert check.algorithms == {"transposing copy"}
