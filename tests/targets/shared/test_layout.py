import pytest
from kernel_checks import Check, conv, images, inside, whole

from tallow.driver import trace
from tallow.ops.builder import constant
from tallow.ops.compose import activations
from tallow.ops.compose.arithmetic import add
from tallow.ops.compose.resize import Method, Target, resize
from tallow.ops.linear import MatMul


def test_a_long_chain_of_joins_needs_no_deep_recursion():
    def build(g, x):
        joined = x
        for _ in range(600):
            joined = g.concat([g.transpose(g.transpose(joined, (1, 0)), (1, 0)), x], 1)
        return joined

    Check(build, ("n", 2)).at(n=3)


def test_parts_are_written_where_the_join_wants_them():
    def build(g, x):
        parts = [activations.relu(g, conv(g, x, outputs)) for outputs in (5, 16, 7)]
        return inside(g, g.concat(parts, 1))

    assert Check(build, images(3), winograd=False).on_images().algorithms == {"few input channels"}


def test_spreading_channels_over_pixels_keeps_them_last():
    def build(g, x):
        n, _, h, w = x.shape
        phases = g.reshape(conv(g, x, 4 * 17), (n, 2, 2, 17, h, w))
        spread = g.reshape(g.transpose(phases, (0, 3, 4, 1, 5, 2)), (n, 17, 2 * h, 2 * w))
        return inside(g, conv(g, spread, 9, (1, 1)))

    assert Check(build, images(3), winograd=False).on_images().algorithms == {
        "few input channels",
        "copy",
        "1x1 matmul",
    }


def test_readers_share_one_rearranged_copy():
    def build(g, x):
        return inside(g, add(g, conv(g, x, 16, (5, 5)), x))

    check, steps = Check(build, images(16), tolerance=1e-5).on_images(), []
    with trace.listening(lambda span: steps.append(getattr(span.detail, "algorithm", ""))):
        check.runners[0].run(whole(1, 16, 9, 9))
    assert steps.count("transposing copy") == 1


@pytest.mark.parametrize("channels", [1, 5, 83])
def test_a_decoder_joins_its_resized_levels_in_place(channels):
    def build(g, x):
        n, _, h, w = x.shape
        tokens = g.reshape(inside(g, conv(g, x, 16)), (n, h * w, 16))
        projected = g.apply(MatMul(), tokens, constant(whole(1, 16, 17)))
        fine = g.reshape(g.transpose(projected, (0, 2, 1)), (n, 17, h, w))
        coarse = conv(g, x, channels, stride=2)
        enlarged = resize(g, coarse, {2: Target(h), 3: Target(w)}, Method("linear"))
        return inside(g, conv(g, g.concat([enlarged, fine], 1), 9, (1, 1)))

    check = Check(build, images(3), tolerance=1e-6).on_images()
    assert channels == 1 or not [name for name in check.algorithms if "copy" in name]
