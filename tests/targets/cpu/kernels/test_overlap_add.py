"""Adding overlapping runs into a line, and Col2Im on top of that."""

import numpy as np
import pytest
from kernel_checks import Check, every_isa, whole
from targets.cpu.sequence.checks import TypedCheck

from tallow.errors import TallowError
from tallow.ops.compose import windows
from tallow.ops.overlap_add import OverlapAdd


def folded(x, space, window):
    """Col2Im, block by block."""
    image = np.zeros((len(x), x.shape[1] // np.prod(window.sizes), *np.sum([space, *window[3:]], 0)))
    cells = (image.shape[2:] - np.array(window.spans)) // window.strides + 1
    blocks = x.reshape(*image.shape[:2], *window.sizes, *cells)
    for cell in np.ndindex(*cells):
        corner = np.multiply(cell, window.strides)
        image[..., *map(slice, corner, corner + window.spans, window.dilations)] += blocks[..., *cell]
    return image[..., *map(slice, window.before, np.add(window.before, space))]


@every_isa
@pytest.mark.parametrize(
    "space, window",
    [
        ((5, 37), ((3, 3), (1, 1), (1, 1), (1, 0), (0, 1))),
        ((9, 50), ((2, 4), (2, 3), (3, 2), (0, 2), (1, 0))),
        ((16,), ((1,), (1,), (1,), (0,), (0,))),
        ((3, 4, 5), ((2, 2, 2), (1, 2, 4), (1, 1, 1), (0, 0, 0), (0, 0, 0))),
        ((1100,), ((600,), (1,), (1,), (0,), (0,))),
    ],
)
def test_col2im(isa, space, window):
    window = windows.Window(*window)
    cells = (np.sum([space, *window[3:]], 0) - window.spans) // window.strides + 1
    x = whole(2, 3 * int(np.prod(window.sizes)), int(cells.prod()))
    check = Check(lambda g, x: windows.col2im(g, x, space, window), ("n", *x.shape[1:]), isa=isa)
    np.testing.assert_array_equal(check.run(x)[0], folded(x, space, window))
    assert ("overlap-add" in check.at(n=1).algorithms) == (space != (1100,))


@every_isa
def test_runs_of_every_length_are_added_only_within_the_line(isa):
    check = TypedCheck(lambda g, *xs: g.apply(OverlapAdd(41), *xs), ("f4", "n", 4, "k"), ("i8", 4), isa=isa)
    for length in range(36):
        check.on(whole(length % 3 + 1, 4, length), np.array([41 - length, 0, 5, 6]))
    for start in -1, 39:
        with pytest.raises(TallowError, match="index"):
            check.run(whole(1, 4, 3), np.array([0, start, 0, 0]))
