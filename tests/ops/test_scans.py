import numpy as np
import pytest
from kernel_checks import Check, every_isa

from tallow.ops.builder import constant
from tallow.ops.scans import Accumulate, Scatter

WIDTHS = [0, 1, 7, 16, 17, 256, 257, 5000]


@every_isa
@pytest.mark.parametrize("combine", ["add", "max"])
def test_running_totals(isa, combine):
    def build(g, x):
        return [g.apply(Accumulate(combine, axis), x) for axis in (1, 2)]

    check = Check(build, ("outer", "length", "width"), isa=isa).at(outer=2, length=0, width=3)
    for width in WIDTHS:
        check.at(outer=3, length=1 + width % 11, width=width)
    assert check.algorithms == {"running totals"}


@every_isa
@pytest.mark.parametrize("combine", [None, "mul", "min"])
@pytest.mark.parametrize("width", ["width", 1])
def test_scatters_apply_repeated_indices_in_turn(isa, combine, width):
    def build(g, x, updates):
        return g.apply(Scatter(combine), x, constant(np.int64([4, 0, -1, 2, -5, 4])), updates)

    check = Check(build, (5, width), (6, width), isa=isa)
    for size in WIDTHS:
        check.at(width=size)
    assert "scatter" in check.algorithms
