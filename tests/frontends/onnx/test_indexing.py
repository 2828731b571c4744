import numpy as np
import pytest

import tallow
from frontends.onnx.models import agree, floats, ints, on_reference, run


def indices(limit, *shape):
    return np.random.default_rng(shape).integers(-limit, limit, shape)


@pytest.mark.parametrize("axis, shape", [(0, (7, 4, 5)), (1, (2, 9, 3)), (-1, (3, 1, 1)), (2, (3, 4, 0))])
def test_elements(axis, shape):
    x = floats(3, 4, 5)
    places = indices(x.shape[axis], *shape)
    agree("GatherElements", x, places.astype(np.int32), axis=axis, fed=2)
    for reduction in ("none", "add", "mul", "max", "min"):
        agree("ScatterElements", x, places, floats(*shape), axis=axis, reduction=reduction, fed=3)


@pytest.mark.parametrize(
    "batch, shape", [(0, (1,)), (0, (6, 1)), (0, (2, 3, 2)), (0, (5, 3)), (1, (3, 2, 2)), (2, (3, 4, 1))]
)
def test_gather_tuples(batch, shape):
    agree("GatherND", floats(3, 4, 37), indices(3, *shape), batch_dims=batch, fed=2)


@pytest.mark.parametrize("shape", [(6, 1), (2, 3, 2), (40, 3), (0, 2)])
@pytest.mark.parametrize(
    "reduction, dtype", [("none", "f4"), ("none", "?"), ("add", "i8"), ("max", "f8"), ("mean", "i1")]
)
def test_scatter_tuples(shape, reduction, dtype):
    x, updates = (
        (floats(*each) * 30).astype(dtype) for each in ((3, 4, 300), shape[:-1] + (3, 4, 300)[shape[-1] :])
    )
    agree(
        "ScatterND", x, indices(3, *shape), updates, reduction=reduction, fed=3, opset=29, oracle=on_reference
    )


@pytest.mark.parametrize("bad", [4, -5, 2**31, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("fed", [0, 1, 3])
def test_an_index_out_of_range_is_an_error_even_where_it_would_land_inside_the_tensor(bad, fed):
    x = floats(4, 4)
    for op, inputs, attributes in [
        ("Gather", [ints(0, bad)], {"axis": 1}),
        ("Gather", [np.int64(bad)], {"axis": 1}),
        ("GatherElements", [ints(0, bad)[:, None]], {"axis": 1}),
        ("GatherND", [ints(1, bad)], {}),
        ("ScatterElements", [ints(0, bad)[:, None], floats(2, 1)], {"axis": 1}),
        ("ScatterND", [ints(1, bad), floats()], {}),
        ("ScatterND", [ints(bad), floats(4)], {}),
        ("SoftmaxCrossEntropyLoss", [ints(0, 1, bad, 2)], {}),
        ("ReverseSequence", [ints(1, 2, 3, 5 if bad == 4 else bad)], {}),
    ]:
        with pytest.raises(tallow.InputError, match=f"the_node.*{op}.*out of range"):
            run(op, x, *inputs, fed=fed, **attributes)


def test_labels_and_lengths_never_count_from_the_end():
    for op in ("NegativeLogLikelihoodLoss", "ReverseSequence"):
        with pytest.raises(tallow.InputError, match="out of range"):
            run(op, floats(2, 2), ints(1, -1), fed=2)


@pytest.mark.parametrize(
    "shape, axis", [((1,), 0), ((3, 17), 1), ((5, 17), 0), ((2, 3, 300), -2), ((2, 0), 1)]
)
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_running_totals(shape, axis, dtype):
    for exclusive, reverse in [(0, 0), (1, 0), (0, 1), (1, 1)]:
        agree(
            "CumSum", (floats(*shape) * 9).astype(dtype), np.int64(axis), exclusive=exclusive, reverse=reverse
        )


@pytest.mark.parametrize(
    "shape, axis, count", [((7,), 0, 7), ((3, 400), 1, 9), ((300, 4), 0, 1), ((2, 5), 1, 0)]
)
@pytest.mark.parametrize("dtype", ["f4", "i8", "u1"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_position(shape, axis, count, dtype, largest):
    x = np.random.default_rng(0).integers(0, 60, shape)
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(count), axis)
    wanted = [np.take_along_axis(x, order, axis).astype(dtype), order]
    agree("TopK", x.astype(dtype), ints(count), axis=axis, largest=largest, outputs=2, fed=2, oracle=wanted)


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqnc,bnchw->bqnhw", [(2, 3, 4, 5), (2, 4, 5, 2, 3)]),
        ("...ij,...jk", [(3, 1, 2, 4), (5, 4, 3)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("i,j", [(3,), (4,)]),
        ("iji->j", [(3, 2, 3)]),
        ("iii", [(3, 3, 3)]),
        ("bA", [(2, 3)]),
        ("ab,b,->", [(2, 3), (3,), ()]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    agree("Einsum", *inputs, equation=equation, fed=3, oracle=[np.einsum(equation, *inputs)])


@pytest.mark.parametrize("equation", ["ij,jk", "ij->ii", "ij->k", "i", "i1", "......", "ii"])
def test_an_einsum_that_does_not_fit(equation):
    with pytest.raises(tallow.ShapeError):
        run("Einsum", floats(2, 3), equation=equation)


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize(
    "most, overlap, least", [(100, 0.3, None), (3, 0.5, 0.2), (100, 0, 0), (5, 0.5, 9), (0, 0.5, 0)]
)
def test_non_max_suppression(centered, most, overlap, least):
    boxes, thresholds = (
        np.abs(floats(2, 40, 4)),
        [None if t is None else np.float32([t]) for t in (overlap, least)],
    )
    agree(
        "NonMaxSuppression",
        boxes,
        floats(2, 3, 40),
        ints(most),
        *thresholds,
        center_point_box=centered,
        fed=2,
    )


@pytest.mark.parametrize("fed", [0, 1])
def test_selections(fed):
    x = np.random.default_rng(0).integers(0, 2, (9, 2, 1)).astype(np.float32)
    agree("NonZero", x, fed=fed)
    agree("Compress", x, np.array([0, 1, 1], bool), axis=0, fed=fed)
    for axis in (None, 0):
        agree("Unique", x, axis=axis, sorted=0, outputs=4, fed=fed)


@pytest.mark.parametrize("dtype, scale", [("i1", 1), ("i8", 1), ("i8", 2**50)])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_integers_that_are_close_or_far_apart(dtype, scale, is_sorted):
    x = (np.random.default_rng(0).integers(-128, 128, (7, 43)) * scale).astype(dtype)
    agree("Unique", x, outputs=4, sorted=is_sorted)


def test_determinants_of_four_rows():
    agree("Det", floats(37, 4, 4), oracle=on_reference)
