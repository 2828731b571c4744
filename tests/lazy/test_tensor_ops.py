import copy
import itertools
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_device import REFERENCE

import tallow

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def same(got, expected):
    assert_array_equal(got.numpy(), np.asarray(expected), strict=True)


def on_reference(data):
    return tallow.tensor(data, device=REFERENCE)


@pytest.mark.parametrize("name", ["add", "mul", "truediv", "floordiv", "mod", "pow", "lt", "eq"])
def test_promotion_is_numpys(name):
    op = getattr(operator, name)
    arrays = [np.array([1, 2, 3]).astype(dtype) for dtype in DTYPES]
    for a, b in itertools.product(arrays, [*arrays, 2, 2.5, True, np.float64(2), np.int8(2)]):
        if name == "pow" and a.dtype == bool:
            continue
        assert op(tallow.tensor(a), b).dtype == op(a, b).dtype, (a.dtype, b)
        assert op(b, tallow.tensor(a)).dtype == op(b, a).dtype, (a.dtype, b)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_division_rounds_down(dtype):
    a, b = np.array([[-7], [-6], [0], [5], [2**24]], dtype), np.array([-3, -1, 0, 2, 7], dtype)
    with np.errstate(all="ignore"):
        same(tallow.tensor(a) // b, a // b)
        same(tallow.tensor(a) % b, a % b)


def test_comparisons_are_exact_beyond_a_dtype():
    small = np.array([0, 255], np.uint8)
    same(on_reference(small) < 300, small < 300)
    same(on_reference(small) == -1, small == -1)
    large, signed = np.array([2**63 - 2, 2**63, 5], np.uint64), np.array([2**63 - 1, 2**63 - 1, -5])
    same(on_reference(large) < signed, large < signed)
    same(on_reference(signed) == large, signed == large)


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "sin",
        "cos",
        "tan",
        "tanh",
        "floor",
        "ceil",
        "round",
        "isnan",
    ],
)
def test_functions(name):
    for a in (np.array([-1.5, -0.0, 0.5, 2.5, np.nan], np.float32), np.array([1, 4], np.int32)):
        with np.errstate(all="ignore"):
            assert_allclose(getattr(on_reference(a), name)().numpy(), getattr(np, name)(a), 1e-6, strict=True)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -1, 0, 1.5])
def test_powers(exponent):
    assert_allclose((on_reference(GRID + 1) ** exponent).numpy(), (GRID + 1) ** exponent, 1e-6, strict=True)


@pytest.mark.parametrize("name", ["mean", "var", "std", "prod", "argmin"])
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_reductions(name, axis):
    for a in (GRID % 5 + 1, (GRID % 3 + 1).astype(np.uint8)):
        got = getattr(on_reference(a), name)(axis)
        assert_allclose(got.numpy(), np.asarray(getattr(a, name)(axis)), 1e-6, strict=True)


def test_sample_variance_and_softmax():
    x = tallow.tensor(GRID**1.5)
    assert_allclose(x.var((0, 2), ddof=1).numpy(), (GRID**1.5).var((0, 2), ddof=1), 1e-5)
    powers = np.exp(GRID.astype(float) ** 1.5)
    assert_allclose(tallow.softmax(x, 1).numpy(), powers / powers.sum(1, keepdims=True), atol=1e-6)


def test_creation():
    same(tallow.tensor([[1.5, 2]]), np.float32([[1.5, 2]]))
    same(tallow.tensor([1, 2]), np.int64([1, 2]))
    same(tallow.tensor(np.float64(2)), np.float64(2))
    same(tallow.tensor(np.array([1, 2], ">i4")), np.int32([1, 2]))
    same(tallow.tensor(GRID.T, "int16"), GRID.T.astype("int16"))
    same(tallow.ones(2, 3), np.ones((2, 3), np.float32))
    same(tallow.zeros((2, 0), np.int32), np.zeros((2, 0), np.int32))
    same(tallow.full((), 2.5), np.float32(2.5))
    same(tallow.ones_like(GRID, bool), np.ones(GRID.shape, bool))
    same(tallow.arange(5), np.arange(5))
    same(tallow.arange(9, -3, -4), np.arange(9, -3, -4))
    same(tallow.arange(3, 1), np.arange(3, 1))
    same(tallow.arange(0, 1, 0.1), np.arange(0, 1, 0.1).astype(np.float32))
    drawn = tallow.randn(100, 100, seed=1).numpy()
    assert abs(drawn.mean()) < 0.05 and abs(drawn.std() - 1) < 0.05
    same(tallow.randn((100, 100), seed=1), drawn)
    assert tallow.randn(1).item() != tallow.randn(1).item()


KEYS = [
    np.s_[..., 1], np.s_[1, ..., None], np.s_[:, [2, 0], [[1], [3]]], np.s_[[1, 0], :, [0, -1]],
    np.s_[0, :, [1, 2]], np.s_[:, 0, [1, 2]], np.s_[:, [0], ..., [1]], np.s_[GRID > 7], np.s_[[]],
    np.s_[:, [True, False, True]], np.s_[GRID[..., 0] > 3, 1:], np.s_[-(10**30) : 10**30],
    np.s_[np.array(1), np.uint8([2, 1])], np.s_[np.int64(1) :: -1],
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing(key):
    same(on_reference(GRID)[key], GRID[key])


def test_tensors_as_indices():
    x = tallow.tensor(GRID)
    same(x[:, tallow.tensor([[2], [-1]])], GRID[:, [[2], [-1]]])
    same(x[x > 20], GRID[GRID > 20])
    same(x[tallow.arange(2), x[:, :, 0].argmax(1)], GRID[:, 2])
    same(tallow.take(x, [3, 0], -1), GRID.take([3, 0], -1))
    same(tallow.take(x, [13, 0]), GRID.take([13, 0]))
    one = tallow.tensor(1)
    same(x[:one, one] + tallow.arange(one + 3).astype("uint8"), GRID[:1, 1] + np.arange(4, dtype="uint8"))
    assert "ab"[one] == "b" and 23 in x and 24 not in x


def test_numpys_and_pytorchs_keywords():
    x = on_reference(GRID)
    same(x.sum(dim=1, keepdim=True), GRID.sum(1, keepdims=True))
    same(tallow.argmax(x, dim=-1), GRID.argmax(-1))
    same(tallow.concat([x, x], dim=2).flatten(start_dim=1), np.concatenate([GRID, GRID], 2).reshape(2, -1))
    same(x.narrow(dim=1, start=1, length=2).permute(dims=(2, 0, 1)), GRID[:, 1:].transpose(2, 0, 1))
    same(tallow.reshape(x, shape=(4, 6)).clip(a_max=9), GRID.reshape(4, 6).clip(max=9))
    same(tallow.ones(shape=(2,)) * tallow.full(2, fill_value=np.float32(3)), np.float32([3, 3]))
    for ambiguous in (lambda: x.max(dim=1), lambda: x.var(dim=1), lambda: x.sum(axis=0, dim=1)):
        with pytest.raises(TypeError, match="dim"):
            ambiguous()


def test_views_and_parts():
    x = on_reference(GRID)
    same(x.T, GRID.T)
    same(x.transpose(0, 2), GRID.swapaxes(0, 2))
    same(x.transpose(1, 2, 0), GRID.transpose(1, 2, 0))
    same(x.narrow(2, -3, 2), GRID[..., 1:3])
    same(x.flip((0, 2)), GRID[::-1, :, ::-1])
    same(x.flatten(1).unflatten(1, (-1, 2)), GRID.reshape(2, 6, 2))
    same(x.unsqueeze(1).broadcast_to(-1, 5, 3, 4), np.broadcast_to(GRID[:, None], (2, 5, 3, 4)))
    same(x[:1, :, :1].squeeze(), GRID[0, :, 0])
    same(x.clip(3, 9) + x.clip(max=x[0]), GRID.clip(3, 9) + np.minimum(GRID, GRID[0]))
    same(x.astype("uint8").clip(-5, 300), GRID.astype("uint8"))
    same(tallow.tril(x, 1) + tallow.triu(x), np.tril(GRID, 1) + np.triu(GRID))
    for parts in (x.chunk(2, 1), x.split(2, 1), x.split([2, 1], 1)):
        for part, expected in zip(parts, np.split(GRID, [2], 1), strict=True):
            same(part, expected)
    assert [row.tolist() for row in x] == GRID.tolist()


def test_reading():
    x = tallow.tensor(GRID)
    assert x.sum().item() == float(x.sum()) == int(x.sum()) == 276 and f"{x.sum():.1f}" == "276.0"
    assert bool((x == x).all()) and not (x != x).any() and x != "text"
    assert "not evaluated" in repr(x + 1) and str(x + 1) == str(GRID + 1)
    assert_array_equal(np.from_dlpack(x + 1), GRID + 1)
    assert_array_equal(np.concatenate([x, x]), np.concatenate([GRID, GRID]))
    assert np.mean(x) == GRID.mean() and isinstance(GRID - x, tallow.Tensor)
    same(pickle.loads(pickle.dumps(x + 1)), GRID + 1)
    assert copy.deepcopy(x) is x


def test_no_array_that_the_user_holds_changes_a_tensor():
    source = GRID.copy()
    x = tallow.tensor(source)
    y, turned = x + 1, x.T
    source[:] = -1
    for tensor, expected in ((x, GRID), (y, GRID + 1), (turned, GRID.T)):
        for array in (tensor.numpy(), np.array(tensor), np.from_dlpack(tensor)):
            array[:] = -1
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(tensor)[:] = -1
        same(tensor, expected)


ERRORS = [
    (lambda x: x + tallow.ones(5), r"can't broadcast \[2, 3, 4\] with \[1, 1, 5\]"),
    (lambda x: x @ x, "inner sizes differ"),
    (lambda x: x.reshape(5, -1), r"can't reshape \[2, 3, 4\] to \[5, -1\]"),
    (lambda x: x.reshape(-1, -1), "more than one -1"),
    (lambda x: x.reshape(2.0, 12), "a size is 2.0"),
    (lambda x: x.permute(0, 1), "not an order of 3 axes"),
    (lambda x: x.sum(3), "no axis 3"),
    (lambda x: x.sum((0, -3)), "repeat"),
    (lambda x: x[:0].max(), "axis 0 of .* is empty"),
    (lambda x: x[2], "index 2 is out of range for an axis of size 2"),
    (lambda x: x[:, [3]], "index 3 is out of range"),
    (lambda x: x[0, 0, 0, 0], "too many indices"),
    (lambda x: x[::0], "step is zero"),
    (lambda x: x[0.5], "not an index"),
    (lambda x: x[[True]], "mask of shape"),
    (lambda x: x.narrow(1, 2, 2), "no 2 elements from position 2"),
    (lambda x: x.broadcast_to(2, 3, 1), "can't broadcast"),
    (lambda x: x.broadcast_to(3, 4), "can't broadcast"),
    (lambda x: x.squeeze(0), "not of size 1"),
    (lambda x: x.item(), "not one number"),
    (lambda x: x.__setitem__(0, 1), "immutable"),
    (lambda x: x + "a", "can't hold"),
    (lambda x: x + None, "can't hold"),
    (lambda x: x & 1, "not defined for float32"),
    (lambda x: x.astype("uint8") + 300, "300 does not fit uint8"),
    (lambda x: x.astype("complex64"), "can't hold complex64"),
    (lambda x: x + on_reference(GRID), r"both cpu and reference\nTo fix: .*\.to\(device\)"),
    (lambda x: tallow.concat([x, x[0]]), "can't join"),
    (lambda x: tallow.concat([]), "no tensors"),
    (lambda x: tallow.stack([x, x[:1]]), "can't stack"),
    (lambda x: tallow.tensor([[1], [1, 2]]), "does not convert"),
    (lambda x: tallow.ones((-1, 2)), "negative size"),
    (lambda x: tallow.ones((2**40, 2**40)), "no tensor can have"),
    (lambda x: tallow.ones((2**24, 2**24)).numpy(), "bytes of memory"),
    (lambda x: tallow.arange(0, 5, 0), "can't count"),
    (lambda x: tallow.full(2, [1, 2]), "not a number"),
    (lambda x: tallow.conv2d(x, tallow.ones(4, 5, 1, 1)), "has 2 channels"),
    (lambda x: tallow.conv2d(x.astype("float64"), tallow.ones(4, 2, 1, 1)), r"astype\('float32'\)"),
    (lambda x: tallow.max_pool2d(x, 5), "too small"),
    (lambda x: tallow.interpolate(x, 5, mode="bilinear"), "can't resize 3 axes"),
]


@pytest.mark.parametrize("function, message", ERRORS, ids=[message[:30] for _, message in ERRORS])
def test_errors_are_raised_at_once(function, message):
    with pytest.raises(tallow.TallowError, match=message):
        function(tallow.tensor(GRID))


def test_a_shape_error_names_its_line():
    with pytest.raises(tallow.ShapeError) as raised:
        tallow.ones(2, 3) * tallow.ones(4)
    assert raised.value.origin[1:] == ("multiply", __file__, raised.tb.tb_lineno)
