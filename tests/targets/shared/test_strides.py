import itertools

import numpy as np
import pytest

from tallow.ir.memory import Buffer, View, dense_strides
from tallow.ir.sizes import variable
from tallow.targets.shared import strides

SHAPES = [shape for rank in (1, 2, 3) for shape in itertools.product([1, 2, 3, 4, 6, 12, 24], repeat=rank)]
H, W = variable("h"), variable("w")


def view(shape, order=None):
    return View(Buffer("temporary", 0), np.dtype(np.int64), shape, dense_strides(shape, order))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_reshape_is_a_view_exactly_where_numpys_is(order):
    memory = np.arange(48)
    for source in (view((2, 3, 4), order), strides.narrowed(view((2, 6, 4), order), 1, 2, 3)):
        array = source.read_from(memory)
        for shape in (shape for shape in SHAPES if np.prod(shape) == 24):
            result, expected = strides.reshaped(source, shape), array.reshape(shape)
            assert (result is not None) == np.shares_memory(expected, memory)
            if result is not None:
                np.testing.assert_array_equal(result.read_from(memory), expected)


def test_symbolic_axes_merge_only_where_they_always_can():
    pixels = view((8, H, W), (1, 2, 0))
    assert strides.reshaped(pixels, (8, H * W)).strides == (1, 8)
    assert strides.reshaped(pixels, (8 * H, W)) is None
    assert strides.reshaped(strides.narrowed(pixels, 2, 0, W - 1), (8, H * (W - 1))) is None
    assert strides.joint_groups([pixels, view((8, H, W))], (1, 2, 0)) == [[1, 2], [0]]


@pytest.mark.parametrize("channels, order", [(16, (0, 2, 3, 1)), (3, (0, 1, 2, 3))])
def test_a_pixel_shuffle_keeps_many_channels_last(channels, order):
    shuffled = view((1, channels, H, 2, W, 2), (0, 2, 4, 1, 3, 5))
    assert strides.order_after_reshape(shuffled, (1, channels, 2 * H, 2 * W)) == order


def test_leading_axes_are_kept_however_the_rest_is_spelt():
    n, pixels = variable("n"), variable("pixels")
    assert strides.reshaped(view((n, 8, pixels), (0, 2, 1)), (n, 8, H, W)).strides == (
        8 * pixels,
        1,
        8 * W,
        8,
    )
    # As many elements can only mean that n is 1.
    assert strides.reshaped(view((n, 8, n * H * W), (0, 2, 1)), (1, 8, H, W)).strides == (0, 1, 8 * W, 8)
    assert strides.reshaped(view((n, 8, H), (0, 2, 1)), (1, 8, n * H)) is None
