import numpy as np
import pytest
from frontends.onnx.models import agree, assert_same, ints, load, one_node, run
from kernel_checks import best_isa
from targets.cpu.sequence.checks import TypedCheck, noise

import tallow
from tallow.ir.formula import where
from tallow.ops.builder import constant
from tallow.ops.compose.indexing import gather_elements
from tallow.ops.compose.selection import count_nonzero
from tallow.ops.host import Table
from tallow.ops.regions import RoiAlign
from tallow.ops.selection import NonMaxSuppression, NonZero, TopK


def boxes(*shape, extent=30.0):
    """On a grid, so that overlaps tie with thresholds. Some have their corners swapped, or no area."""
    random = np.random.default_rng(shape)
    corners = random.integers(-2, extent, (*shape, 2))
    return np.concatenate([corners, corners + random.integers(-3, 12, (*shape, 2))], -1).astype("f4")


@best_isa
@pytest.mark.parametrize(
    "dtype, largest", [("f4", True), ("f4", False), ("f8", True), ("i8", False), ("u1", True), ("i2", True)]
)
def test_top_k_with_ties_and_special_values(dtype, largest, isa):
    def build(g, x, k):
        return g.apply_many(TopK(1, k.shape[0], largest), x)

    check = TypedCheck(build, (dtype, "a", "n", "b"), ("f4", "k"), isa=isa)
    for a, n, b, k in (
        (1, 1, 1, 1),
        (2, 5, 3, 0),
        (0, 4, 1, 2),
        (3, 37, 2, 37),
        (1, 67, 1, 1),
        (40, 1031, 1, 19),
    ):
        x, sizes = check.inputs(a=a, n=n, b=b, k=k)
        check.on(x, sizes)
        if x.dtype.kind == "f":
            x = np.array([np.nan, -np.inf, np.inf, 0.0, -0.0, 1, -1], dtype)[noise(a, n, b, dtype="u1") % 7]
        check.on(np.sort(x, 1), sizes).on(x // 64 if x.dtype.kind != "f" else x, sizes)


@pytest.mark.parametrize("axis, dtype, index_dtype", [(2, "f4", "i8"), (1, "u1", "i4"), (0, "f8", "i8")])
def test_gather_elements(axis, dtype, index_dtype):
    types = (dtype, 3, "a", "b"), (index_dtype, 2, "c", "d")
    check = TypedCheck(lambda g, x, at: gather_elements(g, x, at, axis), *types)
    for a, b, c, d in (1, 1, 1, 1), (4, 3, 2, 0), (5, 7, 5, 3), (301, 131, 300, 131):
        x, indices = check.inputs(a=a, b=b, c=c, d=d)
        check.on(x, indices := indices % (2 * x.shape[axis]) - x.shape[axis])
    indices[-1, -1, -1] = x.shape[axis]
    with pytest.raises(tallow.InputError, match=f"index {x.shape[axis]} is out of range"):
        check.run(x, indices)


@best_isa
@pytest.mark.parametrize("shape", [("n",), ("a", "b", "n")])
def test_nonzero(shape, isa):
    def build(g, x, found):
        mask, totals, count = count_nonzero(g, x)
        return g.apply(NonZero(found.shape[0]), mask, totals), count

    check = TypedCheck(build, ("f4", *shape), ("f4", "count"), isa=isa)
    for a, b, n, bound in (
        (1, 1, 0, 0),
        (1, 1, 1, -9),
        (2, 3, 67, 0),
        (701, 7, 3, 2),
        (2, 1, 4096, -9),
        (3, 5, 9001, 0),
        (1, 2, 70, 9),
    ):
        x, _ = check.inputs(a=a, b=b, n=n, count=0)
        x = np.where(x > bound, np.where(x > 1, np.nan, x), -0.0).astype("f4")
        check.on(x, np.zeros(np.count_nonzero(x), "f4"))


@best_isa
@pytest.mark.parametrize("centered, floor", [(False, [constant(0.25, np.float32)]), (True, [])])
def test_suppression(centered, floor, isa):
    def build(g, corners, scores, most):
        op = NonMaxSuppression(scores.shape[2], centered)
        kept, counts = g.apply_many(op, corners, scores, most, constant(0.25, np.float32), *floor)
        places = g.apply(Table(np.arange, (scores.shape[2],), counts.dtype, scores.shape[2:]))
        return g.pointwise(
            lambda x, at, n: where(at < n, x, -1), kept, places, g.reshape(counts, (*counts.shape, 1))
        ), counts

    check = TypedCheck(build, ("f4", "i", "n", 4), ("f4", "i", "c", "n"), ("i8",), isa=isa)
    for images, classes, count, most in (
        (1, 1, 1, 5),
        (2, 2, 0, 5),
        (1, 3, 17, -1),
        (2, 3, 67, 9),
        (2, 7, 331, 999),
    ):
        scores = np.round(noise(images, classes, count) * 4) / 4
        scores[..., 5:6] = np.nan
        check.on(boxes(images, count), scores, np.array(most))


@pytest.mark.parametrize("fed", [2, 5])
def test_suppression_beside_onnxruntime(fed):
    inputs = boxes(2, 200) + noise(2, 200, 4) / 9, noise(2, 3, 200)
    agree("NonMaxSuppression", *inputs, ints(30), np.float32([0.3]), np.float32([0.1]), fed=fed)


@best_isa
@pytest.mark.parametrize(
    "kind, ratio, centered", [("avg", 0, True), ("avg", 2, False), ("max", 0, False), ("max", 3, True)]
)
def test_roi_align(kind, ratio, centered, isa):
    op = RoiAlign(kind, (2, 3), 0.5, ratio, centered)
    check = TypedCheck(
        lambda g, *xs: g.apply(op, *xs),
        ("f4", 2, "c", "h", "w"),
        ("f4", "n", 4),
        ("i8", "n"),
        tolerance=1e-6,
        isa=isa,
    )
    for c, h, w, n in (1, 1, 1, 9), (3, 5, 4, 0), (16, 9, 11, 7), (37, 13, 7, 200):
        check.on(noise(2, c, h, w), boxes(n) * np.float32(0.93), np.arange(n) % 2)


@pytest.mark.parametrize(
    "corner, image, complaint",
    [
        (np.nan, 0, "region 1 is not finite"),
        (1e9, 0, "over 16,384 samples"),
        (3, 2, "image 2 of 2"),
        (3, -1, "image -1 of 2"),
    ],
)
def test_a_bad_region_is_refused(corner, image, complaint):
    with pytest.raises(tallow.InputError, match=complaint):
        run(
            "RoiAlign",
            noise(2, 3, 5, 5),
            np.float32([[0, 0, 2, 2], [0, 0, corner, 2]]),
            ints(0, image),
            fed=3,
        )


@pytest.mark.parametrize(
    "op, opset, mode",
    [
        ("Resize", 18, "nearest"),
        ("Resize", 18, "linear"),
        ("Resize", 10, "nearest"),
        ("Upsample", 9, "linear"),
    ],
)
def test_a_new_scale_only_binds(op, opset, mode):
    x, gap = noise(1, 2, 20, 17), [None] * (opset > 10)
    model, feeds = one_node(op, [x, *gap, np.ones(4, "f4")], fed=3, opset=opset, mode=mode)
    loaded, name, plans = load(model), list(feeds)[-1], []
    for scale in 1.3, 2, 1.75, 3.1:
        feeds[name], before = np.float32([1, 1, scale, scale + 0.2]), tallow.stats().plans
        (y,) = loaded.run(feeds).values()
        plans.append(tallow.stats().plans - before)
        assert_same(y, run(op, x, *gap, feeds[name], opset=opset, mode=mode)[0])
    assert plans == [1, 0, 0, 0]
    for scale in 0, -1, np.nan:
        with pytest.raises(tallow.InputError, match="can't resize by the scales"):
            loaded.run(feeds | {name: np.float32([1, 1, scale, 2])})
