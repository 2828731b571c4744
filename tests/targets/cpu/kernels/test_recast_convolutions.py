"""Convolutions that are computed as others of a better shape."""

import numpy as np
import pytest
from kernel_checks import Check, conv, whole

from tallow.ops.builder import constant
from tallow.ops.compose import windows


@pytest.mark.parametrize(
    "shape, outputs, window, options",
    [
        (("n", 1, "h", 19), 5, (3, 19), {"pad": ((1, 0), (2, 0))}),
        (("n", 2, "h", 3, 7), 5, (2, 2, 7), {"pad": ((0, 0, 0), (0, 1, 0)), "stride": 2}),
        (("n", 1, "h", 5, 9), 17, (3, 3, 3), {}),
        (("n", 3, "h", 6, 7), 4, (2, 3, 1), {"stride": (2, 1, 2), "dilation": (3, 1, 1)}),
        (("n", 5, "h"), 5, (131,), {"groups": 5}),
        (("n", 3, 2, "h"), 3, (2, 259), {"groups": 3, "stride": (1, 3), "dilation": (1, 2)}),
    ],
)
def test_recast_convolutions(shape, outputs, window, options):
    check = Check(lambda g, x: conv(g, x, outputs, window, **options), shape, winograd=False)
    check.at(n=2, h=11).at(n=1, h=3).at(n=0, h=4)
    assert ("implicit GEMM" in str(check.algorithms)) == (shape[-1] == 19 or window[-1] == 7)


@pytest.mark.parametrize("stride, dilation", [(1, 1), (2, 1), (1, 2)])
def test_a_transposed_convolution_spreads_one_cell(stride, dilation):
    x, weight = whole(2, 7, 1, 1), whole(7, 5, 4, 3)
    window = windows.Window((4, 3), (stride,) * 2, (dilation,) * 2, (0, 0), (0, 0))
    check = Check(lambda g, x: windows.conv_transpose(g, x, constant(weight), None, window), x.shape)
    expected = np.zeros((2, 5, *window.spans), "f4")
    expected[..., ::dilation, ::dilation] = np.einsum("nc,cdyx->ndyx", x[..., 0, 0], weight)
    np.testing.assert_array_equal(check.run(x)[0], expected)
