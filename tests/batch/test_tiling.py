import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from user_files import photo, text_model

import tallow
from tallow.batch.network import EMBEDDED, open_network
from tallow.batch.tiling import Tiler, spans

TWICE = {"twice": np.array([1, 1, 2, 2], np.float32)}
ENLARGE = 'Resize <mode = "nearest"> '


def network(graph, **weights):
    onnx.save(text_model(graph, **weights), "model.onnx")
    return open_network("model.onnx", None, 1)


def noise(height, width, channels=3):
    return np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)


@pytest.mark.parametrize(
    "side, overlap, multiple", [(32, 0, 1), (32, 6, 1), (33, 9, 2), (50, 5, 4), (64, 12, 16)]
)
def test_spans_cover_every_length_with_context(side, overlap, multiple):
    for length in range(1, 4 * side):
        found = spans(length, side, overlap, multiple)
        assert found[0].solid == 0 and found[-1].stop == length
        for span in found:
            assert span.read.start % multiple == 0 and span.read.stop - span.read.start <= side
            assert span.read.start <= span.start <= span.solid < span.stop <= span.read.stop
        for before, after in itertools.pairwise(found):
            assert after.solid <= before.stop
            assert min(before.read.stop - before.stop, after.start - after.read.start) >= overlap


@pytest.mark.parametrize("height, width", [(1, 1), (2, 131), (97, 3), (101, 75)])
def test_tiles_give_the_whole_picture_of_onnxruntime(height, width):
    pixels = noise(height, width)
    feeds = {"image": pixels.transpose(2, 0, 1)[None] / np.float32(255)}
    expected = (
        onnxruntime.InferenceSession(EMBEDDED).run(None, feeds)[0][0].transpose(1, 2, 0).clip(0, 1) * 255
    )
    shares = []
    result = Tiler(open_network(None, None, 1), 0, side=48).enlarge(pixels, shares.append)
    assert np.abs(result - expected).max() < 0.52
    assert sum(shares) == pytest.approx(1) and (len(shares) > 1) == (max(height, width) > 48)


def test_tiles_keep_within_their_memory():
    tiler, pixels, budget = Tiler(open_network(None, None, 1), 12 << 20), photo(300, 400), 12 << 20
    tiler.enlarge(pixels[:70])
    tallow.clear_cache()
    tiler.enlarge(pixels)
    assert 0 < tallow.memory().cached <= budget


@pytest.mark.parametrize("shape", ["1, 3, 20, 24", "n, 1, h, w"])
def test_fixed_sizes_and_grey_models(shape):
    found = network(f"(float[{shape}] x) => (float y) {{ y = {ENLARGE}(x, , twice) }}", **TWICE)
    for pixels in (noise(5, 7), noise(45, 61), noise(30, 9, 1), noise(9, 30, 4)):
        np.testing.assert_array_equal(Tiler(found, 1 << 30).enlarge(pixels), pixels.repeat(2, 0).repeat(2, 1))


def test_channels_last_and_sides_that_must_be_multiples():
    graph = f"""(float[n, h, w, 3] x) => (float y) {{
        a = Transpose <perm = [0, 3, 1, 2]> (x)
        b = SpaceToDepth <blocksize = 4> (a)
        c = DepthToSpace <blocksize = 4> (b)
        d = {ENLARGE}(c, , twice)
        y = Transpose <perm = [0, 2, 3, 1]> (d)
    }}"""
    found, pixels = network(graph, **TWICE), noise(45, 61)
    assert (found.multiple, found.scale) == (4, 2)
    np.testing.assert_array_equal(Tiler(found, 0, side=30).enlarge(pixels), pixels.repeat(2, 0).repeat(2, 1))


def test_the_overlap_is_measured():
    graph = """(float[n, 3, h, w] x) => (float y) {
        y = AveragePool <kernel_shape = [23, 23], pads = [11, 11, 11, 11]> (x)
    }"""
    found, pixels = network(graph), noise(100, 120)
    assert 11 <= found.reach <= 22
    whole = Tiler(found, 0, side=0).enlarge(pixels).astype(int)
    assert np.abs(Tiler(found, 0, side=90).enlarge(pixels) - whole).max() <= 1


def test_tiles_that_disagree_are_faded_together():
    found = network("(float[n, 3, h, w] x) => (float y) { a = GlobalAveragePool(x)  y = Max(a, x) }")
    pixels = np.zeros((40, 150, 3), np.uint8)
    pixels[:20, :40] = 255
    row = Tiler(found, 0, side=100).enlarge(pixels)[30, :, 0].astype(int)
    assert row[0] - row[-1] > 40 and np.abs(np.diff(row)).max() <= 6


@pytest.mark.parametrize(
    "body, cause",
    [
        ("y = GlobalAveragePool(x)", r"not an upscaler: it turns \[3, \d+, \d+\] into \[3, 1, 1\]"),
        ("y = Flatten(x)", "output has shape"),
        ("a = Neg(x)  y = Sqrt(a)", "NaN"),
    ],
)
def test_other_models_are_refused(body, cause):
    with pytest.raises(tallow.ModelError, match=cause):
        Tiler(network(f"(float[n, 3, h, w] x) => (float y) {{ {body} }}"), 1 << 30).enlarge(noise(8, 8))
